"""How a graph ends: what makes its outputs, and which tensors show whether they have moved."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import onnx
import onnx_ir as ir

from slimcast_server.graphs import traits
from slimcast_server.graphs.choices import Choices
from slimcast_server.graphs.graph import Graph
from slimcast_server.graphs.traits import REARRANGING, operator, operators
from slimcast_server.graphs.walking import names, producer, skip_back, walk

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


def output_parts(model: onnx.ModelProto, holding: bool = True) -> list[Part]:
    """Follow each observed tensor back through whatever only moves values, to what made them."""
    observed = _observed(Graph(model), holding)
    sources = dict.fromkeys(source for value in observed for source in _sources(value))
    return [_part(value) for value in (sources if 0 < len(sources) <= MOST_PARTS else observed)]


def observed_tensors(model: onnx.ModelProto, holding: bool = False) -> list[str]:
    """Name the outputs or, for one that jumps, the floats that decide it.

    If the choices are held, what follows them does not jump, and what makes them is observed too.
    """
    return names(_observed(Graph(model), holding))


def _observed(graph: Graph, holding: bool) -> list[ir.Value]:
    choices, outputs = Choices(graph, holding), graph.main.outputs
    return choices.deciding([*outputs, *choices.behind(outputs)])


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
    node = skip_back(node, _TAKING_SOME | operators("GatherElements GatherND MaxPool Resize TopK"))
    if operator(node) == "Mul":
        return all(_are_probabilities(producer(node, slot)) for slot in (0, 1))
    return operator(node) in ("Sigmoid", "Softmax")


def _main_source(node: ir.Node | None) -> ir.Node | None:
    """Return the node that makes the first of this one's inputs that is not a constant."""
    sources = node.predecessors() if node else ()
    return next((n for n in sources if any(v and not v.is_initializer() for v in n.inputs)), None)
