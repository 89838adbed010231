"""The nodes that apply weights: how each reads them, and where it gets its bias."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx
import onnx_ir as ir

from slimcast_server.graphs.graph import Graph
from slimcast_server.graphs.traits import operator
from slimcast_server.graphs.walking import array_of, input_of, names, only_reader, upstream


@dataclass(frozen=True)
class Role:
    """How an operator reads its weight.

    An opaque weight is multiplied by something that calibration cannot see: in a subgraph, in an
    LSTM, from the other side, or in several ways at once.
    """

    kind: Literal["conv", "transposed", "dense", "table", "opaque"]
    inputs_first: bool  # whether the weight's first axis is the input's channels
    groups: int = 1


@dataclass(frozen=True, eq=False)
class LayerNode:
    """A convolution, a fully connected layer or a look-up in a table, as one node computes it."""

    node: ir.Node
    role: Role
    width: int  # its output's channels
    adder: ir.Node  # which adds the bias: the node itself, or an Add after a MatMul
    bias_slot: int = 2

    @staticmethod
    def of(node: ir.Node, slot: int, shape: Sequence[int]) -> LayerNode | None:
        """Describe a node that has a weight of this shape in `slot`, unless that is opaque."""
        kind, setting = operator(node), node.attributes.get_int
        if (kind, slot) == ("Conv", 1):
            return LayerNode(node, Role("conv", False, setting("group", 1)), shape[0], node)
        if (kind, slot) == ("ConvTranspose", 1):
            role = Role("transposed", True, setting("group", 1))
            return LayerNode(node, role, shape[1] * role.groups, node)
        if (kind, slot, len(shape)) == ("Gather", 0, 2) and not setting("axis"):
            return LayerNode(node, Role("table", False), shape[1], node)
        if kind not in ("Gemm", "MatMul") or slot != 1 or len(shape) != 2:
            return None
        role, after = Role("dense", not setting("transB")), only_reader(node.outputs[0])
        width = shape[role.inputs_first]
        if kind == "MatMul" and after and operator(after) == "Add":
            biased = LayerNode(node, role, width, after, 1 - after.inputs.index(node.outputs[0]))
            if biased.bias_shape == (width,):
                return biased
        return LayerNode(node, role, width, node)

    @property
    def input_name(self) -> str:
        return names(self.node.inputs)[0]

    @property
    def weight_name(self) -> str:
        return names(self.node.inputs)[1]

    @property
    def output_name(self) -> str:
        """That of the node itself, which for a MatMul has no bias yet."""
        return names(self.node.outputs)[0]

    @property
    def biased_name(self) -> str:
        return names(self.adder.outputs)[0]

    @property
    def bias_name(self) -> str | None:
        return self.bias.name if self.bias else None

    @property
    def bias(self) -> ir.Value | None:
        return input_of(self.adder, self.bias_slot)

    @property
    def bias_shape(self) -> tuple[int, ...] | None:
        """None unless the bias is an initializer."""
        return None if (bias := array_of(self.bias)) is None else bias.shape

    @property
    def is_scaled(self) -> bool:
        return any(self.node.attributes.get_float(name, 1) != 1 for name in ("alpha", "beta"))

    @property
    def is_plain(self) -> bool:
        """Whether it computes just weights times input, plus any bias."""
        return not (self.is_scaled or self.node.attributes.get_int("transA"))


def learned_layers(graph: Graph) -> list[LayerNode]:
    """List the layers that training can change. They and all before them are the model's trunk."""
    layers = (_learned(node) for node in graph.main if input_of(node) in graph.varying)
    return list(filter(None, layers))


def last_layers(model: onnx.ModelProto) -> list[LayerNode]:
    """List the learned layers that no other reads."""
    layers = learned_layers(graph := Graph(model))
    inner = upstream((graph.values[layer.input_name] for layer in layers), graph.varying)
    return [layer for layer in layers if layer.node.outputs[0] not in inner]


def _learned(node: ir.Node) -> LayerNode | None:
    weight = array_of(input_of(node, 1))
    if weight is None or (layer := LayerNode.of(node, 1, weight.shape)) is None:
        return None
    bias_fits = not layer.bias or layer.bias_shape in ((layer.width,), (1, layer.width))
    return layer if layer.is_plain and bias_fits and not _only_decodes(weight) else None


def _only_decodes(weight: np.ndarray) -> bool:
    """Say whether the weights take a distribution's mean, or turn a box's sizes into corners."""
    if weight.shape == (4, 4):
        return bool(weight.any() and np.isin(np.abs(weight), (0, 0.5, 1)).all())
    return weight.size == max(weight.shape) and bool((weight.ravel() == range(weight.size)).all())
