"""Trellis-coded quantisation (Marcellin and Fischer, 1990), with a price on the bits.

Of all sequences of integers, the code allows so few that each value's lowest bit need not be
stored. The nearest of them is still a fifth nearer, in squared error, than the nearest even ones.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from slimcast_codec.weights.trellis import HIGH_DELAY, LAGS, LOW_DELAYS
from slimcast_server.graphs import Floats

# Paths are searched side by side, so short ones are quick, but each loses a little at its start.
SHORTEST_PATH = 128
# Costs are summed in int16, which is twice as fast as floats. No state is over 5 steps from the
# best, so the sums fit between two resets.
UNIT, LARGEST_COST, UNREACHED, RESET_STEPS = 128, 8, 8192, 16
_FOUR = np.arange(4, dtype=np.float32)[:, None]


def _branches() -> tuple[np.ndarray, np.ndarray]:
    """(2, states): the two states that lead to each, and the values modulo 4 that lead there.

    A state holds the XORs still to come, as far as they are known; the next is its lowest bit.
    """
    low = sum(1 << delay for delay in LOW_DELAYS)
    states, high = np.indices((1 << max(LOW_DELAYS), 2)).reshape(2, -1)
    order = np.argsort(states ^ low * (states & 1) ^ high << HIGH_DELAY, kind="stable")
    return states[order].reshape(-1, 2).T, (2 * high + (states & 1))[order].reshape(-1, 2).T


_SOURCES, _REMAINDERS = _branches()


class Paths:
    """Paths side by side. Each goes on from the state in which it last ended."""

    def __init__(self) -> None:
        self._ends: NDArray[np.intp] | int = 0

    def extend(self, wanted: Floats, shifts: Floats) -> Floats:
        """Find the cheapest next steps by Viterbi's algorithm. Arrays are (steps, paths)."""
        count, width = _SOURCES.shape[1], wanted.shape[1]
        (values, costs), paths = _candidates(wanted, shifts), np.arange(width)
        totals = np.full((count, width), UNREACHED, np.int16)
        totals[self._ends, paths] = 0
        choices = np.empty((len(wanted), count, width), bool)
        for step, (cost, choice) in enumerate(zip(costs, choices, strict=True), 1):
            options = totals.take(_SOURCES, 0)
            options += cost.take(_REMAINDERS, 0)
            np.less(options[1], options[0], out=choice)
            np.minimum(options[0], options[1], out=totals)
            if step % RESET_STEPS == 0:
                totals -= totals.min(0)
        # A branch is numbered by its state, and then by which of the two it is.
        sources, branches = _SOURCES.T.ravel(), np.empty(wanted.shape, np.intp)
        self._ends = states = totals.argmin(0)
        for choice, branch in zip(choices[::-1], branches[::-1], strict=True):
            np.add(states + states, choice.take(states * width + paths), out=branch)
            states = sources.take(branch)
        return np.take_along_axis(values, _REMAINDERS.T.take(branches)[:, None], 1)[:, 0]


def cheapest_paths(wanted: Floats, shifts: Floats, block_rows: int | None = None) -> Floats:
    """Find whole numbers near `wanted`, (rows, columns), whose columns follow the code.

    Each costs its squared error, and a price on its size that alone would move it toward zero by
    its shift. The paths start anew in each block of rows.
    """
    height, width = block_rows or len(wanted), wanted.shape[1]
    blocks = -(-len(wanted) // height)
    lag = max(lag for lag in LAGS if lag == 1 or lag * SHORTEST_PATH <= height)
    steps = -(-height // lag)

    def side_by_side(values: Floats) -> Floats:
        values = _padded(values, blocks * height).reshape(blocks, height, width).swapaxes(0, 1)
        return _padded(values, steps * lag).reshape(steps, -1)

    found = Paths().extend(side_by_side(wanted), side_by_side(shifts)).reshape(-1, blocks, width)
    return found[:height].swapaxes(0, 1).reshape(-1, width)[: len(wanted)]


def _padded(values: Floats, rows: int) -> Floats:
    padded = np.zeros((rows, *values.shape[1:]), np.float32)
    padded[: len(values)] = values
    return padded


def _candidates(wanted: Floats, shifts: Floats) -> tuple[Floats, NDArray[np.int16]]:
    """Return the best value with each remainder modulo 4, and its cost, as (steps, 4, paths)."""
    aims = wanted - wanted.clip(-shifts, shifts)
    values = (aims[:, None] - _FOUR) / 4
    np.rint(values, out=values)
    values *= 4
    values += _FOUR
    costs = np.square(values - wanted[:, None])
    # Only `value >> 1` is stored, so 0 and 1 are the cheapest, and -1 costs as much as -2.
    sizes = np.abs(values - (_FOUR % 2 - 0.5))
    sizes *= 2 * shifts[:, None]
    costs += sizes
    costs -= costs.min(1, keepdims=True)
    np.minimum(costs, LARGEST_COST, out=costs)
    costs *= UNIT
    return values, costs.astype(np.int16)
