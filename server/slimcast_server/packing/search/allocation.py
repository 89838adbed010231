"""Sharing the error among layers, so that one number, the level, sets every step."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import onnx

from slimcast_server.fidelity import Evaluator
from slimcast_server.graphs import Layer
from slimcast_server.packing.assembly import Rounding
from slimcast_server.packing.quantiser.rounding import Quantiser, Rounded
from slimcast_server.packing.resources.cores import on_every_core
from slimcast_server.packing.search.sensitivity import sensitivities
from slimcast_server.progress import Progress

# A layer that needs under this share of its finest step would add 20 times its share of the drift.
# Making up for that in the others costs as many bits as leaving it exact does.
LEAST_STEP = 0.3
EXACT_BITS = 27  # of a float32, compressed


@dataclass(frozen=True)
class Allocation:
    """Steps at which every coefficient adds the same drift, which gives the least size for it."""

    sensitivities: Mapping[Quantiser, float]  # default budgets per unit of a layer's error

    def at(self, level: float, progress: Progress, trellis: bool = True) -> Rounding:
        jobs = {q.layer: partial(q.round, step, trellis) for q, step in self._steps(level).items()}
        return round_each(jobs, progress)

    def weights(self, level: float) -> int:
        """Count the weights that are rounded at this level."""
        return sum(quantiser.layer.weights.size for quantiser in self._steps(level))

    def likely_loss(self, level: float, trellis: bool = True) -> float:
        """Guess the loss, in default budgets, without rounding anything."""
        steps = self._steps(level).items()
        return sum(self.sensitivities[q] * q.likely_error(step, trellis) for q, step in steps)

    def likely_bits(self, level: float) -> float:
        steps = self._steps(level)
        return sum(
            q.likely_bits(steps[q]) if q in steps else EXACT_BITS * q.layer.weights.size
            for q in self.sensitivities
        )

    def level_for(self, loss: float) -> float:
        return self._level_where(self.likely_loss, loss)

    def level_for_bits(self, bits: float) -> float:
        return self._level_where(lambda level: -self.likely_bits(level), -bits)

    def level_range(self) -> tuple[float, float]:
        """Return the levels beyond which no layer's step changes."""
        ends = [step * math.sqrt(s) for q, s in self.sensitivities.items() for step in q.step_range]
        return LEAST_STEP / 2 * min(ends, default=1.0), max(ends, default=1.0)

    def _level_where(self, rising: Callable[[float], float], value: float) -> float:
        low, high = self.level_range()
        while high > 1.002 * low:
            middle = math.sqrt(low * high)
            low, high = (middle, high) if rising(middle) < value else (low, middle)
        return high

    def _steps(self, level: float) -> dict[Quantiser, float]:
        """A layer that needs a far finer step than its integers allow has none, and stays exact."""
        steps = {q: level / math.sqrt(s) for q, s in self.sensitivities.items()}
        return {q: step for q, step in steps.items() if step >= LEAST_STEP * q.step_range[0]}


def round_each(
    jobs: Mapping[Layer, Callable[[], Rounded]], progress: Progress
) -> dict[Layer, Rounded]:
    rounded = on_every_core(lambda job: job(), jobs.values())
    return dict(zip(jobs, progress(rounded, "Rounding layers", len(jobs)), strict=True))


def allocate(
    model: onnx.ModelProto,
    quantisers: Sequence[Quantiser],
    evaluator: Evaluator,
    progress: Progress,
) -> Allocation:
    """A layer whose effect the samples do not show has no sensitivity, and stays exact."""
    found = sensitivities(model, quantisers, evaluator, progress)
    return Allocation({q: s for q, s in found.items() if 0 < s < math.inf})
