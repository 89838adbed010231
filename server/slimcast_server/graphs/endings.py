"""How a graph ends: what makes its outputs, and which tensors show whether they have moved."""

from __future__ import annotations

import onnx

from slimcast_codec.description import Scores
from slimcast_server.graphs.index import Graph, nested, operator, reads
from slimcast_server.graphs.onnx_file import dtype_name, output_ports

_LINEAR = {
    *("Conv", "ConvTranspose", "Gemm", "MatMul"),
    *("ConvInteger", "MatMulInteger", "QGemm", "QLinearConv", "QLinearMatMul"),
}
# What may lie between a classifier's last layer and its output.
_TRANSPARENT = {
    *("Identity", "Cast", "Dropout", "Reshape", "Flatten", "Squeeze", "Add", "Mul"),
    *("GlobalAveragePool", "AveragePool", "GlobalMaxPool", "ReduceMean", "BatchNormalization"),
    *("QuantizeLinear", "DequantizeLinear", "QLinearAdd"),
}
# The smallest change of weights can reorder what these select, or change how much.
_SELECTING = {"NonMaxSuppression", "TopK", "ArgMax", "ArgMin", "NonZero", "Unique", "Compress"}


def could_classify(model: onnx.ModelProto) -> bool:
    """Whether there is one output, with one row of scores for each sample."""
    first, *others = output_ports(model)
    if others or not first.dtype.startswith("float") or len(first.shape or ()) < 2:
        return False
    _, classes, *rest = first.shape or ()
    return classes != 1 and all(side == 1 for side in rest)


def guess_scores(model: onnx.ModelProto) -> Scores | None:
    """What the output holds, if the model ends as a classifier does.

    Embeddings that are normalised or rectified, and the sigmoids of several labels, do not.
    """
    graph = Graph(model)
    node = graph.producers.get(model.graph.output[0].name)
    while node is not None and node.op_type in _TRANSPARENT:
        producers = (graph.producers.get(name) for name in node.input)
        node = next((p for p in producers if p is not None and not _is_constant(graph, p)), None)
    kind = "" if node is None else node.op_type
    if kind in ("Softmax", "QLinearSoftmax"):
        return "probabilities"
    return "logits" if kind in _LINEAR or kind == "LogSoftmax" else None


def selected_tensors(model: onnx.ModelProto) -> set[str]:
    """All that lies after a selection, such as NMS, among values that the weights decide."""
    learned: set[str] = set()
    selected: set[str] = set()
    for node in model.graph.node:
        kinds, read = {operator(inner) for inner in nested(node)}, set(reads(node))
        if kinds & _LINEAR or (read & learned and not kinds & {"Shape", "Size"}):
            learned.update(node.output)
        if read & selected or (kinds & _SELECTING and learned.intersection(node.output)):
            selected.update(node.output)
    return selected - {""}


def observed_tensors(model: onnx.ModelProto) -> list[str]:
    """The outputs; but for one that is selected or not of floats, the floats that decide it."""
    graph, selected = Graph(model), selected_tensors(model)
    outputs = output_ports(model)
    discrete = {port.name for port in outputs if not port.dtype.startswith("float")}
    if discrete or selected:
        inferred = onnx.shape_inference.infer_shapes(model).graph.value_info
        types = {value.name: value.type.tensor_type.elem_type for value in inferred}
        discrete |= {n for n, t in types.items() if not dtype_name(t).startswith("float")}
    observed, seen, waiting = [], set(), [port.name for port in outputs]
    while waiting:
        name = waiting.pop(0)
        node = graph.producers.get(name)
        if name in seen or node is None or operator(node) in ("Constant", "Shape", "Size"):
            continue
        seen.add(name)
        if name in selected or name in discrete:
            waiting += reads(node)
        else:
            observed.append(name)
    return observed


def _is_constant(graph: Graph, node: onnx.NodeProto) -> bool:
    return all(name in graph.constants for name in node.input)
