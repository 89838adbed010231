"""Making a whole measure from a recording, so that nothing that a user gets goes unmeasured."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from slimcast_server.errors import ModelError
from slimcast_server.fidelity.baseline import baselines_of
from slimcast_server.fidelity.measures.decided import Observed
from slimcast_server.fidelity.measures.detection import Reader, detection
from slimcast_server.fidelity.measures.measure import Measure
from slimcast_server.fidelity.measures.ranking import ranking
from slimcast_server.fidelity.measures.relative import relative
from slimcast_server.fidelity.recording import Recording
from slimcast_server.graphs import Graph, Part, nested, observed_tensors, operator, output_ports

# An NMS in the graph hides most rows, and their loss. This packs such a model as it would without.
DEFAULT_AFTER_NMS = 0.02


def observed(seen: Recording, names: Sequence[str]) -> Observed:
    return Observed(seen.outputs, baselines_of(seen, names))


def relative_measure(seen: Recording) -> Measure:
    """Measure each of the outputs' parts as plain numbers."""
    if not seen.parts:
        raise ModelError("The model has no floating-point result to measure; use --lossless.")
    return relative(seen.parts, observed(seen, [part.name for part in seen.parts]))


def detector_measure(read: Reader, seen: Recording) -> Measure:
    """Boxes that follow a choice which cannot be held have no order, so its inputs are measured."""
    steady = observed_tensors(seen.model, holding=True)
    if not {read.head.boxes.output, read.head.scores.output} <= set(steady):
        return relative_measure(seen)
    measure = guarded(replace(detection(read, seen.outputs), held=True), seen)
    kinds = {operator(inner) for node in Graph(seen.model).main for inner in nested(node)}
    suppresses = "NonMaxSuppression" in kinds
    return replace(measure, default_budget=DEFAULT_AFTER_NMS) if suppresses else measure


def guarded(measure: Measure, seen: Recording) -> Measure:
    """Add the outputs that a task's own measure does not read, and any held choices' scores."""
    first, steady = seen.outputs[0], observed_tensors(seen.model, holding=True)
    outputs = [port.name for port in output_ports(seen.model) if port.name in steady]
    if others := [name for name in outputs if name in first and name not in measure.reads]:
        measure = measure.guarding(relative([*map(Part, others)], observed(seen, others)))
    scores = dict.fromkeys(name for choice in seen.choices for name in choice.scores)
    if measure.held and (unread := [name for name in scores if name not in measure.reads]):
        measure = measure.guarding(ranking(unread, observed(seen, unread)))
    return measure
