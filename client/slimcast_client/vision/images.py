"""Images from files, from Pillow and from cameras, as the 8-bit pixels that a viewer would show."""

from __future__ import annotations

import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Optional, Union

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from slimcast_client.runtimes.errors import InputError

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
)
# Sensors store 10, 12 or 14 bits in 16, so values that all lie below this could be any depth.
SURELY_16_BITS = 1 << 14
_ORIENTATION = 0x0112
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

AnyImage = Union[str, "os.PathLike[str]", Image.Image, NDArray[Any]]


class ImageError(InputError):
    """A file or an image cannot be turned into pixels without a guess."""


@dataclass(frozen=True)
class Frame:
    """A camera's pixels, (height, width, 1, 3 or 4), kept as they are because copies are slow."""

    pixels: NDArray[np.uint8]
    order: tuple[int, int, int]  # where red, green and blue are

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[1], self.pixels.shape[0]


Picture = Union[Image.Image, Frame]


def open_image(image: AnyImage, channels: Optional[str] = None) -> Picture:
    """Take a path, a PIL image, or an array whose `channels` are in "rgb" or "bgr" order."""
    if isinstance(image, (str, os.PathLike)):
        return read_image(Path(image))
    if isinstance(image, Image.Image):
        return _as_shown(image, "The image")
    if isinstance(image, np.ndarray):
        return _frame(image, channels)
    raise InputError(
        f"A {type(image).__name__} is not an image; pass a path, a PIL image or an array."
    )


def read_image(path: Path, least: int | None = None) -> Image.Image:
    """Decode a file. Pillow's limit of about 179 million pixels applies.

    Given `least`, a JPEG is decoded more quickly at a reduced size, with sides at least that long.
    """
    with path.open("rb") as file:
        try:
            image = Image.open(file, formats=FORMATS)
            if least:
                image.draft(None, (least, least))
        except UnidentifiedImageError as error:
            raise ImageError(f"{path} is not an image; use one of {', '.join(FORMATS)}.") from error
        except _UNDECODABLE as error:
            raise ImageError(f"{path} cannot be decoded ({error}); replace it.") from error
        return _as_shown(image, str(path))


def as_pil(picture: Picture) -> Image.Image:
    """Pillow reorders a frame's colours as it copies them, four times as fast as numpy does."""
    if not isinstance(picture, Frame):
        return picture
    pixels, depth = picture.pixels, picture.pixels.shape[2]
    if depth == 1:
        return Image.fromarray(pixels[:, :, 0])
    layout = ("BGRX" if picture.order[0] else "RGBX")[:depth]
    return Image.frombytes("RGB", picture.size, pixels.data, "raw", layout)


def as_frame(picture: Picture) -> Frame:
    return picture if isinstance(picture, Frame) else _frame(np.asarray(picture), "rgb")


_UNDECODABLE = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)


def _frame(array: NDArray[Any], channels: Optional[str]) -> Frame:
    pixels = array[:, :, None] if array.ndim == 2 else array
    if pixels.dtype != np.uint8 or pixels.shape[2:] not in ((1,), (3,), (4,)) or not pixels.size:
        raise ImageError(
            f"An image must be uint8 of the shape (height, width, channels), not {array.dtype} "
            f"{array.shape}; if the array is already preprocessed, call the model on it directly."
        )
    orders = {"rgb": (0, 1, 2), "bgr": (2, 1, 0)}
    if pixels.shape[2] == 1:
        return Frame(np.ascontiguousarray(pixels), (0, 0, 0))
    if channels not in orders:
        raise ImageError(
            'An array does not say which colour comes first; pass channels="bgr" for OpenCV\'s '
            'frames, or channels="rgb".'
        )
    return Frame(np.ascontiguousarray(pixels), orders[channels])


def _as_shown(image: Image.Image, name: str) -> Image.Image:
    """Return the image upright, opaque, and as RGB or grey. Doing that twice changes nothing."""
    # Pillow cuts 16-bit colour to 8 as it loads, so only the decoder's settings show the depth.
    was_deep = any(";16" in str(tile[3]) for tile in getattr(image, "tile", ()))
    try:
        image.load()
    except _UNDECODABLE as error:
        raise ImageError(f"{name} cannot be decoded ({error}); replace it.") from error
    turn = _turn(image)
    if image.mode.startswith(("I", "F")) or (was_deep and image.format in ("PNG", "TIFF")):
        image = _eight_bits(image, name)
    if "transparency" in image.info or image.mode.endswith(("A", "a")):
        image = _on_white(image.convert("RGBA"), name)
    elif image.mode not in ("L", "RGB"):
        image = image.convert("RGB")
    if turn is not None:
        image = image.transpose(turn)
        image.info = {}
    return image


def _turn(image: Image.Image) -> Image.Transpose | None:
    """Read EXIF's orientation. Pillow's `exif_transpose` fails on some cameras' other tags."""
    try:
        return _TURNS.get(image.getexif().get(_ORIENTATION, 1))
    except (SyntaxError, struct.error):
        return None


def _eight_bits(image: Image.Image, name: str) -> Image.Image:
    """Scale 16 bits down, where Pillow's `convert` would clip them to white."""
    values = np.asarray(image)
    already = values.dtype == np.uint8
    brightest = values[..., :3].max() * 256.0 if already else values.max()
    stated = image.format == "PPM"  # its header has the range, and Pillow scales by it
    in_range = image.mode != "F" and values.min() >= 0 and brightest < 1 << 16
    if not in_range or not (stated or brightest >= SURELY_16_BITS or not values.any()):
        raise ImageError(
            f"{name} has over 8 bits a pixel, and values up to {brightest:g} do not show their "
            "range; convert it to 8 bits, or give the model's input as .npy."
        )
    return image if already else Image.fromarray((values >> 8).astype(np.uint8))


def _on_white(image: Image.Image, name: str) -> Image.Image:
    alpha = image.getchannel("A")
    faintest, strongest = alpha.getextrema()
    if faintest == 255 or strongest == 0:  # cameras leave an unused fourth channel at zero
        return image.convert("RGB")
    shown = Image.new("RGB", image.size, "white")
    shown.paste(image, mask=alpha)
    if faintest != strongest and np.asarray(shown).min() == 255:
        raise ImageError(f"{name} is white on a transparent background; give it a background.")
    return shown
