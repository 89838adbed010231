"""Detectors: the figures of what they find."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

import numpy as np

from slimcast_client.vision import (
    MOST_BOXES,
    THRESHOLD,
    Boxes,
    Candidates,
    Placement,
    areas,
)
from slimcast_server.fidelity.figures.average_precision import Matches, average_precisions, match
from slimcast_server.fidelity.figures.fidelity import BoxCounts, Fidelity
from slimcast_server.fidelity.figures.intervals import Estimate
from slimcast_server.fidelity.measures.detection import Reader
from slimcast_server.fidelity.measures.measure import Array
from slimcast_server.fidelity.tasks.task import ScoredTask
from slimcast_server.graphs import Tensors
from slimcast_server.samples import Origin, TrueBoxes

# As in Ultralytics' validation, mAP is of every class of every row over a low score, after NMS.
SCORED, SCORED_OVERLAP = 0.005, 0.6


@dataclass(frozen=True)
class _BoxesCompared:
    counts: BoxCounts
    agreed: Matches  # the other model's boxes, against the original's
    labelled: tuple[Matches, Matches] | None  # each model's, against the labels


@dataclass(frozen=True)
class Detector(ScoredTask):
    figure, suspects = "mAP50-95", "--preprocess and --head"
    read: Reader

    @property
    def reads(self) -> Sequence[str]:
        return [*self.read.outputs, *self.measure.reads]

    def compare(
        self, before: Tensors, after: Tensors, origins: Sequence[Origin]
    ) -> list[_BoxesCompared]:
        compared = []
        for origin, *both in zip(origins, self.read(before), self.read(after), strict=True):
            was, now = (self.boxes(each, origin) for each in both)
            shown = was[was.scores > THRESHOLD]
            original = TrueBoxes(shown.corners, shown.classes, np.zeros(len(shown.scores), bool))
            agreed, truth = match(now, original, MOST_BOXES), self.truth.get(origin.name)
            found = agreed.right[0, agreed.scores > THRESHOLD]
            kept = int(found.sum())
            counts = BoxCounts(kept, len(shown.scores) - kept, len(found) - kept)
            labelled = (match(was, truth), match(now, truth)) if truth else None
            compared.append(_BoxesCompared(counts, agreed, labelled))
        return compared

    def boxes(self, candidates: Candidates, origin: Origin) -> Boxes:
        boxes = candidates.boxes(SCORED, SCORED_OVERLAP, every_class=bool(self.read.head.overlap))
        if self.how and origin.size:
            boxes = boxes.in_image(Placement.of(origin.size, self.how))
        return boxes[areas(boxes.corners) > 0]

    def in_words(self, compared: _BoxesCompared) -> tuple[str, str]:
        kept, lost, added = astuple(compared.counts)
        return f"{kept + lost} boxes", f"{kept} kept, {lost} lost, {added} added"

    def by_class(self, tallies: Sequence[Matches], draws: Array) -> tuple[Array, Array]:
        return average_precisions(tallies, draws)

    def summarise(self, fidelity: Fidelity, compared: Sequence[_BoxesCompared]) -> Fidelity:
        counts = BoxCounts(*np.sum([astuple(each.counts) for each in compared], 0).tolist())
        fidelity = replace(super().summarise(fidelity, compared), boxes=counts)
        if counts.added and not counts.kept + counts.lost:  # the original finds nothing at all
            return replace(fidelity, agreement=Estimate(0.0, 0.0, 0.0))
        return fidelity

    def counts(self, outputs: Tensors) -> list[int]:
        """Count the objects that are found in each image of a batch."""
        return [len(each.boxes().scores) for each in self.read(outputs)]
