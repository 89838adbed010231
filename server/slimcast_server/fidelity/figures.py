"""How far a model is from the original, in the terms that its user knows."""

from dataclasses import dataclass

from slimcast_codec.description import MeasureName
from slimcast_server.fidelity.intervals import Estimate


@dataclass(frozen=True)
class Accuracy:
    top: int
    samples: int
    original: Estimate
    rebuilt: Estimate
    change: Estimate


@dataclass(frozen=True)
class Changed:
    name: str  # of the sample; for a model with a fixed batch, of all in the batch
    drift: float
    before: str | None  # the two models' answers in words, where the task has any
    after: str | None


@dataclass(frozen=True)
class Fidelity:
    measure: MeasureName
    samples: int
    drift: Estimate
    most_changed: tuple[Changed, ...]
    agreement: Estimate | None = None  # the share of a classifier's answers that did not change
    accuracy: tuple[Accuracy, ...] = ()  # empty without labels
