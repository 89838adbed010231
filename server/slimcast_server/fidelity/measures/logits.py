"""The error of probabilities, as that of their logits where the original is uncertain.

KL is half the squared error of a logit times its uncertainty. So twice the KL over the
uncertainty is a mean squared error that no number of sure answers can dilute.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from slimcast_server.fidelity.measures.measure import Array, Errors, Odds
from slimcast_server.fidelity.measures.probabilities import (
    bernoulli_kl,
    categorical_kl,
    log_softmax,
    uncertainty,
)


@dataclass(frozen=True)
class Logits:
    """A tensor of probabilities, or of their logits: of a softmax along `axis`, or of sigmoids."""

    holds: Literal["logits", "probabilities"]
    axis: int | None
    unit: float = 1.0  # the squared error of logits that counts as 1
    typical: float = 1.0  # a sample's mean uncertainty

    def fitted(self, samples: Iterable[tuple[Array, Array | float]]) -> Logits:
        """Measure the typical uncertainty, on samples with their gates."""
        means = [
            np.mean(gate * uncertainty(self.probabilities(each)))
            for each, gate in samples
            if each.size
        ]
        return replace(self, typical=float(np.mean(means)) if any(means) else 1.0)

    @property
    def odds(self) -> list[Odds]:
        return [Odds(self.holds, self.axis)]

    def probabilities(self, values: Array) -> Array:
        if self.holds == "probabilities":
            return values
        if self.axis is None:
            return np.asarray(0.5 + 0.5 * np.tanh(0.5 * values.astype(np.float32)))
        return np.asarray(np.exp(log_softmax(values, "logits", self.axis)))

    def errors(self, original: Array, other: Array, gate: Array | float) -> Errors:
        if self.axis is None:
            kl = bernoulli_kl(self.probabilities(original), self.probabilities(other))
        else:
            p, q = (log_softmax(each, self.holds, self.axis) for each in (original, other))
            kl = categorical_kl(p, q, self.axis)
        return np.array([2 * np.sum(gate * kl, dtype=np.float64) / self._total(original)])

    def weights(self, original: Array, gate: Array | float) -> Array:
        uncertainties = uncertainty(self.probabilities(original))
        after_sigmoid = self.holds == "probabilities" and self.axis is None
        return np.asarray(
            gate * (1 / uncertainties if after_sigmoid else uncertainties) / self._total(original)
        )

    def _total(self, original: Array) -> float:
        return self.unit * self.typical * max(original.size, 1)
