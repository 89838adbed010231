"""Float layers between a DQ and a Q, which ONNX Runtime quantises unasked.

Its WeightBiasQuantization pass gives their weights one scale and all of int8's range. So they lose
the accuracy for which they were left in floats, and they can overflow.
"""

from __future__ import annotations

import onnx_ir as ir

from slimcast_server.graphs.graph import Graph
from slimcast_server.graphs.overflow.pairs import activations_of
from slimcast_server.graphs.traits import FLOAT_LINEAR, VANISHING
from slimcast_server.graphs.walking import producer, walk


def exposed_layers(graph: Graph) -> list[ir.Node]:
    """A MatMul counts, since with an Add it becomes a Gemm."""
    activations = activations_of(graph)

    def passes(node: ir.Node) -> bool:
        joins = node.op_type in ("Add", "Mul") and activations.issuperset(node.inputs)
        return node.op_type in VANISHING and not joins

    def follows_dq(layer: ir.Node, slot: int) -> bool:
        before = walk([producer(layer, slot)], lambda n: [producer(n)] if n and passes(n) else [])
        return any(node and node.op_type == "DequantizeLinear" for node in before)

    def leads_to_q(layer: ir.Node) -> bool:
        after = walk(layer.successors(), lambda node: node.successors() if passes(node) else [])
        return any(node.op_type == "QuantizeLinear" for node in after)

    layers = (node for node in graph.main.all_nodes() if node.op_type in FLOAT_LINEAR)
    floats = (n for n in layers if not (n.inputs[1] in activations or follows_dq(n, 1)))
    return [node for node in floats if follows_dq(node, 0) and leads_to_q(node)]


def shield(graph: Graph) -> bool:
    """Put a Sum of one input before each such layer, and say whether there was any.

    It only copies. ONNX Runtime would remove an Identity or a Cast.
    """
    layers = exposed_layers(graph)
    for number, layer in enumerate(layers):
        copy = graph.before(layer, "Sum", layer.inputs[0], named=f"floats{number}")
        layer.replace_input_with(0, copy)
    return bool(layers)
