"""Which of a graph's int8 weights can overflow on an x86 processor without VNNI.

There ONNX Runtime multiplies uint8 activations by int8 weights with `vpmaddubsw`, which adds each
two neighbouring products in 16 bits, and saturates. It shifts int8 activations to uint8 to do so.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from slimcast_server.graphs.graph import Graph
from slimcast_server.graphs.traits import INTEGER_WEIGHTS, PASSED_BY_DQ
from slimcast_server.graphs.walking import input_of

LARGEST_PAIR = (2**15 - 1) // 255  # the largest sum of two weights that no activation overflows

# Where each operator may have int8 weights that overflow. ConvInteger's sums are exact.
INT8_OPERANDS = {**INTEGER_WEIGHTS, "DequantizeLinear": ((0, 2),), "ConvInteger": ()}
_FUSING = ("Conv", "Gemm", "MatMul")  # with the DQs before them, into such an operator


def pair_peaks(weights: NDArray[Any], groups: int = 1) -> NDArray[Any]:
    """Return the largest magnitude of a pair's sum, for each output of (outputs, inputs, *kernel).

    Each kernel is laid out with its inputs last, and paired from its start. So where the inputs
    are odd in number, a pair can span two positions. Depthwise kernels add in 32 bits.
    """
    outputs, inputs = weights.shape[:2]
    if inputs == 1 and outputs == groups:
        return np.zeros(outputs, np.float32)
    rows = np.moveaxis(weights, 1, -1).reshape(outputs, -1)
    sums = np.add(rows[:, :-1:2], rows[:, 1::2], dtype=np.float32)
    return np.asarray(np.abs(sums).max(1, initial=0))


@dataclass(frozen=True)
class Int8Operand:
    """A node's int8 input: the weights of an integer operator, or what a DQ reads."""

    node: ir.Node
    slot: int
    zero_slot: int

    @property
    def value(self) -> ir.Value:
        value = self.node.inputs[self.slot]
        assert value is not None
        return value

    @property
    def zero(self) -> ir.Value | None:
        return input_of(self.node, self.zero_slot)

    @property
    def quantiser(self) -> ir.Node | None:
        """The Q that makes it, if any."""
        node = self.value.producer()
        return node if node and node.op_type == "QuantizeLinear" else None

    @property
    def source(self) -> ir.Value:
        """The operand itself, or the floats that a Q makes it from."""
        return (self.quantiser.inputs[0] if self.quantiser else None) or self.value

    @property
    def is_dequantised(self) -> bool:
        return self.node.op_type == "DequantizeLinear"

    @property
    def has_signed_activations(self) -> bool:
        """Only a Q and a DQ are shifted to uint8. Other int8 activations have exact kernels."""
        if self.is_dequantised or self.node.op_type.startswith("DynamicQuantize"):
            return False
        return _is_int8(
            self.node.inputs[0], input_of(self.node, 2)
        )  # which may be their zero point

    def can_overflow(self) -> bool:
        """Integers that cannot be worked out here are taken to be able to."""
        if not self.is_dequantised:
            return not self.has_signed_activations and self._overflows_in(self.node, moved=False)
        products = _products(self.node.outputs[0])
        return any(self._overflows_in(node, moved) for node, moved in products)

    def _overflows_in(self, product: ir.Node, moved: bool) -> bool:
        if (weights := self._integers()) is None:
            return True
        if moved or weights.ndim < 2:
            return bool(2 * np.abs(weights, dtype=np.float32).max(initial=0) > LARGEST_PAIR)
        if "Conv" not in product.op_type and not product.attributes.get_int("transB"):
            weights = weights.swapaxes(-1, -2).reshape(-1, weights.shape[-2])
        peaks = pair_peaks(weights, product.attributes.get_int("group", 1))
        return bool(peaks.max(initial=0) > LARGEST_PAIR)

    def _integers(self) -> NDArray[Any] | None:
        if not (node := self.quantiser):
            return constant(self.value)
        floats, steps, zeros = (constant(input_of(node, slot)) for slot in range(3))
        if floats is None or steps is None or zeros is None or steps.ndim > 1 or not floats.ndim:
            return None
        along = [1] * floats.ndim
        along[node.attributes.get_int("axis", 1) if steps.size > 1 else 0] = -1
        integers = np.rint(floats / steps.reshape(along)) + zeros.reshape(along)
        return np.asarray(integers.clip(-128, 127))


def int8_operands(graph: Graph) -> Iterator[Int8Operand]:
    """Yield those of the graph and its subgraphs that ONNX Runtime leaves in int8."""
    activations = activations_of(graph)
    for node in graph.main.all_nodes():
        for operand in (Int8Operand(node, *each) for each in INT8_OPERANDS.get(node.op_type, ())):
            shifted = _is_lone_pair(operand) and operand.source in activations
            if _is_int8(operand.value, operand.zero) and not shifted:
                yield operand


def activations_of(graph: Graph) -> set[ir.Value]:
    """Return all that a runtime cannot work out as it loads, in the graph and its subgraphs."""
    inputs = (value for each in graph.model.graphs() for value in each.inputs)
    return graph.downstream((value for value in inputs if not value.is_initializer()), stops=())


def constant(value: ir.Value | None) -> NDArray[Any] | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def _is_int8(*alike: ir.Value | None) -> bool:
    """Say whether any of these values, which have one type, is known to be int8."""
    for value in filter(None, alike):
        tensor, maker = ir.convenience.get_const_tensor(value), value.producer()
        if (value.dtype if tensor is None else tensor.dtype) == ir.DataType.INT8:
            return True
        if maker and maker.op_type == "QuantizeLinear" and _is_int8(input_of(maker, 2)):
            return True
        if maker and maker.op_type in PASSED_BY_DQ and _is_int8(maker.inputs[0]):
            return True
    return False


def _is_lone_pair(operand: Int8Operand) -> bool:
    """ONNX Runtime makes an activation uint8 if its Q and its DQ have one reader each."""
    alone = len(operand.value.uses()) == len(operand.node.outputs[0].uses()) == 1
    return alone and operand.is_dequantised and operand.quantiser is not None


def _products(value: ir.Value, moved: bool = False) -> Iterator[tuple[ir.Node, bool]]:
    """Yield each product whose second operand this is, and whether it is rearranged on the way."""
    for node, slot in value.uses():
        if node.op_type in _FUSING and slot == 1:
            yield node, moved
        elif node.op_type in PASSED_BY_DQ and slot == 0:
            yield from _products(node.outputs[0], moved=True)
