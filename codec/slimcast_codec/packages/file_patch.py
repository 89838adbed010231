"""A bundle's plain files on the wire: one Zstandard frame, with any older version as dictionary."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import BinaryIO, Optional

import zstandard

from slimcast_codec.errors import ChecksumError
from slimcast_codec.files import READ_BYTES
from slimcast_codec.memory import as_memory_error
from slimcast_codec.releases.records import Blob

_LEVEL = 9  # several MB a second, so that the largest file takes under a minute
_WINDOW_LOGS = (10, 29)  # zstd's smallest, and room for two of the largest files
_MAX_HASH_LOG = 26  # a table of 256 MiB


@as_memory_error(zstandard.ZstdError)
def compress_file(new: Path, out: BinaryIO, base: Optional[Path] = None) -> None:
    """Write `new` compressed, or with a `base`, as a patch from that."""
    size = new.stat().st_size
    parameters = zstandard.ZstdCompressionParameters.from_level(_LEVEL, source_size=size)
    if base:  # a match may lie anywhere in the base, so the window and the table must cover it
        span = (size + base.stat().st_size).bit_length()
        window = min(max(span, _WINDOW_LOGS[0]), _WINDOW_LOGS[1])
        parameters = zstandard.ZstdCompressionParameters.from_level(
            _LEVEL, window_log=window, hash_log=min(window, _MAX_HASH_LOG)
        )
    compressor = zstandard.ZstdCompressor(
        dict_data=_dictionary(base), compression_params=parameters
    )
    with new.open("rb") as source:
        compressor.copy_stream(source, out, size=size)


def expand_file(frame: Path, wanted: Blob, out: BinaryIO, base: Optional[Path] = None) -> None:
    """Write the `wanted` file. If this raises, what was written must be thrown away."""
    wrong = ChecksumError("A file does not unpack to the one that was signed; publish it again.")
    digest, left = hashlib.sha256(), wanted.size
    try:
        with as_memory_error(zstandard.ZstdError), frame.open("rb") as source:
            decompressor = zstandard.ZstdDecompressor(_dictionary(base), 1 << _WINDOW_LOGS[1])
            reader = decompressor.stream_reader(source)
            while left and (chunk := reader.read(min(READ_BYTES, left))):
                digest.update(chunk)
                out.write(chunk)
                left -= len(chunk)
    except zstandard.ZstdError as error:
        raise wrong from error
    if digest.hexdigest() != wanted.sha256:
        raise wrong


def _dictionary(base: Optional[Path]) -> Optional[zstandard.ZstdCompressionDict]:
    data = base.read_bytes() if base else b""
    return zstandard.ZstdCompressionDict(data, zstandard.DICT_TYPE_RAWCONTENT) if data else None
