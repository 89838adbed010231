"""Sharing the error among layers, so that one number, the level, sets every step."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx

from slimcast_server.fidelity import Evaluator
from slimcast_server.packing.assembly import Rounding
from slimcast_server.packing.quantiser.rounding import Quantiser
from slimcast_server.packing.search.weighing import sensitivities
from slimcast_server.progress import Progress


@dataclass(frozen=True)
class Allocation:
    """Steps at which every coefficient adds the same drift, which gives the least size for it."""

    sensitivities: Mapping[Quantiser, float]  # default budgets per unit of a layer's error

    def at(self, level: float) -> Rounding:
        return {q.layer: q.round(level / math.sqrt(s)) for q, s in self.sensitivities.items()}

    def level_for(self, budgets: float) -> float:
        """Guess the level for so many default budgets. Rounding adds a step's square over 12."""
        count = sum(quantiser.values.size for quantiser in self.sensitivities)
        return math.sqrt(12 * budgets / max(count, 1))

    def level_range(self) -> tuple[float, float]:
        """Return the levels beyond which no layer's step changes."""
        ends = [step * math.sqrt(s) for q, s in self.sensitivities.items() for step in q.step_range]
        return min(ends, default=1.0), max(ends, default=1.0)


def allocate(
    model: onnx.ModelProto,
    quantisers: Sequence[Quantiser],
    evaluator: Evaluator,
    progress: Progress,
) -> Allocation:
    """Weigh each layer. One whose effect the samples do not show is left out, and stays exact."""
    found = sensitivities(model, quantisers, evaluator, progress)
    return Allocation({q: s for q, s in found.items() if 0 < s < math.inf})
