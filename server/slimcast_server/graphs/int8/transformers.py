"""Where INT8 may not begin or end in a transformer, because TensorRT then answers wrongly.

Roboflow measured both faults on RF-DETR, with TensorRT 10.16 and 11. See docs/reference/int8.md.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from slimcast_server.graphs.graph import Graph
from slimcast_server.graphs.int8.operations import Operation
from slimcast_server.graphs.traits import MOVING, SHAPE_ONLY, operator, operators
from slimcast_server.graphs.walking import names, producer, skip_back, walk

_PRODUCTS = operators("Einsum MatMul")
_UNCHANGING = MOVING | {"Cast"}
# A bias, a scale, a mask or a rotation, between a projection, a product and a softmax.
_ADJUSTING = _UNCHANGING | operators("Add Concat Div Mul Neg Sub Where")
_IN_GELU = _UNCHANGING | operators("Add Div Erf Gelu Mul Pow Tanh")


def transformer_ties(
    graph: Graph, operations: Sequence[Operation]
) -> Iterator[tuple[Operation, Operation | None]]:
    """Yield pairs in which the first may be in integers only if the second is. None never is."""
    by_node = {graph.producer(each.results[0]): each for each in operations}
    dense = {
        n: each for n, each in by_node.items() if each.layer and each.layer.role.kind == "dense"
    }
    attentions = [node for node in graph.main if _ends_attention(graph, node)]

    # Attention is never quantised, and a Q behind it is fused into its kernel with wrong results.
    attended = {name for node in _after(attentions, _UNCHANGING) for name in names(node.outputs)}
    yield from ((each, None) for each in operations if attended.intersection(each.rounds))
    # Integer projections before it would only add FP32 results and kernels that reshape them.
    yield from ((dense[node], None) for node in _sources(attentions) if node in dense)

    # An integer product, its bias and a GELU give NaN, unless the result is quantised again.
    for node, each in dense.items():
        if any(map(_is_gelu, fused := _after([node], _IN_GELU))):
            for reader in (reader for inner in fused for reader in inner.successors()):
                if reader not in fused and operator(reader) not in SHAPE_ONLY:
                    yield each, dense.get(reader)
            if any(value.is_graph_output() for inner in fused for value in inner.outputs):
                yield each, None


def _after(starts: Sequence[ir.Node], kinds: frozenset[str]) -> list[ir.Node]:
    """Return the starts, and all that they lead to by way of these kinds of node."""
    return list(walk(starts, lambda node: (n for n in node.successors() if operator(n) in kinds)))


def _ends_attention(graph: Graph, node: ir.Node) -> bool:
    """Say whether the node weighs activations by a softmax."""
    if operator(node) in _PRODUCTS and graph.varying.issuperset(node.inputs):
        return any(operator(skip_back(n, _ADJUSTING)) == "Softmax" for n in node.predecessors())
    return operator(node) == "Attention"


def _sources(attentions: Sequence[ir.Node]) -> Iterator[ir.Node]:
    """Yield the nodes back to those that make these attentions' queries, keys and values."""

    def before(node: ir.Node) -> Sequence[ir.Node]:
        if operator(node) == "Softmax":  # whose scores are a product too
            inner = walk(node.predecessors(), adjusted)
            return [n for each in inner if operator(each) in _PRODUCTS for n in each.predecessors()]
        return adjusted(node)

    def adjusted(node: ir.Node) -> Sequence[ir.Node]:
        return node.predecessors() if operator(node) in _ADJUSTING else ()

    return walk((node for each in attentions for node in each.predecessors()), before)


def _is_gelu(node: ir.Node) -> bool:
    """A GELU is one node, or has an Erf, or has 1 + Tanh of a sum with a cube."""
    if operator(node) == "Tanh":
        return operator(producer(node)) == "Mul" and "Add" in map(operator, node.successors())
    return operator(node) in ("Erf", "Gelu")
