"""A matrix of integers, coded so that those of similar magnitude share their statistics.

Each row and each column has a class, the logarithm of its magnitude, and a value's is their sum.
With rows and columns sorted by class, the matrix falls into tiles of one class each.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Iterator

import numpy as np
from numpy.typing import NDArray

from slimcast_codec.errors import MalformedError
from slimcast_codec.weights import entropy, frames
from slimcast_codec.weights.entropy import Bytes, Integers

MAX_CLASSES = 32  # on each axis
# Classes to an octave, of the rows and of the columns. Short lines cannot pay for a fine class.
RESOLUTIONS = ((0, 0), (0, 1), (1, 0), (1, 1), (0, 2), (2, 0), (2, 2))
RUN_BITS = 8 * 90  # the Huffman tables and block headers that another run brings
TILE_BITS = 16  # tiles cost no bits, but they take time to decode
SAMPLE_VALUES = 1 << 15  # enough to estimate every class's histogram
CHUNK_VALUES = 1 << 16  # columns are put back a few rows at a time, as fresh memory is slow

# Magnitudes to histogram buckets: exact when small, about four an octave above.
_BUCKETS = np.rint(6 * np.log1p(np.arange(2**15 + 1))).astype(np.uint8)
_BUCKET_COUNT = int(_BUCKETS[-1]) + 1


@dataclass(frozen=True)
class _Plan:
    rows: Bytes  # each one's class
    columns: Bytes
    runs: list[int]  # their lengths
    bits: float  # an estimate, to compare plans of the same values


def encode(matrix: Integers) -> Iterator[bytes]:
    plan = _best_plan(matrix)
    ordered = matrix.take(_order(plan.rows), 0).take(_order(plan.columns), 1)
    values = np.concatenate([ordered[tile].ravel() for tile in _tiles(plan.rows, plan.columns)])
    yield plan.rows.tobytes()
    yield plan.columns.tobytes()
    for length, end in zip(plan.runs, accumulate(plan.runs)):
        yield frames.count(length)
        yield from entropy.encode_integers(values[end - length : end])


def decode(cursor: frames.Cursor, height: int, width: int) -> Integers:
    rows, columns = cursor.take(height), cursor.take(width)
    matrix, run = np.empty((height, width), np.int16), np.empty(0, np.int16)
    order, left = _order(rows), matrix.size
    for band, across in _tiles(rows, columns):
        size = (band.stop - band.start) * (across.stop - across.start)
        if not len(run):
            run = entropy.decode_integers(cursor, cursor.count(left))
        if len(run) < size:
            raise MalformedError("a run of coefficients ends inside a tile")
        matrix[order[band], across] = run[:size].reshape(band.stop - band.start, -1)
        run, left = run[size:], left - size
    if columns.any():
        ranks, step = np.empty(width, np.intp), -(-CHUNK_VALUES // width)
        ranks[_order(columns)] = np.arange(width)
        for start in range(0, height, step):
            some = matrix[start : start + step]
            some[:] = some.take(ranks, 1, mode="wrap")  # the mode with the cheapest check
    return matrix


def _order(classes: Bytes) -> NDArray[np.intp]:
    return classes.argsort(kind="stable")


def _tiles(rows: Bytes, columns: Bytes) -> list[tuple[slice, slice]]:
    """Of the sorted matrix, by class and then by the rows' class."""
    across = _bands(columns)
    tiles = [(a + b, a, band, other) for a, band in _bands(rows) for b, other in across]
    return [tile[2:] for tile in sorted(tiles)]


def _bands(classes: Bytes) -> list[tuple[int, slice]]:
    counts = np.bincount(classes).tolist()
    if len(counts) > MAX_CLASSES:
        raise MalformedError(f"a block has more than {MAX_CLASSES} scale classes")
    ends = enumerate(zip(counts, accumulate(counts)))
    return [(number, slice(end - count, end)) for number, (count, end) in ends if count]


def _best_plan(matrix: Integers) -> _Plan:
    magnitudes = np.abs(matrix).view(np.uint16)
    means = [magnitudes.mean(axis, dtype=np.float32) for axis in (1, 0)]
    # A line with under one value in it tells no more than an empty one.
    octaves = [np.log2(mean + len(mean) / matrix.size / 2) for mean in means]
    picks = np.arange(min(matrix.size, SAMPLE_VALUES)) * _stride(matrix.size) % matrix.size
    row_of, column_of = np.divmod(picks, matrix.shape[1])
    buckets = _BUCKETS[magnitudes[row_of, column_of]]

    def plan(resolutions: tuple[int, int]) -> _Plan:
        rows, columns = map(_classes, octaves, resolutions)
        heights, widths = np.bincount(rows), np.bincount(columns)
        sizes = np.convolve(heights, widths)
        keys = (rows[row_of] + columns[column_of]).astype(np.intp) * _BUCKET_COUNT + buckets
        counts = np.bincount(keys, minlength=len(sizes) * _BUCKET_COUNT).reshape(len(sizes), -1)
        runs, bits = merge(counts[sizes > 0] * (matrix.size / len(picks)), sizes[sizes > 0])
        bits += float(entropy.entropy_bits(heights) + entropy.entropy_bits(widths))
        tiles = int(np.count_nonzero(heights) * np.count_nonzero(widths))
        return _Plan(rows, columns, runs, bits + TILE_BITS * tiles)

    return min(map(plan, RESOLUTIONS), key=lambda found: found.bits)


def _stride(size: int) -> int:
    """A prime beyond any block's size visits its values evenly, and none twice."""
    return 1 if size <= SAMPLE_VALUES else 2654435761


def _classes(octaves: NDArray[Any], resolution: int) -> Bytes:
    classes = np.rint(resolution * (octaves - np.median(octaves)))
    classes = classes.clip(-MAX_CLASSES // 2, MAX_CLASSES // 2 - 1)
    return np.asarray(classes - classes.min(), np.uint8)


def merge(counts: NDArray[Any], sizes: NDArray[Any]) -> tuple[list[int], float]:
    """Neighbouring classes share a run wherever that is shorter. `counts` are their histograms."""
    totals = np.cumsum(np.concatenate([counts[:1] * 0, counts]), 0)[:, counts.any(0)]
    costs = entropy.entropy_bits(np.abs(totals[:, None] - totals)) + RUN_BITS
    best, starts = np.zeros(len(totals)), [0]
    for end in range(1, len(totals)):  # best[end] codes the first `end` classes
        options = best[:end] + costs[end, :end]
        starts.append(int(options.argmin()))
        best[end] = options[starts[end]]
    runs, end = [], len(counts)
    while end:
        runs.append(int(sizes[starts[end] : end].sum()))
        end = starts[end]
    return runs[::-1], float(best[-1])
