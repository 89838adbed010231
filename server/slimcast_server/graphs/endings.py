"""How a graph ends: what makes its outputs, and which tensors show whether they have moved."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import onnx
import onnx_ir as ir

from slimcast_server.graphs import traits
from slimcast_server.graphs.graph import Graph
from slimcast_server.graphs.onnx_file import dtype_name, output_ports
from slimcast_server.graphs.traits import REARRANGING, operator, operators
from slimcast_server.graphs.walking import names, nested, producer, reads, skip_back, walk

# What may lie between a classifier's last layer and its output.
_AFTER_LOGITS = traits.RESHAPING | operators(
    """Add AveragePool BatchNormalization Cast DequantizeLinear GlobalAveragePool GlobalMaxPool Mul
    QLinearAdd QuantizeLinear ReduceMean"""
)
_TAKING_SOME = REARRANGING | traits.PICKING | {"Cast", "ReduceMax"}
_REDUCING = operators("Gather ReduceMax ReduceMean ReduceSum")
_SETTING_AXES = traits.LAYERS | _REDUCING | (REARRANGING - traits.COPYING)
_CHANNEL_AXES = {"Conv": 1, "ConvTranspose": 1, "Gemm": -1, "MatMul": -1}
# A loop that was unrolled joins hundreds of steps, and is better measured whole.
MOST_PARTS, DEEPEST = 64, 16


@dataclass(frozen=True)
class Part:
    """A tensor whose values reach an output unchanged, and what the graph shows of them."""

    name: str
    kind: Literal["probabilities", "softmax", "values"] = "values"  # the first are a sigmoid's
    axis: int | None = None  # of its channels


def ends_as_classifier(model: onnx.ModelProto) -> bool:
    """Say whether the one output comes from a linear layer or a softmax.

    Embeddings that are normalised or rectified, and the sigmoids of several labels, do not.
    """
    output, *others = Graph(model).main.outputs
    node = skip_back(output.producer(), _AFTER_LOGITS, _main_source)
    kinds = {*traits.LINEAR, *traits.SOFTMAXES, "QLinearSoftmax"}
    return not others and (operator(node) in kinds or softmax_exponential(node) is not None)


def softmax_exponential(node: ir.Node | None) -> ir.Node | None:
    """If the node ends a softmax that is spelled out, as JAX exports one, return its Exp."""
    if operator(node) != "Div" or operator(exponential := producer(node)) != "Exp":
        return None
    total = skip_back(producer(node, 1), REARRANGING | {"Expand"})
    return (
        exponential if operator(total) == "ReduceSum" and producer(total) is exponential else None
    )


def output_parts(model: onnx.ModelProto) -> list[Part]:
    """Follow each observed tensor back through whatever only moves values, to what made them."""
    observed = _observed(Graph(model))
    sources = dict.fromkeys(source for value in observed for source in _sources(value))
    return [_part(value) for value in (sources if 0 < len(sources) <= MOST_PARTS else observed)]


def selected_tensors(model: onnx.ModelProto) -> set[str]:
    """Name all that lies after a selection, such as NMS, among values that the weights decide."""
    return set(names(_selected(Graph(model))))


def observed_tensors(model: onnx.ModelProto) -> list[str]:
    """Name the outputs or, for one that is selected or not of floats, the floats that decide it."""
    return names(_observed(Graph(model)))


def _selected(graph: Graph) -> set[ir.Value]:
    def made_by(kinds: frozenset[str]) -> set[ir.Value]:
        nodes = (node for node in graph.main if not kinds.isdisjoint(map(operator, nested(node))))
        return {value for node in nodes for value in node.outputs if value.name}

    if not (choices := made_by(traits.SELECTING)):
        return set()
    return graph.downstream(choices & graph.downstream(made_by(traits.LAYERS)), stops=())


def _observed(graph: Graph) -> list[ir.Value]:
    selected, outputs = _selected(graph), output_ports(graph.source)
    discrete = {port.name for port in outputs if not port.dtype.startswith("float")}
    if discrete or selected:
        inferred = onnx.shape_inference.infer_shapes(graph.source).graph.value_info
        types = {value.name: value.type.tensor_type.elem_type for value in inferred}
        discrete |= {n for n, t in types.items() if not dtype_name(t).startswith("float")}

    def is_computed(value: ir.Value) -> bool:
        return operator(value.producer()) not in {"", "Constant", *traits.SHAPE_ONLY}

    def jumps(value: ir.Value) -> bool:
        return value in selected or value.name in discrete

    def deciding(value: ir.Value) -> Iterator[ir.Value]:
        return filter(is_computed, reads(value.producer()) if jumps(value) else ())

    reached = walk(filter(is_computed, graph.main.outputs), deciding)
    return [value for value in reached if not jumps(value)]


def _sources(value: ir.Value | None, depth: int = 0) -> Iterator[ir.Value]:
    if value is None or (node := value.producer()) is None or operator(node) == "Constant":
        return
    # An NMS's first steps take some of what a Concat joined.
    passes = operator(node) in REARRANGING or operator(skip_back(node, _TAKING_SOME)) == "Concat"
    if passes and depth < DEEPEST:
        for each in node.inputs if operator(node) == "Concat" else node.inputs[:1]:
            yield from _sources(each, depth + 1)
    else:
        yield value


def _part(value: ir.Value) -> Part:
    name, node = str(value.name), value.producer()
    if node is not None and operator(node) in traits.SOFTMAXES:
        return Part(name, "softmax", node.attributes.get_int("axis", -1))
    if softmax_exponential(node):
        return Part(name, "softmax")
    earlier = map(operator, walk([node], lambda each: [_main_source(each)]))
    axis = _CHANNEL_AXES.get(next((kind for kind in earlier if kind in _SETTING_AXES), ""))
    return Part(name, "probabilities" if _are_probabilities(node) else "values", axis)


def _are_probabilities(node: ir.Node | None) -> bool:
    node = skip_back(node, _TAKING_SOME | {"Resize", "MaxPool"})
    if operator(node) == "Mul":
        return all(_are_probabilities(producer(node, slot)) for slot in (0, 1))
    return operator(node) in ("Sigmoid", "Softmax")


def _main_source(node: ir.Node | None) -> ir.Node | None:
    """Return the node that makes the first of this one's inputs that is not a constant."""
    sources = node.predecessors() if node else ()
    return next((n for n in sources if any(v and not v.is_initializer() for v in n.inputs)), None)
