"""Rate-distortion rounding: integers chosen for the bits that they cost, and for their error."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from slimcast_server.graphs import Floats, Layer
from slimcast_server.packing.quantiser.optq import Choose
from slimcast_server.packing.quantiser.trellis import Paths, cheapest_paths

# A smaller integer saves bits, by the inverse of its likely size. So a value is moved toward zero
# by this over that size, in steps, before it is rounded.
RATE_TERM, LARGEST_SHIFT = 0.06, 0.35
# The trellis loses on a line whose likely size is fewer steps than this.
TRELLIS_SIZE = 0.55
# It takes time on both sides, so a layer needs this share of lines for it, and so many weights.
TRELLIS_SHARE, TRELLIS_WEIGHTS = 0.1, 4096
TRELLIS_GAIN = 0.8  # of the squared error
TRELLIS_ROWS = 16  # a shorter path gains less than its start loses
# A path along the inputs cannot skip a small line, so it goes by this quantile of their sizes.
SMALL_INPUTS = 0.1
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
        return bool(
            self.layer.block_rows >= TRELLIS_ROWS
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

    def chooser(self, step: float, parts: int) -> Choose:
        """Round once to whole steps or, with two `parts`, to half steps that follow the trellis."""
        paths = Paths()

        def choose(wanted: Floats, inputs: NDArray[np.intp]) -> Floats:
            sizes = self.lines[:, :, inputs] / np.float32(step) * self.outputs
            wanted = wanted.clip(-LARGEST_WANTED, LARGEST_WANTED)
            shift = parts * np.minimum(RATE_TERM / sizes, LARGEST_SHIFT)
            whole = parts * np.rint((wanted - wanted.clip(-shift, shift)) / parts)
            if parts == 2 and (coded := self._columns[:, inputs] > TRELLIS_SIZE * step).any():
                if self.layer.role.inputs_first:
                    bases = coded[:, 0]
                    whole[0, bases] = _along_inputs(paths, wanted[0, bases], shift[0, bases])
                else:
                    whole[:, coded] = _along_outputs(self.layer, wanted[:, coded], shift[:, coded])
            return np.asarray(whole)

        return choose

    @cached_property
    def _columns(self) -> Floats:
        """The typical size in the stored columns that hold each line, (bases, inputs)."""
        sizes = self.lines[..., 0]
        if self.layer.role.inputs_first:
            small = np.quantile(sizes[0], SMALL_INPUTS, 1, keepdims=True)
            return np.broadcast_to(small, sizes.shape[1:])
        return np.asarray(np.median(sizes, 0))


def _along_inputs(paths: Paths, wanted: Floats, shifts: Floats) -> Floats:
    """Arrays are (bases, inputs, outputs). Where a new block begins, a few faults are stored."""
    bases, inputs, _ = wanted.shape
    found = paths.extend(*(each.swapaxes(0, 1).reshape(inputs, -1) for each in (wanted, shifts)))
    return found.reshape(inputs, bases, -1).swapaxes(0, 1)


def _along_outputs(layer: Layer, wanted: Floats, shifts: Floats) -> Floats:
    """Arrays are (groups, columns, outputs)."""
    groups, columns, _ = wanted.shape
    stored, moves = (each.swapaxes(1, 2).reshape(-1, columns) for each in (wanted, shifts))
    found = cheapest_paths(stored, moves, layer.block_rows)
    return found.reshape(groups, -1, columns).swapaxes(1, 2)
