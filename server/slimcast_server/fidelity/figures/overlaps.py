"""How much found objects overlap true ones: by boxes, masks, keypoints or rotated boxes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slimcast_client.vision import (
    THRESHOLD,
    Boxes,
    Candidates,
    Placement,
    areas,
    instance_masks,
    intersections,
    overlaps,
    quad_overlaps,
)
from slimcast_server.fidelity.measures.keypoints import BOX_SHARE, falloffs
from slimcast_server.fidelity.measures.measure import Array
from slimcast_server.samples import Pose, Region, ShapeKind, Shapes, TrueBoxes

LEAST_OVERLAP = 0.5  # less is no match, so it need not be worked out
MASK_SIDE = 1280  # a longer image's masks are compared at this length, to bound the time
VISIBLE = 0.5  # a keypoint that scores more is shown
CLEAR_CHANGE = 0.25  # in a keypoint's score; with less, crossing `VISIBLE` is chance


@dataclass(frozen=True)
class Overlaps:
    """With a crowd, the overlap is the share of what was found that lies in it."""

    values: Array  # (found, true)
    ignored: Array  # (true,): it is neither right nor wrong to find these

    @staticmethod
    def of_boxes(found: Boxes, truth: TrueBoxes) -> Overlaps:
        own = areas(found.corners).clip(1e-9)[:, None]
        inside = intersections(found.corners, truth.corners) / own
        values = np.where(truth.crowds, inside, overlaps(found.corners, truth.corners))
        return Overlaps(values, truth.crowds)


@dataclass(frozen=True)
class Found:
    """One model's objects in one image."""

    boxes: Boxes  # in the image's own pixels
    candidates: Candidates
    place: Placement

    @property
    def mask_size(self) -> tuple[int, int]:
        zoom = min(1, MASK_SIDE / max(self.place.image))
        width, height = (max(1, round(side * zoom)) for side in self.place.image)
        return width, height

    def regions(self, rows: Array) -> list[Region]:
        maps, seen = self.candidates.prototypes(), self.candidates.size
        masks = instance_masks(self.boxes[rows], maps, seen, self.place, self.mask_size)
        return [Region(each.window[1].start, each.window[0].start, each.patch()) for each in masks]

    def as_truth(self) -> TrueBoxes:
        """Return the objects that a user is shown, as if they were labels."""
        shown = self.boxes[rows := self.boxes.scores > THRESHOLD]
        given: dict[ShapeKind, Sequence[Any]] = {}
        if self.candidates.head.prototypes:
            given["mask"] = self.regions(rows)
        if shown.keypoints is not None:
            given["keypoint"] = [_as_pose(each) for each in shown.keypoints]
        if shown.quads is not None:
            given["rotated"] = list(shown.quads)
        count = len(shown.scores)
        shapes: list[Shapes] = [{kind: given[kind][i] for kind in given} for i in range(count)]
        return TrueBoxes(shown.corners, shown.classes, np.zeros(count, bool), shapes, list(given))

    def overlaps(self, truth: TrueBoxes, kind: ShapeKind | None = None) -> Overlaps:
        """Compare the shapes of one kind, or else the boxes.

        An object that was labelled with no such shape is ignored, and is found by its box.
        """
        by_box = Overlaps.of_boxes(self.boxes, truth)
        if kind is None:
            return by_box
        values, ignored = by_box.values, np.ones(len(truth.classes), bool)
        shaped = [index for index, shapes in enumerate(truth.shapes) if kind in shapes]
        if shaped:
            found = _BY_KIND[kind](self, truth[np.array(shaped)])
            values[:, shaped], ignored[shaped] = found.values, found.ignored
        return Overlaps(values, ignored)


def _of_masks(found: Found, truth: TrueBoxes) -> Overlaps:
    boxes, size = found.boxes, found.mask_size
    masks: list[Any] = [shapes["mask"] for shapes in truth.shapes]
    true = [each if isinstance(each, Region) else each.region(size) for each in masks]
    true_areas = np.array([each.area for each in true])
    # A mask lies in its box, so few of the boxes could match, and only their masks are made.
    reach = boxes.corners * np.tile(np.divide(size, found.place.image), 2) + (-1, -1, 1, 1)
    most = intersections(reach, np.array([each.corners for each in true]))
    near = np.where(truth.crowds, most > 0, most >= LEAST_OVERLAP * true_areas)
    near &= boxes.classes[:, None] == truth.classes
    values, rows = np.zeros(near.shape), np.flatnonzero(near.any(1))
    by_box = overlaps(boxes.corners, truth.corners)  # which decides between two empty masks
    for row, region in zip(rows, found.regions(rows), strict=True):
        for column in np.flatnonzero(near[row]):
            shared = region.shared(true[column])
            whole = region.area + (0 if truth.crowds[column] else true_areas[column] - shared)
            if whole:
                values[row, column] = shared / whole
            elif not true_areas[column]:
                values[row, column] = by_box[row, column]
    return Overlaps(values, truth.crowds)


def _of_keypoints(found: Found, truth: TrueBoxes) -> Overlaps:
    poses: list[Any] = [shapes["keypoint"] for shapes in truth.shapes]
    assert found.boxes.keypoints is not None
    pairs = zip(poses, truth.corners, strict=True)
    values = [_similarities(found.boxes.keypoints, pose, box) for pose, box in pairs]
    blank = np.array([not pose.labelled.any() for pose in poses])
    return Overlaps(np.transpose(values), truth.crowds | blank)


def _similarities(keypoints: Array, pose: Pose, box: Array) -> Array:
    """Return COCO's object keypoint similarity of each of the found poses to a true one."""
    points, sides, counted = keypoints[..., :2], box[2:] - box[:2], pose.labelled
    offsets = points - pose.points
    if not counted.any():  # anything within a box's length of the box will then do
        offsets, counted = points - points.clip(box[:2] - sides, box[2:] + sides), ~counted
    area = max(pose.area or BOX_SHARE * sides.prod(), 1e-9)
    near = np.exp(-np.square(offsets).sum(2) * falloffs(len(counted)) / area)
    if pose.scores is not None:  # a point that is newly shown or hidden is missed
        scores = keypoints[..., 2]
        turned = (scores > VISIBLE) != (pose.scores > VISIBLE)
        turned &= np.abs(scores - pose.scores) > CLEAR_CHANGE
        near, counted = np.where(turned, 0, near), counted | turned
    return np.asarray(np.where(counted, near, 0).sum(1) / counted.sum(-1))


def _as_pose(keypoints: Array) -> Pose:
    """Take the points that are shown as labelled or, if none is, all of them."""
    scores = keypoints[:, 2] if keypoints.shape[1] > 2 else None
    shown = np.zeros(len(keypoints), bool) if scores is None else scores > VISIBLE
    return Pose(keypoints[:, :2], shown if shown.any() else ~shown, scores=scores)


def _of_quads(found: Found, truth: TrueBoxes) -> Overlaps:
    assert found.boxes.quads is not None
    true = np.array([shapes["rotated"] for shapes in truth.shapes])
    values = quad_overlaps(found.boxes.quads, true, found.boxes.classes[:, None] == truth.classes)
    by_box = Overlaps.of_boxes(found.boxes, truth)
    return Overlaps(np.where(truth.crowds, by_box.values, values), truth.crowds)


_BY_KIND: dict[ShapeKind, Callable[[Found, TrueBoxes], Overlaps]] = {
    "mask": _of_masks,
    "keypoint": _of_keypoints,
    "rotated": _of_quads,
}
