"""Putting Q and DQ nodes into a graph, as a runtime fuses them (docs/reference/int8.md)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveInitializersFromInputsPass

from slimcast_codec.packages.description import Int8Form
from slimcast_server.errors import ModelError, OptionError, gist
from slimcast_server.graphs.folding import fold
from slimcast_server.graphs.graph import Graph, hand_over
from slimcast_server.graphs.half.emulation import computes_in_half
from slimcast_server.graphs.int8.operations import Operation
from slimcast_server.graphs.layers import Layer
from slimcast_server.graphs.onnx_file import is_quantised, opset_of
from slimcast_server.graphs.overflow.floats import shield

OPSET, IR_VERSION = 13, 7  # the first with a scale for each channel
HALF_OPSET, HALF_IR_VERSION = 19, 9  # the first with FP16 scales


@dataclass(frozen=True)
class Scale:
    """A tensor's value is `step * (integer - zero)`."""

    step: float
    zero: int = 0


def ready_for_int8(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a folded FP32 model in an opset that has what INT8 needs."""
    if is_quantised(model) or computes_in_half(model):
        raise OptionError("--int8 needs a model that computes in FP32; give that, or leave it out.")
    model = _with_opset(model, OPSET, IR_VERSION)
    graph = Graph(model)
    RemoveInitializersFromInputsPass()(graph.model)  # a runtime fuses no replaceable weight
    return fold(graph.result())


def ready_for_half_scales(model: onnx.ModelProto) -> onnx.ModelProto:
    return _with_opset(model, HALF_OPSET, HALF_IR_VERSION)


def _with_opset(model: onnx.ModelProto, opset: int, ir_version: int) -> onnx.ModelProto:
    if opset_of(model) >= opset:
        return model
    try:
        model = onnx.version_converter.convert_version(model, opset)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise ModelError(
            f"INT8 needs opset {opset}, and onnx cannot convert the model ({gist(error)}); "
            "export it with that opset or a later one."
        ) from error
    model.ir_version = max(model.ir_version, ir_version)
    return model


def to_int8(
    model: onnx.ModelProto, form: Int8Form, chosen: Sequence[Operation], scales: Mapping[str, Scale]
) -> tuple[onnx.ModelProto, dict[Layer, str]]:
    """Return the graph and the names of the layers' steps. The caller fills in those and weights.

    Every tensor keeps its name. For the CPU, weights become int8 and their biases int32.
    """
    rewrite = _Rewrite(model, form)
    nodes = {each: rewrite.graph.producer(each.results[0]) for each in chosen}
    made = {name for each in chosen for name in each.outputs if name in each.rounds}
    rounded = {
        name: rewrite.round(name, scales[name], for_all=name in made)
        for name in dict.fromkeys(name for each in chosen for name in each.rounds)
    }
    steps = {}
    for each, node in nodes.items():
        for position, name in enumerate(each.inputs):
            if name in each.rounds:
                node.replace_input_with(position, rounded[name])
        if each.layer:
            steps[each.layer] = rewrite.round_weights(each.layer, node, scales[each.inputs[0]])
    shield(rewrite.graph)
    result = rewrite.graph.result()
    del result.graph.value_info[:]
    return result, steps


class _Rewrite:
    def __init__(self, model: onnx.ModelProto, form: Int8Form) -> None:
        self.graph, self._form = Graph(model), form
        self._constants: dict[tuple[str, bytes], ir.Value] = {}
        self._count = 0

    def round(self, name: str, scale: Scale, for_all: bool) -> ir.Value:
        """Return the tensor after a Q and a DQ. `for_all` gives that to all of its readers."""
        value, kind = self.graph.values[name], np.uint8 if self._form == "cpu" else np.int8
        grid = self._constant(np.float32(scale.step)), self._constant(kind(scale.zero))
        quantise = self._node("QuantizeLinear", value, *grid)
        dequantise = self._node("DequantizeLinear", quantise.outputs[0], *grid)
        producer = value.producer()
        (producer.append if producer else self.graph.main[0].prepend)([quantise, dequantise])
        if for_all:
            hand_over(value, dequantise.outputs[0])
            quantise.replace_input_with(0, value)
        return dequantise.outputs[0]

    def round_weights(self, layer: Layer, node: ir.Node, of_input: Scale) -> str:
        axis, weights = int(layer.role.inputs_first), self.graph.values[layer.name]
        count = layer.shape[axis]
        steps = self.graph.constant(np.ones(count, np.float32), f"{layer.name}.steps")
        # Devices of version 0.2 set `session.x64quantprecision`, which fails on shared zeros.
        grid = steps, self.graph.constant(np.zeros(count, np.int8), f"z{self._count}")

        def before(op: str, *inputs: ir.Value, **attributes: int) -> ir.Value:
            node.prepend(new := self._node(op, *inputs, **attributes))
            return new.outputs[0]

        if self._form == "tensorrt":
            weights = before("QuantizeLinear", weights, *grid, axis=axis)
        else:
            _retype(weights, layer.shape, np.int8)
            if len(node.inputs) > 2 and (bias := node.inputs[2]) is not None:
                _retype(bias, (count,), np.int32)
                # The runtime works this product out as it loads, so it need not be downloaded.
                product = before("Mul", steps, self._constant(np.float32(of_input.step)))
                node.replace_input_with(2, before("DequantizeLinear", bias, product, axis=0))
        node.replace_input_with(1, before("DequantizeLinear", weights, *grid, axis=axis))
        return str(steps.name)

    def _node(self, op: str, *inputs: ir.Value, **attributes: int) -> ir.Node:
        self._count += 1
        return self.graph.node(op, *inputs, named=f"q{self._count}", **attributes)

    def _constant(self, value: np.generic) -> ir.Value:
        array = np.asarray(value)
        if (key := (array.dtype.name, array.tobytes())) not in self._constants:
            self._constants[key] = self.graph.constant(array, f"s{len(self._constants)}")
        return self._constants[key]


def _retype(value: ir.Value, shape: tuple[int, ...], dtype: type[np.generic]) -> None:
    value.const_value = ir.tensor(np.zeros(shape, dtype), name=value.name)
    value.type = ir.TensorType(value.const_value.dtype)
