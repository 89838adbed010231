"""A model's parameters, and its multiply-accumulates on a real sample."""

import math

import onnx
import onnx_ir as ir

from slimcast_server.graphs.editing import Editor
from slimcast_server.graphs.index import attributes
from slimcast_server.graphs.onnx_file import all_tensors, dtype_name
from slimcast_server.graphs.runner import Runner, Tensors

# Where each operator has its weight.
CONVOLUTIONS = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3, "ConvTranspose": 1}
PRODUCTS = ("Gemm", "MatMul", "MatMulInteger", "QLinearMatMul", "QGemm")
WEIGHT_TYPES = ("float", "int8", "uint8")


def is_parameter(tensor: onnx.TensorProto) -> bool:
    return bool(tensor.dims) and dtype_name(tensor.data_type).startswith(WEIGHT_TYPES)


def parameters(model: onnx.ModelProto) -> int:
    return sum(math.prod(tensor.dims) for tensor in all_tensors(model) if is_parameter(tensor))


def count_macs(model: onnx.ModelProto, feed: Tensors) -> int:
    """Count those of the convolutions and matrix products outside subgraphs, for one call."""
    nodes = [node for node in model.graph.node if node.op_type in (*CONVOLUTIONS, *PRODUCTS)]
    edit, asked = Editor(model), {}
    values = ir.convenience.create_value_mapping(edit.graph)
    for name in {name for node in nodes for name in _operands(node)}:
        edit.graph.append(shape := edit.node("Shape", values[name], named=f"{name}.shape"))
        asked[name] = str(shape.outputs[0].name)
    found = Runner(edit.result(), list(asked.values()))(feed) if nodes else {}
    return sum(_macs(n, *(found[asked[name]].tolist() for name in _operands(n))) for n in nodes)


def _operands(node: onnx.NodeProto) -> tuple[str, str, str]:
    return node.input[0], node.input[CONVOLUTIONS.get(node.op_type, 0)], node.output[0]


def _macs(node: onnx.NodeProto, first: list[int], weight: list[int], output: list[int]) -> int:
    if node.op_type in CONVOLUTIONS:
        return math.prod(first if node.op_type == "ConvTranspose" else output) * math.prod(
            weight[1:]
        )
    return math.prod(output) * first[0 if attributes(node).get("transA") else -1]
