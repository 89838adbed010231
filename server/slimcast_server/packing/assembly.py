"""Putting rounded weights into a model, and a model into a package."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from slimcast_codec.packages.description import Description, Int8Form
from slimcast_codec.packages.package import Hole, encode_package
from slimcast_codec.weights.quantised import Quantised
from slimcast_server.graphs import (
    Layer,
    all_tensors,
    dtype_name,
    edited,
    is_quantised,
    serialised,
    set_data,
)
from slimcast_server.packing.quantiser.rounding import Rounded

Rounding = Mapping[Layer, Rounded]

# In bytes. A smaller tensor, or one of zero points, costs less inside the graph than with an entry.
SMALLEST_HOLE = 256


@dataclass(frozen=True)
class Assembled:
    """A model exactly as a device rebuilds it, and the forms in which its weights travel."""

    model: onnx.ModelProto
    forms: Mapping[str, Quantised]

    def package(self, description: Description) -> list[bytes]:
        """Return the package in pieces, which joining would only copy."""
        return encode_package(self.sections(), description)

    def sections(self) -> Iterator[tuple[bytes, Iterator[Hole]]]:
        """Yield the model's bytes in order, with the places of the tensors in them."""
        return ((data, self._holes(data, part)) for data, part in serialised(self.model))

    def _holes(self, data: bytes, part: onnx.ModelProto | onnx.GraphProto) -> Iterator[Hole]:
        """Any place that holds a tensor's bytes will do as its hole, so they are looked for."""
        # A subgraph's tensor may share its name with one of these.
        initializers = list(part.initializer) if isinstance(part, onnx.GraphProto) else []
        forms, end = {id(tensor): self.forms.get(tensor.name) for tensor in initializers}, 0
        for tensor in all_tensors(part):
            raw = tensor.raw_data or np.array(tensor.float_data, "<f4").tobytes()
            form = forms.get(id(tensor))
            large = len(raw) >= SMALLEST_HOLE and not (
                tensor.data_type == tensor.INT8 and not any(raw)
            )
            if (form or large) and (offset := _find(data, raw, end)) >= 0:
                end = offset + len(raw)
                dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
                width = min(dtype.itemsize, 8) if len(raw) % dtype.itemsize == 0 else 1
                yield Hole(
                    tensor.name, dtype.name, tuple(tensor.dims), offset, len(raw), width, form
                )


@dataclass(frozen=True)
class Shipped:
    """The graph that devices get, which waits for its rounded weights."""

    graph: onnx.ModelProto
    settled: Mapping[str, Quantised]  # the weights of a model that arrived quantised

    @property
    def int8(self) -> Int8Form | None:
        return None

    @property
    def int8_layers(self) -> tuple[str, ...]:
        tensors = self.graph.graph.initializer if is_quantised(self.graph) else ()
        integers = (t.name for t in tensors if len(t.dims) > 1 and t.data_type in (t.INT8, t.UINT8))
        return (*self.settled, *integers)

    def assemble(self, rounding: Rounding) -> Assembled:
        forms = {layer.name: rounded.quantised for layer, rounded in rounding.items()}
        biases = {layer.bias_name: r.bias for layer, r in rounding.items() if r.bias is not None}
        return self._filled(forms, biases)

    def _filled(
        self, forms: Mapping[str, Quantised], arrays: Mapping[Any, NDArray[Any]]
    ) -> Assembled:
        """Copy the graph with these tensors in it. Forms go through the device's own decoder."""
        forms = {**self.settled, **forms}

        def fill(tensor: onnx.TensorProto) -> None:
            dtype = dtype_name(tensor.data_type)
            if tensor.name in forms:
                set_data(tensor, forms[tensor.name].weights(dtype))
            elif tensor.name in arrays:
                set_data(tensor, arrays[tensor.name].astype(dtype))

        return Assembled(edited(self.graph, fill), forms)


def _find(data: bytes, raw: bytes, start: int) -> int:
    """`data.find(raw, start)`, without its slow preparation of a long pattern where possible."""
    offset = data.find(raw[:SMALLEST_HOLE], start)
    return offset if offset < 0 or data.startswith(raw, offset) else data.find(raw, offset)
