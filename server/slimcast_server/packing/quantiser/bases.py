"""A layer's input basis filters."""

from __future__ import annotations

import numpy as np

from slimcast_codec.weights.entropy import Integers
from slimcast_server.graphs import Floats, Layer

# Added to the taps' covariance, as a share of its mean variance. It bounds how coarse the steps
# of the finest patterns get, which the samples may understate.
TAP_DAMPING = 0.02
# A direction with less of the kernels' energy is FP16's or float32's rounding. So a layer that
# was trained on n bases gets n back.
EMPTY_SHARE = 1e-6
# Rounding to this range turns a basis by about 0.0002, and leaves float32 room for exact sums.
LARGEST_ENTRY = 2047


def fit_bases(layer: Layer, tap_covariance: Floats | None) -> Floats:
    """Return the layer's bases as (bases, taps), strongest first.

    They make two things diagonal at once: the kernels' second moment, which gathers the energy
    into few coefficients, and the input's covariance, so that the coefficients' errors add up
    independently in the output.
    """
    taps = layer.taps
    if taps == 1:
        return np.ones((1, 1), np.float32)
    filters = layer.weights.astype(np.float64)
    norms = np.sqrt(np.square(filters).sum((2, 3), keepdims=True))
    kernels = (filters / np.maximum(norms, 1e-3 * norms.mean())).reshape(-1, taps)
    energies, directions = np.linalg.eigh(kernels.T @ kernels)
    used = energies > EMPTY_SHARE * energies.sum()
    spanning = (directions[:, used] * np.sqrt(energies[used])).T
    covariance = np.eye(taps)
    if tap_covariance is not None and 0 < (trace := tap_covariance.trace()) < np.inf:
        covariance = tap_covariance * (taps / trace) + TAP_DAMPING * covariance
    strengths, mixes = np.linalg.eigh(spanning @ covariance @ spanning.T)
    bases = (mixes / np.sqrt(strengths)).T @ spanning
    return np.asarray(bases[::-1], np.float32)


def integer_bases(bases: Floats) -> Integers:
    largest = 1 if bases.size == 1 else LARGEST_ENTRY
    return np.asarray(np.rint(bases * (largest / np.abs(bases).max())), np.int16)


def coefficients(weights: Floats, bases: Integers) -> Floats:
    """Return the least-squares coefficients, as (groups, bases, inputs, outputs)."""
    inverse = np.linalg.pinv(bases.astype(np.float64)).astype(np.float32)
    found = weights.reshape(-1, len(inverse)) @ inverse
    return np.ascontiguousarray(found.reshape(*weights.shape[:3], -1).transpose(0, 3, 2, 1))
