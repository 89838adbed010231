"""A block on a new grid, coded by how its integers differ from what the old weights predict.

A retrained weight lies within about a step of its old value, whatever the two grids are. So most
integers are the predicted ones, and the others are mostly one off, where the prediction was close.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Iterator

import numpy as np
from numpy.typing import NDArray

from slimcast_codec.errors import MalformedError
from slimcast_codec.weights import blocks, entropy, frames, scale_classes
from slimcast_codec.weights.entropy import Bytes, Integers
from slimcast_codec.weights.quantised import Factors, Quantised
from slimcast_codec.weights.trellis import Path

PARTS = 32  # a prediction counts in these parts of an integer
UNIT_GAIN = 64
MIX_BITS = 12
LARGEST_RATIO = 2.0**30  # of an old factor to a new one, or the reverse
LARGEST_PREDICTION = PARTS << 15
# A value's context is its column's class, and how near its prediction is to a whole number.
CLASSES, NEARNESSES = 12, 4
GAIN_PRIOR = 50 * PARTS**2  # a row with less energy than this keeps a gain near 1
LARGEST_COUNTED = 31  # for an estimate of entropy, larger misses count as this one
CHUNK_VALUES = 1 << 17


@dataclass(frozen=True)
class _Prediction:
    """The old weights in parts of the new integers, as (rows, columns * bases)."""

    values: NDArray[np.int32]

    @staticmethod
    def of(old: Quantised, new: blocks.Head, mix: Integers, exponent: int) -> _Prediction:
        """`mix * 2**exponent` makes each old basis from the new ones."""
        rows, columns = map(_ratios, (old.row_factors, old.column_factors), new.factors)
        values = Quantised(mix, rows, columns, old.coefficients).weights()
        with np.errstate(over="ignore"):
            values *= np.float32(PARTS * 2.0**exponent)
        values.clip(-LARGEST_PREDICTION, LARGEST_PREDICTION, out=values)
        return _Prediction(np.rint(values, out=values).astype(np.int32))

    @cached_property
    def classes(self) -> NDArray[np.intp]:
        """The number of bits in twice each column's mean magnitude."""
        means = 2 * np.abs(self.values).sum(0, np.int64) // len(self.values)
        return np.asarray(np.searchsorted(1 << np.arange(CLASSES - 1), means, "right"))

    def fit_gains(self, matrix: Integers) -> tuple[Bytes, Bytes]:
        """Fit a gain to each class, as small values are mostly noise, and then to each row."""
        values, wanted = self.values.astype(np.float32), matrix * np.float32(PARTS)
        shared, own = (
            np.bincount(self.classes, np.einsum("rc,rc->c", values, each), CLASSES)
            for each in (wanted, values)
        )
        of_classes = _gains(shared, own)
        values *= of_classes[self.classes] / np.float32(UNIT_GAIN)
        shared, own = (np.einsum("rc,rc->r", values, each) for each in (wanted, values))
        return of_classes, _gains(shared, own)

    def guess(
        self, gains: tuple[Bytes, Bytes], rows: slice, low: NDArray[Any] | None
    ) -> tuple[Integers, Integers, Bytes]:
        """Return the likeliest stored values, the signs of their likelier misses, and contexts.

        On a trellis, the integers' `low` bits are known, and the stored values are their halves.
        """
        values = self.values[rows] * gains[0][self.classes].astype(np.int64) * gains[1][rows, None]
        values, unit = values // UNIT_GAIN**2, PARTS
        if low is not None:
            values, unit = values - PARTS * low, 2 * PARTS
        whole = (values + unit // 2) // unit
        values -= unit * whole
        nearness = np.minimum(np.abs(values) * (2 * NEARNESSES) // unit, NEARNESSES - 1)
        contexts = (NEARNESSES * self.classes + nearness).astype(np.uint8)
        return whole.astype(np.int16), np.where(values > 0, np.int16(-1), np.int16(1)), contexts


def encode(old: Quantised, new: Quantised) -> bytes:
    """The two must have the same rows, columns and taps."""

    def misses(head: blocks.Head) -> Iterator[bytes]:
        exact = old.bases @ np.linalg.pinv(new.bases.astype(np.float64))
        exponent = max(int(np.frexp(np.abs(exact).max())[1]) - MIX_BITS, -64)
        mix = np.rint(np.ldexp(exact, -exponent)).astype("<i2")
        prediction, matrix = _Prediction.of(old, head, mix, exponent), new.matrix
        gains = prediction.fit_gains(matrix)
        missed, contexts = np.empty(matrix.shape, np.int16), np.empty(matrix.shape, np.uint8)
        for rows in _chunks(*matrix.shape):
            some = matrix[rows]
            stored, low = (some >> 1, some & 1) if head.path else (some, None)
            whole, signs, contexts[rows] = prediction.guess(gains, rows, low)
            missed[rows] = signs * (stored - whole)
        runs = _share_runs(missed, contexts)
        yield np.int8(exponent).tobytes() + mix.tobytes() + gains[0].tobytes() + runs.tobytes()
        yield gains[1].tobytes()
        places = runs[contexts]
        for run in (missed[places == number] for number in range(runs.max() + 1)):
            yield frames.count(len(run))
            yield from entropy.encode_integers(run)

    return frames.compress(blocks.encode_quantised(new, misses))


def decode(frame: bytes, old: Quantised, grid: blocks.Grid) -> Quantised:
    cursor, shape = frames.Cursor(frame), (grid.rows, grid.columns * grid.bases)

    def integers(head: blocks.Head) -> Integers:
        exponent = int(cursor.take(1, np.int8)[0])
        mix = cursor.take(len(old.bases) * grid.bases, "<i2").reshape(-1, grid.bases)
        of_classes, runs = cursor.take(CLASSES), cursor.take(CLASSES * NEARNESSES)
        gains = of_classes, cursor.take(grid.rows)
        if abs(exponent) > 64:
            raise MalformedError("a prediction's exponent is outside the format's range")
        misses = _Runs(cursor, int(runs.max()) + 1, shape[0] * shape[1])
        prediction, matrix = _Prediction.of(old, head, mix, exponent), np.empty(shape, np.int16)
        for rows in _chunks(*shape, head.path):
            low = head.path.lowest_bits(matrix, rows) if head.path else None
            whole, signs, contexts = prediction.guess(gains, rows, low)
            whole += signs * misses.take(runs[contexts])
            matrix[rows] = whole if low is None else 2 * whole + low
        return matrix

    block = blocks.decode_quantised(cursor, grid, integers)
    cursor.finish()
    return block


class _Runs:
    """Runs of `most` integers in all, each of which is read from front to back."""

    def __init__(self, cursor: frames.Cursor, count: int, most: int) -> None:
        self._rests: list[Integers] = []
        for _ in range(count):
            self._rests.append(entropy.decode_integers(cursor, cursor.count(most)))
            most -= len(self._rests[-1])

    def take(self, numbers: Bytes) -> Integers:
        """For each place in turn, take the next value of the run with that number."""
        counts = np.bincount(numbers.ravel(), minlength=len(self._rests))
        taken = np.concatenate([rest[:count] for rest, count in zip(self._rests, counts)])
        if len(taken) < numbers.size:
            raise MalformedError("a run of a prediction's misses is too short")
        self._rests = [rest[count:] for rest, count in zip(self._rests, counts)]
        values = np.empty(numbers.size, np.int16)
        values[numbers.ravel().argsort(kind="stable")] = taken
        return values.reshape(numbers.shape)


def _share_runs(missed: Integers, contexts: Bytes) -> Bytes:
    """Number each context's run. Contexts that miss about as often share one."""
    keys = entropy.zigzag(missed).clip(max=LARGEST_COUNTED)
    keys += contexts.astype(np.uint16) * (LARGEST_COUNTED + 1)
    counts = np.bincount(keys.ravel(), minlength=CLASSES * NEARNESSES * (LARGEST_COUNTED + 1))
    counts = counts.reshape(-1, LARGEST_COUNTED + 1)
    sizes = counts.sum(1)
    used = np.flatnonzero(sizes)
    used = used[np.argsort(counts[used] @ np.arange(LARGEST_COUNTED + 1) / sizes[used])]
    lengths, _ = scale_classes.merge(counts[used], sizes[used])
    runs = np.zeros(len(sizes), np.uint8)
    runs[used] = np.searchsorted(np.cumsum(lengths), np.cumsum(sizes[used]))
    return runs


def _chunks(height: int, width: int, path: Path | None = None) -> Iterator[slice]:
    """Cut the rows so that a trellis gives each chunk's lowest bits from the chunks above it."""
    step = min(-(-CHUNK_VALUES // width), path.independent_rows if path else height)
    return (slice(start, start + step) for start in range(0, height, step))


def _ratios(old: Factors, new: Factors) -> Factors:
    with np.errstate(all="ignore"):
        return np.asarray((old / new).clip(1 / LARGEST_RATIO, LARGEST_RATIO), np.float32)


def _gains(shared: NDArray[Any], own: NDArray[Any]) -> Bytes:
    gains = np.rint(UNIT_GAIN * (shared + GAIN_PRIOR) / (own + GAIN_PRIOR))
    return np.asarray(gains.clip(0, 255), np.uint8)
