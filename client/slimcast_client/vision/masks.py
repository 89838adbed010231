"""From a segmenter's output to a class for each pixel. The server judges with this code too."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from slimcast_codec.packages.description import Maps, Preprocessing

if TYPE_CHECKING:
    from slimcast_client.vision.preprocessing import Placement

Mask = NDArray[np.int16]  # (height, width)

NO_CLASS = -1  # where no sigmoid of several is over a half, or the model did not see the image


def planes_of(maps: Maps, output: NDArray[Any]) -> NDArray[Any]:
    """Return a view of the output as (batch, maps, height, width)."""
    if maps.layout == "nhwc":
        return np.moveaxis(output.reshape(-1, *output.shape[-3:]), 3, 1)
    return output.reshape(-1, maps.count, *output.shape[-2:])


def masks_of(maps: Maps, output: NDArray[Any]) -> Mask:
    """Return each pixel's class, as (batch, height, width). One map has the classes 0 and 1."""
    planes = planes_of(maps, output)
    if maps.values == "classes":
        classes = planes[:, 0]
    elif maps.count == 1:
        classes = planes[:, 0] > (0 if maps.values == "logits" else 0.5)
    elif maps.values == "sigmoid":
        classes = np.where(planes.max(1) > 0.5, planes.argmax(1), NO_CLASS)
    else:
        classes = planes.argmax(1)
    return np.asarray(classes, np.int16)


def mask_in_image(mask: Mask, place: Placement, how: Preprocessing) -> Mask:
    """Give each of the image's own pixels the class of the nearest pixel of `mask`."""

    def nearest(count: int, start: float, extent: float, side: int, cells: int) -> NDArray[Any]:
        found = np.floor((start + (np.arange(count) + 0.5) * extent / count) * cells / side)
        return np.asarray(found.clip(-1, cells), np.intp) + 1

    rows = nearest(place.image[1], place.top, place.height, how.height, mask.shape[0])
    columns = nearest(place.image[0], place.left, place.width, how.width, mask.shape[1])
    return np.pad(mask, 1, constant_values=NO_CLASS).take(columns, 1).take(rows, 0)
