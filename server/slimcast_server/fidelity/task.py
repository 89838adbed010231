"""A task: what a model is for, and so what it means for another model to be close to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from slimcast_server.fidelity.figures import Fidelity
from slimcast_server.fidelity.measures import Measure
from slimcast_server.graphs import Tensors
from slimcast_server.samples import Feeds


@dataclass(frozen=True)
class Task:
    """The task of a model whose outputs are only numbers. Each task that knows more extends it."""

    measure: Measure  # the loss that is reported as drift
    guide: Measure  # the loss that seeds the gradients and weighs the layers

    @property
    def reads(self) -> Sequence[str]:
        """The tensors that a model must give to be judged."""
        return [*self.guide.reads, *self.measure.reads]

    def answers(self, tensors: Tensors) -> Sequence[Any]:
        """Return what a user would see for each sample of a batch, in a form that is small."""
        return ()

    def in_words(self, answer: Any) -> str | None:
        return None

    def summarise(
        self, fidelity: Fidelity, before: Sequence[Any], after: Sequence[Any], feeds: Feeds
    ) -> Fidelity:
        """Add the task's own figures, from both models' answers to all the samples."""
        return fidelity
