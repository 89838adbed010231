"""A model's bytes, made a node or a tensor at a time.

Protobuf's own serialiser needs three times their size to make them.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.unknown_fields import UnknownFieldSet
from onnx.external_data_helper import set_external_data

from slimcast_server.graphs.onnx_file import all_tensors

TensorEdit = Callable[[onnx.TensorProto], None]
Piece = onnx.ModelProto | onnx.GraphProto

# Larger tensors go in a file of their own, which ONNX Runtime maps where it would copy them twice.
SMALLEST_MAPPED, PAGE = 1 << 16, 1 << 12
_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_HAS_LENGTH = 2  # protobuf's wire type for a message


def serialised(model: onnx.ModelProto) -> Iterator[tuple[bytes, Piece]]:
    """Yield the bytes of `SerializeToString` in order, each with the part of the model they are."""
    before, after = _around_graph(model)
    length = sum(piece.ByteSize() for piece in _pieces(model.graph))
    yield before.SerializeToString() + _graph_header(length), before
    yield from ((piece.SerializeToString(), piece) for piece in _pieces(model.graph))
    yield after.SerializeToString(), after


def save(
    model: onnx.ModelProto,
    more: onnx.GraphProto,
    folder: Path,
    change: TensorEdit | None,
    without: Collection[str] = (),
) -> Path:
    """Write the model for a runtime, with `more` in its graph and `without` some initializers."""
    before, after = _around_graph(model)
    pieces: Iterator[Piece] = chain([before], _pieces(model.graph), [more, after])
    with (folder / "model.onnx").open("wb") as file, (folder / "weights").open("wb") as weights:
        for piece in pieces:
            if change:
                for tensor in all_tensors(piece):
                    change(tensor)
            if isinstance(piece, onnx.GraphProto):
                for place, tensor in reversed([*enumerate(piece.initializer)]):
                    if tensor.name in without:
                        del piece.initializer[place]
                    else:
                        _move_out(tensor, weights)
                file.write(_graph_header(piece.ByteSize()))
            file.write(piece.SerializeToString())
    return folder / "model.onnx"


def edited(model: onnx.ModelProto, change: TensorEdit) -> onnx.ModelProto:
    """Return a copy with a `change` to each initializer, that does not hold the old ones too."""
    copy, after = _around_graph(model)
    for piece in _pieces(model.graph):
        for tensor in piece.initializer:
            change(tensor)
        copy.graph.MergeFrom(piece)
    copy.MergeFrom(after)
    return copy


def _move_out(tensor: onnx.TensorProto, weights: BinaryIO) -> None:
    if len(data := tensor.raw_data) >= SMALLEST_MAPPED:
        offset = weights.seek(-weights.tell() % PAGE, os.SEEK_CUR)
        set_external_data(tensor, Path(weights.name).name, offset, weights.write(data))
        tensor.ClearField("raw_data")


def _around_graph(model: onnx.ModelProto) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    fields = model.ListFields()
    before = onnx.ModelProto(**{f.name: value for f, value in fields if f.number < _GRAPH})
    after = onnx.ModelProto(**{f.name: value for f, value in fields if f.number > _GRAPH})
    if len(UnknownFieldSet(model)):  # of a later ONNX, which only a whole copy keeps
        after.CopyFrom(model)
        for field in (field for field, _ in fields if field.number <= _GRAPH):
            after.ClearField(field.name)
    return before, after


def _pieces(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield copies of the graph's parts. Protobuf merges messages that are laid end to end."""
    if len(UnknownFieldSet(graph)):
        (whole := onnx.GraphProto()).CopyFrom(graph)
        yield whole
        return
    for field, value in graph.ListFields():
        if field.name not in ("node", "initializer"):
            yield onnx.GraphProto(**{field.name: value})
            continue
        for each in value:
            getattr(piece := onnx.GraphProto(), field.name).add().CopyFrom(each)
            yield piece


def _graph_header(length: int) -> bytes:
    return _varint(_GRAPH << 3 | _HAS_LENGTH) + _varint(length)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
