"""A measure is a smooth loss between two models' outputs. See docs/explanation/drift.md."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slimcast_codec.packages.description import MeasureName, Scores
from slimcast_server.graphs import Tensors

Array = NDArray[Any]
Errors = NDArray[np.float64]
# Takes the original's and the rebuilt model's outputs for one sample, by name.
UserMeasure = Callable[[Tensors, Tensors], float]

# An unsteady model's worst sample counts as its second worst does. It keeps this share of its own
# loss, though, since it may be the only one that shows an object.
LEAST_OF_THE_WORST, FEWEST_TO_TEMPER = 0.25, 16


@dataclass(frozen=True)
class Odds:
    """Some of a tensor's values are probabilities, or their logits, so their loss is a KL.

    The weights describe that loss only for small errors. Training needs it for large ones too.
    """

    holds: Scores
    axis: int | None = None  # of a softmax; None for sigmoids
    where: tuple[Any, ...] = (...,)  # an index into the tensor
    temperature: float = 1.0


@dataclass(frozen=True)
class Measure:
    """Drift is the greatest mean, over the samples, of any of `errors`' entries, or its root."""

    name: MeasureName
    errors: Callable[[Tensors, Tensors], Errors]  # of the original's tensors and another model's
    reads: Sequence[str]  # the tensors that `errors` needs
    default_budget: float = float("nan")
    power: int = 1  # drift to this power grows as the weights' squared error does
    # For each tensor that it reads, how much each value's squared error counts, broadcast.
    # A tensor that comes from a softmax has the weights of that softmax's logits.
    weights: Callable[[Tensors], Tensors] = lambda _: {}
    odds: Mapping[str, Sequence[Odds]] = field(default_factory=dict)  # by the tensor's name
    # Whether the other model runs with the original's choices. If so, it must read their scores.
    held: bool = False
    # Whether the least noise can upset one sample's outputs. If so, the worst sample counts less.
    unsteady: bool = False

    def drift(self, errors: Errors, margin: float = 0.0) -> float:
        """Sum up errors of shape (samples, entries), plus `margin` standard errors."""
        if not np.isfinite(errors).all():
            return float("inf")
        if self.unsteady and len(errors) >= FEWEST_TO_TEMPER:
            second, worst = np.sort(errors, 0)[-2:]
            errors = np.minimum(errors, np.maximum(second, LEAST_OF_THE_WORST * worst))
        bounds = errors.mean(0) + margin * errors.std(0) / np.sqrt(max(len(errors) - 1, 1))
        return float(max(bounds.max(initial=0), 0) ** (1 / self.power))

    def guarding(self, other: Measure) -> Measure:
        """Add a measure of other tensors, so that its default budget counts as this one's."""
        rate = self.default_budget**self.power / other.default_budget**other.power
        return replace(
            self,
            errors=lambda *both: np.append(self.errors(*both), rate * other.errors(*both)),
            reads=[*self.reads, *other.reads],
            weights=lambda tensors: {
                **{name: rate * weight for name, weight in other.weights(tensors).items()},
                **self.weights(tensors),
            },
            odds={**other.odds, **self.odds},
            held=self.held or other.held,
        )


def custom(measure: UserMeasure, outputs: Sequence[str]) -> Measure:
    def errors(*both: Tensors) -> Errors:
        return np.array([float(measure(*({name: t[name] for name in outputs} for t in both)))])

    return Measure("custom", errors, outputs)
