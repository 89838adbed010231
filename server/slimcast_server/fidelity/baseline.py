"""What a model gives with no help from its weights, which shows the values that they decide.

Masked places, padding, constants and inputs that are passed through are the same in the baseline
as in the original. They must not widen the scale that an error is measured against.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence

import onnx
from onnx import helper

from slimcast_server.errors import ModelError
from slimcast_server.fidelity.measures.decided import BASELINE_BATCHES
from slimcast_server.fidelity.recording import Recording
from slimcast_server.graphs import (
    FLOAT_LAYERS,
    FLOAT_TYPES,
    Tensors,
    all_tensors,
    operator,
)

log = logging.getLogger(__name__)


def baselines_of(seen: Recording, names: Sequence[str]) -> Sequence[Tensors]:
    """Run the first batches with every layer silenced. If the graph cannot run so, return none."""
    found = seen.outputs[:0]  # an empty spool in the same file
    try:
        for tensors in seen[:BASELINE_BATCHES].replayed(_silenced(seen.model), names, held=True):
            found.append(tensors)
    except ModelError as error:
        log.debug("The model has no baseline: %s", error)
        return ()
    return found


def _silenced(model: onnx.ModelProto) -> onnx.ModelProto:
    """Make each layer give 0.5 everywhere. Zero would not tell a ReLU's zeros from padding."""
    silent = onnx.ModelProto()
    silent.CopyFrom(model)
    tables = {t.name for t in all_tensors(model) if t.data_type in FLOAT_TYPES and len(t.dims) > 1}
    for body in (silent.graph, *silent.functions):
        _silence(body, tables)
    return silent


def _silence(body: onnx.GraphProto | onnx.FunctionProto, tables: set[str]) -> None:
    nodes = []
    for node in body.node:
        nodes.append(node)
        for attribute in (each for each in node.attribute if each.HasField("g")):
            _silence(attribute.g, tables)
        if operator(node) in FLOAT_LAYERS or (
            operator(node) == "Gather" and node.input[0] in tables
        ):
            for place, name in enumerate(node.output):
                if name:
                    node.output[place] = unused = f"{name}.unused"
                    nodes.append(helper.make_node("Sub", [unused, unused], [f"{name}.zero"]))
                    nodes.append(helper.make_node("Sigmoid", [f"{name}.zero"], [name]))
    del body.node[:]
    body.node.extend(nodes)
