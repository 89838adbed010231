"""A graph that is being lowered, with what each of its rewrites needs."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx.reference import ReferenceEvaluator
from onnx_ir.passes.common import RemoveUnusedNodesPass, ShapeInferencePass

from slimcast_server.errors import ModelError
from slimcast_server.graphs.graph import Graph, hand_over
from slimcast_server.graphs.onnx_file import opset_of
from slimcast_server.graphs.traits import operator, operators
from slimcast_server.graphs.walking import array_of

# What exporters compute a constant with.
_FOLDED = operators(
    """Add Cast Concat Constant ConstantOfShape DequantizeLinear Div Expand Gather Identity Min Mul
    Neg Range Reshape Slice Squeeze Sub Unsqueeze"""
)
DEEPEST_FOLD = 12


class UnreadableError(ModelError):
    """A runtime cannot read a node, and no rewrite helps."""

    def __init__(self, node: ir.Node, why: str, advice: str = "export the model without it"):
        super().__init__(f"{label(node)}, {why}; {advice}")
        self.node = label(node)


class Lowering(Graph):
    """`rewritten` names the results of each node that the runtime could not have read as it was."""

    def __init__(self, source: onnx.ModelProto) -> None:
        super().__init__(source)
        self.opset = opset_of(source)  # of the nodes as they stand
        self.rewritten: dict[str, str] = {}  # the node's label, by the name of a result

    def nodes(self) -> list[ir.Node]:
        return list(self.main.all_nodes())

    def note(self, node: ir.Node) -> None:
        self.rewritten |= {v.name: label(node) for v in node.outputs if v.name}

    def infer_types(self) -> None:
        with suppress(ir.serde.SerdeError):  # it has inferred a map, which onnx-ir cannot hold
            ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(self.model)

    def put(self, node: ir.Node, op: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """Put a part of `node`'s replacement before it."""
        named = f"{node.outputs[0].name}/{len(self._names)}"
        return self.before(node, op, *inputs, named=named, **attributes)

    def number(self, value: object, dtype: Any = np.int64) -> ir.Value:
        return self.constant(np.asarray(value, dtype), f"k{len(self._names)}")

    def give(self, node: ir.Node, slot: int, array: NDArray[Any]) -> None:
        """`feed`, for a constant of another type."""
        self.feed(node, slot, array, f"k{len(self._names)}")
        value = node.inputs[slot]
        assert value is not None
        value.type = ir.TensorType(ir.DataType.from_numpy(array.dtype))

    def replace(self, node: ir.Node, *results: ir.Value) -> None:
        self.note(node)
        for old, new in zip(node.outputs, results, strict=False):
            if old.name:
                hand_over(old, new)
        assert node.graph is not None
        node.graph.remove(node, safe=True)

    def tidy_result(self) -> onnx.ModelProto:
        """Leave out what the rewrites have left unused, and the types that were only inferred."""
        RemoveUnusedNodesPass()(self.model)
        result, stated = self.result(), {value.name for value in self.source.graph.value_info}
        kept = [value for value in result.graph.value_info if value.name in stated]
        del result.graph.value_info[:]
        result.graph.value_info.extend(kept)
        return result

    def known(self, value: ir.Value | None, depth: int = DEEPEST_FOLD) -> NDArray[Any] | None:
        """Work out a tensor that is the same for every input, or else return None."""
        if value is None or (node := value.producer()) is None or not depth:
            return array_of(value)
        if operator(node) == "Shape":
            if (source := node.inputs[0]) is None or source.shape is None:
                return None
            sides = source.shape[node.attributes.get_int("start") : node.attributes.get_int("end")]
            return np.array(sides, np.int64) if all(isinstance(s, int) for s in sides) else None
        if operator(node) not in _FOLDED:
            return None
        feed = {}
        for each in filter(None, node.inputs):
            if (array := self.known(each, depth - 1)) is None:
                return None
            feed[str(each.name)] = array
        alone = ReferenceEvaluator(ir.to_proto(node), opsets={"": self.opset})
        try:
            (result,) = alone.run(None, feed)
        except Exception:  # such as an old form of the operator; its errors share no base class
            return None
        return np.asarray(result)


def label(node: ir.Node) -> str:
    return f"the {node.op_type} node {node.name or node.outputs[0].name!r}"


def schema_of(node: ir.Node, opset: int) -> onnx.defs.OpSchema | None:
    """Return None for an operator that is not ONNX's own, or that this opset does not have."""
    try:
        return onnx.defs.get_schema(operator(node), opset)
    except onnx.defs.SchemaError:
        return None
