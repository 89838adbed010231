"""A package's table of contents, and the rules that it must keep."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Iterator, Optional, Tuple

from msgspec import Struct

from slimcast_codec import limits
from slimcast_codec.errors import LimitError, MalformedError
from slimcast_codec.packages.description import Description
from slimcast_codec.packages.validation import validate_description
from slimcast_codec.weights.blocks import ExactLayout, Grid, Layout

QUANTISED_WIDTHS = {"float32": 4, "float16": 2, "int8": 1}


class Tensor(Struct, frozen=True, omit_defaults=True):
    """A hole in the serialised graph."""

    name: str
    dtype: str
    shape: Tuple[int, ...]
    gap: int  # bytes of the graph between the previous hole and this one
    size: int
    width: int  # bytes per item
    grid: Optional[Grid] = None  # None when the bytes are kept exactly

    def layouts(self) -> Iterator[Layout]:
        if self.grid is None:
            yield from exact_layouts(self.size, self.width)
            return
        step = limits.block_rows(self.grid.columns * self.grid.taps)
        for start in range(0, self.grid.rows, step):
            yield replace(self.grid, rows=min(step, self.grid.rows - start))


class Manifest(Struct, frozen=True):
    description: Description
    model_sha256: str
    graph_bytes: int  # of the model, less its holes
    tensors: Tuple[Tensor, ...]

    @property
    def model_bytes(self) -> int:
        return self.graph_bytes + sum(tensor.size for tensor in self.tensors)

    def layouts(self) -> list[list[Layout]]:
        """The blocks in the order of their frames: the graph's, then each tensor's."""
        graph = exact_layouts(self.graph_bytes, 1)
        return [list(graph), *(list(tensor.layouts()) for tensor in self.tensors)]

    def validate(self) -> None:
        """After this, nothing that the manifest asks for is larger than the limits."""
        if self.model_bytes > limits.MODEL_BYTES:
            raise LimitError(
                f"it declares a model of {self.model_bytes} bytes, "
                f"and the limit is {limits.MODEL_BYTES}"
            )
        if len(self.tensors) >= limits.FRAMES:
            raise LimitError(f"it declares more than {limits.FRAMES} tensors")
        for tensor in self.tensors:
            validate_tensor(tensor)
        if sum(tensor.gap for tensor in self.tensors) > self.graph_bytes:
            raise MalformedError("its tensors lie beyond the end of its graph")
        if not re.fullmatch("[0-9a-f]{64}", self.model_sha256):
            raise MalformedError("its model's hash is not a SHA-256")
        validate_description(self.description)


def exact_layouts(size: int, width: int) -> Iterator[Layout]:
    for start in range(0, size, limits.BLOCK_BYTES):
        yield ExactLayout(min(limits.BLOCK_BYTES, size - start), width)


def validate_tensor(tensor: Tensor) -> None:
    sound = (
        tensor.gap >= 0
        and tensor.size > 0
        and tensor.width in (1, 2, 4, 8)
        and tensor.size % tensor.width == 0
        and len(tensor.shape) <= limits.RANK
        and all(0 < side <= limits.MODEL_BYTES for side in tensor.shape)
    )
    if grid := tensor.grid:
        if grid.columns * grid.taps > limits.BLOCK_WEIGHTS or grid.taps > limits.TAPS:
            raise LimitError(f"tensor {tensor.name!r} declares rows or kernels beyond the limits")
        sound = (
            sound
            and min(grid.rows, grid.columns) > 0
            and 0 < grid.bases <= grid.taps
            and QUANTISED_WIDTHS.get(tensor.dtype) == tensor.width
            and grid.rows * grid.columns * grid.taps * tensor.width == tensor.size
        )
    if not sound:
        raise MalformedError(f"tensor {tensor.name!r} has sizes that do not agree")
