"""Keeping the sums exact in a graph whose int8 weights can overflow. See docs/reference/int8.md.

uint8 weights cannot overflow, but they are slow under VNNI, and TensorRT refuses them. So the file
keeps its int8, and only a processor without VNNI changes how it runs them.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveInitializersFromInputsPass

from slimcast_codec.packages.description import Int8Guard
from slimcast_server.graphs.folding import inlined
from slimcast_server.graphs.graph import Graph, set_input
from slimcast_server.graphs.onnx_file import all_nodes
from slimcast_server.graphs.overflow.floats import exposed_layers, shield
from slimcast_server.graphs.overflow.pairs import INT8_OPERANDS, Int8Operand, int8_operands
from slimcast_server.graphs.walking import array_of

NEW_QLINEAR_MATMUL = 21  # the opset from which `session.x64quantprecision` overlooks that operator


@dataclass(frozen=True)
class Guard:
    """What a device without VNNI must do to run a model, and the weights that need it."""

    kind: Int8Guard
    weights: tuple[str, ...] = ()


def guard_for(model: onnx.ModelProto) -> Guard:
    if not _has_integers(model):
        return Guard("none")
    graph = Graph(inlined(model))
    operands = list(int8_operands(graph))
    risky = [each for each in operands if each.can_overflow()]
    exposed = [node.inputs[1] for node in exposed_layers(graph)]
    if not (weights := [*(each.source for each in risky), *filter(None, exposed)]):
        return Guard("none")
    names = tuple(dict.fromkeys(str(value.name) for value in weights))
    reached = all(_option_converts(each, graph.main, model.ir_version) for each in risky)
    option_works = reached and not any(map(_breaks_option, operands))
    if all(each.is_dequantised for each in risky) and (exposed or not option_works):
        return Guard("unfused", names)
    return Guard("unsigned" if option_works else "refuse", names)


def guardable(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a model with the same outputs that every device can run exactly.

    Its integers are plain bytes that no caller can replace, each weight has a zero point of its
    own, and its float layers stay in floats. If that is not enough, its weights become uint8.
    """
    if not _has_integers(model):
        return model
    graph = Graph(model)
    if model.ir_version >= 4:  # before which every initializer is listed, and none replaceable
        RemoveInitializersFromInputsPass()(graph.model)
    for value in graph.main.initializers.values():
        if value.dtype in (ir.DataType.INT8, ir.DataType.UINT8):
            value.const_value = ir.tensor(np.array(array_of(value)), name=value.name)
    for each in int8_operands(graph):
        if each.source.is_initializer() and (zero := _new_zero(each)) is not None:
            graph.feed(each.node, each.zero_slot, zero, f"{each.source.name}.zero")
    shield(graph)
    model = graph.result()
    return as_written(model, unsigned=True) if guard_for(model).kind == "refuse" else model


def as_written(model: onnx.ModelProto, unsigned: bool) -> onnx.ModelProto:
    """Return a model that ONNX Runtime computes as ONNX defines this one.

    Its float layers stay in floats. With `unsigned`, which a processor without VNNI needs, the
    weights that can overflow become uint8.
    """
    if not _has_integers(model):
        return model
    graph = Graph(inlined(model))
    shielded = shield(graph)
    risky = [each for each in int8_operands(graph) if unsigned and each.can_overflow()]
    for number, operand in enumerate(risky):
        _make_unsigned(graph, operand, f"unsigned{number}")
    return graph.result() if shielded or risky else model


def _new_zero(operand: Int8Operand) -> NDArray[Any] | None:
    """Return the values of a zero point that is shared or missing, if they are known."""
    if operand.zero is not None:
        return array_of(operand.zero) if _shares_zero(operand) else None
    steps = array_of(operand.node.inputs[1]) if operand.is_dequantised else np.ones(())
    return None if steps is None else np.zeros(steps.shape, np.int8)


def _make_unsigned(graph: Graph, operand: Int8Operand, name: str) -> None:
    """Add 128 to the weights and their zero point, with nodes that a runtime folds as it loads.

    So it does not matter where the weights come from, or what else reads them.
    """
    node, zero = operand.node, operand.zero
    before = partial(graph.before, node, named=name)

    def shifted(value: ir.Value) -> ir.Value:
        offset = before("Constant", value=ir.tensor(np.array(128, np.int32)))
        wide = before("Cast", value, to=ir.DataType.INT32)
        return before("Cast", before("Add", wide, offset), to=ir.DataType.UINT8)

    if zero is None:
        zero = before("Constant", value=ir.tensor(np.array(0, np.int8)))
        if operand.is_dequantised:  # which needs a zero point for each scale
            zero = before("Expand", zero, before("Shape", node.inputs[1]))
    set_input(node, operand.slot, shifted(operand.value))
    set_input(node, operand.zero_slot, shifted(zero))


def _has_integers(model: onnx.ModelProto) -> bool:
    return any(INT8_OPERANDS.get(n.op_type) for n in all_nodes(model.graph, *model.functions))


def _option_converts(operand: Int8Operand, graph: ir.Graph, ir_version: int) -> bool:
    """Say whether `session.x64quantprecision` makes it uint8: a constant in its node's graph."""
    node, quantiser = operand.node, operand.quantiser
    if node.op_type == "QLinearMatMul" and graph.opset_imports.get("", 0) >= NEW_QLINEAR_MATMUL:
        return False
    if quantiser and not operand.is_dequantised:  # which older versions do not fold
        return False
    parts = [*(quantiser.inputs if quantiser else [operand.value]), operand.zero]
    return all(
        ir.convenience.get_const_tensor(value) is not None
        and value.graph is node.graph
        and not (value.is_graph_input() and ir_version >= 4)  # which a caller could then replace
        for value in filter(None, parts)
    )


def _breaks_option(operand: Int8Operand) -> bool:
    """Say whether `session.x64quantprecision` would make ONNX Runtime fail, or go wrong.

    It names each uint8 tensor after the int8 one, so it cannot convert one twice. It mistakes a
    missing zero point, and it has no kernels for int8 activations with uint8 weights.
    """
    if not (operand.source.is_initializer() or _is_passed_on(operand.source)):
        return False
    copies = len(operand.node.outputs[0].uses()) if operand.is_dequantised else 1
    shared = copies > 1 or len(operand.value.uses()) > 1 or _shares_zero(operand)
    return shared or operand.zero is None or operand.has_signed_activations


def _is_passed_on(value: ir.Value) -> bool:
    node = value.producer()
    return node is not None and node.op_type in ("Constant", "Identity")


def _shares_zero(operand: Int8Operand) -> bool:
    readers = operand.zero.uses() if operand.zero else ()
    return any(use.node not in (operand.node, operand.quantiser) for use in readers)
