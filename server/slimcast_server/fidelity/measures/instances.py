"""The parts of a detector's loss for what it says of an object beside its box and its scores."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from slimcast_client.vision import Candidates
from slimcast_codec.packages.description import Columns, Head
from slimcast_server.fidelity.measures.keypoints import BOX_SHARE, falloffs
from slimcast_server.fidelity.measures.measure import Array
from slimcast_server.fidelity.measures.probabilities import bernoulli_kl, uncertainty
from slimcast_server.fidelity.measures.spread import Spread

MASK_WEIGHT = 2.0  # of the KL of a box's pixels, as a share of its mask's area
LEAST_FILL = 0.2  # of its box, which a mask is taken to fill, so that a sliver does not rule
# A mask costs a thousand times what a box does to compare, so a sample of the rows stands for all.
MASKED_ROWS, MASKED_SCORE = 32, 0.02
KEYPOINT_WEIGHT = 0.25  # of what a pose loses in similarity, to the second order
# A box that moves costs 2.5 times the square of the IoU that it loses. So does one that turns.
ANGLE_WEIGHT = 2.5
EXTRA_WEIGHT = 2.0  # of other fields' mean squared error, as a share of their spread


class ExtraLoss(Protocol):
    """`sides`, (rows, 4), ends in the width and the height of the original boxes, in pixels."""

    def missed(
        self, original: Candidates, rows: Array, other: Candidates, its_rows: Array, sides: Array
    ) -> Array:
        """Return the loss of each pair of rows. The caller weighs it by the original's score."""

    def fill_weights(
        self, original: Candidates, out: Candidates, best: Array, sides: Array
    ) -> None:
        """Write how much the loss grows with each value's squared error, for all the rows.

        `best`, (rows, 1), is how much each row counts: its best score.
        """


def extra_losses(head: Head, scoring: Iterable[tuple[Candidates, Array]]) -> list[ExtraLoss]:
    """Make the losses that a head needs, given each image's candidates and its rows that score."""
    losses: list[ExtraLoss] = [_Angles(head.angle)] if head.angle else []
    if not head.extra:
        return losses
    if head.prototypes:
        return [*losses, _Masks(head.extra)]
    values = np.concatenate([each[head.extra][rows] for each, rows in scoring])
    if not head.keypoint_values:
        return [*losses, _Fields(head.extra, Spread.of([values], 1).variances)]
    # A probability's variance is at most a quarter. Scores that are logits have more.
    scores = values[:, 2::3] if head.keypoint_values == 3 else values[:0]
    return [*losses, _Keypoints(head.extra, max(scores.var() if scores.size else 0, 0.25))]


@dataclass(frozen=True)
class _Squares:
    """A loss that is a weighted sum of some columns' squared errors."""

    columns: Columns

    def missed(
        self, original: Candidates, rows: Array, other: Candidates, its_rows: Array, sides: Array
    ) -> Array:
        errors = np.subtract(
            other[self.columns][its_rows], original[self.columns][rows], dtype=float
        )
        return np.asarray((self._squares(errors) * self._weights(original, rows, sides)).sum(1))

    def fill_weights(
        self, original: Candidates, out: Candidates, best: Array, sides: Array
    ) -> None:
        out[self.columns][:] = best * self._weights(original, slice(None), sides)

    def _squares(self, errors: Array) -> Array:
        return np.asarray(np.square(errors))

    def _weights(self, original: Candidates, rows: Array | slice, sides: Array) -> Array:
        """Return weights that broadcast to (rows, columns)."""
        raise NotImplementedError


@dataclass(frozen=True)
class _Fields(_Squares):
    """Columns whose meaning is not known."""

    variances: Array

    def _weights(self, original: Candidates, rows: Array | slice, sides: Array) -> Array:
        return EXTRA_WEIGHT / self.variances / self.columns.count


@dataclass(frozen=True)
class _Keypoints(_Squares):
    """A keypoint's place counts as it does in COCO's similarity, and as much as it is visible."""

    score_variance: float

    def _weights(self, original: Candidates, rows: Array | slice, sides: Array) -> Array:
        points = original.keypoints(rows)
        weights, count = np.empty(points.shape), points.shape[1]
        visible = points[..., 2].clip(0.01, 1) if points.shape[2] > 2 else np.ones((1, count))
        shares, areas = visible / visible.sum(1, keepdims=True), sides[:, 2:3] * sides[:, 3:]
        by_place = KEYPOINT_WEIGHT * shares * falloffs(count) / (BOX_SHARE * areas)
        pixels = original.size if original.head.normalised_keypoints else (1, 1)  # in a stored unit
        weights[..., :2] = by_place[..., None] * np.square(pixels)
        weights[..., 2:] = 0.5 / self.score_variance / count  # the KL of an even chance, averaged
        return weights.reshape(-1, self.columns.count)


class _Angles(_Squares):
    """The longer and thinner a box is, the more of its IoU a turn costs it."""

    def _squares(self, errors: Array) -> Array:
        return np.asarray(np.square(np.sin(errors)))  # half a turn gives the same box

    def _weights(self, original: Candidates, rows: Array | slice, sides: Array) -> Array:
        aspects = sides[:, 2:3] / sides[:, 3:]
        return np.asarray(ANGLE_WEIGHT * np.square((aspects + 1 / aspects) / 2))


@dataclass(frozen=True)
class _Masks:
    """The KL of the mask inside each box, which coefficients and prototypes make together."""

    columns: Columns

    def missed(
        self, original: Candidates, rows: Array, other: Candidates, its_rows: Array, sides: Array
    ) -> Array:
        missed, maps = np.zeros(len(rows)), other.prototypes()
        for place, window, probabilities, weight in self._sampled(original, rows):
            logits = _mixed(other[self.columns][its_rows[place]], maps[window])
            missed[place] = weight * bernoulli_kl(probabilities, _sigmoid(logits)).sum()
        return missed

    def fill_weights(
        self, original: Candidates, out: Candidates, best: Array, sides: Array
    ) -> None:
        maps, mixes = original.prototypes(), original[self.columns]
        for row, window, probabilities, weight in self._sampled(original, np.arange(len(best))):
            by_logit = best[row, 0] * weight * uncertainty(probabilities) / 2
            squares = np.square(maps[window], dtype=np.float32)
            out[self.columns][row] = (squares * by_logit).sum((1, 2))
            out.prototypes()[window] += np.square(mixes[row])[:, None, None] * by_logit

    def _sampled(
        self, original: Candidates, rows: Array
    ) -> Iterator[tuple[int, tuple[slice, ...], Array, float]]:
        """Yield some places in `rows`, each with its box's cells, its mask there and its weight.

        They are drawn at even steps through the sum of the scores, so by how much each counts.
        """
        maps, best = original.prototypes(), original.scores(rows).max(1).astype(float)
        places = np.flatnonzero(best > MASKED_SCORE)
        if not len(places):
            return
        sums = best[places].cumsum()
        step = sums[-1] / MASKED_ROWS
        drawn = places[np.searchsorted(sums, (np.arange(MASKED_ROWS) + 0.5) * step)]
        drawn, times = np.unique(drawn, return_counts=True)
        last = np.array(maps.shape[:0:-1])
        corners = original.corners(rows[drawn]).reshape(-1, 2, 2) * last / original.size
        starts = np.floor(corners[:, 0]).clip(0, last - 1).astype(int)
        stops = np.ceil(corners[:, 1]).clip(starts + 1, last).astype(int)
        for place, count, start, stop in zip(drawn.tolist(), times, starts, stops, strict=True):
            window = slice(None), slice(start[1], stop[1]), slice(start[0], stop[0])
            probabilities = _sigmoid(_mixed(original[self.columns][rows[place]], maps[window]))
            area = max(probabilities.sum(), LEAST_FILL * probabilities.size)
            yield place, window, probabilities, MASK_WEIGHT * count * step / best[place] / area


def _mixed(coefficients: Array, maps: Array) -> Array:
    return np.asarray(coefficients.astype(np.float32) @ maps.swapaxes(0, 1))


def _sigmoid(logits: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * logits))
