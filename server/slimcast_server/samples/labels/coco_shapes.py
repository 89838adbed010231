"""An annotation's polygons, runs and keypoints in COCO's JSON."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np

from slimcast_server.samples.labels.regions import Runs
from slimcast_server.samples.labels.true_boxes import Pose, Shapes, outlined

FURTHEST = 1e9  # pixels; this keeps out NaN and infinity too
MOST_PIXELS = 2**40  # in a mask, which is never decoded at that size

_Number = Annotated[float, msgspec.Meta(gt=-FURTHEST, lt=FURTHEST)]
_Side = Annotated[int, msgspec.Meta(gt=0, le=2**20)]


class _Runs(msgspec.Struct):
    size: tuple[_Side, _Side]  # the height, and then the width
    counts: list[int] | str


def segmentation(text: msgspec.Raw, size: tuple[int, int], zoom: np.ndarray) -> Shapes:
    """Read runs or polygons for an image of `size`, which is `zoom` times the labelled one.

    Raises `ValueError` or `msgspec.DecodeError` if they are malformed.
    """
    form = _Runs | list[list[_Number] | _Number] | None
    stored = msgspec.json.decode(text, type=form, strict=False)
    if isinstance(stored, _Runs):
        return {"mask": _runs(stored, size / zoom)}
    # Some tools write a lone polygon without the list around it.
    lists: Sequence[Any] = [stored] if stored and not isinstance(stored[0], list) else stored or []
    if not all(isinstance(each, list) and len(each) % 2 == 0 for each in lists):
        raise ValueError("a polygon is not pairs of x and y")
    polygons = [np.reshape(each, (-1, 2)) * zoom / size for each in lists if len(each) >= 6]
    return outlined(polygons, size) if polygons else {}


def pose(text: msgspec.Raw, area: msgspec.Raw, zoom: np.ndarray) -> Shapes:
    """Read keypoints, with the errors of `segmentation`."""
    values = msgspec.json.decode(text, type=list[_Number] | None, strict=False)
    if not values:
        return {}
    if len(values) % 3:
        raise ValueError("its keypoints are not triples of x, y and a visibility")
    points, own = (
        np.reshape(values, (-1, 3)),
        msgspec.json.decode(area, type=_Number | None, strict=False),
    )
    scaled = own * zoom.prod() if own and own > 0 else None
    return {"keypoint": Pose(points[:, :2] * zoom, points[:, 2] > 0, scaled)}


def _runs(stored: _Runs, labelled_size: np.ndarray) -> Runs:
    height, width = stored.size
    if np.abs(labelled_size - (width, height)).max() > 1:
        raise ValueError(f"its mask is {width} by {height}, and its image is not")
    counts = _expanded(stored.counts) if isinstance(stored.counts, str) else stored.counts
    if min(counts, default=0) < 0 or sum(counts) != width * height:
        raise ValueError("its runs do not add up to its mask's size")
    return Runs(np.cumsum(counts, dtype=np.int64), width, height)


def _expanded(text: str) -> list[int]:
    """Undo COCO's compression, in which a character holds five bits, and a sixth if more follow.

    From the fourth on, a number is a signed difference from the count two before it.
    """
    counts: list[int] = []
    value, scale = 0, 1
    for code in (ord(character) - ord("0") for character in text):
        if not 0 <= code < 64 or scale > MOST_PIXELS:
            raise ValueError("its runs are not in COCO's compressed form")
        value, scale = value + code % 32 * scale, scale * 32
        if code < 32:
            value -= scale if code >= 16 else 0
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value, scale = 0, 1
    return counts
