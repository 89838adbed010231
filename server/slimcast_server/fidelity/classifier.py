"""Classifiers, and how to tell one from a model that only ends as one does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slimcast_server.fidelity.figures import Accuracy, Fidelity
from slimcast_server.fidelity.intervals import change, share
from slimcast_server.fidelity.measures import Errors, log_probabilities
from slimcast_server.fidelity.task import Task
from slimcast_server.graphs import Tensors
from slimcast_server.samples import Feeds

# If the class probabilities say less about the sample than this, in nats, then a model that
# ignored its input would come near the budget.
LEAST_INFORMATION = 0.1
# In a classifier's row, a few scores stand out above the rest. Its skew is 0.6 to 3, where an
# embedding's is about 0. A shorter row cannot show that.
LEAST_SKEW, LEAST_SCORES = 0.3, 10
TEMPERATURES, LEAST_DOUBT = (2.0, 4.0, 8.0, 16.0), 0.05
TOPS = (1, 5)


@dataclass(frozen=True)
class Classifier(Task):
    """Its answer to a sample is the likeliest few classes, best first."""

    output: str
    classes: int
    class_names: Sequence[str]

    def answers(self, tensors: Tensors) -> list[NDArray[np.intp]]:
        rows = tensors[self.output].reshape(len(tensors[self.output]), -1)
        return list((-rows).argsort(1, kind="stable")[:, : max(TOPS)])

    def in_words(self, answer: NDArray[np.intp]) -> str:
        return self.class_names[answer[0]] if self.class_names else f"class {answer[0]}"

    def summarise(
        self, fidelity: Fidelity, before: Sequence[Any], after: Sequence[Any], feeds: Feeds
    ) -> Fidelity:
        best, truth = np.array([before, after]), feeds.truth(self.class_names, self.classes)
        hits, accuracy = (best == truth[:, None])[:, truth >= 0], []  # (2, samples, ranks)
        for top in TOPS:
            if hits.size and top < self.classes:
                was, now = hits[:, :, :top].any(2)
                accuracy.append(Accuracy(top, len(was), share(was), share(now), change(was, now)))
        agreement = share(best[0, :, 0] == best[1, :, 0])
        return replace(fidelity, agreement=agreement, accuracy=tuple(accuracy))


def doubt(logs: Errors, has_classes: bool) -> str | None:
    """Say why KL might not see damage to these log-probabilities, (samples, classes), if so.

    `has_classes` says that something else shows the outputs to be class scores.
    """
    if _information(logs) < LEAST_INFORMATION:
        return "The class probabilities hardly differ between samples"
    if not has_classes and (logs.shape[1] < LEAST_SCORES or _skew(logs) < LEAST_SKEW):
        return "The outputs could be an embedding or a regression as well as class scores"
    return None


def softening(logs: Errors) -> float:
    """Choose a temperature at which most samples are in some doubt.

    Otherwise one or two close calls would make up all the KL of a few samples.
    """
    for temperature in TEMPERATURES:
        likeliest = np.exp(log_probabilities(logs, "logits", temperature).max(1))
        if np.median(likeliest) < 1 - LEAST_DOUBT:
            break
    return temperature


def _information(logs: Errors) -> float:
    """Return the mean KL of each sample's class probabilities from their average."""
    probabilities = np.exp(logs)
    return float((probabilities * (logs - np.log(probabilities.mean(0) + 1e-300))).sum(1).mean())


def _skew(logs: Errors) -> float:
    centred = logs - logs.mean(0) - logs.mean(1, keepdims=True) + logs.mean()
    return float((centred**3).mean() / centred.var() ** 1.5)
