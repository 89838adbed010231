"""Writing out in plainer operators those that a runtime lacks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from slimcast_server.graphs.targets.editing import Lowering, UnreadableError, schema_of
from slimcast_server.graphs.traits import operator
from slimcast_server.graphs.walking import input_of, names

AXES_AS_INPUT = 18  # the opset


def expand(graph: Lowering, lacks: frozenset[str], opset: int) -> None:
    """An expansion may need further ones, and each needs the types of its node's inputs."""

    def is_lacking(node: ir.Node) -> bool:
        is_too_new = schema_of(node, graph.opset) and not schema_of(node, opset)
        return operator(node) in lacks or bool(is_too_new)

    while lacking := [*filter(is_lacking, graph.nodes())]:
        for node in lacking:
            is_plain = len([*filter(None, names(node.outputs))]) == 1
            rewrite = _OWN.get(node.op_type) if is_plain else None
            results = [rewrite(graph, node)] if rewrite else _inline(graph, node)
            if not results:
                raise UnreadableError(node, "as it lacks that operator")
            graph.replace(node, *results)
        graph.infer_types()


def _inline(graph: Lowering, node: ir.Node) -> list[ir.Value]:
    """Put ONNX's own definition of the operator before the node, and return its results."""
    if (function := _definition(node, graph.opset)) is None:
        return []
    del function.output[len(node.outputs) :]  # it does not compute those that nobody asked for
    body, schema = ir.serde.deserialize_function(function), schema_of(node, graph.opset)
    assert schema is not None
    defaults = (each.default_value for each in schema.attributes.values())
    given = {a.name: ir.serde.deserialize_attribute(a) for a in defaults if a.type}
    given |= node.attributes
    values = dict(zip(body.inputs, node.inputs, strict=False))
    for part in body:
        attributes = [
            ir.Attr(name, a.type, given[a.ref_attr_name].value) if a.ref_attr_name else a
            for name, a in part.attributes.items()
            if not a.ref_attr_name or a.ref_attr_name in given
        ]
        if any(each.type == ir.AttributeType.GRAPH for each in attributes):
            return []
        results = [ir.val(graph.fresh(f"{node.outputs[0].name}/{v.name}")) for v in part.outputs]
        inputs = [each and values.get(each) for each in part.inputs]
        node.prepend(ir.Node("", part.op_type, inputs, attributes, outputs=results, name=""))
        values |= zip(part.outputs, results, strict=True)
    return [value for each in body.outputs if (value := values.get(each))]


def _definition(node: ir.Node, opset: int) -> onnx.FunctionProto | None:
    schema: Any = schema_of(node, opset)
    if schema is None:
        return None
    if versions := [v for v in schema.function_opset_versions if v <= opset]:
        text = schema.get_function_with_opset_version(max(versions))
    elif versions := [v for v in schema.context_dependent_function_opset_versions if v <= opset]:
        if any(each and each.dtype is None for each in node.inputs):
            raise _untyped(node)
        types = (ir.to_proto(each).type if each else onnx.TypeProto() for each in node.inputs)
        text = schema.get_context_dependent_function_with_opset_version(
            max(versions),
            ir.to_proto(node).SerializeToString(),
            [each.SerializeToString() for each in types],
        )
    else:
        return None
    return onnx.FunctionProto.FromString(text) if text else None


def _normalise(graph: Lowering, node: ir.Node) -> ir.Value:
    """Use the form that TensorRT fuses. ONNX's own subtracts two means, and so loses digits."""
    x, dtype, axis = node.inputs[0], _dtype(node, 0), node.attributes.get_int("axis", -1)
    assert x is not None
    if axis >= 0:
        if x.shape is None:
            raise _untyped(node)
        axis -= len(x.shape)

    def mean(value: ir.Value) -> ir.Value:
        if graph.opset >= AXES_AS_INPUT:
            return graph.put(node, "ReduceMean", value, graph.number(range(axis, 0)))
        return graph.put(node, "ReduceMean", value, axes=[*range(axis, 0)])

    if dtype != ir.DataType.FLOAT:
        x = graph.put(node, "Cast", x, to=ir.DataType.FLOAT)
    if node.op_type == "LayerNormalization":
        x = graph.put(node, "Sub", x, mean(x))
    variance = mean(graph.put(node, "Pow", x, graph.number(2, np.float32)))
    epsilon = graph.number(node.attributes.get_float("epsilon", 1e-5), np.float32)
    x = graph.put(
        node, "Div", x, graph.put(node, "Sqrt", graph.put(node, "Add", variance, epsilon))
    )
    if dtype != ir.DataType.FLOAT:
        x = graph.put(node, "Cast", x, to=dtype)
    x = graph.put(node, "Mul", x, node.inputs[1])
    return graph.put(node, "Add", x, bias) if (bias := input_of(node, 2)) else x


def _cast_like(graph: Lowering, node: ir.Node) -> ir.Value:
    """A cast of a constant is done now, or the graph's later rewrites would take it for a layer."""
    dtype = _dtype(node, 1)
    if (array := graph.known(node.inputs[0])) is not None:
        return graph.put(node, "Constant", value=ir.tensor(array.astype(dtype.numpy())))
    return graph.put(node, "Cast", node.inputs[0], to=dtype)


def _is_infinite(graph: Lowering, node: ir.Node) -> ir.Value:
    x = graph.put(node, "Cast", node.inputs[0], to=ir.DataType.FLOAT)
    largest = np.finfo(np.float32).max
    above, below = (
        largest if node.attributes.get_int(f"detect_{sign}", 1) else np.inf
        for sign in ("positive", "negative")
    )
    is_above = graph.put(node, "Greater", x, graph.number(above, np.float32))
    return graph.put(node, "Or", is_above, graph.put(node, "Less", x, graph.number(-below, "f4")))


def _dtype(node: ir.Node, slot: int) -> ir.DataType:
    if (value := input_of(node, slot)) is None or value.dtype is None:
        raise _untyped(node)
    return value.dtype


def _untyped(node: ir.Node) -> UnreadableError:
    return UnreadableError(node, "and onnx cannot infer the types and ranks that a rewrite needs")


_OWN: dict[str, Callable[[Lowering, ir.Node], ir.Value]] = {
    "CastLike": _cast_like,
    "IsInf": _is_infinite,
    "LayerNormalization": _normalise,
    "RMSNormalization": _normalise,
}
