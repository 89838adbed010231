"""Reading an ONNX file, and what it says about its inputs and outputs."""

from __future__ import annotations

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from numpy.typing import NDArray
from onnx import external_data_helper, helper, numpy_helper

from slimcast_codec import limits
from slimcast_codec.packages.description import Port
from slimcast_server.errors import ModelError

FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)


@dataclass(frozen=True)
class OnnxFile:
    model: onnx.ModelProto  # with its external data inside it
    size: int  # on disk, external data included
    data_files: tuple[Path, ...] = ()


def read_onnx(path: Path) -> OnnxFile:
    _check_size(path, size := path.stat().st_size)
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise ModelError(
            f"{path} is not an ONNX model, or is cut short; export it again."
        ) from error
    if not model.graph.output or not model.opset_import:
        raise ModelError(f"{path} is not an ONNX model with outputs; export it again.")
    external = [t for t in all_tensors(model) if external_data_helper.uses_external_data(t)]
    places = {e.value for tensor in external for e in tensor.external_data if e.key == "location"}
    try:
        size += sum(_external_bytes(tensor, path.parent) for tensor in external)
        _check_size(path, size)
        for tensor in external:
            external_data_helper.load_external_data_for_tensor(tensor, str(path.parent))
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
    except (onnx.checker.ValidationError, ValueError, OSError) as error:
        raise ModelError(
            f"The external data of {path} cannot be read ({str(error).rstrip('.')}); "
            "put its data files beside it."
        ) from error
    return OnnxFile(model, size, tuple(path.parent / place for place in places))


def all_tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """Yield every tensor at any depth, in the order in which protobuf serialises them."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type and field.message_type.name != "ValueInfoProto":
            for child in [value] if isinstance(value, Message) else value:
                yield from all_tensors(child)


def all_nodes(*bodies: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    """Yield every node at any depth, for a quick look that needs no `Graph`."""
    for body in bodies:
        for node in body.node:
            yield node
            if node.op_type in ("If", "Loop", "Scan", "SequenceMap") or node.domain:
                yield from all_nodes(*(each.g for each in node.attribute))


def readable_by_ir(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the model, or a copy with no sparse constant or map type, which onnx-ir refuses."""

    def sparse(model: onnx.ModelProto) -> list[onnx.AttributeProto]:
        nodes = (n for n in all_nodes(model.graph, *model.functions) if n.op_type == "Constant")
        return [each for node in nodes for each in node.attribute if each.name == "sparse_value"]

    def maps(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
        values = (*model.graph.output, *model.graph.value_info)
        types = ((v, v.type, v.type.sequence_type.elem_type) for v in values)
        return [v for v, *both in types if any(each.HasField("map_type") for each in both)]

    if not sparse(model) and not maps(model):
        return model
    for value in maps(model := deepcopy(model)):
        value.ClearField("type")
    for attribute in sparse(model):
        tensor = attribute.sparse_tensor
        values, places = map(numpy_helper.to_array, (tensor.values, tensor.indices))
        dense = np.zeros(tensor.dims, values.dtype)
        dense[tuple(places.T) if places.ndim > 1 else np.unravel_index(places, dense.shape)] = (
            values
        )
        attribute.CopyFrom(helper.make_attribute("value", numpy_helper.from_array(dense)))
    return model


def set_data(tensor: onnx.TensorProto, array: NDArray[Any]) -> None:
    tensor.ClearField("float_data")
    tensor.ClearField("int32_data")
    tensor.raw_data = array.tobytes()


def input_ports(model: onnx.ModelProto) -> tuple[Port, ...]:
    """Return what a caller must feed. Old exporters list the weights as inputs too."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return tuple(_port(value) for value in model.graph.input if value.name not in weights)


def output_ports(model: onnx.ModelProto) -> tuple[Port, ...]:
    return tuple(map(_port, model.graph.output))


def opset_of(model: onnx.ModelProto) -> int:
    return max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0)


def has_custom_operators(model: onnx.ModelProto) -> bool:
    return not all(onnx.defs.has(node.op_type, node.domain) for node in model.graph.node)


def is_quantised(model: onnx.ModelProto) -> bool:
    """Say whether the graph rounds any of its tensors to integers."""
    kinds = ("ConvInteger", "DynamicQuantize", "MatMulInteger", "QGemm", "QLinear", "Quantize")
    return any(node.op_type.startswith(kinds) for node in model.graph.node)


def dtype_name(element_type: int) -> str:
    """Return numpy's name for a number type, and "other" for the rest."""
    if element_type not in helper.get_all_tensor_dtypes():
        return "other"
    dtype = helper.tensor_dtype_to_np_dtype(element_type)
    return dtype.name if dtype.kind in "biuf" and dtype.isbuiltin == 1 else "other"


def _port(value: onnx.ValueInfoProto) -> Port:
    tensor = value.type.tensor_type
    shape = tuple(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
    return Port(value.name, dtype_name(tensor.elem_type), shape)


def _dimension(dimension: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dimension.dim_value > 0:
        return int(dimension.dim_value)
    return None if dimension.dim_param in ("", "?", "-1") else str(dimension.dim_param)


def _external_bytes(tensor: onnx.TensorProto, folder: Path) -> int:
    """Return how much loading the tensor would read: its stated length, or its file's rest."""
    place = external_data_helper.ExternalDataInfo(tensor)
    return max(0, place.length or (folder / place.location).stat().st_size - (place.offset or 0))


def _check_size(path: Path, size: int) -> None:
    if size > limits.MODEL_BYTES:
        raise ModelError(f"{path} is over the limit of 2 GiB with its weights; split the model.")
