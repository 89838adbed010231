"""What people would ship without Slimcast: the same graph, with plainer weights, under zstd."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
import zstandard
from onnx import numpy_helper

from slimcast_server.graphs import Layer, find_layers, fold, set_data


@dataclass(frozen=True)
class Alternative:
    model: onnx.ModelProto  # with the weights that a device would get back
    bytes: int


def zstd_bytes(model: onnx.ModelProto) -> int:
    return len(zstandard.compress(model.SerializeToString()))


def as_fp16(model: onnx.ModelProto) -> Alternative:
    def rounded(layer: Layer) -> tuple[np.ndarray, bytes]:
        largest = np.finfo(np.float16).max
        halves = layer.stored(layer.weights).clip(-largest, largest).astype(np.float16)
        return halves, halves.tobytes()

    return _rounded(model, rounded)


def as_int8(model: onnx.ModelProto) -> Alternative:
    """Symmetric, with a scale for each output."""

    def rounded(layer: Layer) -> tuple[np.ndarray, bytes]:
        scales = np.abs(layer.weights).max((2, 3), keepdims=True).clip(min=1e-30) / 127
        integers = np.rint(layer.weights / scales)
        stored = layer.stored(integers).astype(np.int8).tobytes() + scales.tobytes()
        return layer.stored(integers * scales), stored

    return _rounded(model, rounded)


def _rounded(
    model: onnx.ModelProto, rounding: Callable[[Layer], tuple[np.ndarray, bytes]]
) -> Alternative:
    """`rounding` gives a layer's weights as they come back, and as they travel."""
    received, sent = fold(model), onnx.ModelProto()
    sent.CopyFrom(received)
    layers = {layer.name: layer for layer in find_layers(received)}
    for tensor, twin in zip(received.graph.initializer, sent.graph.initializer, strict=True):
        if tensor.name in layers:
            weights, data = rounding(layers[tensor.name])
            set_data(twin, np.frombuffer(data, np.uint8))
            set_data(tensor, weights.astype(numpy_helper.to_array(tensor).dtype))
    return Alternative(received, zstd_bytes(sent))
