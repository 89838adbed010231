"""Testing a reading on real samples: its boxes must make sense, and move when the pixels do."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from slimcast_client.vision import THRESHOLD, Boxes, Candidates
from slimcast_codec.packages.description import Head
from slimcast_server.fidelity.measures.measure import Array
from slimcast_server.fidelity.recognising.heads.evidence import ENOUGH, FEWEST, Evidence
from slimcast_server.fidelity.recognising.heads.readings import (
    ends_with_no_object,
    needs_nms,
    values_of,
)
from slimcast_server.fidelity.recognising.shifting import step_along
from slimcast_server.graphs import SELECTING

NO_BOX = "finds no box in any sample"
# Of the shift. The nearest misreading, of corners as a centre and a size, is off by a half.
TOLERANCE = 0.3
PASS = 0.4  # the share of moves that must be right along each axis; a misreading gets a few by luck
FADED = 0.5  # a shifted object is looked for down to this share of the threshold
# An objectness is the only score that is trained on the background, where the classes stay high.
BACKGROUND_CLASSES, FAR_LOWER = 0.05, 0.1


@dataclass(frozen=True)
class Proof:
    """How many boxes were followed along x and along y, and how many moved as they should."""

    followed: tuple[int, ...] = (0, 0)
    moved: tuple[int, ...] = (0, 0)

    @property
    def share(self) -> float:
        return sum(self.moved) / max(sum(self.followed), 1)

    @property
    def passed(self) -> bool:
        return self.share >= PASS and not self.failed

    @property
    def failed(self) -> bool:
        """A reading may neither pass nor fail, if few objects have room to move."""
        pairs = zip(self.followed, self.moved, strict=True)
        return any(followed >= FEWEST and moved < PASS * followed for followed, moved in pairs)

    def __str__(self) -> str:
        return f"{sum(self.moved)} of {sum(self.followed)} boxes moved with the pixels"


def nonsense(evidence: Evidence, head: Head, counted: bool = False) -> str | None:
    """Say what is wrong with the boxes that this head gives, if anything.

    If the classes were `counted` by whoever chose the head, none of them can be an objectness.
    """
    images = evidence.images(head)
    shown = [
        np.mean(c.scores(slice(None)).max(1) > THRESHOLD) for c in images if len(c[head.boxes])
    ]
    if not any(shown):
        return NO_BOX
    if head.overlap and np.mean(shown) > 0.5:
        return "finds objects nearly everywhere"
    if head.activation == "sigmoid" and ends_with_no_object(values_of(evidence, head, head.scores)):
        return "takes a softmax's last score, which is for no object, for a class"
    if not evidence.described.kept_classes:  # or an objectness also marks objects of no class
        if head.objectness and not _has_objectness(evidence, head):
            return "takes its first class for an objectness"
        if not counted and (other := _with_objectness(head)) and _has_objectness(evidence, other):
            return "takes an objectness for its first class"
    corners = np.concatenate([each.boxes().corners for each in images])
    centres, sides = (corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]
    if ((centres >= 0) & (centres <= evidence.size) & (sides >= 1)).all(1).mean() < 0.5:
        return "puts most boxes outside the image"
    selects = SELECTING.intersection(evidence.ending) - {"ArgMax"}  # which only picks a class
    if not (head.overlap or selects) and needs_nms(evidence, head):
        return "gives each object several boxes, as if an NMS were missing"
    return None


def _with_objectness(head: Head) -> Head | None:
    """Read a dense head's first class as an objectness."""
    scores = head.scores
    beside_box = (scores.output, scores.start) == (head.boxes.output, head.boxes.stop)
    if head.objectness or not (beside_box and head.overlap and scores.count > 1):
        return None
    first, others = replace(scores, stop=scores.start + 1), replace(scores, start=scores.start + 1)
    return replace(head, objectness=first, scores=others)


def _has_objectness(evidence: Evidence, head: Head) -> bool:
    """No shift shows this. Classes score wherever an objectness does, and on the background too."""
    assert head.objectness
    first, classes = (values_of(evidence, head, part) for part in (head.objectness, head.scores))
    if np.median(classes.sum(1)) < BACKGROUND_CLASSES:
        return False
    images = evidence.images(head)
    classed = np.concatenate([c.class_scores(c.over(THRESHOLD)).max(1) > THRESHOLD for c in images])
    if len(classed) >= FEWEST:
        return bool(classed.mean() >= 0.5)
    return bool(np.median(first) < FAR_LOWER * np.median(classes.max(1)))


def prove(evidence: Evidence, head: Head) -> Proof:
    """Shift the samples with the clearest objects along each axis, and follow their best boxes."""
    unsuppressed = evidence.reader(replace(head, overlap=None))
    results: tuple[list[bool], ...] = [], []
    for batch, before in evidence.clearest(head):
        for axis in (axis for axis in (0, 1) if len(results[axis]) < ENOUGH):
            forward = np.eye(2, dtype=int)[axis] * step_along(evidence.size[axis])
            ways = [
                (s, [_with_room(b, s, evidence.size) for b in before]) for s in (forward, -forward)
            ]
            shift, movable = max(ways, key=lambda way: sum(len(boxes.scores) for boxes in way[1]))
            if any(len(boxes.scores) for boxes in movable):
                after = unsuppressed(evidence.shifted(batch, tuple(shift.tolist())))
                for boxes, candidates in zip(movable, after, strict=True):
                    results[axis].extend(_follow(boxes, candidates, shift))
    return Proof(tuple(map(len, results)), tuple(map(sum, results)))


def _with_room(boxes: Boxes, shift: Array, size: tuple[int, int]) -> Boxes:
    """Keep the boxes that the shift does not push over an edge by more than they may be off."""
    axis, slack = int(shift[1] != 0), TOLERANCE * np.abs(shift).max() / 2
    if shift[axis] > 0:
        return boxes[boxes.corners[:, 2 + axis] + shift[axis] <= size[axis] + slack]
    return boxes[boxes.corners[:, axis] + shift[axis] >= -slack]


def _follow(before: Boxes, candidates: Candidates, shift: Array) -> Iterator[bool]:
    """Say of each object whether it is where it should be. One that has vanished shows nothing."""
    after = candidates.boxes(FADED * THRESHOLD, every_class=True)
    points, tolerance = (_points(before) + shift, _points(after)), TOLERANCE * np.abs(shift).max()
    for wanted, label, score in zip(points[0], before.classes, before.scores, strict=True):
        if (alike := (after.classes == label) & (after.scores > FADED * score)).any():
            errors = np.abs(points[1][alike] - wanted).max(2)  # (boxes, points)
            missed = errors[:, :2].max(1)
            if errors.shape[1] > 2:  # a keypoint that is hidden may be anywhere
                missed = np.maximum(missed, np.median(errors[:, 2:], 1))
            yield bool(missed.min() <= tolerance)


def _points(boxes: Boxes) -> Array:
    """Return each box's two corners and then its keypoints, as (boxes, points, 2)."""
    corners = boxes.corners.reshape(-1, 2, 2)
    return corners if boxes.keypoints is None else np.hstack([corners, boxes.keypoints[..., :2]])
