"""Comparing models with the original, whose outputs are computed once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np
import onnx

from slimcast_server.errors import ModelError
from slimcast_server.fidelity.figures import Changed, Fidelity
from slimcast_server.fidelity.intervals import Estimate, Z
from slimcast_server.fidelity.measures import Errors, Measure
from slimcast_server.fidelity.task import Task
from slimcast_server.graphs import Runner, Tensors, emulate_half, observed_tensors, output_ports
from slimcast_server.progress import Progress, silent
from slimcast_server.samples import Feeds, Spool

MOST_CHANGED = 8


@dataclass(frozen=True)
class Recording:
    """Some samples, and what the original model gives for each batch of them."""

    feeds: Feeds
    outputs: Spool
    observed: Sequence[str]  # the tensors among them that show whether the outputs have moved

    def __getitem__(self, batches: slice) -> Recording:
        return replace(self, feeds=self.feeds[batches], outputs=self.outputs[batches])

    def __add__(self, other: Recording) -> Recording:
        feeds = replace(self.feeds, batches=self.feeds.batches + other.feeds.batches)
        return replace(self, feeds=feeds, outputs=self.outputs + other.outputs)


def record(model: onnx.ModelProto, feeds: Feeds, file: IO[bytes], progress: Progress) -> Recording:
    """Run the original, and keep its outputs in `file`."""
    observed, outputs = observed_tensors(model), Spool(file)
    numeric = [port.name for port in output_ports(model) if port.dtype != "other"]
    run = Runner(emulate_half(model), [*observed, *numeric])
    for feed in progress(feeds, "Running the original"):
        tensors = run(feed)
        if not all(np.isfinite(array).all() for array in tensors.values()):
            raise ModelError(
                "The original model gives NaN or infinity on a sample, so no loss can be "
                "measured; check the preprocessing, or use --lossless."
            )
        outputs.append(tensors)
    return Recording(feeds, outputs, observed)


@dataclass(frozen=True)
class Evaluator:
    """Judges any model against the original, for one task and on one set of samples."""

    task: Task
    original: Recording

    def drift(self, model: onnx.ModelProto, margin: float = 0.0) -> float:
        """Return the model's drift, plus `margin` standard errors."""
        measure = self.task.measure
        return measure.drift(self._errors(model, measure), margin)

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
        """Work out every figure. `aliases` are the model's own names for the original's tensors."""
        task, feeds, errors, answers = self.task, self.original.feeds, [], []
        for before, after in progress(self._pairs(model, task.reads, aliases or {}), "Checking"):
            errors.append(task.measure.errors(before, after))
            answers.append((task.answers(before), task.answers(after)))
        drift = Estimate(*(task.measure.drift(np.array(errors), margin) for margin in (0, -Z, Z)))
        changed = tuple(self._most_changed(np.array(errors), answers))
        fidelity = Fidelity(task.measure.name, feeds.samples, drift, changed)
        was, now = ([each for batch in answers for each in batch[side]] for side in (0, 1))
        return task.summarise(fidelity, was, now, feeds) if np.isfinite(drift.value) else fidelity

    def _errors(self, model: onnx.ModelProto, measure: Measure) -> Errors:
        return np.array([measure.errors(*pair) for pair in self._pairs(model, measure.reads, {})])

    def _pairs(
        self, model: onnx.ModelProto, names: Sequence[str], aliases: Mapping[str, str]
    ) -> Iterator[tuple[Tensors, Tensors]]:
        own = {name: aliases.get(name, name) for name in names}
        run = Runner(emulate_half(model), list(own.values()))
        for feed, original in zip(self.original.feeds, self.original.outputs, strict=True):
            tensors = run({aliases.get(name, name): array for name, array in feed.items()})
            yield original, {name: tensors[alias] for name, alias in own.items()}

    def _most_changed(
        self, errors: Errors, answers: Sequence[tuple[Sequence[Any], ...]]
    ) -> Iterator[Changed]:
        feeds, drifts = (
            self.original.feeds,
            errors.max(1).clip(min=0) ** (1 / self.task.measure.power),
        )
        for index in np.argsort(-drifts, kind="stable")[:MOST_CHANGED]:
            if drifts[index] > 0:
                name = ", ".join(feeds.names[entry] for entry in feeds.batches[index])
                words = (self.task.in_words(a[0]) if len(a) == 1 else None for a in answers[index])
                yield Changed(name, float(drifts[index]), *words)
