"""Weights as bases and integer coefficients, and the arithmetic that rebuilds them bit for bit."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Iterator, Optional, Sequence, Tuple

import numpy as np
from numpy.typing import NDArray

from slimcast_codec.errors import MalformedError
from slimcast_codec.weights.entropy import Integers

# Within these bounds no product is subnormal, so a processor that flushes those to zero agrees.
SMALLEST_FACTOR, LARGEST_FACTOR = 2.0**-60, 2.0**40
FLOAT32_INTEGERS = 2**24  # below this, float32 adds integers exactly, and so in any order
CHUNK_WEIGHTS = 1 << 17  # the passes over a chunk stay in the processor's cache
LARGEST_INT8 = 127

Factors = NDArray[np.float32]


@dataclass(frozen=True)
class Quantised:
    """`weights[r, c] = (coefficients[r, c] @ bases) * row_factors[r] * column_factors[c]`.

    Rows and columns are the tensor's first two axes as ONNX stores it, and taps are the rest: the
    positions in a kernel. A matrix has one tap.

    With `units`, each factor is first divided by its row's or its column's unit. They stay apart
    from the factors, so that the next release can keep those whatever its own units are.
    """

    bases: Integers  # (bases, taps)
    row_factors: Factors  # (rows,)
    column_factors: Factors  # (columns,)
    coefficients: Integers  # (rows, columns, bases)
    units: Optional[Tuple[Factors, Factors]] = None  # of the rows, and of the columns

    @property
    def matrix(self) -> Integers:
        """The coefficients as (rows, columns * bases)."""
        return self.coefficients.reshape(len(self.coefficients), -1)

    def part(self, start: int, stop: int) -> Quantised:
        rows = slice(start, stop)
        return replace(
            self,
            row_factors=self.row_factors[rows],
            coefficients=self.coefficients[rows],
            units=self.units and (self.units[0][rows], self.units[1]),
        )

    def turned(self) -> Quantised:
        """Swap the rows and the columns, and leave any units out."""
        integers = np.ascontiguousarray(self.coefficients.swapaxes(0, 1))
        return Quantised(self.bases, self.column_factors, self.row_factors, integers)

    @staticmethod
    def join(blocks: Sequence[Quantised]) -> Quantised:
        """Join the blocks of a tensor, and leave their units out."""
        return replace(
            blocks[0],
            row_factors=np.concatenate([block.row_factors for block in blocks]),
            coefficients=np.concatenate([block.coefficients for block in blocks]),
            units=None,
        )

    def weights(self, dtype: str = "float32") -> NDArray[Any]:
        """The whole tensor, as (rows, columns * taps)."""
        return np.concatenate(list(self.chunks(dtype)))

    def chunks(self, dtype: str) -> Iterator[NDArray[Any]]:
        """The tensor a few rows at a time. The bytes are the same on every machine."""
        rows, columns = _in_range(self.row_factors, self.column_factors)
        if self.units:
            row_units, column_units = _in_range(*self.units)
            rows, columns = _in_range(rows / row_units, columns / column_units)
        columns = columns.repeat(self.bases.shape[1])
        step = max(1, CHUNK_WEIGHTS // len(columns))
        for start in range(0, len(rows), step):
            chunk = self._sums(self.coefficients[start : start + step])
            with np.errstate(over="ignore"):
                chunk *= rows[start : start + step, None]
                chunk *= columns
                if dtype == "int8":
                    np.rint(chunk.clip(-LARGEST_INT8, LARGEST_INT8, chunk), chunk)
                converted = chunk.astype(dtype, copy=False)
            yield converted

    def _sums(self, integers: Integers) -> NDArray[np.float32]:
        """Of some rows' coefficients with the bases, as (rows, columns * taps)."""
        if self.bases.size == 1 and self.bases[0, 0] == 1:
            return integers[:, :, 0].astype(np.float32, order="C")
        bases = self._float_bases
        sums = integers.astype(bases.dtype, order="C").reshape(-1, len(bases)) @ bases
        sums += 0  # the sign of a zero sum depends on the BLAS
        return np.asarray(sums, np.float32).reshape(len(integers), -1)

    @cached_property
    def _float_bases(self) -> NDArray[Any]:
        """In the faster float type in which every partial sum of the product is exact."""
        largest = max(int(self.coefficients.max()), -int(self.coefficients.min()))
        bound = largest * int(np.abs(self.bases.astype(np.int64)).sum(0).max())
        return self.bases.astype(np.float32 if bound < FLOAT32_INTEGERS else np.float64)


def _in_range(rows: Factors, columns: Factors) -> Tuple[Factors, Factors]:
    both = np.concatenate([rows, columns])
    if not SMALLEST_FACTOR <= both.min() <= both.max() <= LARGEST_FACTOR:
        raise MalformedError("a block has a factor outside the format's range")
    return rows, columns
