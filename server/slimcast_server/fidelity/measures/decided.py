"""Which of an output's values the weights decide. No other counts in a measure."""

import numpy as np

from slimcast_server.fidelity.measures.measure import Array

BASELINE_BATCHES = 64  # as many as a scale is measured on
LOWEST = -1e30  # leaves float32 room for differences
ROUNDING = 1e-5  # of a value: a smaller difference may be the runtime's own


def lowest(array: Array) -> float:
    """Return the number that stands for minus infinity, with which models mask their outputs."""
    return max(LOWEST, float(np.finfo(array.dtype).min))


def decided(original: Array, baseline: Array | None) -> Array:
    """Say which of the original's values its weights decide."""
    finite = original > lowest(original)
    if baseline is None or baseline.shape != original.shape:
        return np.asarray(finite)
    with np.errstate(all="ignore"):
        return np.asarray(finite & ~(np.abs(original - baseline) <= ROUNDING * np.abs(original)))
