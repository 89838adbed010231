"""A model that arrives quantised, whose weights need to travel only as their integers."""

from __future__ import annotations

import numpy as np
import onnx

from slimcast_codec import limits
from slimcast_codec.weights.quantised import LARGEST_FACTOR, SMALLEST_FACTOR, Quantised
from slimcast_server.graphs import Graph, Runner, Tensors, attributes


def quantised_weights(model: onnx.ModelProto, feed: Tensors) -> dict[str, Quantised]:
    """Return, for each weight that only a Q reads, a form that gives the same integers."""
    graph = Graph(model)
    weights = {
        t.name for t in model.graph.initializer if len(t.dims) > 1 and t.data_type == t.FLOAT
    }
    nodes = [
        node
        for node in model.graph.node
        if node.op_type == "QuantizeLinear"
        and node.input[0] in weights
        and graph.only_reader(node.input[0]) is not None
    ]
    if not nodes:
        return {}
    # Exporters make a step or a zero point in many ways, so the graph itself works them out.
    names = [name for node in nodes for name in (*node.input[1:], *node.output) if name]
    tensors = Runner(model, names, optimise=False)(feed)
    return {node.input[0]: form for node in nodes if (form := _form(node, tensors))}


def _form(node: onnx.NodeProto, tensors: Tensors) -> Quantised | None:
    integers, steps = tensors[node.output[0]], tensors[node.input[1]]
    axis = attributes(node).get("axis", 1) % integers.ndim if steps.size > 1 else 0
    plain = integers.dtype in (np.int8, np.uint8) and steps.ndim <= 1
    in_range = SMALLEST_FACTOR <= steps.min() <= steps.max() <= LARGEST_FACTOR
    if not (plain and in_range and 0 < integers[:1].size <= limits.BLOCK_WEIGHTS):
        return None
    along = [-1 if each == axis else 1 for each in range(integers.ndim)]
    zeros = tensors[node.input[2]].reshape(along) if any(node.input[2:]) else 0
    rows, columns = np.ones(len(integers), np.float32), np.ones(integers.shape[1:], np.float32)
    if axis:
        columns *= steps.reshape(along[1:])
    else:
        rows *= steps
    coefficients = (integers.astype(np.int16) - zeros).reshape(len(rows), -1, 1)
    return Quantised(np.ones((1, 1), np.int16), rows, columns.ravel(), coefficients)
