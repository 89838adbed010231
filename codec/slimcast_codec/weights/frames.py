"""Zstandard frames: the only compression in a package."""

from __future__ import annotations

from typing import Any, Iterable

import numpy as np
import zstandard
from numpy.typing import DTypeLike, NDArray

from slimcast_codec import limits
from slimcast_codec.errors import LimitError, MalformedError
from slimcast_codec.memory import as_memory_error

# Matches in weights are accidents that cost more than they save, so look for as few as zstd
# allows. What is left is its Huffman coder.
_HUFFMAN_ONLY = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, chain_log=6, min_match=7
)
# A shorter stream cannot pay for a Huffman table, so it shares the next one's.
_OWN_TABLE_BYTES = 16
_COUNT_BYTES = 3  # a block has under 2**24 values


@as_memory_error(zstandard.ZstdError)
def compress(streams: Iterable[bytes], level: int | None = None) -> bytes:
    """One frame of all the streams, each with its own statistics. A level turns matching on."""
    parts = list(streams)
    compressor = (
        zstandard.ZstdCompressor(compression_params=_HUFFMAN_ONLY)
        if level is None
        else zstandard.ZstdCompressor(level=level)
    ).compressobj(size=sum(map(len, parts)))
    out = []
    for part in parts:
        out.append(compressor.compress(part))
        if len(part) >= _OWN_TABLE_BYTES:
            out.append(compressor.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))
    return b"".join([*out, compressor.flush()])


def decompress(frame: bytes, limit: int = limits.FRAME_BYTES) -> bytes:
    try:
        size = zstandard.frame_content_size(frame)
        if not 0 <= size <= limit:
            raise LimitError(f"a frame declares {size} bytes, and the limit is {limit}")
        with as_memory_error(zstandard.ZstdError):
            return zstandard.ZstdDecompressor().decompress(frame, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise MalformedError(f"a frame is not valid zstandard ({error})") from error


def count(number: int) -> bytes:
    """As `Cursor.count` reads it."""
    return number.to_bytes(_COUNT_BYTES, "little")


class Cursor:
    """Reads a frame's contents from front to back, and never past the end."""

    def __init__(self, frame: bytes) -> None:
        self._data = memoryview(decompress(frame))
        self._position = 0

    def take(self, count: int, dtype: DTypeLike = np.uint8) -> NDArray[Any]:
        return np.frombuffer(self._read(count * np.dtype(dtype).itemsize), dtype)

    def byte(self) -> int:
        return self._read(1)[0]

    def count(self, most: int) -> int:
        if (number := int.from_bytes(self._read(_COUNT_BYTES), "little")) > most:
            raise MalformedError("a block holds more than its shape needs")
        return number

    @property
    def has_more(self) -> bool:
        return self._position < len(self._data)

    def finish(self) -> None:
        if self.has_more:
            raise MalformedError("a block holds more than its shape needs")

    def _read(self, size: int) -> memoryview:
        start, self._position = self._position, self._position + size
        if self._position > len(self._data):
            raise MalformedError("a block holds less than its shape needs")
        return self._data[start : self._position]
