"""An image's boxes, their overlaps and non-maximum suppression."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Optional

import numpy as np
from numpy.typing import NDArray

from slimcast_client.vision.rotated import gaussian_overlaps

if TYPE_CHECKING:
    from slimcast_client.vision.preprocessing import Placement

Array = NDArray[Any]

THRESHOLD = 0.25
MOST_BOXES = 300  # in one image
NMS_BLOCK = 64  # boxes whose overlaps are worked out at once


@dataclass(frozen=True)
class Boxes:
    """The boxes of one image, best first."""

    corners: Array  # (boxes, 4); for a rotated box, those of the upright box around it
    scores: Array
    classes: Array
    extra: Array  # (boxes, fields), such as mask coefficients
    quads: Optional[Array] = None  # (boxes, 4, 2): each rotated box's corners in turn
    keypoints: Optional[Array] = None  # (boxes, keypoints, 2 or 3): x, y and any score

    def __getitem__(self, rows: Any) -> Boxes:
        parts: list[Any] = [None if part is None else part[rows] for part in vars(self).values()]
        return Boxes(*parts)

    @property
    def angles(self) -> Array:
        """The radians by which each box is turned from x towards y."""
        if self.quads is None:
            return np.zeros(len(self.scores))
        x, y = (self.quads[:, 1] - self.quads[:, 0]).T
        return np.asarray(np.arctan2(y, x))

    def in_image(self, place: Placement) -> Boxes:
        """Move the boxes to the image's own pixels, and drop any that lie wholly outside it.

        Upright boxes are cut at the image's edges. Quads and keypoints may lie beyond them.
        """
        corners = place.in_image(self.corners.reshape(-1, 2, 2))
        corners = np.minimum(np.maximum(corners, 0), place.image).reshape(-1, 4)
        quads, points = None if self.quads is None else place.in_image(self.quads), self.keypoints
        if points is not None:
            points = np.concatenate([place.in_image(points[..., :2]), points[..., 2:]], 2)
        return replace(self, corners=corners, quads=quads, keypoints=points)[areas(corners) > 0]


def areas(corners: Array) -> Array:
    return np.asarray((corners[:, 2] - corners[:, 0]) * (corners[:, 3] - corners[:, 1]))


def intersections(first: Array, second: Array) -> Array:
    """Return the area that each of the `first` boxes shares with each of the `second`."""
    a, b = first.T[:, :, None], np.ascontiguousarray(second.T)[:, None]
    sides = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0)
    return np.asarray(sides[0] * sides[1])


def overlaps(first: Array, second: Array) -> Array:
    """Return the intersection over the union of each pair, as (first, second)."""
    shared = intersections(first, second)
    return np.asarray(shared / np.maximum(areas(first)[:, None] + areas(second) - shared, 1e-9))


def suppress(boxes: Boxes, overlap: float) -> Array:
    """Choose the boxes that no better one of their class overlaps: non-maximum suppression."""
    if boxes.quads is not None:
        return _suppress_rotated(boxes.quads, boxes.classes, overlap)
    left = np.arange(len(boxes.scores))
    kept: list[int] = []
    while len(left) and len(kept) < MOST_BOXES:
        corners, classes, alive = boxes.corners[left], boxes.classes[left], np.ones(len(left), bool)
        spared = overlaps(corners[:NMS_BLOCK], corners) <= overlap
        spared |= classes[:NMS_BLOCK, None] != classes
        for row, others in enumerate(spared):
            if alive[row]:
                kept.append(left[row])
                alive &= others
        left = left[NMS_BLOCK:][alive[NMS_BLOCK:]]
    return np.array(kept[:MOST_BOXES], np.intp)


def _suppress_rotated(quads: Array, classes: Array, overlap: float) -> Array:
    """Choose as Ultralytics does: by ProbIoU, and letting a dropped box drop others (Fast NMS).

    Its models are validated so. Plain NMS by the exact overlap would leave them duplicates.
    """
    rows = left = np.arange(len(quads))
    kept: list[int] = []
    while len(left) and len(kept) < MOST_BOXES:
        block, left = left[:NMS_BLOCK], left[NMS_BLOCK:]
        clashes = gaussian_overlaps(quads[block], quads) > overlap
        clashes &= classes[block, None] == classes
        kept += block[~(clashes & (rows < block[:, None])).any(1)].tolist()
        left = left[~clashes[:, left].any(0)]
    return np.array(kept[:MOST_BOXES], np.intp)
