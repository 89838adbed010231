"""Weights as bases and integer coefficients, and the arithmetic that rebuilds them bit for bit."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from slimcast_codec.entropy import Integers
from slimcast_codec.errors import MalformedError

# Within these bounds no product is subnormal, so a processor that flushes those to zero agrees.
SMALLEST_FACTOR, LARGEST_FACTOR = 2.0**-60, 2.0**40
FLOAT32_INTEGERS = 2**24  # below this, float32 adds integers exactly, and so in any order
CHUNK_WEIGHTS = 1 << 17  # the passes over a chunk stay in the processor's cache


@dataclass(frozen=True)
class Quantised:
    """`weights[r, c] = (coefficients[r, c] @ bases) * row_factors[r] * column_factors[c]`.

    Rows and columns are the tensor's first two axes as ONNX stores it, and taps are the rest: the
    positions in a kernel. A matrix has one tap.
    """

    bases: Integers  # (bases, taps)
    row_factors: NDArray[np.float32]  # (rows,)
    column_factors: NDArray[np.float32]  # (columns,)
    coefficients: Integers  # (rows, columns, bases)

    @property
    def matrix(self) -> Integers:
        """The coefficients as (rows, columns * bases)."""
        return self.coefficients.reshape(len(self.coefficients), -1)

    def part(self, start: int, stop: int) -> Quantised:
        rows = slice(start, stop)
        return replace(
            self, row_factors=self.row_factors[rows], coefficients=self.coefficients[rows]
        )

    @staticmethod
    def join(blocks: Sequence[Quantised]) -> Quantised:
        """Undo `part`."""
        return replace(
            blocks[0],
            row_factors=np.concatenate([block.row_factors for block in blocks]),
            coefficients=np.concatenate([block.coefficients for block in blocks]),
        )

    def weights(self, dtype: str = "float32") -> NDArray[Any]:
        """The whole tensor, as (rows, columns * taps)."""
        return np.concatenate(list(self.chunks(dtype)))

    def chunks(self, dtype: str) -> Iterator[NDArray[Any]]:
        """The tensor a few rows at a time. The bytes are the same on every machine."""
        factors = np.concatenate([self.row_factors, self.column_factors])
        if not SMALLEST_FACTOR <= factors.min() <= factors.max() <= LARGEST_FACTOR:
            raise MalformedError("a block has a factor outside the format's range")
        column_factors = self.column_factors.repeat(self.bases.shape[1])
        step = max(1, CHUNK_WEIGHTS // len(column_factors))
        for start in range(0, len(self.row_factors), step):
            chunk = self._sums(self.coefficients[start : start + step])
            chunk *= self.row_factors[start : start + step, None]
            chunk *= column_factors
            with np.errstate(over="ignore"):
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
