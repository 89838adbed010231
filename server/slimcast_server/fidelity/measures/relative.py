"""The measure for outputs of no known meaning: each part by what the graph shows made it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from slimcast_codec.packages.description import Scores
from slimcast_server.fidelity.measures.decided import Observed
from slimcast_server.fidelity.measures.logits import Logits
from slimcast_server.fidelity.measures.measure import Array, Errors, Measure
from slimcast_server.fidelity.measures.probabilities import (
    LEAST_PROBABILITY,
    clipped,
    log_softmax,
    sums_to_one,
    uncertainty,
)
from slimcast_server.fidelity.measures.spread import Spread
from slimcast_server.graphs import Part, Tensors

DEFAULT_RELATIVE = 0.02
# An error in a logit counts against this spread, so the default budget allows 0.1.
LOGIT_SPREAD = 5.0
# Sigmoids that are surer than this are scores. Others may be shares, such as an image's pixels.
SURE = 0.04
# A detector's boxes survive this many times the error that is safe for outputs in general.
DETECTOR_SLACK = 2.5
# Where scores are low, whatever lies beside them, such as a box, still has this much weight.
GATE_FLOOR = 0.1
MASKED = -1000.0  # a lower log-probability is a mask's


@dataclass(frozen=True)
class _Gate:
    """Weighs a part's places by the scores that other parts have for the same places."""

    axis: int = 0  # of the part's own channels
    scores: tuple[tuple[str, int], ...] = ()  # with the axes of theirs
    typical: float = 1.0

    def __call__(self, name: str, tensors: Tensors) -> Array | float:
        if not self.scores:
            return 1.0
        shape = np.take(tensors[name], [0], self.axis).shape
        best = [clipped(tensors[other].max(axis)).reshape(shape) for other, axis in self.scores]
        return np.asarray(np.prod(best, 0) / self.typical * (1 - GATE_FLOOR) + GATE_FLOOR)


def relative(parts: Sequence[Part], seen: Observed) -> Measure:
    """Measure each part against its own scale, in those of its values that the weights decide."""
    scores = [
        p.name
        for p in parts
        if p.kind == "probabilities" and _mean_uncertainty(p.name, seen) < SURE
    ]
    if not any((each > 0.5).any() for name in scores for each in seen.of(name)):
        scores = []  # nothing is ever found, so the small values themselves may be what is used
    gates = {part.name: _gate(part, scores, seen) for part in parts}
    # Scores and other values for the same places are a detector's, whatever its head.
    paired = {
        each for name, gate in gates.items() for other, _ in gate.scores for each in (name, other)
    }
    scales = {}
    for part in parts:
        slack = DETECTOR_SLACK if part.name in paired else 1.0
        scales[part.name] = _scale(part, part.name in scores, slack, gates[part.name], seen)

    def errors(original: Tensors, other: Tensors) -> Errors:
        if any(original[name].shape != other[name].shape for name in scales):
            return np.full_like(errors(original, original), np.inf)
        return np.concatenate(
            [s.errors(original[n], other[n], gates[n](n, original)) for n, s in scales.items()]
        )

    def weights(original: Tensors) -> Tensors:
        return {n: s.weights(original[n], gates[n](n, original)) for n, s in scales.items()}

    odds = {name: scale.odds for name, scale in scales.items() if isinstance(scale, Logits)}
    return Measure("relative", errors, list(scales), DEFAULT_RELATIVE, 2, weights, odds, held=True)


def _scale(
    part: Part, are_scores: bool, slack: float, gate: _Gate, seen: Observed
) -> Logits | Spread:
    name = part.name
    gated = (
        (sample, gate(name, tensors) * places)
        for tensors, (sample, _, places) in zip(seen, seen.decided(name), strict=True)
    )
    if are_scores:
        return Logits("probabilities", None, (slack * LOGIT_SPREAD) ** 2).fitted(gated)
    if part.kind == "softmax" and (softmax := _softmax(part, seen)):
        return softmax.fitted(gated)
    spread = Spread.decided(seen.decided(name), part.axis)
    return replace(spread, variances=slack**2 * spread.variances)


def _softmax(part: Part, seen: Observed) -> Logits | None:
    """Count errors against the logits' spread. Values show an axis that the graph does not."""
    first, _, places = next(seen.decided(part.name))
    holds: Scores = "probabilities" if first.min(initial=0) >= 0 else "logits"
    for axis in reversed(range(first.ndim)) if part.axis is None else [part.axis]:
        if first.size and (holds == "logits" or sums_to_one(first, axis)):
            logs = log_softmax(first, holds, axis)
            live = logs[places & (logs > MASKED)]
            variance = live.var() if live.size > 1 else 1.0
            return Logits(holds, axis, float(np.clip(variance, 1e-12, LOGIT_SPREAD**2)))
    return None


def _mean_uncertainty(name: str, seen: Observed) -> float:
    samples = (sample[places] for sample, _, places in seen.decided(name))
    return float(np.mean([uncertainty(each).mean() for each in samples if each.size] or [1]))


def _gate(part: Part, scores: Sequence[str], seen: Observed) -> _Gate:
    """Find the scores whose places are the part's own: all its axes but that of the channels."""
    shapes = [{name: array.shape for name, array in tensors.items()} for tensors in seen]
    found = {
        other: axes
        for other in scores
        if other != part.name and (axes := _shared_places(part.name, other, shapes))
    }
    if not found:
        return _Gate()
    axis = next(iter(found.values()))[0]
    gate = _Gate(axis, tuple((other, b) for other, (a, b) in found.items() if a == axis))
    typical = np.mean([np.mean(gate(part.name, tensors)) for tensors in seen]) - GATE_FLOOR
    return replace(gate, typical=max(float(typical) / (1 - GATE_FLOOR), LEAST_PROBABILITY))


def _shared_places(
    first: str, second: str, shapes: Sequence[Mapping[str, tuple[int, ...]]]
) -> tuple[int, int] | None:
    """Return the axis of each tensor without which the two have one shape, if there are such."""

    def places(shape: tuple[int, ...], axis: int) -> list[int]:
        return [size for other, size in enumerate(shape) if other != axis and size != 1]

    pairs = product(*(range(len(shapes[0][name])) for name in (first, second)))
    fitting = [
        (math.prod(places(shapes[0][first], a)), a, b)
        for a, b in pairs
        if all(places(s[first], a) == places(s[second], b) != [] for s in shapes)
    ]
    return max(fitting)[1:] if fitting else None
