"""How far one sample's outputs are from the original's. docs/drift.md gives the reasons."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slimcast_codec.description import MeasureName, Scores
from slimcast_server.graphs import Tensors

Errors = NDArray[np.float64]
# Takes the original's and the rebuilt model's outputs for one sample, by name.
UserMeasure = Callable[[Tensors, Tensors], float]

DEFAULT_KL = 0.02
DEFAULT_RELATIVE = 0.02
# An axis is the channels' if its means explain this share of the variance, as boxes beside
# scores do. Otherwise the shorter of the second and the last axis is.
TELLING_SHARE = 0.3


@dataclass(frozen=True)
class Measure:
    """A smooth loss. Drift is the greatest mean of any of `errors`' entries, or its root."""

    name: MeasureName
    errors: Callable[[Tensors, Tensors], Errors]
    reads: Sequence[str]  # the tensors that `errors` needs
    default_budget: float = float("nan")
    power: int = 1  # drift to this power grows as the weights' squared error does
    # For each tensor that it reads, how much each value's squared error counts, broadcast.
    weights: Callable[[Tensors], Tensors] = lambda _: {}

    def drift(self, errors: Errors, margin: float = 0.0) -> float:
        """Sum up errors of shape (samples, entries), plus `margin` standard errors."""
        if not np.isfinite(errors).all():
            return float("inf")
        bounds = errors.mean(0) + margin * errors.std(0) / np.sqrt(max(len(errors) - 1, 1))
        return float(max(bounds.max(initial=0), 0) ** (1 / self.power))


def kl(name: str, scores: Scores, temperature: float = 1.0) -> Measure:
    def errors(original: Tensors, rebuilt: Tensors) -> Errors:
        p, q = (log_probabilities(t[name], scores, temperature) for t in (original, rebuilt))
        return np.array([temperature**2 * (np.exp(p) * (p - q)).sum(1).mean()])

    # All classes count alike, as the field holds many that the samples do not.
    return Measure("kl", errors, [name], DEFAULT_KL, weights=lambda _: {name: np.ones(1)})


def custom(measure: UserMeasure, outputs: Sequence[str]) -> Measure:
    def errors(*both: Tensors) -> Errors:
        return np.array([float(measure(*({name: t[name] for name in outputs} for t in both)))])

    return Measure("custom", errors, outputs)


def relative(names: Sequence[str], originals: Sequence[Tensors]) -> Measure:
    """Per tensor, the mean over its channels of the squared error over the channel's variance."""
    scales = {name: _scale(name, originals) for name in names}

    def errors(original: Tensors, rebuilt: Tensors) -> Errors:
        return np.array([scales[name].error(original[name], rebuilt[name]) for name in names])

    def weights(tensors: Tensors) -> Tensors:
        return {name: scales[name].weights(tensors[name]) for name in names}

    return Measure("relative", errors, names, DEFAULT_RELATIVE, 2, weights)


def log_probabilities(output: NDArray[Any], scores: Scores, temperature: float = 1.0) -> Errors:
    """Return the logarithms of the class probabilities, as (samples, classes)."""
    logits = output.astype(np.float64).reshape(len(output), -1)
    if scores == "probabilities":
        logits = np.log(np.maximum(logits, np.finfo(output.dtype).smallest_subnormal))
    with np.errstate(invalid="ignore"):
        logits = (logits - logits.max(1, keepdims=True)) / temperature
        return np.asarray(logits - np.log(np.exp(logits).sum(1, keepdims=True)))


def kind_of_scores(output: NDArray[Any]) -> Scores:
    return "probabilities" if sums_to_one(output.reshape(len(output), -1), 1) else "logits"


def sums_to_one(output: NDArray[Any], axis: int) -> bool:
    total = output.sum(axis, dtype=np.float64)
    return bool(output.shape[axis] > 1 and (output >= 0).all() and np.allclose(total, 1, atol=0.02))


@dataclass(frozen=True)
class _Scale:
    axis: int | None  # None treats the whole tensor as one channel
    variances: Errors
    telling: float = 0.0

    def error(self, original: NDArray[Any], rebuilt: NDArray[Any]) -> float:
        if original.shape != rebuilt.shape:
            return float("inf")
        if original.size == 0:
            return 0.0
        difference = _by_channel(original, self.axis) - _by_channel(rebuilt, self.axis)
        with np.errstate(over="ignore"):
            return float((np.square(difference).mean(1) / self.variances).mean())

    def weights(self, array: NDArray[Any]) -> Errors:
        shape = [-1 if axis == self.axis else 1 for axis in range(array.ndim)]
        return np.reshape(1 / (self.variances * max(array.size, 1)), shape)


def _scale(name: str, originals: Sequence[Tensors]) -> _Scale:
    shapes = {original[name].shape for original in originals}
    rank = min(map(len, shapes))
    axes = [a for a in sorted({1, rank - 1}) if 0 < a < rank and len({s[a] for s in shapes}) == 1]
    first = originals[0][name]
    # The classes of a softmax share one scale, and most of them never come up.
    if not axes or any(sums_to_one(first, axis) for axis in axes):
        return _scale_along(name, originals, None)
    scales = [_scale_along(name, originals, axis) for axis in axes]
    best = max(scales, key=lambda scale: scale.telling)
    return best if best.telling > TELLING_SHARE else min(scales, key=lambda s: len(s.variances))


def _scale_along(name: str, originals: Sequence[Tensors], axis: int | None) -> _Scale:
    count, total, squares = 0, np.zeros(1), np.zeros(1)
    for original in originals:
        if original[name].size:
            channels = _by_channel(original[name], axis)
            count += channels.shape[1]
            total, squares = total + channels.sum(1), squares + np.square(channels).sum(1)
    means, powers = total / max(count, 1), squares / max(count, 1)
    variances = powers - np.square(means)
    moving = variances > 1e-10 * powers  # beyond float32's rounding
    if not moving.any():
        return _Scale(axis, np.where(powers > 0, powers, 1.0))
    telling = float(means.var() / (means.var() + variances.mean()))
    return _Scale(axis, np.where(moving, variances, np.median(variances[moving])), telling)


def _by_channel(array: NDArray[Any], axis: int | None) -> Errors:
    """(channels, values)"""
    if axis is None:
        return array.astype(np.float64).reshape(1, -1)
    return np.moveaxis(array, axis, 0).astype(np.float64, order="C").reshape(array.shape[axis], -1)
