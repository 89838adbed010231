"""A model's parameters, and its multiply-accumulates on a real sample."""

import math

import onnx
import onnx_ir as ir

from slimcast_server.graphs.graph import Graph
from slimcast_server.graphs.onnx_file import all_tensors, dtype_name
from slimcast_server.graphs.runner import Runner, Tensors
from slimcast_server.graphs.traits import CONVOLUTIONS, LINEAR, operator
from slimcast_server.graphs.walking import names

WEIGHT_TYPES = ("float", "int8", "uint8")


def is_parameter(tensor: onnx.TensorProto) -> bool:
    return bool(tensor.dims) and dtype_name(tensor.data_type).startswith(WEIGHT_TYPES)


def parameters(model: onnx.ModelProto) -> int:
    return sum(math.prod(tensor.dims) for tensor in all_tensors(model) if is_parameter(tensor))


def count_macs(model: onnx.ModelProto, feed: Tensors) -> int:
    """Count those of the convolutions and matrix products outside subgraphs, for one call."""
    graph = Graph(model)
    operands = {node: _operands(node) for node in graph.main if operator(node) in LINEAR}
    asked = {}
    for name in {name for each in operands.values() for name in each}:
        graph.main.append(shape := graph.node("Shape", graph.values[name], named=f"{name}.shape"))
        (asked[name],) = names(shape.outputs)
    found = Runner(graph.result(), list(asked.values()))(feed) if asked else {}
    return sum(_macs(n, *(found[asked[name]].tolist() for name in operands[n])) for n in operands)


def _operands(node: ir.Node) -> list[str]:
    weight = node.inputs[3 if node.op_type == "QLinearConv" else 1]
    return names([node.inputs[0], weight, node.outputs[0]])


def _macs(node: ir.Node, first: list[int], weight: list[int], output: list[int]) -> int:
    if node.op_type in CONVOLUTIONS:
        places = first if node.op_type == "ConvTranspose" else output
        return math.prod(places) * math.prod(weight[1:])
    return math.prod(output) * first[0 if node.attributes.get_int("transA") else -1]
