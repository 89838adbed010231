"""An image into a model's input. The server calibrates with this code, so both feed alike."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from slimcast_client.vision.images import Frame, Picture, as_frame, as_pil
from slimcast_codec.packages.description import Preprocessing

STRIP_ROWS = 32  # resized at a time, so that the work stays in the processor's cache
WEIGHT_BITS = 7  # a difference of pixels times a weight then fits in int16
_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}


@dataclass(frozen=True)
class Placement:
    """The rectangle that a whole image takes in the input. A cropped one reaches past its edges."""

    left: float
    top: float
    width: float
    height: float
    image: tuple[int, int]  # its own width and height

    @staticmethod
    def of(image: tuple[int, int], how: Preprocessing) -> Placement:
        zooms = how.width / image[0], how.height / image[1]
        # An image of the input's size has been prepared, and a second crop would zoom in.
        if how.resize == "stretch" or zooms == (1, 1):
            return Placement(0, 0, how.width, how.height, image)
        if how.resize == "line":
            return Placement(
                0, 0, min(math.ceil(image[0] * zooms[1]), how.width), how.height, image
            )
        if how.resize == "crop":
            width, height = (side * max(zooms) / how.crop_fraction for side in image)
            return Placement(
                (how.width - width) / 2, (how.height - height) / 2, width, height, image
            )
        width, height = (max(1, round(side * min(zooms))) for side in image)
        if how.resize == "corner":
            return Placement(0, 0, width, height, image)
        return Placement((how.width - width) // 2, (how.height - height) // 2, width, height, image)

    def in_image(self, points: NDArray[Any]) -> NDArray[Any]:
        """Move points, (..., 2), from the input's pixels to the image's own."""
        zooms = self.image[0] / self.width, self.image[1] / self.height
        return np.asarray((points - (self.left, self.top)) * zooms)


def preprocess(picture: Picture, how: Preprocessing) -> NDArray[Any]:
    """Return one sample, with no batch axis, from what `open_image` or `read_image` gave."""
    if how.channels == "grey":
        picture = as_pil(picture).convert("L")
    place, sample = Placement.of(picture.size, how), np.empty(how.shape(1)[1:], np.float32)
    planes = sample if how.layout == "nchw" else sample.transpose(2, 0, 1)
    left, top, scale = int(max(place.left, 0)), int(max(place.top, 0)), np.float32(how.scale)
    if place.width < how.width - 0.5 or place.height < how.height - 0.5:
        sample.fill(np.float32(how.pad) * scale)
    inside = planes[:, top : top + round(place.height), left : left + round(place.width)]
    if how.interpolation == "opencv":
        frame = as_frame(picture)
        _resize_as_opencv(frame, _order(frame, how), place, scale, inside)
    else:
        frame = as_frame(_resize_as_pillow(as_pil(picture), inside.shape[:0:-1], how))
        for plane, channel in zip(inside, _order(frame, how)):
            np.multiply(frame.pixels[:, :, channel], scale, out=plane)
    if any(how.mean) or set(how.std) != {1}:
        planes -= np.array(how.mean, np.float32)[:, None, None]
        planes /= np.array(how.std, np.float32)[:, None, None]
    if np.dtype(how.dtype).kind in "iu":
        limits = np.iinfo(how.dtype)
        sample = sample.round().clip(limits.min, limits.max)
    return sample.astype(how.dtype, copy=False)


def _order(frame: Frame, how: Preprocessing) -> tuple[int, ...]:
    return {"rgb": frame.order, "bgr": frame.order[::-1], "grey": (0,)}[how.channels]


def _resize_as_pillow(image: Image.Image, size: Sequence[int], how: Preprocessing) -> Image.Image:
    method, (width, height) = _FILTERS[how.interpolation], size
    if how.resize == "crop" and image.size != (width, height):
        return ImageOps.fit(image, (width, height), method, bleed=(1 - how.crop_fraction) / 2)
    return image.resize((width, height), method)


def _resize_as_opencv(
    frame: Frame, order: tuple[int, ...], place: Placement, scale: Any, out: NDArray[Any]
) -> None:
    """Fill `out`, (channels, height, width), with each pixel mixed from its four nearest."""
    height, width, depth = frame.pixels.shape
    rows, down = _taps(height, place.height, min(place.top, 0), out.shape[1])
    columns, across = _taps(width, place.width, min(place.left, 0), out.shape[2])
    lines = frame.pixels.reshape(height, -1)
    places = columns[:, None] * depth + np.array(order)[:, None]  # (taps, channels, width)
    for start in range(0, out.shape[1], STRIP_ROWS):
        strip = slice(start, start + STRIP_ROWS)
        taps = [lines[row[strip]].take(places, 1, mode="wrap") for row in rows]
        mixed = _mix(_mix(taps, down[strip, None, None, None]).swapaxes(0, 1), across)
        np.multiply(mixed.swapaxes(0, 1), scale, out=out[:, strip])


@lru_cache(maxsize=16)
def _taps(old: int, new: float, start: float, count: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the old pixels on both sides of each new one, (1 or 2, count), and the weights."""
    places = ((np.arange(count) + 0.5 - start) * (old / new) - 0.5).clip(0, old - 1)
    weights = np.rint(places % 1 * (1 << WEIGHT_BITS)).astype(np.int16)
    sides = [np.floor(places), np.ceil(places)] if weights.any() else [places]
    return np.array(sides, np.intp), weights


def _mix(taps: Any, weights: NDArray[Any]) -> NDArray[Any]:
    if len(taps) == 1:
        return np.asarray(taps[0])
    mixed: NDArray[Any] = np.subtract(taps[1], taps[0], dtype=np.int16)
    mixed *= weights
    mixed += 1 << WEIGHT_BITS - 1
    mixed >>= WEIGHT_BITS
    mixed += taps[0]
    return mixed
