"""The loss of the scores by which a graph chooses, whose damage held choices would hide."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from slimcast_server.fidelity.measures.decided import Observed
from slimcast_server.fidelity.measures.detection import DEFAULT_DETECTION, FAINTEST
from slimcast_server.fidelity.measures.measure import Array, Errors, Measure, Odds
from slimcast_server.fidelity.measures.probabilities import (
    are_probabilities,
    bernoulli_kl,
    uncertainty,
)
from slimcast_server.fidelity.measures.spread import Spread
from slimcast_server.graphs import Tensors

# Other scores may err by this share of their spread. That swaps only candidates near the cut.
RANKING_ERROR = 0.15


@dataclass(frozen=True)
class _Probabilities:
    """They count as a detector's scores do: by their KL, as a share of their usual sum."""

    total: float

    def errors(self, original: Array, other: Array, gate: float) -> Errors:
        return np.array([gate * bernoulli_kl(original, other).sum(dtype=float) / self.total])

    def weights(self, original: Array, gate: float) -> Array:
        return np.asarray(gate / (2 * uncertainty(original) * self.total))


def ranking(names: Sequence[str], seen: Observed) -> Measure:
    scales: dict[str, tuple[_Probabilities | Spread, float]] = {}
    for name in names:
        if all(map(are_probabilities, seen.of(name))):
            total = np.mean([each.sum(dtype=float) for each in seen.of(name)])
            scales[name] = _Probabilities(max(float(total), FAINTEST)), 1.0
        else:
            spread = Spread.decided(seen.decided(name), None)
            scales[name] = spread, DEFAULT_DETECTION / RANKING_ERROR**2

    def errors(original: Tensors, other: Tensors) -> Errors:
        return np.concatenate([s.errors(original[n], other[n], g) for n, (s, g) in scales.items()])

    def weights(original: Tensors) -> Tensors:
        return {name: scale.weights(original[name], gate) for name, (scale, gate) in scales.items()}

    odds = {n: [Odds("probabilities")] for n, (s, _) in scales.items() if not isinstance(s, Spread)}
    return Measure("detection", errors, names, DEFAULT_DETECTION, 1, weights, odds, held=True)
