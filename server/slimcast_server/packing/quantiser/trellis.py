"""Trellis-coded quantisation (Marcellin and Fischer, 1990).

Of all sequences of integers, the code allows so few that each value's lowest bit need not be
stored. The nearest of them is still a fifth nearer, in squared error, than the nearest even ones.
"""

from __future__ import annotations

import numpy as np

from slimcast_codec.trellis import HIGH_DELAY, LAGS, LOW_DELAYS
from slimcast_server.graphs import Floats

# Paths are searched side by side, so short ones are quick, but each loses a little at its start.
SHORTEST_PATH = 64
# Squared errors are summed in int16, which is twice as fast as floats. A step adds up to 4 units,
# and no state is over 5 steps from the best, so the sums fit between two resets.
UNIT, UNREACHED, RESET_STEPS = 256, 8192, 16


def _branches() -> tuple[np.ndarray, np.ndarray]:
    """(2, states): the two states that lead to each, and the values modulo 4 that lead there.

    A state holds the XORs still to come, as far as they are known; the next is its lowest bit.
    """
    low = sum(1 << delay for delay in LOW_DELAYS)
    states, high = np.indices((1 << max(LOW_DELAYS), 2)).reshape(2, -1)
    order = np.argsort(states ^ low * (states & 1) ^ high << HIGH_DELAY, kind="stable")
    return states[order].reshape(-1, 2).T, (2 * high + (states & 1))[order].reshape(-1, 2).T


_SOURCES, _REMAINDERS = _branches()


def nearest_paths(wanted: Floats, block_rows: int | None = None) -> Floats:
    """Find the whole numbers nearest to `wanted`, (rows, columns), whose columns follow the code.

    The paths start anew in each block of rows.
    """
    height, width = block_rows or len(wanted), wanted.shape[1]
    if height == len(wanted):
        return _interleaved(wanted)
    full = len(wanted) // height * height
    side_by_side = wanted[:full].reshape(-1, height, width).swapaxes(0, 1).reshape(height, -1)
    found = _interleaved(side_by_side).reshape(height, -1, width).swapaxes(0, 1).reshape(-1, width)
    return found if full == len(wanted) else np.concatenate([found, _interleaved(wanted[full:])])


def _interleaved(wanted: Floats) -> Floats:
    lag = max(lag for lag in LAGS if lag == 1 or lag * SHORTEST_PATH <= len(wanted))
    padded = np.zeros((-(-len(wanted) // lag) * lag, wanted.shape[1]), np.float32)
    padded[: len(wanted)] = wanted
    return _search(padded.reshape(len(padded) // lag, -1)).reshape(padded.shape)[: len(wanted)]


def _search(wanted: Floats) -> Floats:
    """Find the nearest paths by Viterbi's algorithm. Arrays are (steps, paths)."""
    count, width = _SOURCES.shape[1], wanted.shape[1]
    errors = (wanted - 4 * np.floor(wanted / 4))[:, None] - np.arange(4, dtype=np.float32)[:, None]
    np.abs(errors, out=errors)
    np.minimum(errors, 4 - errors, out=errors)
    costs = (np.square(errors, out=errors) * UNIT).astype(np.int16)
    totals = np.full((count, width), UNREACHED, np.int16)
    totals[0] = 0
    choices = np.empty((len(wanted), count, width), bool)
    for step, (cost, choice) in enumerate(zip(costs, choices, strict=True), 1):
        options = totals.take(_SOURCES, 0)
        options += cost.take(_REMAINDERS, 0)
        np.less(options[1], options[0], out=choice)
        np.minimum(options[0], options[1], out=totals)
        if step % RESET_STEPS == 0:
            totals -= totals.min(0)
    # A branch is numbered by its state, and then by which of the two it is.
    sources, paths = _SOURCES.T.ravel(), np.arange(width)
    states, branches = totals.argmin(0), np.empty(wanted.shape, np.intp)
    for choice, branch in zip(choices[::-1], branches[::-1], strict=True):
        np.add(states + states, choice.take(states * width + paths), out=branch)
        states = sources.take(branch)
    remainders = _REMAINDERS.T.astype(np.float32).take(branches)
    return np.asarray(remainders + 4 * np.rint((wanted - remainders) / 4))
