"""A block is the part of a tensor that one frame holds: exact bytes, or quantised rows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator, Sequence, Union

import numpy as np

from slimcast_codec.weights import entropy, frames, scale_classes, trellis
from slimcast_codec.weights.entropy import Bytes
from slimcast_codec.weights.quantised import Factors, Quantised

# zstd's best level takes a quarter of a second on this much. It pays on a graph's text.
_THOROUGH_BYTES = 1 << 20


@dataclass(frozen=True)
class Exact:
    data: Bytes
    width: int  # bytes per item

    def part(self, start: int, stop: int) -> Exact:
        return Exact(self.data[start:stop], self.width)


@dataclass(frozen=True)
class ExactLayout:
    size: int
    width: int


@dataclass(frozen=True)
class Grid:
    rows: int
    columns: int
    taps: int
    bases: int


Block = Union[Exact, Quantised]
Layout = Union[ExactLayout, Grid]


def encode(block: Block) -> bytes:
    if isinstance(block, Exact):
        planes = entropy.encode_planes(block.data, block.width)
        level = 3 if block.width > 1 else 19 if len(block.data) <= _THOROUGH_BYTES else 7
        return min(frames.compress(planes), frames.compress(planes, level), key=len)
    return frames.compress(encode_quantised(block))


def encode_quantised(block: Quantised) -> list[bytes]:
    """Return the streams that end a frame."""
    path = trellis.find(block.matrix)
    return [
        block.bases.astype("<i2").tobytes(),
        *_encode_factors((block.row_factors, block.column_factors)),
        *([bytes([path.lag]), *path.encode()] if path else [bytes(1)]),
        *scale_classes.encode(block.matrix >> 1 if path else block.matrix),
        *_encode_factors(block.units or ()),
    ]


def decode(frame: bytes, layout: Layout) -> Block:
    cursor = frames.Cursor(frame)
    block: Block
    if isinstance(layout, ExactLayout):
        count = layout.size // layout.width
        block = Exact(entropy.decode_planes(cursor, count, layout.width), layout.width)
    else:
        block = decode_quantised(cursor, layout)
    cursor.finish()
    return block


def decode_quantised(cursor: frames.Cursor, grid: Grid) -> Quantised:
    bases = cursor.take(grid.bases * grid.taps, "<i2").reshape(grid.bases, grid.taps)
    factors = _decode_factors(cursor, grid)
    lag, shape = cursor.byte(), (grid.rows, grid.columns * grid.bases)
    path = trellis.Path.decode(cursor, lag, *shape) if lag else None
    matrix = scale_classes.decode(cursor, *shape)
    if path:
        path.restore(matrix)
    units = _decode_factors(cursor, grid) if cursor.has_more else None
    return Quantised(bases, *factors, matrix.reshape(grid.rows, -1, grid.bases), units)


def _encode_factors(vectors: Sequence[Factors]) -> Iterator[bytes]:
    for vector in vectors:
        yield from entropy.encode_planes(vector.astype("<f4").view(np.uint8), 4)


def _decode_factors(cursor: frames.Cursor, grid: Grid) -> tuple[Factors, Factors]:
    rows = entropy.decode_planes(cursor, grid.rows, 4).view("<f4")
    return rows, entropy.decode_planes(cursor, grid.columns, 4).view("<f4")
