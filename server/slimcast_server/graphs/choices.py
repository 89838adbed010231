"""The choices that a graph makes, such as TopK and NMS, and running it with another model's.

The least change of their scores makes choices jump, and all that follows them. With the original's
choices held, every later tensor lines up with the original's and changes smoothly.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import onnx
import onnx_ir as ir

from slimcast_server.graphs.graph import Graph, hand_over
from slimcast_server.graphs.onnx_file import dtype_name, opset_of, output_ports
from slimcast_server.graphs.traits import LAYERS, SELECTING, SHAPE_ONLY, operator
from slimcast_server.graphs.walking import names, nested, reads, upstream, walk

FIRST_GATHER_ELEMENTS = 11  # the opset


@dataclass(frozen=True)
class Choice:
    indices: str  # the tensor that says what was chosen
    dtype: ir.DataType
    scores: tuple[str, ...]  # the floats by which it was chosen


class Choices:
    """A graph's choices among values that its weights decide. Unless `holding`, none is held."""

    def __init__(self, graph: Graph, holding: bool = True) -> None:
        self._graph, self._nodes = graph, _containing(graph, SELECTING)
        self._layers = list(_results(_containing(graph, LAYERS))) if self._nodes else []
        decided = graph.downstream(self._layers, stops=())
        self._nodes = [node for node in self._nodes if not decided.isdisjoint(node.outputs)]
        self.selected = graph.downstream(_results(self._nodes), stops=())
        found = {node: self._indices(node) if holding else None for node in self._nodes}
        loose = (node for node, indices in found.items() if indices is None)
        self._loose = graph.downstream(_results(loose), stops=())
        # Each tensor to hold, and the node whose choice it is.
        self.held = {v: n for n, each in found.items() for v in each or () if v not in self._loose}

    def jumps(self, value: ir.Value) -> bool:
        """Say whether a tensor cannot be measured, as it is discrete or only repeats a choice."""
        repeats = value in self.selected and value not in self._smooth
        return repeats or value in self._loose or not self._is_float(value)

    def deciding(self, values: Iterable[ir.Value]) -> list[ir.Value]:
        """Return these tensors or, in place of one that jumps, the nearest that decide it."""

        def earlier(value: ir.Value) -> Iterator[ir.Value]:
            return filter(_is_computed, reads(value.producer()) if self.jumps(value) else ())

        return [v for v in walk(filter(_is_computed, values), earlier) if not self.jumps(v)]

    def behind(self, values: Iterable[ir.Value]) -> list[ir.Value]:
        """List, in the graph's order, the held tensors that these depend on."""
        earlier = upstream(values, self.selected | self.held.keys())
        return [value for value in self.held if value in earlier]

    def choice(self, value: ir.Value) -> Choice:
        node = self.held[value]
        ranked = node.inputs[1:2] if operator(node) == "NonMaxSuppression" else [value]
        scores = (each for each in self.deciding(filter(None, ranked)) if each in self._smooth)
        dtype = self._types.get(value.name, ir.DataType.INT64)
        return Choice(str(value.name), dtype, tuple(names(scores)))

    def _indices(self, node: ir.Node) -> list[ir.Value] | None:
        """Return the tensors that hold all of a node's choice, or None if there are no such."""
        if operator(node) == "TopK":  # whose values alone are sorted, and so do not jump
            return [each for each in node.outputs[1:] if each.uses() or each.is_graph_output()]
        if operator(node) == "Compress":
            return [each for each in node.inputs[1:] if each and _is_computed(each)]
        results = list(_results([node]))
        if operator(node) in SELECTING - {"Unique"} or not any(map(self._is_float, results)):
            return results
        return None

    def _is_float(self, value: ir.Value) -> bool:
        dtype = self._types.get(value.name)
        return not dtype or dtype_name(dtype).startswith("float")

    @cached_property
    def _smooth(self) -> set[ir.Value]:
        return self._graph.downstream(self._layers, held=self.held)

    @cached_property
    def _types(self) -> dict[str | None, ir.DataType]:
        """Inference is slow, and a graph with no choice and only float outputs can do without."""
        declared = [*(model := self._graph.source).graph.output]
        if self._nodes or not all(port.dtype.startswith("float") for port in output_ports(model)):
            declared += onnx.shape_inference.infer_shapes(model).graph.value_info
        found = {each.name: ir.DataType(each.type.tensor_type.elem_type) for each in declared}
        return {name: dtype for name, dtype in found.items() if dtype}


def find_choices(model: onnx.ModelProto) -> list[Choice]:
    """List the choices that can be held and that the outputs depend on, in the graph's order."""
    choices = Choices(graph := Graph(model))
    return [choices.choice(value) for value in choices.behind(graph.main.outputs)]


def hold_choices(model: onnx.ModelProto, choices: Sequence[Choice]) -> onnx.ModelProto:
    """Return a copy that takes each choice's indices as an input of the same name."""
    if not choices:
        return model
    graph = Graph(model)
    for choice in choices:
        own = graph.values[choice.indices]
        given = ir.Value(name=graph.fresh(f"{own.name}_own"))
        hand_over(own, given)
        given.type, given.shape = ir.TensorType(choice.dtype), None
        graph.main.inputs.append(given)
        node = graph.producer(choice.indices)
        if operator(node) == "TopK" and opset_of(model) >= FIRST_GATHER_ELEMENTS:
            axis = node.attributes.get_int("axis", -1)
            values = graph.follow(node.outputs[0], "GatherElements", "_own", axis=axis)
            values.resize_inputs(2)
            values.replace_input_with(0, node.inputs[0])
            values.replace_input_with(1, given)
    return graph.result()


def selected_tensors(model: onnx.ModelProto) -> set[str]:
    """Name all that lies after a choice, and so has no steady order or length."""
    return set(names(Choices(Graph(model), holding=False).selected))


def _containing(graph: Graph, kinds: frozenset[str]) -> list[ir.Node]:
    return [node for node in graph.main if not kinds.isdisjoint(map(operator, nested(node)))]


def _results(nodes: Iterable[ir.Node]) -> Iterator[ir.Value]:
    return (value for node in nodes for value in node.outputs if value.name)


def _is_computed(value: ir.Value) -> bool:
    return operator(value.producer()) not in {"", "Constant", *SHAPE_ONLY}
