"""The nodes of a graph that can compute in integers, and the tensors that they would round."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from slimcast_codec.packages.description import Int8Form
from slimcast_server.graphs.index import Graph, attributes, operator
from slimcast_server.graphs.layers import Layer
from slimcast_server.graphs.runner import Runner, Tensors

Shapes = Mapping[str, tuple[int, ...]]

# These only move their first input's values, so their results keep its scale.
MOVING = frozenset({"Flatten", "MaxPool", "Reshape", "Resize", "Split", "Transpose"})
_COMPUTING = frozenset("Add AveragePool Concat GlobalAveragePool LeakyRelu Mul Sigmoid".split())  # noqa: SIM905
_LIGHT: dict[Int8Form, frozenset[str]] = {
    "cpu": MOVING | _COMPUTING,
    "tensorrt": MOVING | _COMPUTING | {"Clip", "HardSigmoid", "HardSwish", "Relu"},
}


@dataclass(frozen=True, eq=False)
class Operation:
    """A layer, or a light node between layers, with any ReLU that fuses into it."""

    node: onnx.NodeProto
    layer: Layer | None
    inputs: tuple[str, ...]  # its activations
    outputs: tuple[str, ...]  # after the ReLU
    rounds: tuple[str, ...]  # those of both that get a Q and a DQ if it computes in integers


def activation_shapes(model: onnx.ModelProto, feed: Tensors) -> Shapes:
    """Return the shape of each finite FP32 tensor that is not a constant, on one batch."""
    nodes = (node for node in model.graph.node if operator(node) != "Constant")
    tensors = Runner(model, [n for node in nodes for n in node.output if n], optimise=False)(feed)
    return {
        name: array.shape
        for name, array in {**feed, **tensors}.items()
        if isinstance(array, np.ndarray)
        and array.dtype == np.float32
        and array.size > 1
        and np.isfinite(array).all()
    }


def find_operations(
    model: onnx.ModelProto, layers: Iterable[Layer], shapes: Shapes, form: Int8Form
) -> list[Operation]:
    """List the layers and the light nodes that lead to one. So no decoding is ever among them."""
    graph, by_output = Graph(model), {layer.nodes[0].output[0]: layer for layer in layers}
    found, wanted = [], set[str]()
    for node in reversed(model.graph.node):
        layer, outputs = by_output.get(node.output[0]), _after_relu(graph, node)
        inputs = tuple(node.input[:1] if layer or node.op_type in {*MOVING, "Clip"} else node.input)
        able = _suits(layer, node) if layer else _is_light(node, form) and wanted & set(outputs)
        fused = any(outputs == _after_relu(graph, graph.producers.get(name)) for name in inputs)
        if able and not fused and all(name in shapes for name in (*inputs, *outputs)):
            wanted.update(inputs)
            if form == "cpu":  # whose matrix products can give floats
                rounds = inputs if layer and layer.role.kind == "dense" else (*inputs, *outputs)
            else:
                rounds = inputs if layer else tuple(_skips(graph, node, shapes))
            found.append(Operation(node, layer, inputs, outputs, tuple(dict.fromkeys(rounds))))
    return found[::-1]


def scale_groups(operations: Sequence[Operation], form: Int8Form) -> list[list[str]]:
    """Divide the rounded tensors into the groups that must share a scale."""
    import networkx  # which is slow to import, and only INT8 needs

    joining = MOVING | {"Concat"} if form == "tensorrt" else MOVING
    rounded = dict.fromkeys(name for each in operations for name in each.rounds)
    sets = networkx.utils.UnionFind()
    for each in operations:
        if each.node.op_type in joining:
            sets.union(*each.inputs, *each.outputs)
    groups: dict[str, list[str]] = {}
    for name in rounded:
        groups.setdefault(sets[name], []).append(name)
    return list(groups.values())


def _suits(layer: Layer, node: onnx.NodeProto) -> bool:
    plain = len(layer.nodes) == 1 and node.input[1] == layer.name
    own_bias = layer.bias_name is not None or not any(node.input[2:])
    settings = attributes(node)
    unscaled = settings.get("alpha", 1) == 1 and not settings.get("transA")
    return layer.role.kind in ("conv", "dense") and plain and own_bias and unscaled


def _is_light(node: onnx.NodeProto, form: Int8Form) -> bool:
    interpolates = (
        node.op_type == "Resize" and attributes(node).get("mode", b"nearest") != b"nearest"
    )
    return operator(node) in _LIGHT[form] and not interpolates


def _after_relu(graph: Graph, node: onnx.NodeProto | None) -> tuple[str, ...]:
    """Name a node's results. A ReLU or a ReLU6 after it costs nothing, as rounding clips anyway."""
    if node is None:
        return ()
    after = graph.only_reader(node.output[0])
    if after is not None and operator(node) in ("Add", "Conv", "Gemm"):
        bounds = [graph.array(name) for name in after.input[1:]]
        known = bounds and all(bound is not None for bound in bounds)
        if operator(after) == "Relu" or (operator(after) == "Clip" and known and bounds[0] == 0):
            return tuple(after.output)
    return tuple(node.output)


def _skips(graph: Graph, node: onnx.NodeProto, shapes: Shapes) -> Iterator[str]:
    """Yield a residual's skip. TensorRT fuses the sum into the layer that makes its other input."""
    if node.op_type == "Add" and len({shapes[name] for name in node.input}) == 1:
        own = [name for name in node.input if graph.only_reader(name) and name in graph.producers]
        yield from (name for name in node.input if name not in own[:1])
