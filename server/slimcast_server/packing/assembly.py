"""Putting rounded weights into a model, and a model into a package."""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping

import numpy as np
import onnx

from slimcast_codec.description import Description
from slimcast_codec.package import Hole, write_package
from slimcast_server.graphs import Layer, all_tensors, dtype_name, set_data
from slimcast_server.packing.quantiser.rounding import Rounded

Rounding = Mapping[Layer, Rounded]

SMALLEST_HOLE = 256  # bytes; a smaller tensor costs less inside the graph than with its own entry


def with_rounding(model: onnx.ModelProto, rounding: Rounding) -> onnx.ModelProto:
    """Return a copy whose weights come from the device's own decoder."""
    weights = {layer.name: rounded.quantised for layer, rounded in rounding.items()}
    biases = {layer.bias_name: r.bias for layer, r in rounding.items() if r.bias is not None}
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for tensor in copy.graph.initializer:
        dtype = dtype_name(tensor.data_type)
        if tensor.name in weights:
            set_data(tensor, weights[tensor.name].weights(dtype))
        elif tensor.name in biases:
            set_data(tensor, biases[tensor.name].astype(dtype))
    return copy


def to_package(model: onnx.ModelProto, rounding: Rounding, description: Description) -> bytes:
    """Return the bytes of the package of `model`, which already holds the rounding."""
    data, out = model.SerializeToString(), io.BytesIO()
    write_package(out, data, list(_holes(model, data, rounding)), description)
    return out.getvalue()


def _holes(model: onnx.ModelProto, data: bytes, rounding: Rounding) -> Iterator[Hole]:
    """Any place that holds a tensor's bytes will do as its hole, so they are simply looked for."""
    by_name = {layer.name: rounded.quantised for layer, rounded in rounding.items()}
    initializers = list(model.graph.initializer)  # a subgraph's tensor may share a name with one
    quantised = {id(tensor): by_name.get(tensor.name) for tensor in initializers}
    end = 0
    for tensor in all_tensors(model):
        raw = tensor.raw_data or np.array(tensor.float_data, "<f4").tobytes()
        form = quantised.get(id(tensor))
        if (form or len(raw) >= SMALLEST_HOLE) and (offset := _find(data, raw, end)) >= 0:
            end = offset + len(raw)
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            width = min(dtype.itemsize, 8) if len(raw) % dtype.itemsize == 0 else 1
            yield Hole(tensor.name, dtype.name, tuple(tensor.dims), offset, len(raw), width, form)


def _find(data: bytes, raw: bytes, start: int) -> int:
    """`data.find(raw, start)`, without its slow preparation of a long pattern where possible."""
    offset = data.find(raw[:SMALLEST_HOLE], start)
    return offset if offset < 0 or data.startswith(raw, offset) else data.find(raw, offset)
