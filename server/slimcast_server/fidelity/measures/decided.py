"""Which of an output's values the weights decide. No other counts in a measure."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from slimcast_server.fidelity.measures.measure import Array
from slimcast_server.graphs import Tensors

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


@dataclass(frozen=True)
class Observed:
    """The original's outputs on the first batches, and its baselines if it has any."""

    originals: Sequence[Tensors]
    baselines: Sequence[Tensors] = ()

    def __iter__(self) -> Iterator[Tensors]:
        return islice(self.originals, BASELINE_BATCHES)

    def of(self, name: str) -> Iterator[Array]:
        return (tensors[name] for tensors in self)

    def decided(self, name: str) -> Iterator[tuple[Array, Array, Array]]:
        """Yield each sample, its baseline, and the places that the weights decide.

        If they seem to decide none, as where the layers are in integers, all places count.
        """
        if any(places.any() for _, _, places in self._beside(name, self.baselines)):
            return self._beside(name, self.baselines)
        return self._beside(name, ())

    def _beside(
        self, name: str, baselines: Sequence[Tensors]
    ) -> Iterator[tuple[Array, Array, Array]]:
        for index, sample in enumerate(self.of(name)):
            baseline = baselines[index][name] if baselines else None
            places = decided(sample, baseline)
            if baseline is None or baseline.shape != sample.shape:
                baseline = np.zeros_like(sample)
            yield sample, np.where(np.isfinite(baseline), baseline, 0), places
