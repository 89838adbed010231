"""A detector's loss: on the scores, and on the boxes that score."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from slimcast_client.vision import THRESHOLD, Candidates, grid_cells
from slimcast_codec.packages.description import Head, Scores
from slimcast_server.fidelity.measures.instances import ExtraLoss, extra_losses
from slimcast_server.fidelity.measures.measure import Array, Errors, Measure, Odds
from slimcast_server.fidelity.measures.probabilities import bernoulli_kl, clipped, uncertainty
from slimcast_server.graphs import Tensors

DEFAULT_DETECTION = 0.032
# For a set under a softmax, as in the first DETR. Its sure boxes are steady but its other queries
# are not: one grey level of noise in the pixels drifts DETR-ResNet-50 by twice the usual budget.
DEFAULT_SOFTMAX_SET = 0.12
BOX_WEIGHT = 10.0  # of a box's squared error, as a share of its size
LOST_BOX = 1.0  # a set's box that has moved so far is lost, and going further costs no more
MOST_MATCHED = 300  # rows of a set, since the time to match them grows as their cube
FAINTEST = 1e-3  # a row in which neither model scores more is left out of the loss
SMALLEST_SIDE = 4.0  # pixels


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
        tables = [part.output for part in self.head.parts]
        return list(dict.fromkeys(filter(None, [*tables, self.head.prototypes])))


def detection(read: Reader, originals: Sequence[Tensors]) -> Measure:
    """Make the loss: the scores' KL, and the errors of the other fields wherever scores are high.

    It is a share of the scores' sum in a typical image, which is about its count of objects.
    """
    head = read.head
    images = [each for outputs in originals for each in read(outputs)]
    sums = [each.scores(each.over(FAINTEST)).sum(dtype=float) for each in images]
    total = max(float(np.mean(sums)), FAINTEST) * read.batch
    extras = extra_losses(head, ((each, each.over(FAINTEST)) for each in images))
    usual = originals[0][head.boxes.output]

    def errors(original: Tensors, other: Tensors) -> Errors:
        if not all(np.isfinite(other[name]).all() for name in read.outputs):
            return np.array([np.inf])
        pairs = zip(read(original), read(other), strict=True)
        return np.array([sum(_loss(*pair, extras) for pair in pairs) / total])

    def weights(original: Tensors) -> Tensors:
        """Take several of the model's batches at once, too."""
        found = {name: np.zeros(original[name].shape, np.float32) for name in read.outputs}
        unbatched = head.labels and usual.ndim < 3  # finished rows, as many as were found
        batches = 1 if unbatched else len(found[head.boxes.output]) / len(usual)
        each = replace(read, batch=round(read.batch * batches))
        for candidates, out in zip(each(original), each(found), strict=True):
            _fill_weights(candidates, out, extras)
        return {name: weight / (total * batches) for name, weight in found.items()}

    is_set, odds = not head.overlap, _odds(head)
    budget = DEFAULT_SOFTMAX_SET if is_set and head.activation == "softmax" else DEFAULT_DETECTION
    return Measure("detection", errors, read.outputs, budget, 1, weights, odds, unsteady=is_set)


def _odds(head: Head) -> dict[str, list[Odds]]:
    found: dict[str, list[Odds]] = {}
    axis, later_axes = (-2, [slice(None)]) if head.columns_first else (-1, [])
    for part in filter(None, (head.objectness, head.scores)):
        where = (..., slice(part.start, part.stop), *later_axes)
        holds: Scores = "probabilities" if head.activation == "none" else "logits"
        odds = Odds(holds, axis if head.activation == "softmax" else None, where)
        found.setdefault(part.output, []).append(odds)
    return found


def _loss(original: Candidates, other: Candidates, extras: Sequence[ExtraLoss]) -> float:
    rows = np.union1d(original.over(FAINTEST), other.over(FAINTEST))
    its_rows = rows if original.head.overlap else _partners(original, other, rows)
    scores, (boxes, sides) = original.scores(rows), _centres_and_sides(original, rows)
    missed = _moves(original.head, boxes, _centres_and_sides(other, its_rows)[0], sides)
    for extra in extras:
        missed += extra.missed(original, rows, other, its_rows, sides)
    by_scores = bernoulli_kl(scores, other.scores(its_rows)).sum()
    return float(by_scores + _importances(original.head, scores)[:, 0] @ missed)


def _importances(head: Head, scores: Array) -> Array:
    """Return how much each row's box counts, (rows, 1).

    Before NMS, faint rows lie on objects too. A set's lie on nothing, and any noise moves them.
    """
    best = scores.max(1, keepdims=True)
    return np.asarray(best if head.overlap else best * np.minimum(best / THRESHOLD, 1))


def _moves(head: Head, boxes: Array, others: Array, sides: Array) -> Array:
    moves = BOX_WEIGHT * np.square((others - boxes) / sides).sum(-1)
    return np.asarray(moves if head.overlap else np.minimum(moves, LOST_BOX))


def _partners(original: Candidates, other: Candidates, rows: Array) -> Array:
    """Return the other model's row for each of these, such that their loss is the least.

    The rows of a head that needs no NMS are a set. Two of them may swap objects, unseen by users.
    """
    from scipy.optimize import linear_sum_assignment  # which is slow to import

    best = np.maximum(original.scores(rows).max(1), other.scores(rows).max(1))
    places = np.argsort(-best, kind="stable")[:MOST_MATCHED]
    some, partners = rows[places], rows.copy()
    p, q = (clipped(each.scores(some)).astype(float) for each in (original, other))
    (boxes, sides), (others, _) = (_centres_and_sides(each, some) for each in (original, other))
    # (rows, its rows). Cross-entropy differs from KL only by a constant for each row.
    losses = -p @ np.log(q).T - (1 - p) @ np.log1p(-q).T
    moves = _moves(original.head, boxes[:, None], others, sides[:, None])
    losses += _importances(original.head, p) * moves
    if labels := original.head.labels:
        classes = original[labels][some]
        losses[classes != classes.T] = np.inf
    partners[places] = some[linear_sum_assignment(losses)[1]]
    return partners


def _fill_weights(original: Candidates, out: Candidates, extras: Sequence[ExtraLoss]) -> None:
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
    best, (_, sides) = _importances(head, scores), _centres_and_sides(original, rows)
    pixels: Array = np.array(2 * original.size if head.normalised else 1.0)  # in a stored unit
    if head.strides:
        pixels = np.hstack([grid_cells(original.size, head.strides)[:, [2, 2]], sides[:, 2:]])
    out[head.boxes][:] = BOX_WEIGHT * best * np.square(pixels / sides)
    for extra in extras:
        extra.fill_weights(original, out, best, sides)


def _centres_and_sides(candidates: Candidates, rows: Array | slice) -> tuple[Array, Array]:
    """Return boxes as centres and sizes, (rows, 4), and the side that each number lies along."""
    corners = candidates.corners(rows).astype(float)
    sizes = corners[:, 2:] - corners[:, :2]
    return np.hstack([corners[:, :2] + sizes / 2, sizes]), np.tile(sizes.clip(SMALLEST_SIDE), 2)
