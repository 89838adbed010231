"""The weights that the codec understands, seen in one form whatever their operator."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx
from numpy.typing import NDArray

from slimcast_codec import limits
from slimcast_server.graphs.destinations import Destination, Destinations
from slimcast_server.graphs.index import FLOAT_TYPES, Graph, Scope, attributes, operator

Floats = NDArray[np.float32]
Kind = Literal["conv", "transposed", "dense", "table", "opaque"]

MIN_WEIGHTS = 64  # fewer cost less exactly than with their factors
KERNELS_PER_TAP = 8  # with fewer kernels, storing the bases costs more than they save


@dataclass(frozen=True)
class Role:
    """How an operator reads its weight.

    An opaque weight is multiplied by something that calibration cannot see: in a subgraph, in an
    LSTM, from the other side, or in several ways at once. It has no `nodes`.
    """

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
    scopes: frozenset[Scope] = frozenset({()})  # the graphs that use it

    @property
    def has_input(self) -> bool:
        return self.role.kind not in ("table", "opaque")

    @property
    def rows(self) -> int:
        """How many the stored tensor has."""
        return self.role.groups * int(self.weights.shape[1 + self.role.inputs_first])

    @property
    def taps(self) -> int:
        return int(self.weights.shape[3])

    @property
    def block_rows(self) -> int:
        """How many rows of the stored tensor one block of a package holds."""
        return min(self.rows, limits.block_rows(self.weights.size // self.rows))

    def stored(self, array: NDArray[Any]) -> NDArray[Any]:
        """Rearrange an array like `weights` to the ONNX tensor's (rows, columns, ...)."""
        array = array.swapaxes(1, 2) if self.role.inputs_first else array
        return array.reshape(-1, *array.shape[2:])

    def canonical(self, array: NDArray[Any]) -> NDArray[Any]:
        """Undo `stored`."""
        return _canonical(array, self.role)


def find_layers(model: onnx.ModelProto) -> list[Layer]:
    return [found for _, found in survey(model) if isinstance(found, Layer)]


def survey(model: onnx.ModelProto) -> Iterator[tuple[onnx.TensorProto, Layer | str]]:
    """Yield each initializer with its layer, or with the reason why it is not one."""
    graph, destinations = Graph(model), Destinations(model)
    for tensor in model.graph.initializer:
        yield tensor, _layer(graph, destinations.of(tensor.name), tensor)


def kernel_taps(shape: Sequence[int]) -> int:
    """Return the size of a weight's kernels, or 1 where bases would not pay."""
    taps = math.prod(shape[2:])
    return taps if taps <= limits.TAPS and math.prod(shape[:2]) >= KERNELS_PER_TAP * taps else 1


def _layer(graph: Graph, ends: set[Destination], tensor: onnx.TensorProto) -> Layer | str:
    shape = tuple(tensor.dims)
    if len(shape) < 2 or math.prod(shape) < MIN_WEIGHTS:
        return "in vectors and small tensors"
    if tensor.data_type not in FLOAT_TYPES:
        return f"of type {tensor.DataType.Name(tensor.data_type).lower()}"
    if others := sorted({end.op for end in ends if not end.takes_weights(shape[-1])}):
        return f"read by {others[0]}"
    weights = onnx.numpy_helper.to_array(tensor).astype(np.float32, copy=False)
    if not (ends and np.isfinite(weights).all() and weights.any()):
        return "unused, all zero or not finite"
    has_kernels = all(end.op.startswith("Conv") for end in ends)
    weights = weights if has_kernels else weights.reshape(-1, shape[-1])
    if weights[0].size > limits.BLOCK_WEIGHTS:
        return "in rows too long for a block"
    weights = weights.reshape(len(weights), -1, kernel_taps(weights.shape))

    uses = list(_uses(graph, tensor.name))
    role, *other_roles = {_role(node, name, shape) for node, name in uses}
    if other_roles or role is None or shape[0] % role.groups:
        scopes = frozenset(end.scope for end in ends)
        return Layer(
            tensor.name, shape, Role("opaque", False), (), weights[None], None, None, scopes
        )
    weights, nodes = _canonical(weights, role), tuple(node for node, _ in uses)
    name = _bias_name(graph, nodes[0], weights.shape[0] * weights.shape[1])
    if len(nodes) > 1 or name is None:
        return Layer(tensor.name, shape, role, nodes, weights, None, None)
    bias = onnx.numpy_helper.to_array(graph.constants[name]).astype(np.float32)
    return Layer(tensor.name, shape, role, nodes, weights, name, bias)


def _canonical(array: NDArray[Any], role: Role) -> NDArray[Any]:
    array = array.reshape(role.groups, -1, *array.shape[1:])
    return array.swapaxes(1, 2) if role.inputs_first else array


def _uses(graph: Graph, name: str) -> Iterator[tuple[onnx.NodeProto, str]]:
    """Yield each reader beyond any casts, with the name that it reads."""
    for node in graph.readers[name]:
        if operator(node) == "Cast" and attributes(node)["to"] in FLOAT_TYPES:
            yield from _uses(graph, node.output[0])
        elif operator(node) != "Shape":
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
    return Role("table", False) if embeds else None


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
