"""The objects that people labelled in one image: their boxes, and any shapes within those."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from slimcast_codec.packages.description import Head
from slimcast_server.samples.labels.regions import Outlines, Region, Runs

# What a detector may say of an object beside its box. Each has a figure of that name.
ShapeKind = Literal["mask", "keypoint", "rotated"]


def shape_kinds(head: Head) -> list[ShapeKind]:
    given: dict[ShapeKind, object] = {
        "mask": head.prototypes,
        "keypoint": head.keypoint_values,
        "rotated": head.angle,
    }
    return [kind for kind, part in given.items() if part]


def keypoint_count(head: Head) -> int:
    return head.extra.count // head.keypoint_values if head.extra and head.keypoint_values else 0


@dataclass(frozen=True)
class Pose:
    points: NDArray[np.float64]  # (keypoints, 2), in the image's own pixels
    labelled: NDArray[np.bool_]
    area: float | None = None  # the object's own, where the labels have it
    scores: NDArray[np.float64] | None = None  # where a model's answer stands in for the labels


Quad = NDArray[np.float64]  # (4, 2): a rotated box's corners in turn, in the image's own pixels
Shapes = dict[ShapeKind, Outlines | Runs | Region | Pose | Quad]  # those that one object has


@dataclass(frozen=True)
class TrueBoxes:
    corners: NDArray[np.float64]  # (boxes, 4), in the image's own pixels
    classes: NDArray[np.intp]
    crowds: NDArray[np.bool_]  # COCO's regions of many objects, in which no box counts
    shapes: Sequence[Shapes]  # for each box
    kinds: Sequence[ShapeKind] = ()  # those for which the data set has labels

    @staticmethod
    def of(rows: Sequence[Sequence[float]], shapes: Sequence[Shapes]) -> TrueBoxes:
        """Take rows of four corners, a class and a crowd's flag. A class of -1 is left out."""
        table = np.array(rows, np.float64).reshape(-1, 6)
        every = TrueBoxes(table[:, :4], table[:, 4].astype(np.intp), table[:, 5] > 0, shapes)
        return every[every.classes >= 0]

    def only(self, classes: Sequence[int]) -> TrueBoxes:
        return self[np.isin(self.classes, classes)]

    def __getitem__(self, rows: NDArray[Any]) -> TrueBoxes:
        shapes = [self.shapes[row] for row in np.arange(len(self.shapes))[rows]]
        boxes = self.corners[rows], self.classes[rows], self.crowds[rows]
        return TrueBoxes(*boxes, shapes, self.kinds)


def outlined(polygons: Sequence[NDArray[np.float64]], size: tuple[int, int]) -> Shapes:
    """Take polygons, in shares of the image's sides, as a mask. Four corners are a box too."""
    shapes: Shapes = {"mask": Outlines(polygons)}
    first = polygons[0]
    corners = first[:-1] if len(first) == 5 and (first[0] == first[-1]).all() else first
    if len(polygons) == 1 and len(corners) == 4:
        shapes["rotated"] = corners * size
    return shapes
