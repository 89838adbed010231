"""A task: what a model is for, and so what it means for another model to be close to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slimcast_server.fidelity.figures.fidelity import ClassScore, Fidelity, Score
from slimcast_server.fidelity.figures.intervals import bootstrapped, class_means
from slimcast_server.fidelity.measures.measure import Array, Measure
from slimcast_server.graphs import Tensors
from slimcast_server.samples import Origin


@dataclass(frozen=True)
class Task:
    """The task of a model whose outputs are only numbers. Each task that knows more extends it."""

    measure: Measure  # the loss that is reported as drift
    guide: Measure  # the loss that weighs the layers

    @property
    def reads(self) -> Sequence[str]:
        """The tensors that a model must give to be judged."""
        return self.measure.reads

    @property
    def focus(self) -> Measure:
        """The loss whose gradients show which channels and places of a layer matter."""
        return self.guide

    def compare(self, before: Tensors, after: Tensors, origins: Sequence[Origin]) -> Sequence[Any]:
        """Return, for each sample of a batch, the little that `summarise` needs to know of it."""
        return ()

    def in_words(self, compared: Any) -> tuple[str | None, str | None]:
        """Say what the original and the other model answered to one sample."""
        return None, None

    def summarise(self, fidelity: Fidelity, compared: Sequence[Any]) -> Fidelity:
        """Add the figures that the task's users know, over all the samples."""
        return fidelity


def class_name(names: Sequence[str], index: int) -> str:
    return names[index] if 0 <= index < len(names) else f"class {index}"


def scored(
    name: str, samples: int, counts: Array, before: Array, after: Array, names: Sequence[str]
) -> Score:
    """Sum up each model's figure for each class, which come as (resamplings, classes)."""
    was, now = class_means(before), class_means(after)
    by_class = tuple(
        ClassScore(class_name(names, i), int(counts[i]), float(before[0, i]), float(after[0, i]))
        for i in np.flatnonzero(counts).tolist()
    )
    change = bootstrapped(now - was)
    return Score(name, samples, bootstrapped(was), bootstrapped(now), change, by_class)
