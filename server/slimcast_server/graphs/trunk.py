"""A model's trunk, which has what it has learned, and the tail that only decodes its outputs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx

from slimcast_server.graphs.index import Graph, attributes, operator, reads
from slimcast_server.graphs.onnx_file import input_ports


@dataclass(frozen=True, eq=False)
class Learned:
    """A convolution or a fully connected layer, whose weight is the node's second input."""

    node: onnx.NodeProto
    adder: onnx.NodeProto | None = None  # adds a MatMul's bias

    @property
    def output(self) -> str:
        return str((self.adder or self.node).output[0])

    @property
    def bias_slot(self) -> int:
        """Which input of the adder, or else of the node itself, is for the bias."""
        return 1 - list(self.adder.input).index(self.node.output[0]) if self.adder else 2

    @property
    def bias(self) -> str | None:
        inputs = (self.adder or self.node).input
        return inputs[self.bias_slot] or None if self.bias_slot < len(inputs) else None

    @property
    def inputs_first(self) -> bool:
        """Whether the weight's first axis is for the inputs."""
        return self.node.op_type != "Conv" and not attributes(self.node).get("transB")


def varying_tensors(model: onnx.ModelProto) -> set[str]:
    """Name the tensors that depend on the inputs' values, and not only on their shapes."""
    varying = {port.name for port in input_ports(model)}
    for node in model.graph.node:
        if operator(node) not in ("Shape", "Size") and not varying.isdisjoint(reads(node)):
            varying.update(filter(None, node.output))
    return varying


def learned_layers(model: onnx.ModelProto) -> list[Learned]:
    graph, varying = Graph(model), varying_tensors(model)
    nodes = (node for node in model.graph.node if node.input and node.input[0] in varying)
    return [layer for node in nodes if (layer := _learned(graph, node))]


def ancestors(model: onnx.ModelProto, names: Iterable[str]) -> set[str]:
    """Name these tensors, and all from whose values they are computed."""
    found, varying = set(names), varying_tensors(model)
    for node in reversed(model.graph.node):
        if not found.isdisjoint(node.output):
            found.update(varying.intersection((*reads(node), *node.output)))
    return found


def last_layers(model: onnx.ModelProto) -> list[Learned]:
    """List the layers that no other layer reads."""
    layers = learned_layers(model)
    inner = ancestors(model, (layer.node.input[0] for layer in layers))
    return [layer for layer in layers if layer.output not in inner]


def _learned(graph: Graph, node: onnx.NodeProto) -> Learned | None:
    kind, settings = operator(node), attributes(node)
    if kind not in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
        return None
    weight = graph.array(node.input[1])
    if weight is None or _only_decodes(weight) or (kind == "MatMul" and weight.ndim != 2):
        return None
    layer = Learned(node)
    if kind == "MatMul":
        after = graph.only_reader(node.output[0])
        layer = Learned(node, after if operator(after) == "Add" else None)
    width = weight.shape[layer.inputs_first]
    width *= settings.get("group", 1) if kind == "ConvTranspose" else 1
    bias = graph.constants.get(layer.bias or "")
    shapes = [[width], [1, width]] if kind == "Gemm" else [[width]]
    if layer.bias and (bias is None or list(bias.dims) not in shapes):
        return Learned(node) if layer.adder else None
    scaled = settings.get("transA") or {settings.get(n, 1) for n in ("alpha", "beta")} != {1}
    return None if scaled else layer


def _only_decodes(weight: np.ndarray) -> bool:
    """Say whether the weights take a distribution's mean, or turn a box's sizes into corners."""
    if weight.shape == (4, 4):
        return bool(weight.any() and np.isin(np.abs(weight), (0, 0.5, 1)).all())
    return weight.size == max(weight.shape) and bool((weight.ravel() == range(weight.size)).all())
