"""The weights' second rounding: from what the codec gives back to the int8 that a runtime takes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from slimcast_codec.packages.description import Int8Form
from slimcast_codec.weights.quantised import LARGEST_INT8, Quantised
from slimcast_server.graphs import Floats, Layer, pair_peaks, weight_units
from slimcast_server.packing.assembly import Assembled, Rounding, Shipped
from slimcast_server.packing.quantiser.rounding import Quantiser, coarsened, keep_bits

STEP_BITS = 4  # of mantissa: a step is stored in under a byte, and is 3% too large on average
LARGEST_BIAS = 2**30  # in steps, which leaves int32 room for the products
SMALLEST_STEP = 2.0**-30
SMALLEST_HALF_STEP = 2.0**-14  # below it FP16 loses digits, and TensorRT refuses a scale of 0
# An output with more weights than this has much the same error at any step.
SMALL_KERNEL, STEPS_TRIED = 600, 4


@dataclass(frozen=True)
class IntegerLayer:
    quantiser: Quantiser
    input_step: float
    steps_name: str = ""  # of the graph's tensor that holds each output's step
    smallest_step: float = SMALLEST_STEP

    def steps(self, weights: Floats, units: tuple[Floats, Floats], bias: Floats | None) -> Floats:
        """Return each output's step, for weights as (rows, columns, taps) and their bias.

        A small kernel's error lies in few directions, so it varies widely from one step to the
        next. It gets the best of the finest few.
        """
        layer, tried = self.quantiser.layer, [self._finest_steps(weights / _outer(units), bias)]
        if weights.size > SMALL_KERNEL * len(tried[0]):
            return tried[0]
        while len(tried) < STEPS_TRIED:
            tried.append(keep_bits(tried[-1] * (1 + 0.75 * 2.0**-STEP_BITS), STEP_BITS))
        errors = []
        for steps in tried:
            grid = _outer(self.in_steps(units, steps))
            missed = layer.canonical(weights - np.rint(weights / grid) * grid)
            errors.append(self.quantiser.output_errors(missed).ravel())
        return np.asarray(np.choose(np.argmin(errors, 0), tried))

    def _finest_steps(self, weights: Floats, bias: Floats | None) -> Floats:
        """Each weight must fit in 127 steps, and so must each pair that x86 adds in 16 bits.

        Rounding both weights of a pair adds at most one step, and 128 cannot overflow.
        """
        layer = self.quantiser.layer
        kernels = weights.reshape(layer.shape)
        kernels = kernels.T if layer.role.inputs_first else kernels
        largest = np.abs(kernels).reshape(len(kernels), -1).max(1)
        largest = np.maximum(largest, pair_peaks(kernels, layer.role.groups))
        steps = np.maximum(largest / LARGEST_INT8, self.smallest_step)
        if bias is not None:
            steps = np.maximum(steps, np.abs(bias) / (self.input_step * LARGEST_BIAS))
        return keep_bits(steps * (1 + 2.0 ** -(STEP_BITS + 1)), STEP_BITS)

    def in_steps(self, units: tuple[Floats, Floats], steps: Floats) -> tuple[Floats, Floats]:
        rows, columns = units
        return (
            (rows, columns * steps)
            if self.quantiser.layer.role.inputs_first
            else (rows * steps, columns)
        )

    def error(self, gains: Mapping[str, Floats]) -> float:
        """Return the quantiser's `error` for the layer's own weights in int8."""
        layer = self.quantiser.layer
        weights, units = _stored(layer), _units(layer, gains)
        units = self.in_steps(units, self.steps(weights, units, None))
        integers = np.rint(weights / _outer(units)).astype(np.int16)
        return self.quantiser.error(Quantised(np.eye(layer.taps, dtype=np.int16), *units, integers))


@dataclass(frozen=True)
class Int8Shipped(Shipped):
    form: Int8Form
    layers: Mapping[Layer, IntegerLayer]
    rescaled: frozenset[Layer]  # by the channels' gains, in integers or not
    gains: Mapping[str, Floats]

    @property
    def int8(self) -> Int8Form:
        return self.form

    @property
    def int8_layers(self) -> tuple[str, ...]:
        return tuple(layer.name for layer in self.layers)

    def in_half(self, graph: onnx.ModelProto) -> Int8Shipped:
        """Return this with its graph's FP16 form, in which some layers' steps may be FP16 too."""
        halves = {t.name for t in graph.graph.initializer if t.data_type == t.FLOAT16}
        floored = {
            layer: replace(each, smallest_step=SMALLEST_HALF_STEP)
            for layer, each in self.layers.items()
            if each.steps_name in halves
        }
        return replace(self, graph=graph, layers={**self.layers, **floored})

    def assemble(self, rounding: Rounding) -> Assembled:
        forms = {layer.name: each.quantised for layer, each in rounding.items()}
        arrays = dict[Any, NDArray[Any]]()
        for layer in (each for each in {*rounding, *self.layers, *self.rescaled} if each.nodes):
            rounded, units = rounding.get(layer), _units(layer, self.gains)
            bias = rounded.bias if rounded else layer.bias
            weights = _stored(layer, rounded.quantised if rounded else None)
            gain = self.gains.get(layer.nodes[0].output_name, 1)
            integer, stored = self.layers.get(layer), weights / _outer(units)
            if integer:
                steps = integer.steps(weights, units, None if bias is None else bias * gain)
                arrays[integer.steps_name], stepped = steps, integer.in_steps(units, steps)
                integers = np.rint(weights / _outer(stepped))
                if bias is not None:  # it takes up the shift in each output's mean
                    missed = layer.canonical(weights - integers * _outer(stepped))
                    bias = bias + np.einsum("goit,git->go", missed, integer.quantiser.mean).ravel()
                    bias = self._stored_bias(layer, bias * gain, steps * integer.input_step) / gain
                if self.form == "cpu":
                    units, stored = stepped, integers
            if bias is not None:
                arrays[layer.bias_name] = bias * gain
            if not rounded:
                arrays[layer.name] = stored
            elif any((each != 1).any() for each in units):
                form, (rows, columns) = rounded.quantised, units
                places = form.bases.shape[1] // layer.taps  # a small layer may be trained on bases
                forms[layer.name] = replace(form, units=(rows, columns[::places]))
        return self._filled(forms, arrays)

    def _stored_bias(self, layer: Layer, bias: Floats, steps: Floats) -> NDArray[Any]:
        """The CPU takes a layer's own bias in steps. A float needs no finer digits either."""
        if self.form == "cpu" and layer.nodes[0].node.op_type != "MatMul":
            return np.asarray(np.rint(bias / steps.astype(float)))
        return coarsened(bias, 8 * steps.astype(float))


def _stored(layer: Layer, form: Quantised | None = None) -> Floats:
    weights = form.weights() if form else layer.stored(layer.weights)
    return weights.reshape(layer.shape[0], -1, layer.taps)


def _units(layer: Layer, gains: Mapping[str, Floats]) -> tuple[Floats, Floats]:
    """A layer with no bases has a column for each place in each kernel."""
    rows, columns = weight_units(layer, gains)
    return rows, columns.repeat(layer.weights.size // (len(rows) * len(columns) * layer.taps))


def _outer(units: tuple[Floats, Floats]) -> Floats:
    return np.asarray(units[0][:, None, None] * units[1][:, None])
