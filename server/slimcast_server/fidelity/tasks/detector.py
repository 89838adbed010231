"""Detectors: the figures of their boxes, and of any masks, keypoints or rotated boxes."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace

import numpy as np

from slimcast_client.vision import MOST_BOXES, THRESHOLD, Candidates, Placement, areas
from slimcast_server.fidelity.figures.average_precision import (
    MOST_OF_A_CLASS,
    MOST_POSES,
    Matches,
    average_precisions,
    match,
)
from slimcast_server.fidelity.figures.fidelity import BoxCounts, Fidelity, Score, ShapeFigures
from slimcast_server.fidelity.figures.intervals import Estimate
from slimcast_server.fidelity.figures.overlaps import Found
from slimcast_server.fidelity.measures.detection import Reader
from slimcast_server.fidelity.measures.measure import Array
from slimcast_server.fidelity.tasks.task import USELESS, ScoredTask
from slimcast_server.graphs import Tensors
from slimcast_server.samples import Origin, ShapeKind, TrueBoxes, shape_kinds

log = logging.getLogger(__name__)

# As in Ultralytics' validation, mAP is of every class of every row over a low score, after NMS.
SCORED, SCORED_OVERLAP = 0.005, 0.6
CHANGED = {"mask": "another mask", "keypoint": "another pose", "rotated": "another angle"}


@dataclass(frozen=True)
class _Compared:
    """One image's objects, matched by their boxes or by one kind of shape."""

    agreed: Matches  # the other model's, against the original's
    labelled: tuple[Matches, Matches] | None  # each model's, against the labels
    shapes: Mapping[ShapeKind, _Compared]  # beside those by boxes

    @property
    def counts(self) -> BoxCounts:
        shown = self.agreed.right[0, self.agreed.scores > THRESHOLD]
        kept = int(shown.sum())
        return BoxCounts(kept, len(self.agreed.wanted) - kept, len(shown) - kept)


@dataclass(frozen=True)
class Detector(ScoredTask):
    figure, suspects = "mAP50-95", "--preprocess and --head"
    read: Reader

    @property
    def reads(self) -> Sequence[str]:
        return [*self.read.outputs, *self.measure.reads]

    def compare(
        self, before: Tensors, after: Tensors, origins: Sequence[Origin]
    ) -> list[_Compared]:
        compared = []
        for origin, *both in zip(origins, self.read(before), self.read(after), strict=True):
            was, now = (self.found(each, origin) for each in both)
            sides = was, now, was.as_truth(), self.truth.get(origin.name)
            shapes = {kind: _compared(*sides, kind) for kind in shape_kinds(self.read.head)}
            compared.append(replace(_compared(*sides, None), shapes=shapes))
        return compared

    def found(self, candidates: Candidates, origin: Origin) -> Found:
        boxes = candidates.boxes(SCORED, SCORED_OVERLAP, every_class=bool(self.read.head.overlap))
        place = Placement(0, 0, *candidates.size, candidates.size)
        if self.how and origin.size:
            boxes = boxes.in_image(place := Placement.of(origin.size, self.how))
        return Found(boxes[areas(boxes.corners) > 0], candidates, place)

    def in_words(self, compared: _Compared) -> tuple[str, str]:
        kept, lost, added = astuple(compared.counts)
        after = f"{kept} kept, {lost} lost, {added} added"
        for kind, each in compared.shapes.items():
            if (changed := kept - each.counts.kept) > 0:
                after += f", {changed} with {CHANGED[kind]}"
        return f"{kept + lost} boxes", after

    def by_class(self, tallies: Sequence[Matches], draws: Array) -> tuple[Array, Array]:
        return average_precisions(tallies, draws)

    def figures(self, compared: Sequence[_Compared], name: str) -> tuple[Estimate, Score | None]:
        agreement, score = super().figures(compared, name)
        counts = _total(compared)
        if counts.added and not counts.kept + counts.lost:  # the original finds nothing at all
            return Estimate(0.0, 0.0, 0.0), score
        return agreement, score

    def summarise(self, fidelity: Fidelity, compared: Sequence[_Compared]) -> Fidelity:
        shapes = tuple(
            self._shape_figures(kind, [each.shapes[kind] for each in compared])
            for kind in shape_kinds(self.read.head)
        )
        return replace(super().summarise(fidelity, compared), boxes=_total(compared), shapes=shapes)

    def counts(self, outputs: Tensors) -> list[int]:
        """Count the objects that are found in each image of a batch."""
        return [len(each.boxes().scores) for each in self.read(outputs)]

    def _shape_figures(self, kind: ShapeKind, compared: Sequence[_Compared]) -> ShapeFigures:
        agreement, score = self.figures(compared, f"{kind} {self.figure}")
        if score and score.original.value < USELESS:  # so no loss could show in it
            log.warning(
                "The original model scores a %s of %.1f on the labels, so the %s agreement is "
                "used instead; check that the labels are of the kind that it was trained on.",
                *(score.name, 100 * score.original.value, kind),
            )
            score = None
        return ShapeFigures(kind, agreement, score)


def _compared(
    was: Found, now: Found, original: TrueBoxes, truth: TrueBoxes | None, kind: ShapeKind | None
) -> _Compared:
    def matched(found: Found, true: TrueBoxes, most: int) -> Matches:
        return match(found.boxes, true, found.overlaps(true, kind), most)

    labelled = None
    if truth and (kind is None or kind in truth.kinds):
        most = MOST_POSES if kind == "keypoint" else MOST_OF_A_CLASS
        labelled = matched(was, truth, most), matched(now, truth, most)
    return _Compared(matched(now, original, MOST_BOXES), labelled, {})


def _total(compared: Sequence[_Compared]) -> BoxCounts:
    return BoxCounts(*np.sum([astuple(each.counts) for each in compared], 0).tolist())
