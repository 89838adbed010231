"""An index of a model's main graph: who makes and reads each tensor, and which are constant."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx import helper, numpy_helper

FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)

Scope = tuple[int, ...]  # names a subgraph; the main graph's is empty


class Graph:
    """A view for reading only. `readers` counts reads inside a node's subgraphs as that node's."""

    def __init__(self, model: onnx.ModelProto) -> None:
        graph = model.graph
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.outputs = {value.name for value in graph.output}
        self.producers = {name: node for node in graph.node for name in node.output if name}
        self.readers: defaultdict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in reads(node):
                self.readers[name].append(node)

    def array(self, name: str) -> NDArray[Any] | None:
        return numpy_helper.to_array(self.constants[name]) if name in self.constants else None

    def only_reader(self, name: str) -> onnx.NodeProto | None:
        """Return the one node that depends on this tensor, if nothing else does."""
        readers = self.readers[name]
        return readers[0] if len(readers) == 1 and name not in self.outputs else None


def operator(node: onnx.NodeProto | ir.Node | None) -> str:
    """Return a standard operator's type, or "" for another domain's, which may do anything."""
    return node.op_type if node is not None and node.domain in ("", "ai.onnx") else ""


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def nested(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """Yield the node, and all nodes inside it."""
    yield node
    for graph in subgraphs(node):
        for inner in graph.node:
            yield from nested(inner)


def scoped(graph: onnx.GraphProto, scope: Scope = ()) -> Iterator[tuple[onnx.GraphProto, Scope]]:
    """Yield the graph and all graphs inside it, each with the way to it."""
    yield graph, scope
    for place, node in enumerate(graph.node):
        for branch, inner in enumerate(subgraphs(node)):
            yield from scoped(inner, (*scope, place, branch))


def reads(node: onnx.NodeProto) -> Iterator[str]:
    for inner in nested(node):
        yield from filter(None, inner.input)
        yield from (value.name for graph in subgraphs(inner) for value in graph.output)


def is_quantised(model: onnx.ModelProto) -> bool:
    """Say whether the graph rounds any of its tensors to integers."""
    kinds = ("ConvInteger", "DynamicQuantize", "MatMulInteger", "QGemm", "QLinear", "Quantize")
    return any(node.op_type.startswith(kinds) for node in model.graph.node)
