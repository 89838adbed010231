"""From a detector's outputs to its boxes. The server judges detectors with this code too."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Mapping, Optional

import numpy as np

from slimcast_client.runtimes.errors import InferenceError
from slimcast_client.vision.boxes import MOST_BOXES, THRESHOLD, Array, Boxes, suppress
from slimcast_client.vision.rotated import quads_of, upright_around
from slimcast_codec.packages.description import Columns, Head

MOST_CANDIDATES = 30_000  # in one image, before NMS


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
        output, first = self.outputs[part.output], self.head.has_columns_first(part)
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
        """Return x1, y1, x2 and y2 in the input's pixels, as (rows, 4), before any turn."""
        boxes = self[self.head.boxes][rows].astype(np.float32)
        if self.head.y_first:
            boxes = boxes[:, [1, 0, 3, 2]]
        if self.head.strides:
            cells = grid_cells(self.size, self.head.strides)[rows]
            boxes = np.hstack([boxes[:, :2] + cells[:, :2], np.exp(boxes[:, 2:].clip(max=20))])
            boxes *= cells[:, 2:]
        if self.head.normalised:
            boxes *= (*self.size, *self.size)
        if self.head.corners:
            return np.asarray(boxes)
        if self.head.top_left:
            return np.concatenate([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], 1)
        centres, halves = boxes[:, :2], boxes[:, 2:] / 2
        return np.concatenate([centres - halves, centres + halves], 1)

    def keypoints(self, rows: Any) -> Array:
        """Return x and y in the input's pixels, and any score, as (rows, keypoints, 2 or 3)."""
        extra, values = self.head.extra, self.head.keypoint_values
        assert extra is not None
        points: Array = self[extra][rows].astype(np.float32)
        points = points.reshape(-1, extra.count // values, values)
        if self.head.normalised_keypoints:
            points[..., :2] *= self.size
        return points

    def prototypes(self) -> Array:
        """Return the maps that a box's coefficients mix into its mask, as (maps, height, width)."""
        assert self.head.prototypes is not None
        output = self.outputs[self.head.prototypes]
        maps: Array = output.reshape(self.batch, *output.shape[-3:])[self.image]
        return maps if self.head.prototype_layout == "nchw" else maps.transpose(2, 0, 1)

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
        classes = classes[order]
        if head.labels:
            classes = self[head.labels][rows, 0].astype(np.intp) - head.first_class
        corners, quads = self.corners(rows), None
        if head.angle:
            quads = quads_of(corners, self[head.angle][rows, 0].astype(np.float32))
            corners = upright_around(quads)
        found = Boxes(corners, best[order], classes, np.empty((len(rows), 0)), quads)
        kept = suppress(found, overlap or head.overlap) if head.overlap else slice(MOST_BOXES)
        found, rows = found[kept], rows[kept]
        if head.keypoint_values:
            return replace(found, keypoints=self.keypoints(rows))
        return replace(found, extra=self[head.extra][rows]) if head.extra else found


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
