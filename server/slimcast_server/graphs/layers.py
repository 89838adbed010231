"""The weights that the codec understands, seen in one form whatever their operator."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from slimcast_codec import limits
from slimcast_server.graphs.graph import Graph
from slimcast_server.graphs.layer_nodes import LayerNode, Role
from slimcast_server.graphs.onnx_file import FLOAT_TYPES
from slimcast_server.graphs.traits import CONVOLUTIONS, FLOAT_WEIGHTS, MOVING, SHAPE_ONLY, operator
from slimcast_server.graphs.walking import array_of, names, only_reader, producer, walk

Floats = NDArray[np.float32]

MIN_WEIGHTS = 64  # fewer cost less exactly than with their factors
KERNELS_PER_TAP = 8  # with fewer kernels, storing the bases costs more than they save
MIN_TABLE_WIDTH = 32  # a narrower table under Gather is more likely anchors than embeddings
# A cast to any other type makes indices, counts or a mask, which no rounding may touch.
_REALS = (*FLOAT_TYPES, ir.DataType.DOUBLE, ir.DataType.BFLOAT16)


@dataclass(frozen=True, eq=False)
class Layer:
    """A weight tensor, as (groups, outputs, inputs, taps), and the nodes that read it.

    A layer too small or too wide for bases has one tap, and its kernels' positions count as
    further inputs (or outputs, when transposed).
    """

    name: str
    shape: tuple[int, ...]  # of the ONNX tensor
    role: Role
    nodes: tuple[LayerNode, ...]  # none, if it is opaque
    weights: Floats
    bias_name: str | None  # set when a bias of its own can take up a shift in its mean output
    bias: Floats | None
    scopes: frozenset[ir.Graph | None]  # the graphs that use it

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
    graph = Graph(model)
    for tensor in model.graph.initializer:
        yield tensor, _layer(graph, tensor)


def integer_sources(model: onnx.ModelProto) -> set[str]:
    """Name the tensors whose values are only moved, and then cast to integers."""
    casts = [node for node in Graph(model).main.all_nodes() if _makes_integers(node)]

    def sources(value: ir.Value | None) -> Iterator[ir.Value | None]:
        if value and (node := value.producer()):
            yield from (each for slot, each in enumerate(node.inputs) if _moves(node, slot))

    return set(names(walk((cast.inputs[0] for cast in casts), sources))) - {""}


def kernel_taps(shape: Sequence[int]) -> int:
    """Return the size of a weight's kernels, or 1 where bases would not pay."""
    taps = math.prod(shape[2:])
    return taps if taps <= limits.TAPS and math.prod(shape[:2]) >= KERNELS_PER_TAP * taps else 1


def _layer(graph: Graph, tensor: onnx.TensorProto) -> Layer | str:
    shape = tuple(tensor.dims)
    if len(shape) < 2 or math.prod(shape) < MIN_WEIGHTS:
        return "in vectors and small tensors"
    if tensor.data_type not in FLOAT_TYPES:
        return f"of type {tensor.DataType.Name(tensor.data_type).lower()}"
    ends, outputs = _destinations(graph.values[tensor.name])
    others = sorted(operator(node) for node, slot in ends if not _takes(node, slot, shape[-1]))
    if others or outputs:
        return f"read by {others[0] if others else 'an output'}"
    weights = onnx.numpy_helper.to_array(tensor).astype(np.float32, copy=False)
    if not (ends and np.isfinite(weights).all() and weights.any()):
        return "unused, all zero or not finite"
    has_kernels = all(operator(node) in CONVOLUTIONS for node, _ in ends)
    weights = weights if has_kernels else weights.reshape(-1, shape[-1])
    if weights[0].size > limits.BLOCK_WEIGHTS:
        return "in rows too long for a block"
    weights = weights.reshape(len(weights), -1, kernel_taps(weights.shape))

    scopes = frozenset(node.graph for node, _ in ends)
    seen = (LayerNode.of(node, slot, shape) for node, slot in ends if _is_only_cast(node, slot))
    nodes = tuple(filter(None, seen))
    visible = scopes == {graph.main} and len(nodes) == len(ends)
    if not visible or len({n.role for n in nodes}) > 1 or shape[0] % nodes[0].role.groups:
        role, nodes = Role("opaque", False), ()
    else:
        role = nodes[0].role
    own = nodes[0].bias if len(nodes) == 1 and _owns_bias(nodes[0]) else None
    bias = None if (array := array_of(own)) is None else array.astype(np.float32)
    name = own.name if own else None
    return Layer(tensor.name, shape, role, nodes, _canonical(weights, role), name, bias, scopes)


def _canonical(array: NDArray[Any], role: Role) -> NDArray[Any]:
    array = array.reshape(role.groups, -1, *array.shape[1:])
    return array.swapaxes(1, 2) if role.inputs_first else array


def _destinations(weight: ir.Value) -> tuple[list[tuple[ir.Node, int]], bool]:
    """Return where a weight's values are used, past what only moves them, and if any is output."""

    def passes(node: ir.Node, slot: int) -> bool:
        return _moves(node, slot) and operator(node) != "Gather"  # which uses it as a table

    def moved(value: ir.Value) -> Iterator[ir.Value]:
        return (each for use in value.uses() if passes(*use) for each in use.node.outputs)

    reached = list(walk([weight], moved))
    uses = [
        (node, slot) for each in reached for node, slot in each.uses() if not passes(node, slot)
    ]
    ends = [use for use in uses if operator(use[0]) not in SHAPE_ONLY | {"CastLike"}]
    return ends, any(value.is_graph_output() for value in reached)


def _moves(node: ir.Node, slot: int) -> bool:
    kind = operator(node)
    casts = kind in ("Cast", "CastLike") and not _makes_integers(node)
    return kind == "Concat" or (slot == 0 and (casts or kind in MOVING))


def _makes_integers(node: ir.Node) -> bool:
    return operator(node) == "Cast" and node.attributes.get_int("to") not in _REALS


def _takes(node: ir.Node, slot: int, width: int) -> bool:
    """Say whether a node takes weights in this slot."""
    if (kind := operator(node)) == "Gather":
        return slot == 0 and width >= MIN_TABLE_WIDTH
    return kind == "Einsum" or slot in FLOAT_WEIGHTS.get(kind, ())


def _is_only_cast(node: ir.Node, slot: int) -> bool:
    """Say whether a weight reaches this input as it is stored, or in another of FP32 and FP16."""
    while (cast := producer(node, slot)) and operator(cast) == "Cast":
        if cast.attributes.get_int("to") not in FLOAT_TYPES:
            return False
        node, slot = cast, 0
    return cast is None


def _owns_bias(use: LayerNode) -> bool:
    direct = use.node.op_type == "MatMul" or producer(use.node, 1) is None
    fits = use.role.kind != "transposed" and not use.is_scaled and use.bias_shape == (use.width,)
    return bool(direct and fits and use.bias and only_reader(use.bias))
