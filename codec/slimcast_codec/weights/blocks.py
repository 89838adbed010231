"""A block is the part of a tensor that one frame holds: exact bytes, or quantised rows."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Callable, Iterator, Sequence, Union

import numpy as np

from slimcast_codec.weights import entropy, frames, scale_classes, trellis
from slimcast_codec.weights.entropy import Bytes, Integers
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


@dataclass(frozen=True)
class Head:
    """What a quantised block's frame holds before its integers."""

    factors: tuple[Factors, Factors]  # of the rows, and of the columns
    path: trellis.Path | None


Block = Union[Exact, Quantised]
Layout = Union[ExactLayout, Grid]


def encode(block: Block) -> bytes:
    if isinstance(block, Exact):
        planes = entropy.encode_planes(block.data, block.width)
        level = 3 if block.width > 1 else 19 if len(block.data) <= _THOROUGH_BYTES else 7
        return min(frames.compress(planes), frames.compress(planes, level), key=len)

    def integers(head: Head) -> Iterator[bytes]:
        return scale_classes.encode(block.matrix >> 1 if head.path else block.matrix)

    return frames.compress(encode_quantised(block, integers))


def encode_quantised(block: Quantised, integers: Callable[[Head], Iterator[bytes]]) -> list[bytes]:
    """Return a frame's streams, with the `integers` in a coding of the caller's."""
    factors, path = (block.row_factors, block.column_factors), trellis.find(block.matrix)
    return [
        block.bases.astype("<i2").tobytes(),
        *_encode_factors(factors),
        *([bytes([path.lag]), *path.encode()] if path else [bytes(1)]),
        *integers(Head(factors, path)),
        *_encode_factors(block.units or ()),
    ]


def decode(frame: bytes, layout: Layout) -> Block:
    cursor = frames.Cursor(frame)
    block: Block
    if isinstance(layout, ExactLayout):
        count = layout.size // layout.width
        block = Exact(entropy.decode_planes(cursor, count, layout.width), layout.width)
    else:
        block = decode_quantised(cursor, layout, partial(_decode_integers, cursor, layout))
    cursor.finish()
    return block


def decode_quantised(
    cursor: frames.Cursor, grid: Grid, integers: Callable[[Head], Integers]
) -> Quantised:
    bases = cursor.take(grid.bases * grid.taps, "<i2").reshape(grid.bases, grid.taps)
    factors = _decode_factors(cursor, grid)
    lag, shape = cursor.byte(), (grid.rows, grid.columns * grid.bases)
    matrix = integers(Head(factors, trellis.Path.decode(cursor, lag, *shape) if lag else None))
    units = _decode_factors(cursor, grid) if cursor.has_more else None
    return Quantised(bases, *factors, matrix.reshape(grid.rows, -1, grid.bases), units)


def _decode_integers(cursor: frames.Cursor, grid: Grid, head: Head) -> Integers:
    matrix = scale_classes.decode(cursor, grid.rows, grid.columns * grid.bases)
    if head.path:
        head.path.restore(matrix)
    return matrix


def _encode_factors(vectors: Sequence[Factors]) -> Iterator[bytes]:
    for vector in vectors:
        yield from entropy.encode_planes(vector.astype("<f4").view(np.uint8), 4)


def _decode_factors(cursor: frames.Cursor, grid: Grid) -> tuple[Factors, Factors]:
    rows = entropy.decode_planes(cursor, grid.rows, 4).view("<f4")
    return rows, entropy.decode_planes(cursor, grid.columns, 4).view("<f4")
