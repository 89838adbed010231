"""Detectors: a loss on the scores and on the boxes that score, and the figures of boxes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace

import numpy as np

from slimcast_client.vision import (
    MOST_BOXES,
    THRESHOLD,
    Boxes,
    Candidates,
    Placement,
    areas,
    grid_cells,
)
from slimcast_codec.packages.description import Head, Scores
from slimcast_server.fidelity.figures.average_precision import Matches, average_precisions, match
from slimcast_server.fidelity.figures.fidelity import BoxCounts, Fidelity
from slimcast_server.fidelity.figures.intervals import Estimate
from slimcast_server.fidelity.measures.measure import Array, Errors, Measure, Odds
from slimcast_server.fidelity.measures.probabilities import bernoulli_kl, uncertainty
from slimcast_server.fidelity.measures.spread import Spread
from slimcast_server.fidelity.tasks.task import ScoredTask
from slimcast_server.graphs import Tensors
from slimcast_server.samples import Origin, TrueBoxes

DEFAULT_DETECTION = 0.032
BOX_WEIGHT = 10.0  # of a box's squared error, as a share of its size
EXTRA_WEIGHT = 2.0  # of the other fields' mean squared error, as a share of their spread
FAINTEST = 1e-3  # a row in which neither model scores more is left out of the loss
SMALLEST_SIDE = 4.0  # pixels
# As in Ultralytics' validation, mAP is of every class of every row over a low score, after NMS.
SCORED, SCORED_OVERLAP = 0.005, 0.6


@dataclass(frozen=True)
class Reader:
    """Reads the candidates of each image of a batch."""

    head: Head
    size: tuple[int, int]  # the input's width and height
    batch: int

    def __call__(self, outputs: Tensors) -> Iterator[Candidates]:
        return (Candidates(self.head, outputs, self.size, i, self.batch) for i in range(self.batch))

    @property
    def outputs(self) -> list[str]:
        return list(dict.fromkeys(part.output for part in self.head.parts))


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


def detection(read: Reader, originals: Sequence[Tensors]) -> Measure:
    """Make the loss: the scores' KL, and the errors of the other fields wherever scores are high.

    It is a share of the scores' sum in a typical image, which is about its count of objects.
    """
    head = read.head
    sums, extras = [], [np.zeros((0, head.extra.count if head.extra else 0))]
    for candidates in (each for outputs in originals for each in read(outputs)):
        sums.append(candidates.scores(rows := candidates.over(FAINTEST)).sum(dtype=float))
        extras += [candidates[head.extra][rows]] if head.extra else []
    total = max(float(np.mean(sums)), FAINTEST) * read.batch
    spreads = Spread.of([np.concatenate(extras)], 1).variances
    usual_size = originals[0][head.boxes.output].size

    def errors(original: Tensors, other: Tensors) -> Errors:
        if not all(np.isfinite(other[name]).all() for name in read.outputs):
            return np.array([np.inf])
        pairs = zip(read(original), read(other), strict=True)
        return np.array([sum(_loss(*pair, spreads) for pair in pairs) / total])

    def weights(original: Tensors) -> Tensors:
        """Take several of the model's batches at once, too."""
        found = {name: np.zeros(original[name].shape, np.float32) for name in read.outputs}
        batches = found[head.boxes.output].size / usual_size
        each = replace(read, batch=round(read.batch * batches))
        for candidates, out in zip(each(original), each(found), strict=True):
            _fill_weights(candidates, out, spreads)
        return {name: weight / (total * batches) for name, weight in found.items()}

    return Measure("detection", errors, read.outputs, DEFAULT_DETECTION, 1, weights, _odds(head))


def _odds(head: Head) -> dict[str, list[Odds]]:
    found: dict[str, list[Odds]] = {}
    axis, later_axes = (-2, [slice(None)]) if head.columns_first else (-1, [])
    for part in filter(None, (head.objectness, head.scores)):
        where = (..., slice(part.start, part.stop), *later_axes)
        holds: Scores = "probabilities" if head.activation == "none" else "logits"
        odds = Odds(holds, axis if head.activation == "softmax" else None, where)
        found.setdefault(part.output, []).append(odds)
    return found


def _loss(original: Candidates, other: Candidates, spreads: Array) -> float:
    head, rows = original.head, np.union1d(original.over(FAINTEST), other.over(FAINTEST))
    scores, (boxes, sides) = original.scores(rows), _centres_and_sides(original, rows)
    missed = BOX_WEIGHT * np.square((_centres_and_sides(other, rows)[0] - boxes) / sides).sum(1)
    if head.extra:
        squares = np.square(other[head.extra][rows] - original[head.extra][rows], dtype=float)
        missed += (squares * _extra_weights(head, sides, spreads)).sum(1)
    return float(bernoulli_kl(scores, other.scores(rows)).sum() + scores.max(1) @ missed)


def _fill_weights(original: Candidates, out: Candidates, spreads: Array) -> None:
    """Write how much the loss grows with each output value's squared error."""
    head, rows = original.head, slice(None)
    scores, probabilities = original.scores(rows), original.class_scores()
    by_score = 1 / (2 * uncertainty(scores))
    if head.objectness:
        out[head.objectness][:] = (by_score * np.square(probabilities)).sum(1, keepdims=True)
        by_score *= np.square(original[head.objectness])
    if head.activation == "softmax":
        scores_and_rest = np.hstack([scores, 1 - scores.sum(1, keepdims=True)])
        by_score = uncertainty(scores_and_rest) / 2
    out[head.scores][:] = uncertainty(scores) / 2 if head.activation == "sigmoid" else by_score
    best, (_, sides) = scores.max(1, keepdims=True), _centres_and_sides(original, rows)
    pixels: Array = np.array(2 * original.size if head.normalised else 1.0)  # in a stored unit
    if head.strides:
        pixels = np.hstack([grid_cells(original.size, head.strides)[:, [2, 2]], sides[:, 2:]])
    out[head.boxes][:] = BOX_WEIGHT * best * np.square(pixels / sides)
    if head.extra:
        out[head.extra][:] = best * _extra_weights(head, sides, spreads)


def _centres_and_sides(candidates: Candidates, rows: Array | slice) -> tuple[Array, Array]:
    """Return boxes as centres and sizes, (rows, 4), and the side that each number lies along."""
    corners = candidates.corners(rows).astype(float)
    sizes = corners[:, 2:] - corners[:, :2]
    return np.hstack([corners[:, :2] + sizes / 2, sizes]), np.tile(sizes.clip(SMALLEST_SIDE), 2)


def _extra_weights(head: Head, sides: Array, spreads: Array) -> Array:
    """A keypoint's place counts against its box's size, as the box's own corners do."""
    assert head.extra is not None
    weights = np.tile(EXTRA_WEIGHT / spreads, (len(sides), head.extra.count // len(spreads)))
    for axis in range(2 if head.keypoint_values else 0):
        weights[:, axis :: head.keypoint_values] = 4 * BOX_WEIGHT / np.square(sides[:, [axis]])
    return weights / head.extra.count
