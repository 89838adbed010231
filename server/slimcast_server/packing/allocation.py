"""Sharing the error among layers, so that one number, the level, sets every step."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx

from slimcast_server.packing.assembly import Rounding, with_rounding
from slimcast_server.packing.bases import fit_bases
from slimcast_server.packing.calibration import input_moments, tap_covariances
from slimcast_server.packing.judge import Judge
from slimcast_server.packing.layers import Layer
from slimcast_server.packing.measures import Measure
from slimcast_server.packing.progress import Progress
from slimcast_server.packing.quantiser import Quantiser
from slimcast_server.packing.runner import Tensors
from slimcast_server.packing.scales import new_quantiser

# A layer is probed with steps of this share of its coefficients' spread: about 4 bits a weight,
# which stands well clear of FP16's and int8's own noise.
PROBE_STEP = 0.3
# Beyond this many default budgets, drift no longer grows as the error does, so probe more gently.
LINEAR_RANGE = 4.0
PROBE_TRIES = 4


@dataclass(frozen=True)
class Allocation:
    """At one level, every coefficient adds the same drift: the least size for that drift."""

    sensitivities: Mapping[Quantiser, float]  # default budgets per unit of a layer's error

    def at(self, level: float) -> Rounding:
        return {q.layer: q.round(level / math.sqrt(s)) for q, s in self.sensitivities.items()}

    def level_for(self, budgets: float) -> float:
        """A first guess, from the error of rounding to a step, which is its square over 12."""
        count = sum(quantiser.values.size for quantiser in self.sensitivities)
        return math.sqrt(12 * budgets / max(count, 1))

    def level_range(self) -> tuple[float, float]:
        """Beyond it, no layer's step changes."""
        ends = [step * math.sqrt(s) for q, s in self.sensitivities.items() for step in q.step_range]
        return min(ends, default=1.0), max(ends, default=1.0)


def allocate(
    model: onnx.ModelProto,
    layers: Sequence[Layer],
    feeds: Sequence[Tensors],
    judge: Judge,
    progress: Progress,
) -> Allocation:
    """A layer whose effect the samples do not show is left out, and so stays exact."""
    quantisers = list(_calibrate(model, layers, feeds, judge.probe_measure, progress))
    measured = {q: _sensitivity(model, q, judge) for q in progress(quantisers, "Weighing layers")}
    return Allocation({q: s for q, s in measured.items() if 0 < s < math.inf})


def _calibrate(
    model: onnx.ModelProto,
    layers: Sequence[Layer],
    feeds: Sequence[Tensors],
    measure: Measure,
    progress: Progress,
) -> Iterator[Quantiser]:
    taps = tap_covariances(model, layers, feeds)
    bases = {layer.name: fit_bases(layer, taps.get(layer.name)) for layer in layers}
    moments = input_moments(model, layers, bases, feeds, measure, progress)
    for layer in layers:
        if layer.name in moments:
            yield new_quantiser(layer, bases[layer.name], moments.pop(layer.name))


def _sensitivity(model: onnx.ModelProto, quantiser: Quantiser, judge: Judge) -> float:
    """Round this layer alone, and see how far the outputs move for its error."""
    step = PROBE_STEP * quantiser.spread
    for _ in range(PROBE_TRIES):
        rounded = quantiser.round(step, trellis=False)
        disturbance = judge.disturbance(with_rounding(model, {quantiser.layer: rounded}))
        if disturbance <= LINEAR_RANGE:
            break
        step /= math.sqrt(disturbance) if math.isfinite(disturbance) else 30
    error = quantiser.error(rounded.quantised)
    return disturbance / error if error > 0 else 0.0
