"""The integers of a model that `train --ratio` has left on grids, read back from its weights."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence

import numpy as np

from slimcast_codec import limits
from slimcast_codec.weights.quantised import Quantised
from slimcast_server.graphs import Floats, Layer, TrainedGrid
from slimcast_server.packing.quantiser.bases import integer_bases
from slimcast_server.packing.quantiser.rounding import (
    OUTPUT_FACTOR_BITS,
    Quantiser,
    Rounded,
    coarsened,
    keep_bits,
)

log = logging.getLogger(__name__)

TOLERANCE = 0.02  # of a step. The bases must also give the weights, to this share of the largest.
BIAS_STEP = 1 / 64  # of its output's spread


def on_trained_grids(
    quantisers: Sequence[Quantiser], grids: Sequence[TrainedGrid]
) -> dict[Layer, Rounded]:
    """A grid belongs to the layer whose weights lie on it, so no name need survive an export."""
    left, found = list(grids), {}
    for quantiser in quantisers:
        for grid in left:
            if form := _form(quantiser.layer, grid):
                found[quantiser.layer] = Rounded(form, _short_bias(quantiser))
                left.remove(grid)
                break
    if lost := min(len(left), len(quantisers) - len(found)):  # an auxiliary head is not exported
        log.warning(
            "The weights of %d of the layers that were trained for a size have left their grids, "
            "so they are rounded again, at a loss. Pack the file as `train` wrote it.",
            lost,
        )
    return found


def _form(layer: Layer, grid: TrainedGrid) -> Quantised | None:
    """The outputs may be on either of the first two axes."""
    taps = len(grid.bases[0])
    if taps not in (layer.taps, math.prod(layer.shape[2:])) or taps > limits.TAPS:
        return None
    stored = layer.stored(layer.weights).reshape(layer.rows, -1, taps)
    if form := _by_rows(stored, grid):
        return form
    if form := _by_rows(stored.swapaxes(0, 1), grid):
        return form.turned()
    return None


def _by_rows(weights: Floats, grid: TrainedGrid) -> Quantised | None:
    bases, peaks = np.array(grid.bases), np.array(grid.peaks)[:, None, None]
    if weights.shape[:2] != (len(peaks), len(grid.inputs)):
        return None
    kernels = weights / np.array(grid.inputs)[:, None]
    values = kernels @ np.linalg.pinv(bases)
    largest = np.abs(values).max((1, 2), keepdims=True)
    steps = np.where(largest > 0, largest, 1) / np.maximum(peaks, 1)
    integers = np.rint(values / steps)
    missed = np.abs(integers * steps @ bases - kernels).max((1, 2))
    if (
        np.abs(values / steps - integers).max() > TOLERANCE
        or (missed > TOLERANCE * np.abs(kernels).max((1, 2))).any()
    ):
        return None
    whole = integer_bases(bases.astype(np.float32))
    factors = steps.ravel() * (np.abs(bases).max() / np.abs(whole).max())
    columns = np.array(grid.inputs, np.float32)
    rows = keep_bits(factors, OUTPUT_FACTOR_BITS)
    return Quantised(whole, rows, columns, integers.astype(np.int16))


def _short_bias(quantiser: Quantiser) -> Floats | None:
    if (bias := quantiser.layer.bias) is None:
        return None
    most = np.maximum(BIAS_STEP * quantiser.output_spreads.ravel(), np.abs(bias) / 512)
    return coarsened(bias, most.astype(np.float64) + np.finfo(np.float32).tiny).astype(np.float32)
