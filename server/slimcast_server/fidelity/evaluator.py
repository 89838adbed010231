"""Judging a model against the original. The search, `pack`'s figures and the report all use it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from slimcast_server.fidelity.figures.fidelity import Changed, Fidelity
from slimcast_server.fidelity.figures.intervals import Estimate, Z
from slimcast_server.fidelity.figures.scenes import by_scenes
from slimcast_server.fidelity.measures.measure import Errors, Measure
from slimcast_server.fidelity.recording import Recording
from slimcast_server.fidelity.tasks.task import Task
from slimcast_server.graphs import Tensors
from slimcast_server.progress import Progress, silent

MOST_CHANGED = 8


@dataclass(frozen=True)
class Evaluator:
    """Judges any model against the original, for one task and on one set of samples."""

    task: Task
    original: Recording

    def drift(
        self, model: onnx.ModelProto, margin: float = 0.0, progress: Progress = silent
    ) -> float:
        """Return the model's drift, plus `margin` standard errors."""
        measure = self.task.measure
        return measure.drift(self._errors(model, measure, progress), margin)

    def disturbance(self, model: onnx.ModelProto) -> float:
        """Return the guiding loss in default budgets, which grows as the squared error does."""
        guide = self.task.guide
        return float(self._errors(model, guide).mean(0).sum() / guide.default_budget**guide.power)

    def fidelity(
        self,
        model: onnx.ModelProto,
        progress: Progress = silent,
        aliases: Mapping[str, str] | None = None,
    ) -> Fidelity:
        """Work out every figure. `aliases` are the model's own names for the original's tensors.

        Only the drift may be measured with the original's choices. All else is from its own.
        """
        task, feeds, errors, compared = self.task, self.original.feeds, [], []
        runs = self._real_and_measured(model, aliases)
        for batch, (real, measured) in enumerate(progress(runs, "Checking", len(feeds))):
            before = self.original.outputs[batch]
            found = task.measure.errors(before, measured)
            sound = real is measured or all(np.isfinite(each).all() for each in real.values())
            errors.append(found if sound else np.full_like(found, np.inf))
            if np.isfinite(errors[-1]).all():
                compared.append(task.compare(before, real, feeds.origins_of(batch)))
        drift = Estimate(*(task.measure.drift(np.array(errors), margin) for margin in (0, -Z, Z)))
        if len(compared) < len(errors):
            return Fidelity(task.measure.name, feeds.samples, drift, ())
        changed = tuple(self._most_changed(np.array(errors), compared))
        fidelity = Fidelity(task.measure.name, feeds.samples, drift, changed)
        fidelity = task.summarise(fidelity, [each for batch in compared for each in batch])
        return by_scenes(fidelity, feeds.scene_sizes)

    def _real_and_measured(
        self, model: onnx.ModelProto, aliases: Mapping[str, str] | None
    ) -> Iterator[tuple[Tensors, Tensors]]:
        original, measure = self.original, self.task.measure
        if not (measure.held and original.choices):
            return ((t, t) for t in original.replayed(model, self.task.reads, False, aliases))
        return zip(
            original.replayed(model, self.task.reads, False, aliases),
            original.replayed(model, measure.reads, True, aliases),
            strict=True,
        )

    def _errors(
        self, model: onnx.ModelProto, measure: Measure, progress: Progress = silent
    ) -> Errors:
        others = self.original.replayed(model, measure.reads, measure.held)
        pairs = zip(self.original.outputs, others, strict=True)
        measured = progress(pairs, "Measuring the drift", len(self.original))
        return np.array([measure.errors(*pair) for pair in measured])

    def _most_changed(self, errors: Errors, compared: Sequence[Sequence[Any]]) -> Iterator[Changed]:
        drifts = errors.max(1).clip(min=0) ** (1 / self.task.measure.power)
        for batch in np.argsort(-drifts, kind="stable")[:MOST_CHANGED].tolist():
            if drifts[batch] > 0:
                name = ", ".join(each.name for each in self.original.feeds.origins_of(batch))
                alone = len(compared[batch]) == 1
                words = self.task.in_words(compared[batch][0]) if alone else (None, None)
                yield Changed(name, float(drifts[batch]), *words)
