"""Boxes and masks drawn on an image, for `run --draw` and for the report."""

from __future__ import annotations

import colorsys
from pathlib import Path
from typing import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from slimcast_client.system.output_files import opening
from slimcast_client.vision.boxes import Detection
from slimcast_client.vision.masks import Mask
from slimcast_codec.files import atomic_write

MARK = "Drawn by Slimcast"
GOLDEN_RATIO = 0.618034  # steps of it round the colour wheel keep neighbouring classes apart


def with_boxes(image: Image.Image, found: Sequence[Detection]) -> Image.Image:
    drawn, line = image.convert("RGB"), max(2, max(image.size) // 400)
    pen, font = ImageDraw.Draw(drawn), ImageFont.load_default(6 * line)
    for each in reversed(found):
        (x1, y1, x2, y2), colour = each.box, _colour(each.index)
        pen.rectangle((x1, y1, max(x1, x2), max(y1, y2)), outline=colour, width=line)
        for x, y, *score in each.keypoints:
            if not score or score[0] > 0.5:
                pen.ellipse((x - line, y - line, x + line, y + line), colour)
        text, corner = f"{each.name or each.index} {each.score:.2f}", (x1 + line, y1)
        pen.rectangle(pen.textbbox(corner, text, font), colour)
        pen.text(corner, text, "black", font)
    return drawn


def with_mask(image: Image.Image, mask: Mask) -> Image.Image:
    """Tint each class but 0, which is the background by custom."""
    pixels = np.array(image.convert("RGB"))
    for index in np.unique(mask[mask > 0]).tolist():
        pixels[mask == index] = 0.45 * pixels[mask == index] + 0.55 * np.array(_colour(index))
    return Image.fromarray(pixels)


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
