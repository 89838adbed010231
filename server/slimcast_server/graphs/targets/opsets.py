"""Putting each node in an older opset, by what differs between its two schemas.

onnx's own converter stops at the first operator that it has no rule for, and names no node.
"""

from __future__ import annotations

import onnx
import onnx_ir as ir

from slimcast_server.graphs.graph import set_input
from slimcast_server.graphs.targets.editing import Lowering, UnreadableError, schema_of
from slimcast_server.graphs.targets.rules import NEW_VALUES
from slimcast_server.graphs.walking import input_of

# What an attribute with no default means when it is left out, or cannot matter to the older types.
_HARMLESS = {"dilations": {1}, "round_mode": None, "saturate": None}
_UNCHANGED_BY_NO_AXES = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd")


def lower_opset(graph: Lowering, opset: int) -> None:
    for node in graph.nodes():
        new, old = schema_of(node, graph.opset), schema_of(node, opset)
        if not new or not old or new.since_version == old.since_version:
            continue
        if node.op_type == "Split" and "num_outputs" not in old.attributes:
            _state_sizes(graph, node)
        elif node.op_type == "GridSample" and old.since_version < 20 <= new.since_version:
            _rename_mode(graph, node)
        _inputs_to_attributes(graph, node, new, old)
        if node.graph:
            _drop_attributes(node, new, old, opset)
            _require_types(node, old, opset)
    graph.opset = opset


def _state_sizes(graph: Lowering, node: ir.Node) -> None:
    """From opset 18, parts are rounded up and the last takes what is left."""
    if node.attributes.pop("num_outputs", None) is None:
        return
    x, axis, count = node.inputs[0], node.attributes.get_int("axis", 0), len(node.outputs)
    side = x.shape[axis] if x and x.shape else None
    if not isinstance(side, int):
        total = graph.put(node, "Gather", graph.put(node, "Shape", x), graph.number([axis]))
        others = graph.number([count - 1])
        part = graph.put(node, "Div", graph.put(node, "Add", total, others), graph.number([count]))
        last = graph.put(node, "Sub", total, graph.put(node, "Mul", part, others))
        set_input(node, 1, graph.put(node, "Concat", *[part] * (count - 1), last, axis=0))
    elif side % count:
        size = -(-side // count)
        set_input(node, 1, graph.number([size] * (count - 1) + [side - size * (count - 1)]))
    else:
        return
    graph.note(node)


def _rename_mode(graph: Lowering, node: ir.Node) -> None:
    """TensorRT 8 takes a mode that it does not know for "nearest"."""
    if (x := node.inputs[0]) and x.shape and len(x.shape) != 4:
        raise UnreadableError(node, "which samples other than images")
    if (mode := node.attributes.get_string("mode")) in ("linear", "cubic"):
        node.attributes.add(ir.AttrString("mode", f"bi{mode}"))
        graph.note(node)


def _inputs_to_attributes(
    graph: Lowering, node: ir.Node, new: onnx.defs.OpSchema, old: onnx.defs.OpSchema
) -> None:
    """Such as a reduction's axes, without which TensorRT 8 reduces them all."""
    added = [*enumerate(new.inputs)][len(old.inputs) :]
    for slot, formal in added:
        if (value := input_of(node, slot)) is None:
            continue
        if formal.name not in old.attributes:
            raise UnreadableError(node, f"as it lacks its input {formal.name!r}")
        if (array := graph.known(value)) is None:
            raise UnreadableError(node, f"whose input {formal.name!r} is not a constant")
        if array.size:
            is_list = old.attributes[formal.name].type == onnx.defs.OpSchema.AttrType.INTS
            number = array.ravel().tolist() if is_list else array.item()
            node.attributes.add(ir.convenience.convert_attribute(formal.name, number))
        graph.note(node)
    if not added:
        return
    node.resize_inputs(min(len(node.inputs), len(old.inputs)))
    if "axes" in node.attributes:
        node.attributes.pop("noop_with_empty_axes", None)
    elif node.attributes.get_int("noop_with_empty_axes") and node.op_type in _UNCHANGED_BY_NO_AXES:
        graph.replace(node, graph.put(node, "Identity", node.inputs[0]))


def _drop_attributes(
    node: ir.Node, new: onnx.defs.OpSchema, old: onnx.defs.OpSchema, opset: int
) -> None:
    for name, attribute in list(node.attributes.items()):
        value = attribute.value
        since = NEW_VALUES.get((node.op_type, name, value), 0) if isinstance(value, str) else 0
        if name not in new.attributes or (name in old.attributes and since <= opset):
            continue
        if name in _HARMLESS:
            is_default = _HARMLESS[name] is None or set(value) == _HARMLESS[name]
        else:
            default = new.attributes[name].default_value
            is_default = (
                bool(default.type) and value == ir.serde.deserialize_attribute(default).value
            )
        if not is_default:
            raise UnreadableError(node, f"as opset {opset} has no {name} of {value!r}")
        del node.attributes[name]


def _require_types(node: ir.Node, old: onnx.defs.OpSchema, opset: int) -> None:
    for values, formals in ((node.inputs, old.inputs), (node.outputs, old.outputs)):
        for value, formal in zip(values, formals, strict=False):
            if value and isinstance(value.type, ir.TensorType):
                kind = value.type.dtype.name.lower()
                if f"tensor({kind})" not in formal.types:
                    raise UnreadableError(node, f"as opset {opset} does not have it for {kind}")
