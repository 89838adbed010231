"""A task: what a model is for, and so what it means for another model to be close to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from slimcast_codec.packages.description import Preprocessing
from slimcast_server.errors import SamplesError
from slimcast_server.fidelity.figures.fidelity import ClassScore, Fidelity, Score
from slimcast_server.fidelity.figures.intervals import (
    Estimate,
    bootstrapped,
    class_means,
    resamplings,
)
from slimcast_server.fidelity.measures.measure import Array, Measure
from slimcast_server.fidelity.recording import Recording
from slimcast_server.graphs import Tensors
from slimcast_server.samples import Origin

TELLING_LABELS = 16  # fewer cannot show that a model is useless
USELESS = 0.02  # an original whose mAP or mIoU is lower is not being read or fed rightly


@dataclass(frozen=True)
class Task:
    """The task of a model whose outputs are only numbers. Each task that knows more extends it."""

    measure: Measure  # the loss that is reported as drift
    guide: Measure  # the loss by which each layer's sensitivity is measured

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


@dataclass(frozen=True)
class ScoredTask(Task):
    """A task whose figure is a mean over its classes, as mAP and mIoU are.

    What `compare` returns has the tally `agreed`, of the other model against the original, and
    `labelled`, which is None or each model's tally against the labels.
    """

    figure: ClassVar[str]
    suspects: ClassVar[str]  # the options that most likely make the original useless
    how: Preprocessing | None
    class_names: Sequence[str]
    truth: Mapping[str, Any]  # by the sample's name

    def by_class(self, tallies: Sequence[Any], draws: Array) -> tuple[Array, Array]:
        """Return each class's count of true boxes or pixels, and its figure as (draws, classes).

        `draws`, (draws, samples), says how often each sample counts.
        """
        raise NotImplementedError

    def summarise(self, fidelity: Fidelity, compared: Sequence[Any]) -> Fidelity:
        agreement, score = self.figures(compared, self.figure)
        return replace(fidelity, agreement=agreement, score=score)

    def figures(self, compared: Sequence[Any], name: str) -> tuple[Estimate, Score | None]:
        """Return the agreement and, if any sample has labels, the figure of that `name`."""
        _, agreed = self.by_class([each.agreed for each in compared], resamplings(len(compared)))
        pairs = [each.labelled for each in compared if each.labelled]
        return bootstrapped(class_means(agreed)), self._score(pairs, name) if pairs else None

    def require_useful(self, seen: Recording) -> None:
        """Refuse labels on which the original finds nothing."""
        batches = enumerate(seen.outputs if self.truth else ())
        compared = (c for i, o in batches for c in self.compare(o, o, seen.feeds.origins_of(i)))
        if tallies := [each.labelled[0] for each in compared if each.labelled]:
            counts, figures = self.by_class(tallies, np.ones((1, len(tallies))))
            if counts.sum() >= TELLING_LABELS and (found := class_means(figures)[0]) < USELESS:
                raise SamplesError(
                    f"The original model scores a {self.figure} of {100 * found:.1f} on the labels;"
                    f" check {self.suspects}, and that the labels number the classes as it does."
                )

    def _score(self, pairs: Sequence[tuple[Any, Any]], name: str) -> Score | None:
        draws, names = resamplings(len(pairs)), self.class_names
        (counts, before), (_, after) = (self.by_class(t, draws) for t in zip(*pairs, strict=True))
        classes = tuple(
            ClassScore(
                class_name(names, i), int(counts[i]), float(before[0, i]), float(after[0, i])
            )
            for i in np.flatnonzero(counts).tolist()
        )
        was, now = class_means(before), class_means(after)
        estimates = bootstrapped(was), bootstrapped(now), bootstrapped(now - was)
        return Score(name, len(pairs), *estimates, classes) if classes else None


def class_name(names: Sequence[str], index: int) -> str:
    return names[index] if 0 <= index < len(names) else f"class {index}"
