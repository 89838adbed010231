"""Classifiers, and how to tell one from a model that only ends as one does."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from slimcast_codec.packages.description import Scores
from slimcast_server.errors import SamplesError
from slimcast_server.fidelity.figures.fidelity import Accuracy, Fidelity
from slimcast_server.fidelity.figures.intervals import change, share
from slimcast_server.fidelity.measures.measure import Array, Errors, Measure, Odds
from slimcast_server.fidelity.measures.probabilities import (
    categorical_kl,
    log_softmax,
    sums_to_one,
    uncertainty,
)
from slimcast_server.fidelity.tasks.task import TELLING_LABELS, Task, class_name
from slimcast_server.graphs import Tensors
from slimcast_server.samples import Origin, class_indices, plain

log = logging.getLogger(__name__)

DEFAULT_KL = 0.02
# If the class probabilities say less about the sample than this, in nats, then a model that
# ignored its input would come near the budget.
LEAST_INFORMATION = 0.1
# In a classifier's row, a few scores stand out above the rest. Its skew is 0.6 to 3, where an
# embedding's is about 0. A shorter row cannot show that.
LEAST_SKEW, LEAST_SCORES = 0.3, 10
TEMPERATURES, LEAST_UNCERTAINTY = (2.0, 4.0, 8.0, 16.0), 0.05
VANISHED = -80.0  # a log-probability so low may be a mask's
TOPS = (1, 5)
LARGEST_CLASS = 0.8  # labels of which one class has this share cannot show a model to be at chance

_Compared = tuple[Array, Array, int]  # each model's best classes, and the true one or -1


@dataclass(frozen=True)
class Classifier(Task):
    output: str
    class_names: Sequence[str]
    truth: Mapping[str, int]  # by the sample's name

    @property
    def reads(self) -> Sequence[str]:
        return [self.output, *self.measure.reads]

    @property
    def focus(self) -> Measure:
        """All classes count alike, as the field holds many that the samples do not."""
        alike = replace(self.guide, weights=lambda _: {self.output: np.ones(1)})
        return alike if self.guide.name == "kl" else self.guide

    def compare(
        self, before: Tensors, after: Tensors, origins: Sequence[Origin]
    ) -> list[_Compared]:
        was, now = (
            (-rows_of(each[self.output])).argsort(1, kind="stable")[:, : max(TOPS)]
            for each in (before, after)
        )
        truth = (
            [self.truth.get(each.name, -1) for each in origins] if self.truth else [-1] * len(was)
        )
        return list(zip(was, now, truth, strict=True))

    def in_words(self, compared: _Compared) -> tuple[str, str]:
        return class_name(self.class_names, compared[0][0]), class_name(
            self.class_names, compared[1][0]
        )

    def summarise(self, fidelity: Fidelity, compared: Sequence[_Compared]) -> Fidelity:
        before, after, truth = map(np.array, zip(*compared, strict=True))
        accuracy = []
        for top in (
            top for top in TOPS if (truth >= 0).any() and (top == 1 or top == before.shape[1])
        ):
            was, now = ((b[:, :top] == truth[:, None]).any(1)[truth >= 0] for b in (before, after))
            accuracy.append(Accuracy(top, len(was), share(was), share(now), change(was, now)))
        agreement = share(before[:, 0] == after[:, 0])
        return replace(fidelity, agreement=agreement, accuracy=tuple(accuracy))


def kl(name: str, scores: Scores, temperature: float = 1.0) -> Measure:
    def errors(*both: Tensors) -> Errors:
        p, q = (log_probabilities(each[name], scores, temperature) for each in both)
        return np.array([temperature**2 * categorical_kl(p, q, 1).mean()])

    def weights(original: Tensors) -> Tensors:
        probabilities = np.exp(log_probabilities(original[name], scores, temperature))
        return {
            name: (uncertainty(probabilities) / (2 * len(probabilities))).reshape(
                original[name].shape
            )
        }

    odds = {name: [Odds(scores, 1, temperature=temperature)]}
    return Measure("kl", errors, [name], DEFAULT_KL, weights=weights, odds=odds)


def rows_of(output: Array) -> Array:
    return output.reshape(len(output), -1)


def kind_of_scores(output: Array) -> Scores:
    return "probabilities" if sums_to_one(rows_of(output), 1) else "logits"


def log_probabilities(output: Array, scores: Scores, temperature: float = 1.0) -> Errors:
    """Return the logarithms of the class probabilities, as (samples, classes)."""
    tiniest = np.finfo(output.dtype).smallest_subnormal if scores == "probabilities" else -np.inf
    return log_softmax(np.maximum(rows_of(output), tiniest).astype(float), scores, 1, temperature)


def is_informative(logs: Errors, baseline: Errors | None = None) -> bool:
    """Say whether the class probabilities differ enough for KL to see damage.

    That is, from each sample's `baseline`, or else from the average of the samples.
    """
    if baseline is None:
        baseline = np.log(np.exp(logs).mean(0) + 1e-300)
    return bool(categorical_kl(logs, baseline, 1).mean() >= LEAST_INFORMATION)


def may_be_masked(logs: Errors) -> bool:
    """Say whether any probability vanishes, or any sample's lowest score is repeated."""
    lowest = logs.min(1, keepdims=True)
    return bool(lowest.min() < VANISHED or (logs == lowest).sum(1).max() > 1)


def few_stand_out(logs: Errors) -> bool:
    """Say whether these look like class scores, and not like an embedding or a regression."""
    centred = logs - logs.mean(0) - logs.mean(1, keepdims=True) + logs.mean()
    skewed = (centred**3).mean() > LEAST_SKEW * centred.var() ** 1.5
    return bool(logs.shape[1] >= LEAST_SCORES and skewed)


def softening(logs: Errors) -> float:
    """Choose a temperature at which most samples have some uncertainty.

    Otherwise one or two close calls would make up all the KL of a few samples.
    """
    for temperature in TEMPERATURES:
        likeliest = np.exp(log_probabilities(logs, "logits", temperature).max(1))
        if np.median(likeliest) < 1 - LEAST_UNCERTAINTY:
            break
    return temperature


def true_classes(
    labels: Mapping[str, str],
    names: Sequence[str],
    answers: Mapping[str, int],
    classes: int,
    kept: Sequence[int] = (),
    *,
    to_train_on: bool = False,
) -> dict[str, int]:
    """Say which class each label means. The original's `answers` show if they count from 1.

    If any classes are `kept`, the labels of all others are left out.
    Raises `SamplesError` if the original is no better than chance on them. Where there are too few
    to show that, it must follow any numbers that are `to_train_on`, or that name folders, which may
    be numbered by camera.
    """
    meaning = class_indices(set(labels.values()), names, classes)
    truth = {name: meaning[label] for name, label in labels.items() if label in meaning}
    known = [name for name in answers if name in truth]
    said, wanted = (np.array([each[name] for name in known], int) for each in (answers, truth))
    are_numbers = bool(known) and not {*map(plain, labels.values())} <= {*map(plain, names)}
    fits_from_one = not _follows(said, wanted) and _follows(said, wanted - 1)
    if are_numbers and min(truth.values()) > 0 and (classes in truth.values() or fits_from_one):
        log.info("The labels count from 1, so label 1 is taken for the model's first class.")
        truth, wanted = {name: index - 1 for name, index in truth.items()}, wanted - 1
    if kept:
        truth = {name: index for name, index in truth.items() if index in kept}
        said, wanted = said[np.isin(wanted, kept)], wanted[np.isin(wanted, kept)]
    if not len(wanted) or _follows(said, wanted):
        return truth
    if _are_telling(wanted):
        raise SamplesError(
            f"The original model gets {np.mean(said == wanted):.0%} of the labelled samples "
            "right, which is no better than chance; check --preprocess, and that the labels or "
            "the folders' names are the model's classes."
        )
    in_folders = all(label in name.split("/")[:-1] for name, label in labels.items())
    if are_numbers and (in_folders or to_train_on):
        log.warning(
            "Top-1 is not measured: the original's answers do not show that the labels' numbers "
            "are its classes. Give more labelled samples of more classes, or label them by name."
        )
        return {}
    return truth


def _are_telling(wanted: Array) -> bool:
    """Say whether these labels are many and varied enough to show that a model is at chance."""
    return len(wanted) >= TELLING_LABELS and Counter(wanted).most_common(1)[0][
        1
    ] <= LARGEST_CLASS * len(wanted)


def _follows(said: Array, wanted: Array) -> bool:
    """Say whether the answers are clearly better than ones that ignore the sample."""
    if not len(wanted):
        return False
    chance = np.mean(said[:, None] == wanted)
    noise = 2 * np.sqrt(chance * (1 - chance) / len(wanted))
    margin = np.clip(
        noise, *np.multiply((0.05 if _are_telling(wanted) else 1 / 3, 0.5), 1 - chance)
    )
    return bool(np.mean(said == wanted) > chance + margin)


def classifier_of(output: str, names: Sequence[str], truth: Mapping[str, int]) -> Classifier:
    """Make the task of a model that is known to give logits, with labels that are read already."""
    return Classifier(kl(output, "logits"), kl(output, "logits"), output, names, truth)
