"""What TensorRT's parser asks of a node, beyond its opset."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from slimcast_server.graphs.graph import set_input
from slimcast_server.graphs.targets.editing import Lowering, UnreadableError
from slimcast_server.graphs.targets.rules import MOST_TOP_K, Rules
from slimcast_server.graphs.traits import operator
from slimcast_server.graphs.walking import array_of, attributes, input_of, names, producer

FROM_FLOATS = "pack the FP32 model for the target with :int8, which makes the form that it reads"
_ONNX_RUNTIMES = ("ai.onnx.ml", "com.microsoft")  # any other domain may be a plugin's


def refuse_foreign(graph: Lowering, rules: Rules) -> None:
    """These come first, since their advice is better than that for an operator that is lacking."""
    for node in graph.nodes():
        kind = operator(node)
        if kind in rules.lacks and any(part in kind for part in ("Integer", "Quantize", "QLinear")):
            raise UnreadableError(node, "as it lacks that operator", FROM_FLOATS)
        if node.domain.startswith(_ONNX_RUNTIMES):
            raise UnreadableError(node, "which only ONNX Runtime has")


def suit_tensorrt(graph: Lowering, rules: Rules) -> None:
    for node in graph.nodes():
        if operator(node) in ("QuantizeLinear", "DequantizeLinear"):
            _suit_quantisation(graph, node, rules.float_weights)
        elif not node.domain:
            for slot in rules.constants.get(node.op_type, ()):
                _make_constant(graph, node, slot)
            _require_attributes(graph, node, rules)
            _require_types(node, rules)


def _suit_quantisation(graph: Lowering, node: ir.Node, float_weights: bool) -> None:
    """Rewrite only what keeps every value. Another zero point would need new ranges."""
    is_dequantising = node.op_type == "DequantizeLinear"
    stored = graph.known(node.inputs[0]) if is_dequantising else None
    floats = None if stored is None else graph.known(node.outputs[0])
    if stored is not None and floats is not None and stored.dtype == np.int32:  # a bias
        graph.replace(node, graph.put(node, "Constant", value=ir.tensor(floats)))
        return
    steps, zeros = (graph.known(input_of(node, slot)) for slot in (1, 2))
    if steps is None or (zeros is None and input_of(node, 2)):
        raise UnreadableError(node, "whose scale or zero point is not a constant", FROM_FLOATS)
    if zeros is None:
        integers = node.inputs[0] if is_dequantising else node.outputs[0]
        zeros = np.zeros(steps.shape, ((integers and integers.dtype) or ir.DataType.UINT8).numpy())
        set_input(node, 2, graph.number(zeros, zeros.dtype))
        graph.note(node)
    if zeros.any():
        raise UnreadableError(node, "whose zero point is not 0", FROM_FLOATS)
    if zeros.dtype.kind in "iu" and zeros.dtype != np.int8:
        raise UnreadableError(node, f"as it does not quantise to {zeros.dtype}", FROM_FLOATS)
    if steps.size > 1 and "axis" not in node.attributes:  # its default is not ONNX's
        node.attributes.add(ir.AttrInt64("axis", 1))
        graph.note(node)
    if float_weights and floats is not None:
        graph.give(node, 0, floats)
        rounded = graph.put(node, "QuantizeLinear", *node.inputs, **attributes(node))
        node.replace_input_with(0, rounded)
        graph.note(node)


def _make_constant(graph: Lowering, node: ir.Node, slot: int) -> None:
    value = input_of(node, slot)
    if value is None or array_of(value) is not None or operator(producer(node, slot)) == "Constant":
        return
    if (array := graph.known(value)) is None:
        raise UnreadableError(node, f"whose input {value.name!r} is not a constant")
    node.replace_input_with(slot, graph.number(array, array.dtype))
    graph.note(node)


def _require_attributes(graph: Lowering, node: ir.Node, rules: Rules) -> None:
    for name, value in attributes(node).items():
        allowed = rules.allowed.get((node.op_type, name))
        if allowed and not allowed.issuperset(
            value if isinstance(value, (list, tuple)) else [value]
        ):
            raise UnreadableError(node, f"as it has no {name} of {value!r}")
    if node.op_type in ("MaxPool", "LayerNormalization") and any(names(node.outputs[1:])):
        raise UnreadableError(node, "as it gives only the first of its outputs")
    k = graph.known(input_of(node, 1)) if node.op_type == "TopK" else None
    if k is not None and k.max() > MOST_TOP_K:
        raise UnreadableError(node, f"which keeps {k.max()}", f"keep at most {MOST_TOP_K}")


def _require_types(node: ir.Node, rules: Rules) -> None:
    for slot, value in enumerate(node.inputs):
        if value is None or value.dtype is None:
            continue
        kind = value.dtype.name.lower()
        is_read = kind in rules.types or (kind == "uint8" and node.op_type in ("Cast", "Identity"))
        needs_floats = slot == 0 and node.op_type in rules.only_floats
        if not is_read or (needs_floats and not value.dtype.is_floating_point()):
            raise UnreadableError(node, f"whose input is {kind}", "cast that to float first")
