"""The parts of a detector's loss for what it says of an object beside its box and its scores."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from slimcast_client.vision import Candidates
from slimcast_codec.packages.description import Columns, Head
from slimcast_server.fidelity.measures.measure import Array
from slimcast_server.fidelity.measures.spread import Spread

KEYPOINT_WEIGHT = 40.0  # of the keypoints' mean squared error, as a share of their box's size
EXTRA_WEIGHT = 2.0  # of other fields' mean squared error, as a share of their spread


class ExtraLoss(Protocol):
    """`sides`, (rows, 4), are the original boxes' width and height in pixels, twice over."""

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
    if not head.extra:
        return []
    values = np.concatenate([each[head.extra][rows] for each, rows in scoring])
    return [_Fields(head.extra, head.keypoint_values, Spread.of([values], 1).variances)]


@dataclass(frozen=True)
class _Fields:
    columns: Columns
    keypoint_values: int
    spreads: Array

    def missed(
        self, original: Candidates, rows: Array, other: Candidates, its_rows: Array, sides: Array
    ) -> Array:
        errors = other[self.columns][its_rows] - original[self.columns][rows]
        return np.asarray((np.square(errors, dtype=float) * self._weights(sides)).sum(1))

    def fill_weights(
        self, original: Candidates, out: Candidates, best: Array, sides: Array
    ) -> None:
        out[self.columns][:] = best * self._weights(sides)

    def _weights(self, sides: Array) -> Array:
        """A keypoint's place counts against its box's size, as the box's own corners do."""
        count = self.columns.count
        weights = np.tile(EXTRA_WEIGHT / self.spreads, (len(sides), count // len(self.spreads)))
        for axis in range(2 if self.keypoint_values else 0):
            weights[:, axis :: self.keypoint_values] = KEYPOINT_WEIGHT / np.square(sides[:, [axis]])
        return weights / count
