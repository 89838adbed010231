"""How a graph ends: what makes its outputs, and which tensors show whether they have moved."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import onnx

from slimcast_server.graphs.index import Graph, attributes, nested, operator, reads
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
_SOFTMAXES = {"Softmax", "LogSoftmax"}
_MOVING = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"}
_PICKING = {"Cast", "Slice", "Split", "Gather", "ReduceMax"}
_REARRANGING = (_MOVING - {"Identity"}) | {"Gather", "ReduceMax", "ReduceMean", "ReduceSum"}
_CHANNEL_AXES = {"Conv": 1, "ConvTranspose": 1, "Gemm": -1, "MatMul": -1}
# A loop that was unrolled joins hundreds of steps, and is better measured whole.
MOST_PARTS, DEEPEST = 64, 16


@dataclass(frozen=True)
class Part:
    """A tensor whose values reach an output unchanged, and what the graph shows of them."""

    name: str
    kind: Literal["probabilities", "softmax", "values"] = (
        "values"  # probabilities come from a sigmoid
    )
    axis: int | None = None  # of its channels


def ends_as_classifier(model: onnx.ModelProto) -> bool:
    """Say whether the one output comes from a linear layer or a softmax.

    Embeddings that are normalised or rectified, and the sigmoids of several labels, do not.
    """
    graph = Graph(model)
    node = graph.producers.get(model.graph.output[0].name)
    while node is not None and node.op_type in _TRANSPARENT:
        node = _main_source(graph, node)
    kinds = {*_LINEAR, *_SOFTMAXES, "QLinearSoftmax"}
    if node is None or len(model.graph.output) > 1:
        return False
    return node.op_type in kinds or softmax_exponential(graph, node) is not None


def softmax_exponential(graph: Graph, node: onnx.NodeProto | None) -> onnx.NodeProto | None:
    """If the node ends a softmax that is spelled out, as JAX exports one, return its Exp."""
    if node is None or operator(node) != "Div":
        return None
    exponential, total = (graph.producers.get(name) for name in node.input)
    while total is not None and operator(total) in _MOVING | {"Expand"}:
        total = graph.producers.get(total.input[0])
    sums_it = (
        total is not None and operator(total) == "ReduceSum" and total.input[0] == node.input[0]
    )
    return exponential if sums_it and operator(exponential) == "Exp" else None


def output_parts(model: onnx.ModelProto) -> list[Part]:
    """Follow each observed tensor back through whatever only moves values, to what made them."""
    graph, observed = Graph(model), observed_tensors(model)
    names = dict.fromkeys(source for name in observed for source in _sources(graph, name))
    return [_part(graph, name) for name in (names if 0 < len(names) <= MOST_PARTS else observed)]


def selected_tensors(model: onnx.ModelProto) -> set[str]:
    """Name all that lies after a selection, such as NMS, among values that the weights decide."""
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
    """Name the outputs or, for one that is selected or not of floats, the floats that decide it."""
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


def _sources(graph: Graph, name: str, depth: int = 0) -> Iterator[str]:
    node = graph.producers.get(name)
    if node is None or operator(node) == "Constant":
        return
    if depth < DEEPEST and operator(node) == "Concat":
        for each in node.input:
            yield from _sources(graph, each, depth + 1)
    elif depth < DEEPEST and (operator(node) in _MOVING or _picks_from_several(graph, node)):
        yield from _sources(graph, node.input[0], depth + 1)
    else:
        yield name


def _picks_from_several(graph: Graph, node: onnx.NodeProto | None) -> bool:
    """Say whether the node takes some of what a Concat joined, as an NMS's first steps do."""
    while node is not None and operator(node) in _MOVING | _PICKING:
        node = graph.producers.get(node.input[0])
    return operator(node) == "Concat"


def _part(graph: Graph, name: str) -> Part:
    node = graph.producers.get(name)
    if node is not None and operator(node) in _SOFTMAXES:
        return Part(name, "softmax", attributes(node).get("axis", -1))
    if softmax_exponential(graph, node):
        return Part(name, "softmax")
    kind: Literal["probabilities", "values"] = (
        "probabilities" if _are_probabilities(graph, node) else "values"
    )
    while node is not None and operator(node) not in _LINEAR | _REARRANGING:
        node = _main_source(graph, node)
    return Part(name, kind, _CHANNEL_AXES.get(operator(node)))


def _are_probabilities(graph: Graph, node: onnx.NodeProto | None) -> bool:
    while node is not None and operator(node) in _MOVING | _PICKING | {"Resize", "MaxPool"}:
        node = graph.producers.get(node.input[0])
    if node is not None and operator(node) == "Mul":
        return all(_are_probabilities(graph, graph.producers.get(name)) for name in node.input)
    return operator(node) in ("Sigmoid", "Softmax")


def _main_source(graph: Graph, node: onnx.NodeProto) -> onnx.NodeProto | None:
    """Return the node that makes the first of this one's inputs that is not a constant."""
    producers = (graph.producers.get(name) for name in node.input)
    varying = (p for p in producers if p is not None and set(p.input) - graph.constants.keys())
    return next(varying, None)
