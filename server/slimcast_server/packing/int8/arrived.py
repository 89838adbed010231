"""A model that arrives quantised, whose weights need to travel only as their integers."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir

from slimcast_codec import limits
from slimcast_codec.weights.quantised import LARGEST_FACTOR, SMALLEST_FACTOR, Quantised
from slimcast_server.graphs import Graph, Runner, Tensors, is_quantised, names, only_reader


def quantised_weights(model: onnx.ModelProto, feed: Tensors) -> dict[str, Quantised]:
    """Return, for each weight that only a Q reads, a form that gives the same integers."""
    initializers = Graph(model).main.initializers.values() if is_quantised(model) else ()
    weights = (v for v in initializers if v.dtype == ir.DataType.FLOAT and len(v.shape or ()) > 1)
    readers = ((value, only_reader(value)) for value in weights)
    nodes = {
        str(value.name): node
        for value, node in readers
        if node and node.op_type == "QuantizeLinear" and node.inputs[0] is value
    }
    if not nodes:
        return {}
    # Exporters make a step or a zero point in many ways, so the graph itself works them out.
    wanted = (value for node in nodes.values() for value in (*node.inputs[1:], *node.outputs))
    tensors = Runner(model, names(filter(None, wanted)), optimise=False)(feed)
    return {name: form for name, node in nodes.items() if (form := _form(node, tensors))}


def _form(node: ir.Node, tensors: Tensors) -> Quantised | None:
    given = filter(None, (*node.outputs, *node.inputs[1:]))
    integers, steps, *zero_points = (tensors[name] for name in names(given))
    axis = node.attributes.get_int("axis", 1) % integers.ndim if steps.size > 1 else 0
    plain = integers.dtype in (np.int8, np.uint8) and steps.ndim <= 1
    in_range = SMALLEST_FACTOR <= steps.min() <= steps.max() <= LARGEST_FACTOR
    if not (plain and in_range and 0 < integers[:1].size <= limits.BLOCK_WEIGHTS):
        return None
    along = [-1 if each == axis else 1 for each in range(integers.ndim)]
    zeros = zero_points[0].reshape(along) if zero_points else 0
    rows, columns = np.ones(len(integers), np.float32), np.ones(integers.shape[1:], np.float32)
    if axis:
        columns *= steps.reshape(along[1:])
    else:
        rows *= steps
    coefficients = (integers.astype(np.int16) - zeros).reshape(len(rows), -1, 1)
    return Quantised(np.ones((1, 1), np.int16), rows, columns.ravel(), coefficients)
