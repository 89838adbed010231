"""The arithmetic of probabilities, which every task's loss shares."""

from __future__ import annotations

import numpy as np

from slimcast_codec.packages.description import Scores
from slimcast_server.fidelity.measures.measure import Array

LEAST_PROBABILITY = 1e-5  # a runtime's sigmoid is only good to about a hundredth of this


def log_softmax(values: Array, scores: Scores, axis: int = -1, temperature: float = 1.0) -> Array:
    """Return the logarithms of the class probabilities, from logits or from probabilities."""
    logits = values.astype(np.result_type(values, np.float32), copy=False)
    if scores == "probabilities":
        logits = np.log(np.maximum(logits, np.finfo(values.dtype).smallest_subnormal))
    with np.errstate(invalid="ignore"):
        logits = (logits - logits.max(axis, keepdims=True)) / temperature
        return np.asarray(logits - np.log(np.exp(logits).sum(axis, keepdims=True)))


def sums_to_one(values: Array, axis: int) -> bool:
    total = values.sum(axis, dtype=np.float64)
    return bool(values.shape[axis] > 1 and (values >= 0).all() and np.allclose(total, 1, atol=0.02))


def are_probabilities(values: Array) -> bool:
    return bool(values.min(initial=0) >= -LEAST_PROBABILITY and values.max(initial=0) <= 1.001)


def clipped(probabilities: Array) -> Array:
    return np.asarray(
        probabilities.astype(np.float32, copy=False).clip(LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)
    )


def uncertainty(probabilities: Array) -> Array:
    """Return p (1 - p): how fast a probability moves with its logit."""
    return np.asarray((p := clipped(probabilities)) * (1 - p))


def bernoulli_kl(original: Array, other: Array) -> Array:
    """Return KL(p, q) for each probability, in a form that stays precise when they are close."""
    p, q = clipped(original), clipped(other)
    return np.asarray(-p * np.log1p((q - p) / p) - (1 - p) * np.log1p((p - q) / (1 - p)))


def categorical_kl(original: Array, other: Array, axis: int) -> Array:
    """Return KL(p, q) along an axis, from the logarithms of both."""
    return np.asarray((np.exp(original) * (original - other)).sum(axis, keepdims=True))
