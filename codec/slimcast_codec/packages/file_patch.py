"""A bundle's plain files on the wire. The codings are in docs/reference/package-format.md."""

from __future__ import annotations

import hashlib
import struct
from pathlib import Path
from typing import BinaryIO, Iterator, Optional

import numpy as np
import zstandard
from numpy.typing import NDArray

from slimcast_codec import limits
from slimcast_codec.errors import ChecksumError, MalformedError, PackageError
from slimcast_codec.files import READ_BYTES
from slimcast_codec.memory import as_memory_error
from slimcast_codec.packages.file_matching import SHORTEST_COPY, Joined, Matcher
from slimcast_codec.releases.records import Blob
from slimcast_codec.weights import entropy, frames

# A patch of one frame needs both files in memory, so none is made of larger ones.
MAX_FRAME_PATCH_BYTES = 32 << 20

_LEVEL = 9  # several MB a second, so that the largest file takes under a minute
_WINDOW_LOGS = (10, 29)  # zstd's smallest, and room for two of the largest files
_MAX_HASH_LOG = 23  # a table of 32 MiB
_DELTA_START = b"SLID" + struct.pack("<H", 3)  # and the format's version
_SEGMENT = struct.Struct("<4I")  # the two frames' lengths; the dictionary's start and length
_SEGMENT_BYTES = limits.BLOCK_BYTES
_DICTIONARY_BYTES = 2 * _SEGMENT_BYTES  # what a segment has replaced, and some way to either side
_FEW_BYTES = 16  # so few are not worth indexing a dictionary
_COPY_BYTES = 12  # three int32


@as_memory_error(zstandard.ZstdError)
def compress_file(new: Path, out: BinaryIO, base: Optional[Path] = None) -> None:
    """Write `new` as one frame. With a `base` as its dictionary, that is format 2's patch."""
    size = new.stat().st_size
    with new.open("rb") as source:
        _compressor(size, base.read_bytes() if base else b"").copy_stream(source, out, size=size)


@as_memory_error(zstandard.ZstdError)
def make_delta(new: Path, out: BinaryIO, base: Path) -> None:
    """Write format 3's patch, which is made and applied a segment at a time."""
    out.write(_DELTA_START)
    with base.open("rb") as old, new.open("rb") as source:
        files = Joined(old, source)
        end = files.old_size + new.stat().st_size
        matcher = Matcher(files, end)
        for start in range(files.old_size, end, _SEGMENT_BYTES):
            data = files.read(start, _SEGMENT_BYTES)
            out.writelines(_encode_segment(files, start, data, matcher.copies(start, data)))


def expand_file(coded: Path, wanted: Blob, out: BinaryIO, base: Optional[Path] = None) -> None:
    """Write the `wanted` file from any coding. If this raises, the output must be thrown away.

    A delta reads back what it has written, so `out` must then be a file with a name.
    """
    wrong = ChecksumError("A file does not unpack to the one that was signed; publish it again.")
    digest = hashlib.sha256()
    try:
        with as_memory_error(zstandard.ZstdError), coded.open("rb") as source:
            if base and source.read(len(_DELTA_START)) == _DELTA_START:
                chunks = _segments(source, wanted.size, base, Path(out.name))
            else:
                chunks = _frame_chunks(source, wanted.size, base)
            for chunk in chunks:
                digest.update(chunk)
                out.write(chunk)
                out.flush()
    except (zstandard.ZstdError, struct.error, PackageError) as error:
        raise wrong from error
    if digest.hexdigest() != wanted.sha256:
        raise wrong


def _frame_chunks(source: BinaryIO, left: int, base: Optional[Path]) -> Iterator[bytes]:
    source.seek(0)
    reader = _decompressor(base.read_bytes() if base else b"").stream_reader(source)
    while left and (chunk := reader.read(min(READ_BYTES, left))):
        yield chunk
        left -= len(chunk)


def _encode_segment(
    files: Joined, start: int, data: bytes, copies: NDArray[np.int64]
) -> tuple[bytes, bytes, bytes]:
    firsts, lengths, backs = copies.T
    ends = np.r_[0, firsts + lengths]
    table = np.stack([firsts - ends[:-1], lengths, np.diff(backs, prepend=0)], axis=1)
    planes = entropy.encode_planes(table.astype("<i4").view(np.uint8), _COPY_BYTES)
    listed = min(frames.compress(planes), frames.compress(planes, _LEVEL), key=len)

    spans = np.diff(np.r_[0, np.stack([firsts, ends[1:]], axis=1).ravel(), len(data)])
    rest = np.frombuffer(data, np.uint8)[np.repeat(np.arange(len(spans)) % 2 == 0, spans)]
    middle = start + len(data) // 2 - int(np.median(backs) if len(backs) else files.old_size)
    place = max(min(middle + _DICTIONARY_BYTES // 2, start) - _DICTIONARY_BYTES, 0)
    dictionary = files.read(place, min(_DICTIONARY_BYTES, start) if len(rest) > _FEW_BYTES else 0)
    coded = _compressor(len(rest), dictionary).compress(rest.data)
    return _SEGMENT.pack(len(listed), len(coded), place, len(dictionary)), listed, coded


def _segments(source: BinaryIO, size: int, base: Path, written: Path) -> Iterator[bytes]:
    with base.open("rb") as old, written.open("rb") as new:
        files = Joined(old, new)
        for done in range(0, size, _SEGMENT_BYTES):
            segment = _decode_segment(source, files, files.old_size + done)
            if len(segment) != min(_SEGMENT_BYTES, size - done):
                raise MalformedError("a segment has the wrong length")
            yield segment


def _decode_segment(source: BinaryIO, files: Joined, start: int) -> bytes:
    listed, coded, place, length = _SEGMENT.unpack(source.read(_SEGMENT.size))
    if max(listed, coded) > limits.FRAME_BYTES or length > _DICTIONARY_BYTES:
        raise MalformedError("a segment is over its limits")
    planes = frames.decompress(source.read(listed), _SEGMENT_BYTES // SHORTEST_COPY * _COPY_BYTES)
    if len(planes) % _COPY_BYTES:
        raise MalformedError("a segment's copies are cut short")
    rows = np.frombuffer(planes, np.uint8).reshape(_COPY_BYTES, -1).T.copy()
    skips, lengths, changes = rows.view("<i4").astype(np.int64).T
    ends = np.cumsum(skips + lengths)
    sources = start + ends - lengths - np.cumsum(changes)
    if (np.minimum(np.minimum(skips, lengths), sources) < 0).any() or (ends > _SEGMENT_BYTES).any():
        raise MalformedError("a copy is out of range")

    reader = _decompressor(files.read(place, length)).stream_reader(source.read(coded))
    segment = bytearray()
    for skip, copied, copy_start in zip(*(map(int, each) for each in (skips, lengths, sources))):
        segment += reader.read(skip) + files.read(copy_start, copied)
    return bytes(segment + reader.read(_SEGMENT_BYTES))


def _compressor(size: int, dictionary: bytes) -> zstandard.ZstdCompressor:
    parameters = zstandard.ZstdCompressionParameters.from_level(_LEVEL, source_size=size)
    if dictionary:  # a match may lie anywhere in it, so the window and the table must cover it
        window = max((size + len(dictionary)).bit_length(), _WINDOW_LOGS[0])
        parameters = zstandard.ZstdCompressionParameters.from_level(
            _LEVEL, window_log=window, hash_log=min(window, _MAX_HASH_LOG)
        )
    return zstandard.ZstdCompressor(dict_data=_raw(dictionary), compression_params=parameters)


def _decompressor(dictionary: bytes) -> zstandard.ZstdDecompressor:
    return zstandard.ZstdDecompressor(_raw(dictionary), 1 << _WINDOW_LOGS[1])


def _raw(data: bytes) -> Optional[zstandard.ZstdCompressionDict]:
    return zstandard.ZstdCompressionDict(data, zstandard.DICT_TYPE_RAWCONTENT) if data else None
