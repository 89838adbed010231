"""From a detector's outputs to its boxes. The server judges detectors with this code too."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Mapping, Optional, Sequence

import numpy as np
from numpy.typing import NDArray

from slimcast_client.runtimes.errors import InferenceError
from slimcast_codec.packages.description import Columns, Head

if TYPE_CHECKING:
    from slimcast_client.vision.preprocessing import Placement

Array = NDArray[Any]

THRESHOLD = 0.25
MOST_CANDIDATES, MOST_BOXES = 30_000, 300  # in one image, before and after NMS
NMS_BLOCK = 64  # boxes whose overlaps are worked out at once


@dataclass(frozen=True)
class Detection:
    box: tuple[float, ...]  # x1, y1, x2, y2 in the image's own pixels
    score: float
    index: int
    name: Optional[str]  # None when the package has no class names
    keypoints: tuple[tuple[float, ...], ...] = ()  # each x and y in those pixels, and any score
    extra: tuple[float, ...] = ()  # other fields as the model gave them, such as mask coefficients


@dataclass(frozen=True)
class Boxes:
    """The boxes of one image, best first."""

    corners: Array  # (boxes, 4)
    scores: Array
    classes: Array
    extra: Array  # (boxes, fields)

    def __getitem__(self, rows: Any) -> Boxes:
        return Boxes(self.corners[rows], self.scores[rows], self.classes[rows], self.extra[rows])

    def in_image(self, place: Placement) -> Boxes:
        """Move the boxes to the image's own pixels, and drop any that lie wholly outside it."""
        corners = place.in_image(self.corners.reshape(-1, 2, 2))
        corners = np.minimum(np.maximum(corners, 0), place.image).reshape(-1, 4)
        return replace(self, corners=corners)[areas(corners) > 0]


@dataclass(frozen=True)
class Candidates:
    """One image's rows in a detector's outputs, read as its head says."""

    head: Head
    outputs: Mapping[str, Array]
    size: tuple[int, int]  # the input's width and height
    image: int = 0
    batch: int = 1

    def __getitem__(self, part: Columns) -> Array:
        """Return some columns, as a view of the shape (rows, columns)."""
        output, first = self.outputs[part.output], self.head.columns_first
        table = output.reshape(self.batch, *((part.width, -1) if first else (-1, part.width)))
        rows: Array = table[self.image].T if first else table[self.image]
        return rows[:, part.start : part.stop]

    def class_scores(self, rows: Any = slice(None)) -> Array:
        """Return the chance of each class, (rows, classes), if there is an object at all."""
        scores = self[self.head.scores][rows]
        if self.head.activation == "sigmoid":
            return np.asarray(0.5 + 0.5 * np.tanh(0.5 * scores))
        if self.head.activation == "softmax":
            odds = np.exp(scores - scores.max(1, keepdims=True))
            return np.asarray((odds / odds.sum(1, keepdims=True))[:, :-1])
        return np.asarray(scores)

    def scores(self, rows: Any) -> Array:
        scores, objectness = self.class_scores(rows), self.head.objectness
        return scores * self[objectness][rows] if objectness else scores

    def over(self, threshold: float) -> Array:
        """Return the rows in which some class might score over `threshold`."""
        objectness = self.head.objectness
        bounds = self[objectness][:, 0] if objectness else self.class_scores().max(1)
        if np.isnan(bounds).any():
            raise InferenceError("The model's scores are not numbers; check the input's range.")
        return np.flatnonzero(bounds > threshold)

    def corners(self, rows: Any) -> Array:
        """Return x1, y1, x2 and y2 in the input's pixels, as (rows, 4)."""
        boxes = self[self.head.boxes][rows].astype(np.float32)
        if self.head.strides:
            cells = grid_cells(self.size, self.head.strides)[rows]
            boxes = np.hstack([boxes[:, :2] + cells[:, :2], np.exp(boxes[:, 2:].clip(max=20))])
            boxes *= cells[:, 2:]
        if self.head.normalised:
            boxes *= (*self.size, *self.size)
        if self.head.corners:
            return np.asarray(boxes)
        centres, halves = boxes[:, :2], boxes[:, 2:] / 2
        return np.concatenate([centres - halves, centres + halves], 1)

    def boxes(
        self,
        threshold: float = THRESHOLD,
        overlap: Optional[float] = None,
        every_class: bool = False,
    ) -> Boxes:
        """Return a box for each row's best class, or for `every_class` over the threshold.

        NMS is at `overlap`, or else at the head's own.
        """
        head, rows = self.head, self.over(threshold)
        scores = self.scores(rows)
        if every_class:
            places, classes = np.nonzero(scores > threshold)
        else:
            places = np.flatnonzero(scores.max(1) > threshold)
            classes = scores.argmax(1)[places]
        best = scores[places, classes]
        order = np.argsort(-best, kind="stable")[:MOST_CANDIDATES]
        rows = rows[places[order]]
        classes = self[head.labels][rows, 0].astype(np.intp) if head.labels else classes[order]
        extra = self[head.extra][rows] if head.extra else np.empty((len(rows), 0))
        found = Boxes(self.corners(rows), best[order], classes, extra)
        return (
            found[_suppress(found, overlap or head.overlap)] if head.overlap else found[:MOST_BOXES]
        )


def detections(boxes: Boxes, head: Head, place: Placement, names: Sequence[str]) -> list[Detection]:
    """Turn boxes in the input's pixels into what an application gets."""
    boxes, found = boxes.in_image(place), []
    columns = (boxes.corners.tolist(), boxes.scores.tolist(), boxes.classes.tolist(), boxes.extra)
    for box, score, index, extra in zip(*columns):
        name = names[index] if 0 <= index < len(names) else None
        if head.keypoint_values:
            points = extra.reshape(-1, head.keypoint_values)
            points = np.hstack([place.in_image(points[:, :2]), points[:, 2:]]).tolist()
            found.append(Detection(tuple(box), score, index, name, tuple(map(tuple, points))))
        else:
            found.append(Detection(tuple(box), score, index, name, extra=tuple(extra.tolist())))
    return found


@lru_cache(maxsize=8)
def grid_cells(size: tuple[int, int], strides: tuple[int, ...]) -> Array:
    """Return each row's column, line and stride, for grids that are laid end to end."""
    cells = [
        (x, y, stride)
        for stride in strides
        for y in range(size[1] // stride)
        for x in range(size[0] // stride)
    ]
    return np.array(cells, np.float32)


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


def _suppress(boxes: Boxes, overlap: float) -> Array:
    """Choose the boxes that no better one of their class overlaps: non-maximum suppression."""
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
