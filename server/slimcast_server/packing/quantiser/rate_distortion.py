"""Rate-distortion rounding: integers chosen for the bits that they cost, and for their error."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from slimcast_server.graphs import Floats, Layer
from slimcast_server.packing.quantiser.trellis import cheapest_paths

# A smaller integer saves bits, by the inverse of its likely size. So a value is moved toward zero
# by this over that size, in steps, before it is rounded.
RATE_TERM, LARGEST_SHIFT = 0.06, 0.35
# The trellis loses on a line whose likely size is fewer steps than this.
TRELLIS_SIZE = 0.55
# It takes time on both sides, so a layer needs this share of lines for it, and so many weights.
TRELLIS_SHARE, TRELLIS_WEIGHTS = 0.1, 4096
TRELLIS_GAIN = 0.8  # of the squared error
TRELLIS_ROWS = 16  # a shorter path gains less than its start loses
# At fine steps, 2 ** (2 * bits) is this times the variance. Below this variance, most are zero.
ENTROPY_GAIN, DEAD_ZONE = 18.0, 0.15
LARGEST_WANTED = 2**15 - 4  # what int16 holds, after the trellis has moved it


@dataclass(frozen=True)
class RateDistortion:
    """Rounds one layer's coefficients. The likely size of each is its line's times its output's."""

    layer: Layer
    lines: Floats  # (groups, bases, inputs, 1)
    outputs: Floats  # (groups, 1, 1, outputs), about 1

    @staticmethod
    def of(layer: Layer, values: Floats, spread: float) -> RateDistortion:
        squares = np.square(values / np.float32(spread)) + np.float32(1e-12)
        outputs = squares.mean((1, 2), keepdims=True)
        lines = np.sqrt(squares.mean(3, keepdims=True)) * np.float32(spread)
        return RateDistortion(layer, lines, np.sqrt(outputs / outputs.mean(3, keepdims=True)))

    def suits_trellis(self, step: float) -> bool:
        """Say whether the trellis pays. Its paths run down the rows, which must be the outputs."""
        return bool(
            not self.layer.role.inputs_first
            and self.layer.block_rows >= TRELLIS_ROWS
            and self.layer.weights.size >= TRELLIS_WEIGHTS
            and np.mean(self._columns > TRELLIS_SIZE * step) > TRELLIS_SHARE
        )

    def bits(self, step: float, widening: Floats) -> float:
        """Guess the integers' entropy, as that of a Laplacian of each line's size."""
        ratios = np.square(self.lines / (step * widening[:, None]), dtype=np.float64)
        each = 0.5 * np.log2(1 + ENTROPY_GAIN * ratios * ratios / (ratios + DEAD_ZONE))
        return float(each.sum() * self.outputs.shape[3])

    def error(self, step: float, widening: Floats, trellis: bool) -> float:
        """Guess the squared error. A line far smaller than the step errs only by its own size."""
        squares, noise = (
            np.square(self.lines, dtype=np.float64),
            np.square(step * widening[:, None], dtype=np.float64) / 12,
        )
        each = squares * noise / np.hypot(squares, noise)
        if trellis:
            each[:, self._columns > TRELLIS_SIZE * step] *= TRELLIS_GAIN
        return float(each.sum() * self.outputs.shape[3])

    def choose(self, step: float, parts: int, wanted: Floats, inputs: NDArray[np.intp]) -> Floats:
        """Round to whole steps or, with two `parts`, to half steps that follow the trellis."""
        sizes = self.lines[:, :, inputs] / np.float32(step) * self.outputs
        wanted = wanted.clip(-LARGEST_WANTED, LARGEST_WANTED)
        shift = parts * np.minimum(RATE_TERM / sizes, LARGEST_SHIFT)
        whole = parts * np.rint((wanted - wanted.clip(-shift, shift)) / parts)
        if parts == 2 and (coded := self._columns[:, inputs] > TRELLIS_SIZE * step).any():

            def as_stored(values: Floats) -> Floats:
                return values[:, coded].swapaxes(1, 2).reshape(self.layer.rows, -1)

            paths = cheapest_paths(as_stored(wanted), as_stored(shift), self.layer.block_rows)
            whole[:, coded] = paths.reshape(len(whole), -1, paths.shape[1]).swapaxes(1, 2)
        return np.asarray(whole)

    @cached_property
    def _columns(self) -> Floats:
        """The typical size in each column that the groups share, (bases, inputs)."""
        return np.asarray(np.median(self.lines[..., 0], 0))
