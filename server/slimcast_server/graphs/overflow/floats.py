"""Float layers between a DQ and a Q, which ONNX Runtime quantises unasked.

Its WeightBiasQuantization pass gives their weights one scale and all of int8's range. So they lose
the accuracy for which they were left in floats, and they can overflow.
"""

from __future__ import annotations

import onnx_ir as ir

from slimcast_server.graphs.editing import Editor
from slimcast_server.graphs.overflow.pairs import MOVING, depends_on_input

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")  # a MatMul and an Add become a Gemm
# With one activation for input, these may be removed, folded into a layer, or passed by a Q or DQ.
_PASSING = frozenset(
    {
        *MOVING,
        "Add",
        "BatchNormalization",
        "Cast",
        "Clip",
        "Dropout",
        "MaxPool",
        "Mul",
        "Pad",
        "Relu",
    }
)


def exposed_layers(graph: ir.Graph) -> list[ir.Node]:
    return [
        node
        for node in graph.all_nodes()
        if node.op_type in _LAYERS
        and _follows_dq(node.inputs[0])
        and _leads_to_q(node.outputs[0])
        and not (_follows_dq(weights := node.inputs[1]) or depends_on_input(weights))
    ]


def shield(edit: Editor) -> bool:
    """Put a Sum of one input before each such layer, and say whether there was any.

    It only copies. ONNX Runtime would remove an Identity or a Cast.
    """
    layers = exposed_layers(edit.graph)
    for number, layer in enumerate(layers):
        layer.prepend(copy := edit.node("Sum", layer.inputs[0], named=f"floats{number}"))
        layer.replace_input_with(0, copy.outputs[0])
    return bool(layers)


def _follows_dq(value: ir.Value | None) -> bool:
    node = value.producer() if value else None
    if node is None or node.op_type == "DequantizeLinear":
        return node is not None
    return _passes(node) and _follows_dq(node.inputs[0])


def _leads_to_q(value: ir.Value) -> bool:
    return any(
        node.op_type == "QuantizeLinear" or (_passes(node) and _leads_to_q(node.outputs[0]))
        for node in value.consumers()
    )


def _passes(node: ir.Node) -> bool:
    joins = node.op_type in ("Add", "Mul") and all(map(depends_on_input, node.inputs))
    return node.op_type in _PASSING and not joins
