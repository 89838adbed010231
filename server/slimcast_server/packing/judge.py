"""Comparing models with the original, whose answers are computed once."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np
import onnx

from slimcast_codec.description import Description, Drift
from slimcast_server.packing import measures
from slimcast_server.packing.errors import ModelError
from slimcast_server.packing.evidence import doubt, softening
from slimcast_server.packing.half import emulate_half
from slimcast_server.packing.measures import Errors, Measure, UserMeasure
from slimcast_server.packing.progress import Progress
from slimcast_server.packing.runner import Runner, Tensors
from slimcast_server.packing.samples import Feeds, Splits
from slimcast_server.packing.spool import Spool
from slimcast_server.packing.task import observed_tensors

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fidelity:
    """On the samples that neither calibration nor the search saw."""

    drift: Drift
    agreement: float | None = None  # the share of a classifier's answers that did not change
    original_top1: float | None = None
    rebuilt_top1: float | None = None


@dataclass(frozen=True)
class _Answered:
    feeds: Feeds
    originals: Spool


class Judge:
    """`trusted` says that the user named the task, where otherwise it was guessed."""

    def __init__(
        self,
        original: onnx.ModelProto,
        described: Description,
        splits: Splits,
        user_measure: UserMeasure | None,
        trusted: bool,
        file: IO[bytes],
        progress: Progress,
    ) -> None:
        self._described, self._progress = described, progress
        observed = observed_tensors(original)
        outputs = [port.name for port in described.outputs if port.dtype != "other"]
        self._names = [*observed, *outputs]
        run = Runner(emulate_half(original), self._names)
        further = splits.calibration[-len(splits.probes) * 2 :]  # to show what is typical
        self._search, self._check, typical = self._answer(
            run, (splits.search, splits.check, further), file
        )
        self._probes = _Answered(splits.probes, self._search.originals[: len(splits.probes)])
        seen = self._search.originals + typical.originals
        self.scores = described.scores and measures.kind_of_scores(
            seen[0][described.outputs[0].name]
        )
        self.measure, self.probe_measure = self._choose_measures(observed, seen, trusted)
        if user_measure:
            self.measure = measures.custom(
                lambda *both: user_measure(*({n: t[n] for n in outputs} for t in both))
            )

    def disturbance(self, model: onnx.ModelProto) -> float:
        """On the probes, in default budgets. It grows as the squared error does."""
        measure = self.probe_measure
        errors = self._errors(measure, model, self._probes)
        return float(errors.mean(0).sum() / measure.default_budget**measure.power)

    def bound(self, model: onnx.ModelProto, margin: float) -> float:
        """The drift on the search's samples, plus `margin` standard errors."""
        return self.measure.drift(self._errors(self.measure, model, self._search), margin)

    def fidelity(self, model: onnx.ModelProto) -> Fidelity:
        errors, answers = [], []
        for original, rebuilt in self._progress(self._pairs(model, self._check), "Checking"):
            errors.append(self.measure.errors(original, rebuilt))
            if self._described.task == "classifier":
                scores = [
                    tensors[self._described.outputs[0].name] for tensors in (original, rebuilt)
                ]
                answers.append([s.reshape(len(s), -1).argmax(1) for s in scores])
                classes = scores[0][0].size
        feeds = self._check.feeds
        drift = Drift(self.measure.drift(np.array(errors)), self.measure.name, feeds.samples)
        if not answers:
            return Fidelity(drift)
        before, after = np.concatenate(answers, axis=1)
        truth = feeds.truth(self._described.class_names, classes)
        known = truth >= 0
        top1 = [
            float(np.mean(answer[known] == truth[known])) if known.any() else None
            for answer in (before, after)
        ]
        return Fidelity(drift, float(np.mean(before == after)), *top1)

    def _answer(self, run: Runner, sets: Sequence[Feeds], file: IO[bytes]) -> list[_Answered]:
        answered = [_Answered(feeds, Spool(file)) for feeds in sets]
        work = [(each, index) for each in answered for index in range(len(each.feeds))]
        for each, index in self._progress(work, "Running the original"):
            tensors = run(each.feeds[index])
            if not all(np.isfinite(array).all() for array in tensors.values()):
                raise ModelError(
                    "The original model gives NaN or infinity on a sample, so no loss can be "
                    "measured; check the preprocessing, or use --lossless."
                )
            each.originals.append(tensors)
        return answered

    def _choose_measures(
        self, observed: Sequence[str], originals: Sequence[Tensors], trusted: bool
    ) -> tuple[Measure, Measure]:
        """The one that is reported, and the one that ranks the layers."""
        floats = [name for name in observed if originals[0][name].dtype.kind == "f"]
        if not floats:
            raise ModelError("The model has no floating-point result to measure; use --lossless.")
        if scores := self.scores:
            name = floats[0]
            logs = np.concatenate([measures.log_probabilities(o[name], scores) for o in originals])
            labelled = len(set(self._check.feeds.labels) - {None}) == logs.shape[1]
            has_classes = labelled or scores == "probabilities" or bool(self._described.class_names)
            if trusted or not (reason := doubt(logs, has_classes)):
                return measures.kl(name, scores), measures.kl(name, scores, softening(logs))
            log.warning(
                "%s, so drift is measured as relative error; if it is a classifier, "
                "--task classifier gives a smaller package.",
                reason,
            )
        relative = measures.relative(floats, originals)
        return relative, relative

    def _errors(self, measure: Measure, model: onnx.ModelProto, answered: _Answered) -> Errors:
        return np.array([measure.errors(*pair) for pair in self._pairs(model, answered)])

    def _pairs(
        self, model: onnx.ModelProto, answered: _Answered
    ) -> Iterator[tuple[Tensors, Tensors]]:
        run = Runner(emulate_half(model), self._names)
        for feed, original in zip(answered.feeds, answered.originals, strict=True):
            yield original, run(feed)
