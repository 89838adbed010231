"""The nodes of a graph that can compute in integers, and the tensors that they would round."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from slimcast_codec.packages.description import Int8Form
from slimcast_server.graphs.graph import Graph
from slimcast_server.graphs.layers import Layer
from slimcast_server.graphs.runner import Runner, Tensors
from slimcast_server.graphs.traits import KEEPING_SCALE, operator, operators
from slimcast_server.graphs.walking import array_of, names, only_reader

Shapes = Mapping[str, tuple[int, ...]]

_LIGHT = KEEPING_SCALE | operators("Add AveragePool Concat GlobalAveragePool LeakyRelu Mul Sigmoid")
_LIGHT_IN_TENSORRT = operators("Clip HardSigmoid HardSwish Relu")


@dataclass(frozen=True, eq=False)
class Operation:
    """A layer, or a light node between layers, with any ReLU that fuses into it."""

    node: ir.Node
    layer: Layer | None
    inputs: tuple[str, ...]  # its activations
    outputs: tuple[str, ...]  # after the ReLU
    rounds: tuple[str, ...]  # those of both that get a Q and a DQ if it computes in integers
    results: tuple[str, ...]  # before the ReLU and after it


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
    by_output = {layer.nodes[0].output_name: layer for layer in layers}
    found, wanted = [], set[str]()
    for node in reversed(Graph(model).main):
        layer, outputs = by_output.get(names(node.outputs)[0]), _after_relu(node)
        has_one = layer or node.op_type in KEEPING_SCALE or node.op_type == "Clip"
        activations = node.inputs[:1] if has_one else node.inputs
        inputs = tuple(names(activations))
        able = _suits(layer) if layer else _is_light(node, form) and wanted & set(outputs)
        fused = any(value and outputs == _after_relu(value.producer()) for value in activations)
        if able and not fused and all(name in shapes for name in (*inputs, *outputs)):
            wanted.update(inputs)
            if form == "cpu":  # whose matrix products can give floats
                rounds = inputs if layer and layer.role.kind == "dense" else (*inputs, *outputs)
            else:
                rounds = inputs if layer else tuple(_skips(node, shapes))
            rounds, results = tuple(dict.fromkeys(rounds)), (*names(node.outputs), *outputs)
            found.append(Operation(node, layer, inputs, outputs, rounds, results))
    return found[::-1]


def scale_groups(operations: Sequence[Operation], form: Int8Form) -> list[list[str]]:
    """Divide the rounded tensors into the groups that must share a scale."""
    import networkx  # which is slow to import, and only INT8 needs

    joining = KEEPING_SCALE | {"Concat"} if form == "tensorrt" else KEEPING_SCALE
    rounded = dict.fromkeys(name for each in operations for name in each.rounds)
    sets = networkx.utils.UnionFind()
    for each in operations:
        if each.node.op_type in joining:
            sets.union(*each.inputs, *each.outputs)
    groups: dict[str, list[str]] = {}
    for name in rounded:
        groups.setdefault(sets[name], []).append(name)
    return list(groups.values())


def _suits(layer: Layer) -> bool:
    use, *others = layer.nodes
    weight = use.node.inputs[1]
    lends_type = weight is not None and any(operator(n) == "CastLike" for n in weight.consumers())
    plain = use.is_plain and use.weight_name == layer.name and not others and not lends_type
    own_bias = layer.bias_name is not None or not any(use.node.inputs[2:])
    return layer.role.kind in ("conv", "dense") and plain and own_bias


def _is_light(node: ir.Node, form: Int8Form) -> bool:
    if (kind := operator(node)) == "Resize":
        return node.attributes.get_string("mode", "nearest") == "nearest"
    return kind in _LIGHT or (form == "tensorrt" and kind in _LIGHT_IN_TENSORRT)


def _after_relu(node: ir.Node | None) -> tuple[str, ...]:
    """Name a node's results. A ReLU or a ReLU6 after it costs nothing, as rounding clips anyway."""
    if node is None:
        return ()
    if operator(node) in ("Add", "Conv", "Gemm") and (after := only_reader(node.outputs[0])):
        bounds = [array_of(value) for value in after.inputs[1:]]
        known = bounds and all(bound is not None for bound in bounds)
        if operator(after) == "Relu" or (operator(after) == "Clip" and known and bounds[0] == 0):
            node = after
    return tuple(names(node.outputs))


def _skips(node: ir.Node, shapes: Shapes) -> Iterator[str]:
    """Yield a residual's skip. TensorRT fuses the sum into the layer that makes its other input."""
    if node.op_type == "Add" and len({shapes[name] for name in names(node.inputs)}) == 1:
        own = [value for value in node.inputs if value and only_reader(value) and value.producer()]
        yield from names(value for value in node.inputs if value not in own[:1])
