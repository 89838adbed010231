"""Rewrites that keep a model's function and leave each layer as one weight and one bias.

Batch norm must go before anything is rounded: it scales some channels up a thousandfold, and
others down to nothing.
"""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx.inliner import inline_local_functions

from slimcast_server.graphs.graph import Graph, hand_over, set_input
from slimcast_server.graphs.layer_nodes import LayerNode, Role
from slimcast_server.graphs.layers import MIN_WEIGHTS
from slimcast_server.graphs.onnx_file import FLOAT_TYPES
from slimcast_server.graphs.traits import operator
from slimcast_server.graphs.walking import array_of, input_of, only_reader

Vector = NDArray[np.float64]  # a value for each channel


def fold(model: onnx.ModelProto) -> onnx.ModelProto:
    graph = Graph(inlined(model))
    _lift_from_subgraphs(graph)
    for rewrite in (_lift_constant, _fold_into_layer):
        for node in graph.main:
            rewrite(graph, node)
    for name, value in list(graph.main.initializers.items()):
        if not value.uses() and not value.is_graph_output():
            del graph.main.initializers[name]
            if value.is_graph_input():
                graph.main.inputs.remove(value)
        elif model.ir_version < 4 and not value.is_graph_input():  # which lists every initializer
            graph.main.inputs.append(value)
    return graph.result()


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """Put each local function's nodes in its callers' places, so that its layers can be seen."""
    if model.functions:
        with suppress(RuntimeError, ValueError):  # such as a function of another opset
            return inline_local_functions(model)
    return model


def _lift_from_subgraphs(graph: Graph) -> None:
    """Move the weights that subgraphs hold to the main graph, where those can still read them."""
    subgraphs = list(graph.main.subgraphs())
    held = [value for body in subgraphs for value in body.initializers.values()]
    made = [value for body in subgraphs for node in body for value in node.outputs]
    names = Counter(value.name for value in (*held, *made))
    names.update([*graph.main.initializers, *(v.name for n in graph.main for v in n.outputs)])
    names.update(value.name for body in (graph.main, *subgraphs) for value in body.inputs)
    for value in (*held, *made):
        node, body, name = value.producer(), value.graph, str(value.name)
        if value.is_graph_input() or value.is_graph_output() or not isinstance(body, ir.Graph):
            continue
        array = _constant_result(node) if node and operator(node) == "Constant" else array_of(value)
        if array is None or array.dtype.kind != "f" or array.ndim < 2 or array.size < MIN_WEIGHTS:
            continue
        value.replace_all_uses_with(graph.constant(array, name, is_free=names[name] == 1))
        if node:
            body.remove(node, safe=True)
        else:
            del body.initializers[name]


def _lift_constant(graph: Graph, node: ir.Node) -> None:
    """Replace a node that only passes a parameter on with an initializer."""
    if not node.outputs or (output := node.outputs[0]).is_graph_output():
        return
    value = node.inputs[0] if operator(node) == "Identity" else None
    if (array := _constant_result(node)) is not None:
        value = graph.constant(array, str(output.name), is_free=True)
    if value is not None and value.is_initializer():
        output.replace_all_uses_with(value)
        graph.main.remove(node, safe=True)


def _constant_result(node: ir.Node) -> NDArray[Any] | None:
    kind = operator(node)
    if kind == "Constant":
        tensor = node.attributes.get_tensor("value")
        numeric = tensor is not None and tensor.dtype in (*FLOAT_TYPES, ir.DataType.INT64)
        return tensor.numpy() if numeric and tensor is not None else None
    if kind not in ("Transpose", "Reshape") or (source := node.inputs[0]) is None:
        return None
    # A constant that others read too would be stored twice.
    if only_reader(source) is None or (data := array_of(source)) is None:
        return None
    if kind == "Transpose":
        return data.transpose(node.attributes.get_ints("perm"))
    shape = array_of(node.inputs[1]) if len(node.inputs) == 2 else None
    return data.reshape(shape) if shape is not None and shape.all() else None


def _fold_into_layer(graph: Graph, node: ir.Node) -> None:
    """Give a layer that owns its weight a bias of its own, and take in any scaling after it."""
    if operator(node) not in ("Conv", "ConvTranspose", "Gemm"):
        return
    kernels = input_of(node, 1)
    if kernels is None or only_reader(kernels) is None or (weight := array_of(kernels)) is None:
        return
    if weight.dtype not in (np.float32, np.float16) or not weight.size or weight.ndim < 2:
        return
    if (layer := LayerNode.of(node, 1, weight.shape)) is None or layer.is_scaled:
        return
    channel, old_bias = _channel_of_weight(layer.role, weight.shape), layer.bias
    bias = np.zeros(layer.width, weight.dtype) if old_bias is None else array_of(old_bias)
    if bias is None or bias.shape != (layer.width,):
        return
    while affine := _affine_after(node.outputs[0], len(bias), weight.ndim):
        follower, scale, shift = affine
        with np.errstate(all="ignore"):
            new_weight = (weight * scale[channel]).astype(weight.dtype)
            new_bias = (bias * scale + shift).astype(weight.dtype)
        if not (np.isfinite(new_weight).all() and np.isfinite(new_bias).all()):
            break
        weight, bias = new_weight, new_bias
        hand_over(follower.outputs[0], node.outputs[0])
        graph.main.remove(follower, safe=True)
    kernels.const_value = ir.tensor(weight)
    if old_bias is not None and only_reader(old_bias) is not None:
        old_bias.const_value = ir.tensor(bias)
    else:
        set_input(node, 2, graph.constant(bias, f"{kernels.name}.bias"))


def _channel_of_weight(role: Role, shape: tuple[int, ...]) -> NDArray[np.intp]:
    """Return the output channel of each weight, in a shape that broadcasts against the weights."""
    rows, columns = np.arange(shape[0])[:, None], np.arange(shape[1])[None, :]
    if role.kind == "transposed":
        channel = rows // (shape[0] // role.groups) * shape[1] + columns
    else:
        channel = columns if role.inputs_first else rows
    return np.asarray(channel).reshape(channel.shape + (1,) * (len(shape) - 2))


def _affine_after(
    value: ir.Value, channels: int, rank: int
) -> tuple[ir.Node, Vector, Vector] | None:
    """Return `value`'s one reader, if all that it does is to scale and shift each channel."""
    node = only_reader(value)
    if node is None or operator(node) not in ("BatchNormalization", "Add", "Mul"):
        return None
    others = [array_of(other) for other in node.inputs if other is not value]
    arrays = [array.astype(np.float64) for array in others if array is not None]
    if len(arrays) < len(others) or len(node.outputs) != 1:
        return None
    if node.op_type == "BatchNormalization":
        if node.attributes.get_int("training_mode") or any(a.shape != (channels,) for a in arrays):
            return None
        gamma, beta, mean, variance = arrays
        with np.errstate(all="ignore"):
            scale = gamma / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
            return node, scale, beta - mean * scale
    shape = (1,) * (rank - arrays[0].ndim) + arrays[0].shape
    by_channel = len(shape) == rank and shape[1] in (1, channels) and arrays[0].size == shape[1]
    if node.attributes or not by_channel:
        return None
    vector = np.broadcast_to(arrays[0].reshape(-1), channels)
    ones, zeros = np.ones(channels), np.zeros(channels)
    return (node, vector, zeros) if node.op_type == "Mul" else (node, ones, vector)
