"""The weights that the codec understands, seen in one form whatever their operator."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx
from numpy.typing import NDArray

from slimcast_codec import limits
from slimcast_server.graphs.index import FLOAT_TYPES, Graph, attributes, operator

Floats = NDArray[np.float32]
Kind = Literal["conv", "transposed", "dense", "table"]

MIN_WEIGHTS = 64  # fewer cost less exactly than with their factors
KERNELS_PER_TAP = 8  # with fewer kernels, storing the bases costs more than they save
MIN_TABLE_WIDTH = 32  # a narrower table under Gather is more likely anchors than embeddings


@dataclass(frozen=True)
class Role:
    """How an operator reads its weight."""

    kind: Kind
    inputs_first: bool  # whether the weight's first axis is the input's channels
    groups: int = 1


@dataclass(frozen=True, eq=False)
class Layer:
    """A weight tensor, as (groups, outputs, inputs, taps), and the nodes that read it.

    A layer too small or too wide for bases has one tap, and its kernels' positions count as
    further inputs (or outputs, when transposed).
    """

    name: str
    shape: tuple[int, ...]  # of the ONNX tensor
    role: Role
    nodes: tuple[onnx.NodeProto, ...]
    weights: Floats
    bias_name: str | None  # set when a bias of its own can take up a shift in its mean output
    bias: Floats | None

    @property
    def taps(self) -> int:
        return int(self.weights.shape[3])

    @property
    def block_rows(self) -> int:
        """How many rows of the stored tensor one block of a package holds."""
        return min(self.shape[0], limits.block_rows(math.prod(self.shape[1:])))

    def stored(self, array: NDArray[Any]) -> NDArray[Any]:
        """Rearrange an array like `weights` to the ONNX tensor's (rows, columns, ...)."""
        array = array.swapaxes(1, 2) if self.role.inputs_first else array
        return array.reshape(-1, *array.shape[2:])

    def canonical(self, array: NDArray[Any]) -> NDArray[Any]:
        """Undo `stored`."""
        return _canonical(array, self.role)


def find_layers(model: onnx.ModelProto) -> list[Layer]:
    """List the layers. A weight that is also read in another way, as in a subgraph, is not one."""
    graph = Graph(model)
    layers = (_layer(graph, tensor) for tensor in model.graph.initializer)
    return [layer for layer in layers if layer]


def _layer(graph: Graph, tensor: onnx.TensorProto) -> Layer | None:
    shape = tuple(tensor.dims)
    if tensor.data_type not in FLOAT_TYPES or len(shape) < 2 or math.prod(shape) < MIN_WEIGHTS:
        return None
    uses = list(_uses(graph, tensor.name))
    roles = {None if node is None else _role(node, name, shape) for node, name in uses}
    if len(roles) != 1 or (role := roles.pop()) is None or shape[0] % role.groups:
        return None
    weights = onnx.numpy_helper.to_array(tensor).astype(np.float32, copy=False)
    if not np.isfinite(weights).all() or not weights.any():
        return None
    if weights[0].size > limits.BLOCK_WEIGHTS:
        return None
    taps = math.prod(shape[2:])
    if taps > limits.TAPS or shape[0] * shape[1] < KERNELS_PER_TAP * taps:
        taps = 1
    weights = _canonical(weights.reshape(shape[0], -1, taps), role)
    nodes = tuple(node for node, _ in uses if node is not None)
    name = _bias_name(graph, nodes[0], weights.shape[0] * weights.shape[1])
    if len(nodes) > 1 or name is None:
        return Layer(tensor.name, shape, role, nodes, weights, None, None)
    bias = onnx.numpy_helper.to_array(graph.constants[name]).astype(np.float32)
    return Layer(tensor.name, shape, role, nodes, weights, name, bias)


def _canonical(array: NDArray[Any], role: Role) -> NDArray[Any]:
    array = array.reshape(role.groups, -1, *array.shape[1:])
    return array.swapaxes(1, 2) if role.inputs_first else array


def _uses(graph: Graph, name: str) -> Iterator[tuple[onnx.NodeProto | None, str]]:
    """Yield each reader beyond any casts, with the name that it reads. None is the caller."""
    if name in graph.outputs:
        yield None, name
    for node in graph.readers[name]:
        if operator(node) == "Cast" and attributes(node)["to"] in FLOAT_TYPES:
            yield from _uses(graph, node.output[0])
        else:
            yield node, name


def _role(node: onnx.NodeProto, name: str, shape: tuple[int, ...]) -> Role | None:
    kind, places = operator(node), [i for i, read in enumerate(node.input) if read == name]
    settings = attributes(node)
    if kind in ("Conv", "ConvTranspose") and places == [1]:
        transposed = kind == "ConvTranspose"
        return Role("transposed" if transposed else "conv", transposed, settings.get("group", 1))
    if len(shape) != 2:
        return None
    if kind in ("Gemm", "MatMul") and places == [1]:
        return Role("dense", not settings.get("transB"))
    embeds = kind == "Gather" and places == [0] and settings.get("axis", 0) == 0
    return Role("table", False) if embeds and shape[1] >= MIN_TABLE_WIDTH else None


def _bias_name(graph: Graph, node: onnx.NodeProto, channels: int) -> str | None:
    names = []
    unscaled = all(attributes(node).get(name, 1) == 1 for name in ("alpha", "beta"))
    if node.op_type in ("Conv", "Gemm") and unscaled and node.input[1] in graph.constants:
        names = node.input[2:]
    elif node.op_type == "MatMul":
        after = graph.only_reader(node.output[0])
        names = list(after.input) if after is not None and operator(after) == "Add" else []
    for name in names:
        own = name in graph.constants and graph.only_reader(name) is not None
        if own and list(graph.constants[name].dims) == [channels]:
            return str(name)
    return None
