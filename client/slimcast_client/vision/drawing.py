"""Boxes, masks and poses drawn on an image, for `run --draw` and for the report."""

from __future__ import annotations

import colorsys
import math
from pathlib import Path
from typing import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from slimcast_client.system.output_files import opening
from slimcast_client.vision.detections import Detection, Points, instance_of
from slimcast_client.vision.masks import Mask
from slimcast_codec.files import atomic_write

MARK = "Drawn by Slimcast"
GOLDEN_RATIO = 0.618034  # steps of it round the colour wheel keep neighbouring classes apart
TINT = 140  # of 255: how much of a masked pixel is its class's colour
VISIBLE = 0.5  # the score over which a keypoint is drawn


def with_boxes(
    image: Image.Image, found: Sequence[Detection], skeleton: Sequence[tuple[int, int]] = ()
) -> Image.Image:
    """Draw each object's mask, box, pose and label, with the best objects on top."""
    drawn, line = image.convert("RGB"), max(2, max(image.size) // 400)
    pen, font = ImageDraw.Draw(drawn), ImageFont.load_default(6 * line)
    for each in reversed(found):
        if instance := instance_of(each):
            rows, columns = instance.window
            tint = Image.fromarray(instance.patch() * np.uint8(TINT))
            drawn.paste(_colour(each.index), (columns.start, rows.start), tint)
    for each in reversed(found):
        (x1, y1, x2, y2), colour = each.box, _colour(each.index)
        if each.corners:
            pen.line([*each.corners, *each.corners[:2]], colour, line, joint="curve")
            x1, y1 = (max(side, 0) for side in min(each.corners, key=lambda point: point[1]))
        else:
            pen.rectangle((x1, y1, max(x1, x2), max(y1, y2)), outline=colour, width=line)
        _draw_pose(pen, each.keypoints, skeleton, colour, line)
        text = f"{each.name or each.index} {each.score:.2f}"
        corner = max(min(x1 + line, drawn.width - pen.textlength(text, font)), 0), y1
        pen.rectangle(pen.textbbox(corner, text, font), colour)
        pen.text(corner, text, "black", font)
    return drawn


def _draw_pose(
    pen: ImageDraw.ImageDraw,
    keypoints: Points,
    skeleton: Sequence[tuple[int, int]],
    colour: tuple[int, ...],
    line: int,
) -> None:
    shown = {
        number: (x, y)
        for number, (x, y, *score) in enumerate(keypoints)
        if (not score or score[0] > VISIBLE) and math.isfinite(x + y)
    }
    for start, end in skeleton:
        if start in shown and end in shown:
            pen.line([shown[start], shown[end]], colour, line)
    for x, y in shown.values():
        pen.ellipse((x - 2 * line, y - 2 * line, x + 2 * line, y + 2 * line), colour, "black")


def with_mask(image: Image.Image, mask: Mask) -> Image.Image:
    """Tint each class but 0, which is the background by custom."""
    drawn, classes = image.convert("RGB"), mask.clip(0)
    colours = np.array([_colour(index) for index in range(int(classes.max()) + 1)], np.uint8)
    tint = Image.fromarray((classes > 0) * np.uint8(TINT))
    drawn.paste(Image.fromarray(colours.take(classes, 0)), mask=tint)
    return drawn


def save_drawing(image: Image.Image, path: Path) -> None:
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Comment", MARK)
    with atomic_write(path) as out:
        image.save(out, "PNG", pnginfo=notes, compress_level=1, icc_profile=None)


def is_drawing(path: Path) -> bool:
    start = opening(path)
    return start.startswith(b"\x89PNG") and MARK.encode() in start


def _colour(index: int) -> tuple[int, ...]:
    shares = colorsys.hsv_to_rgb((0.13 + index * GOLDEN_RATIO) % 1, 0.7, 1)
    return tuple(round(255 * share) for share in shares)
