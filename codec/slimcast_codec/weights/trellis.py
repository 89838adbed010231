"""Leaving out the lowest bit of integers that were rounded along a trellis.

Down a column, such integers' two lowest bits form a word of a convolutional code, so the lowest
follows from the other. Any integers can be stored this way, as what breaks the code is stored too:
a few changed values cost a few bytes.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator

import numpy as np

from slimcast_codec.weights import entropy, frames
from slimcast_codec.weights.entropy import Bytes, Integers

# Ungerboeck's code of 32 states. The XOR is zero of the lowest bits so many steps back, and the
# second bit so many steps back.
LOW_DELAYS, HIGH_DELAY = (0, 2, 5), 3
LAGS = (1, 2, 4, 8, 16, 32, 64, 128)  # a step goes down so many rows, so that paths interleave
SAMPLE_ROWS, SAMPLE_COLUMNS = 2048, 64
LEAST_SAVING = 0.05  # bits a value, for the time that decoding takes


@dataclass(frozen=True)
class Path:
    """What gives a matrix's lowest bits back. Bits are packed along the rows."""

    lag: int
    coded: Bytes  # which columns follow the code; the others are even
    faults: Bytes  # where the XOR is not zero

    def encode(self) -> Iterator[bytes]:
        yield self.coded.tobytes()
        yield from entropy.encode_integers(entropy.unzigzag(self.faults.astype(np.uint16)))

    @staticmethod
    def decode(cursor: frames.Cursor, lag: int, height: int, width: int) -> Path:
        coded = cursor.take(-(-width // 8))
        faults = entropy.zigzag(entropy.decode_integers(cursor, height * len(coded)))
        return Path(lag, coded, faults.astype(np.uint8).reshape(height, -1))

    @property
    def independent_rows(self) -> int:
        """So many rows in succession have lowest bits that do not follow from each other."""
        return LOW_DELAYS[1] * self.lag

    def lowest_bits(self, matrix: Integers, rows: slice) -> Bytes:
        """Return those of some independent rows, once the matrix has every row above them."""
        width = matrix.shape[1]
        low = np.unpackbits(self.faults[rows], axis=1, count=width)
        for delay in (*LOW_DELAYS[1:], HIGH_DELAY):
            start = rows.start - delay * self.lag
            above = matrix[max(start, 0) : max(start + len(low), 0)]
            if delay == HIGH_DELAY:
                above = above >> 1 & np.unpackbits(self.coded, count=width)
            low[len(low) - len(above) :] ^= _lowest_bits(above)
        return low

    def restore(self, halves: Integers) -> None:
        """In place, from `matrix >> 1` to the matrix."""
        high = np.packbits(_lowest_bits(halves), axis=1) & self.coded
        low, lag = self.faults ^ _delayed(high, (HIGH_DELAY,), self.lag), self.lag
        # Modulo 2, a filter applied twice is itself at twice the lag. So these undo the first.
        while lag * LOW_DELAYS[1] < len(low):
            low, lag = _delayed(low, LOW_DELAYS, lag), 2 * lag
        halves += halves
        halves += np.unpackbits(low, axis=1, count=halves.shape[1])


def find(matrix: Integers) -> Path | None:
    """The path that the matrix keeps to, if that makes it smaller."""
    sample = matrix[:SAMPLE_ROWS, :: -(-matrix.shape[1] // SAMPLE_COLUMNS)]
    count, lag = min((int(faults(sample, lag)[1].sum()), lag) for lag in LAGS)
    whole, halved = (np.unique(v, return_counts=True)[1] for v in (sample, sample >> 1))
    saved = entropy.entropy_bits(whole) - entropy.entropy_bits(halved)
    # Beside the faults, each column has a bit to say whether it follows the code.
    spent = entropy.entropy_bits(np.array([count, sample.size - count])) + 2 * sample.shape[1]
    if saved - 1.1 * spent < LEAST_SAVING * sample.size:
        return None
    return Path(lag, *(np.packbits(bits, axis=-1) for bits in faults(matrix, lag)))


def faults(matrix: Integers, lag: int) -> tuple[Bytes, Bytes]:
    """Which columns are nearer to following the code than to being even, and the faults then."""
    even = _delayed(_lowest_bits(matrix), LOW_DELAYS, lag)
    high = _delayed(_lowest_bits(matrix >> 1), (HIGH_DELAY,), lag)
    coded = ((even ^ high).sum(0, np.uint32) < even.sum(0, np.uint32)).view(np.uint8)
    return coded, even ^ high & coded


def _lowest_bits(matrix: Integers) -> Bytes:
    bits = matrix.astype(np.uint8)
    bits &= 1
    return bits


def _delayed(bits: Bytes, delays: tuple[int, ...], lag: int) -> Bytes:
    """The XOR of the rows that lie so many steps up."""
    total = np.zeros(bits.shape, np.uint8)
    for rows in (delay * lag for delay in delays if delay * lag < len(bits)):
        total[rows:] ^= bits[: len(bits) - rows]
    return total
