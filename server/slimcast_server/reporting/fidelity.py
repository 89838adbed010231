"""How a model's answers differ from the original's, sample by sample."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np
import onnx
from numpy.typing import NDArray

from slimcast_codec.description import Description
from slimcast_server.packing import measures
from slimcast_server.packing.evidence import doubt
from slimcast_server.packing.half import emulate_half
from slimcast_server.packing.progress import Progress
from slimcast_server.packing.runner import Runner, Tensors
from slimcast_server.packing.samples import Feeds
from slimcast_server.packing.spool import Spool
from slimcast_server.reporting import intervals
from slimcast_server.reporting.errors import ReportError
from slimcast_server.reporting.intervals import Estimate
from slimcast_server.reporting.subjects import Subject

MOST_CHANGED = 8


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
    before: str | None  # a classifier's answers
    after: str | None


@dataclass(frozen=True)
class Fidelity:
    measure: str
    samples: int
    drift: Estimate
    agreement: Estimate | None
    accuracy: tuple[Accuracy, ...]  # empty without labels
    most_changed: tuple[Changed, ...]


class Comparer:
    """It runs the original once, and measures as `pack` did."""

    def __init__(
        self,
        original: Subject,
        described: Description,
        feeds: Feeds,
        file: IO[bytes],
        progress: Progress,
    ) -> None:
        self._original, self._described = original, described
        self._feeds, self._progress, self._answers = feeds, progress, Spool(file)
        for answer in self._run(original, original.model, "Running the original"):
            self._answers.append(answer)
        first = self._answers[0]
        floats = [name for name in original.observed if first[name].dtype.kind == "f"]
        if not floats:
            raise ReportError("The model has no floating-point result to compare.")
        self._scores = floats[0] if self._classifies(floats[0]) else None
        if self._scores and described.scores:
            self._measure = measures.kl(self._scores, described.scores)
        else:
            self._measure = measures.relative(floats, self._answers)

    def drift(self, model: onnx.ModelProto, name: str) -> float:
        """Of a variant of the original."""
        pairs = zip(self._answers, self._run(self._original, model, f"Running {name}"), strict=True)
        return self._measure.drift(np.array([self._measure.errors(*pair) for pair in pairs]))

    def fidelity(self, rebuilt: Subject) -> Fidelity:
        errors, ranks = [], []
        answers = self._run(rebuilt, rebuilt.model, "Running the rebuilt model")
        for before, after in zip(self._answers, answers, strict=True):
            self._require_alike(before, after)
            errors.append(self._measure.errors(before, after))
            if self._scores:
                rows = (each[self._scores] for each in (before, after))
                ranks.append([(-row.reshape(len(row), -1)).argsort(1)[:, :5] for row in rows])
        drift = intervals.drift(self._measure, np.array(errors))
        if not np.isfinite(drift.value):
            raise ReportError("A model gives NaN or infinity on these samples; check them.")
        best = np.concatenate(ranks, axis=1) if ranks else None  # (2, samples, 5)
        return Fidelity(
            measure=self._measure.name,
            samples=self._feeds.samples,
            drift=drift,
            agreement=None if best is None else intervals.share(best[0, :, 0] == best[1, :, 0]),
            accuracy=() if best is None else tuple(self._accuracies(best)),
            most_changed=tuple(self._most_changed(np.array(errors), ranks)),
        )

    def _classifies(self, output: str) -> bool:
        """As `pack` found, or as it would have if it measured nothing."""
        scores, drift = self._described.scores, self._described.drift
        if scores is None or (drift and drift.measure != "custom"):
            return bool(scores and drift and drift.measure == "kl")
        logs = [measures.log_probabilities(answer[output], scores) for answer in self._answers]
        known = self._described.class_names or scores == "probabilities" or any(self._feeds.labels)
        return doubt(np.concatenate(logs), bool(known)) is None

    def _run(self, subject: Subject, model: onnx.ModelProto, stage: str) -> Iterator[Tensors]:
        """By the original's names."""
        run = Runner(emulate_half(model), subject.observed)
        for feed in self._progress(self._feeds, stage):
            answer = run({subject.inputs[name]: array for name, array in feed.items()})
            yield dict(zip(self._original.observed, answer.values(), strict=True))

    def _require_alike(self, before: Tensors, after: Tensors) -> None:
        if self._scores and measures.kind_of_scores(before[self._scores]) != self._described.scores:
            raise ReportError("Only one of the models ends in a softmax; export both alike.")
        for name, array in before.items():
            if array.shape != after[name].shape:
                raise ReportError(
                    f"The original's {name} has shape {array.shape} and the package's "
                    f"{after[name].shape}; give a model with the same task."
                )

    def _accuracies(self, best: NDArray[np.intp]) -> Iterator[Accuracy]:
        classes = self._answers[0][self._scores or ""][0].size
        truth = self._feeds.truth(self._described.class_names, classes)
        hits = (best == truth[:, None])[:, truth >= 0]
        for top in (1, 5):
            if hits.size and top < classes:
                before, after = hits[:, :, :top].any(2)
                shares = intervals.share(before), intervals.share(after)
                yield Accuracy(top, len(before), *shares, intervals.change(before, after))

    def _most_changed(
        self, errors: measures.Errors, ranks: list[list[NDArray[np.intp]]]
    ) -> Iterator[Changed]:
        drifts = errors.max(1).clip(min=0) ** (1 / self._measure.power)
        names = dict(enumerate(self._described.class_names))
        for index in np.argsort(-drifts, kind="stable")[:MOST_CHANGED]:
            batch = self._feeds.batches[index]
            answers: list[str | None] = [None, None]
            if ranks and len(batch) == 1:
                answers = [names.get(top[0, 0], f"class {top[0, 0]}") for top in ranks[index]]
            if drifts[index] > 0:
                name = ", ".join(self._feeds.names[entry] for entry in batch)
                yield Changed(name, float(drifts[index]), *answers)
