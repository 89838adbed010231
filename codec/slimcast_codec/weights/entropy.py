"""Arrays to byte streams that zstd's Huffman coder compresses well, and back.

A Huffman code spends at least a bit on a symbol, and most coefficients are worth less. So small
integers go several to a byte, as the digits of a radix, and a table look-up takes them apart. The
top digit is an escape: what those values have beyond it follows as a shorter run of integers.
Where nearly all are zero, the gaps between the others are stored instead.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Iterator

import numpy as np
from numpy.typing import NDArray

from slimcast_codec.errors import MalformedError
from slimcast_codec.weights import frames

Bytes = NDArray[np.uint8]
Integers = NDArray[np.int16]
Naturals = NDArray[np.uint16]

# The modes that are not a radix: nothing stored; a low byte and the rest; the gaps.
ZEROS, WIDE, SPARSE = 0, 1, 2
# numpy looks up rows of 1, 2 or 4 values three times as fast as rows of 3 or 5.
DIGITS_PER_BYTE = {4: 4, 10: 2, 16: 2, 255: 1}
LONGEST_GAP = 255  # this byte skips so many zeros, and marks no value
MAX_DEPTH = 8
TRIAL_VALUES = 1 << 16  # enough to tell which mode is best
ESCAPE_BITS = 0.1  # escapes are slow to decode, so a mode must save this much on each
FEW_ITEMS = 2048  # so few are cheaper in one slow call than in several fast ones
CHUNK_ITEMS = 1 << 17  # the passes over them stay in the processor's cache
STREAM_BYTES = 12  # what a further run costs before its first value


def encode_planes(data: Bytes, width: int) -> list[bytes]:
    """Split items of `width` bytes by byte position, which sets exponents apart from noise."""
    return [plane.tobytes() for plane in data.reshape(-1, width).T]


def decode_planes(cursor: frames.Cursor, count: int, width: int) -> Bytes:
    planes = cursor.take(width * count).reshape(width, count)
    if count < FEW_ITEMS:
        return planes.T.flatten()
    # Widening each plane and ORing it in at its offset is twice as fast as writing every nth byte.
    first, *others = planes
    items = np.empty(count, f"<u{width}")
    for start in range(0, count, CHUNK_ITEMS):
        span = slice(start, start + CHUNK_ITEMS)
        items[span] = first[span]
        data = items[span].view(np.uint8)
        for offset, plane in enumerate(others, 1):
            data[offset:] |= plane[span].astype(items.dtype).view(np.uint8)[:-offset]
    return items.view(np.uint8)


def encode_integers(values: Integers) -> Iterator[bytes]:
    rest = zigzag(values.reshape(-1))
    for depth in range(MAX_DEPTH):
        if not rest.any():
            break
        # Two wide runs use up any 16-bit value, so the last two end the recursion.
        mode = WIDE if depth >= MAX_DEPTH - 2 else _best_mode(rest)
        stream, rest = _split(rest, mode)
        yield bytes([mode]) + (frames.count(len(stream)) if mode == SPARSE else b"")
        yield stream
    yield bytes([ZEROS])


def decode_integers(cursor: frames.Cursor, count: int, least: int = 0, depth: int = 0) -> Integers:
    """`least` is what the runs around this one add to its values."""
    mode = cursor.byte()
    if mode == ZEROS:
        return np.full(count, _signed(least), np.int16)
    if depth == MAX_DEPTH or mode not in (WIDE, SPARSE, *DIGITS_PER_BYTE):
        raise MalformedError("a run of integers has an unknown mode or is nested too deeply")
    if mode == WIDE:
        low = cursor.take(count)
        high = zigzag(decode_integers(cursor, count, 0, depth + 1))
        return unzigzag((high << 8 | low) + np.uint16(least))
    if mode == SPARSE:
        values, step = np.full(count, _signed(least), np.int16), 1
        escapes = _places(cursor.take(cursor.count(count)), count)
    else:
        table, step = _table(mode, least), mode - 1
        digits = cursor.take(-(-count // table.shape[1]))
        values = table.take(digits, 0, mode="wrap").reshape(-1)[:count]
        (escapes,) = (values == _signed(least + step)).nonzero()
    values[escapes] = decode_integers(cursor, len(escapes), least + step, depth + 1)
    return values


def entropy_bits(counts: NDArray[np.int64]) -> NDArray[np.float64]:
    """The bits that an ideal coder needs for each histogram along the last axis."""
    total = np.maximum(counts.sum(-1, keepdims=True), 1)
    return np.asarray((counts * np.log2(total / np.maximum(counts, 1))).sum(-1))


def zigzag(values: Integers) -> Naturals:
    """0, -1, 1, -2, ... become 0, 1, 2, 3, ..."""
    return ((values << 1) ^ (values >> 15)).view(np.uint16)


def unzigzag(values: Naturals) -> Integers:
    return (values >> 1).view(np.int16) ^ -(values & 1).view(np.int16)


def _signed(natural: int) -> int:
    return (natural >> 1) ^ -(natural & 1)


@lru_cache(maxsize=256)
def _table(radix: int, least: int) -> Integers:
    """(byte, place): the signed value of each digit."""
    digits = np.arange(256)[:, None] // radix ** np.arange(DIGITS_PER_BYTE[radix]) % radix
    return unzigzag((digits + least).astype(np.uint16))


def _gaps(places: NDArray[np.intp]) -> Bytes:
    skips, zeros = np.divmod(np.diff(places, prepend=-1) - 1, LONGEST_GAP)
    gaps = np.full(len(places) + skips.sum(), LONGEST_GAP, np.uint8)
    gaps[np.cumsum(skips + 1) - 1] = zeros
    return gaps


def _places(gaps: Bytes, count: int) -> NDArray[np.intp]:
    """Undo `_gaps`."""
    marks = gaps != LONGEST_GAP
    ends = np.cumsum(gaps + marks, dtype=np.intp)
    if len(ends) and ends[-1] > count:
        raise MalformedError("a run's gaps go past its end")
    return np.asarray(ends[marks] - 1)


def _split(values: Naturals, mode: int) -> tuple[bytes, Naturals]:
    """One run's stream, and the values that it leaves for the next."""
    if mode == WIDE:
        return values.astype(np.uint8).tobytes(), values >> np.uint16(8)
    if mode == SPARSE:
        places = np.flatnonzero(values > 0)
        return _gaps(places).tobytes(), values[places] - np.uint16(1)
    per_byte, escape = DIGITS_PER_BYTE[mode], np.uint16(mode - 1)
    digits = np.zeros(-(-len(values) // per_byte) * per_byte, np.uint8)
    digits[: len(values)] = np.minimum(values, escape)
    packed = digits[::per_byte].copy()
    for place in range(1, per_byte):
        packed += digits[place::per_byte] * np.uint8(mode**place)
    return packed.tobytes(), values[values >= escape] - escape


def _best_mode(values: Naturals) -> int:
    trial = values[:: -(-len(values) // TRIAL_VALUES)]

    def cost(mode: int) -> float:
        stream, rest = _split(trial, mode)
        bits = ESCAPE_BITS * len(rest)
        if rest.any():
            bits += 8 * STREAM_BYTES + float(entropy_bits(np.bincount(rest)))
        return len(frames.compress([stream])) + bits / 8

    # A mode that most values overflow only puts the work off.
    held = {SPARSE: 1, **{radix: radix for radix in DIGITS_PER_BYTE}}
    modes = [mode for mode, size in held.items() if np.mean(trial >= size) < 0.25][:3]
    return min(modes if len(modes) > 1 else [*modes, WIDE], key=cost)
