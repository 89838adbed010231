"""The envelope of a package, a patch or a bundle: a header, frames, and a checksum over both."""

from __future__ import annotations

import hashlib
import os
import struct
from contextlib import ExitStack, contextmanager
from itertools import accumulate, chain
from pathlib import Path
from typing import BinaryIO, Iterable, Iterator, Sequence, Type, TypeVar

import msgspec

from slimcast_codec import limits
from slimcast_codec.errors import (
    ChecksumError,
    LimitError,
    MalformedError,
    NotAPackageError,
    PackageError,
    TruncatedError,
    UnsupportedVersionError,
)
from slimcast_codec.files import READ_BYTES
from slimcast_codec.weights import frames

FORMAT_VERSION = 3  # the newest; every older one is read too
MAGIC = {"package": b"SLIM", "patch": b"SLIP", "bundle": b"SLIB"}
_HEADER = struct.Struct("<4sHI")  # magic, version, number of frames
_CHECKSUM_BYTES = 32

T = TypeVar("T")


def encode(
    kind: str,
    version: int,
    manifest: msgspec.Struct,
    lengths: Sequence[int],
    blocks: Iterable[bytes],
) -> Iterator[bytes]:
    """Yield the file's bytes in pieces. Since `lengths` are known ahead, it holds one block."""
    first = frames.compress([msgspec.json.encode(manifest)], level=19)
    header = _HEADER.pack(MAGIC[kind], version, 1 + len(lengths))
    table = struct.pack(f"<{1 + len(lengths)}I", len(first), *lengths)
    digest = hashlib.sha256()
    for piece in chain((header, table, first), blocks):
        digest.update(piece)
        yield piece
    yield digest.digest()


def write(
    out: BinaryIO, kind: str, version: int, manifest: msgspec.Struct, blocks: Sequence[bytes]
) -> None:
    out.writelines(encode(kind, version, manifest, list(map(len, blocks)), blocks))


class Container:
    """An open file whose length and checksum hold, to be used in a `with` block.

    It reads one frame at a time.
    """

    def __init__(self, path: Path | str, kind: str) -> None:
        self.path, self._kind = Path(path), kind
        self._file = self.path.open("rb")
        with self._opening():
            self.size = os.fstat(self._file.fileno()).st_size
            self._lengths = self._read_header()
            self._offsets = list(accumulate(self._lengths, initial=self._file.tell()))
            self._verify(self._offsets[-1])
        self.block_lengths = self._lengths[1:]

    def __enter__(self: T) -> T:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def read_manifest(self, schema: Type[T]) -> T:
        text = frames.decompress(self._frame(0), limits.MANIFEST_BYTES)
        try:
            return msgspec.json.decode(text, type=schema)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise MalformedError(f"its manifest is invalid ({error})") from error

    def encoded_block(self, index: int) -> bytes:
        return self._frame(index + 1)

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Turn the clauses that the decoders raise into a sentence about this file."""
        try:
            yield
        except PackageError as error:
            advice = {
                NotAPackageError: "make one with `slimcast pack`",
                UnsupportedVersionError: "upgrade Slimcast",
            }.get(type(error), "fetch or make it again")
            raise type(error)(f"Cannot use {self.path}: {error}; {advice}.") from error

    @contextmanager
    def _opening(self) -> Iterator[None]:
        """Close the file if a check fails, since no `with` block has it yet."""
        with ExitStack() as on_failure, self.naming_errors():
            on_failure.push(self)
            yield
            on_failure.pop_all()

    def _frame(self, index: int) -> bytes:
        self._file.seek(self._offsets[index])
        return self._file.read(self._lengths[index])

    def _read_header(self) -> tuple[int, ...]:
        header = self._file.read(_HEADER.size)
        if self._kind == "package" and header.startswith(MAGIC["bundle"]):
            raise NotAPackageError("it is a bundle, and one model's package is needed")
        if not MAGIC[self._kind].startswith(header[:4]):
            raise NotAPackageError(f"it is not a Slimcast {self._kind}")
        if len(header) < _HEADER.size:
            raise TruncatedError("it is truncated inside its header")
        _, self.version, count = _HEADER.unpack(header)
        if not 1 <= self.version <= FORMAT_VERSION:
            raise UnsupportedVersionError(
                f"it is in format version {self.version}, and this release reads up to "
                f"{FORMAT_VERSION}"
            )
        if not 0 < count <= limits.FRAMES:
            raise LimitError(f"it declares {count} frames, and the limit is {limits.FRAMES}")
        table = self._file.read(4 * count)
        if len(table) < 4 * count:
            raise TruncatedError("it is truncated inside its table of frames")
        lengths = struct.unpack(f"<{count}I", table)
        if max(lengths) > limits.FRAME_BYTES:
            raise LimitError(f"it declares a frame over the limit of {limits.FRAME_BYTES} bytes")
        return lengths

    def _verify(self, end: int) -> None:
        declared = end + _CHECKSUM_BYTES
        if self.size < declared:
            raise TruncatedError(f"it is truncated to {self.size} of its {declared} bytes")
        if self.size > declared:
            raise ChecksumError(f"it has {self.size} bytes where it declares {declared}")
        if self.size > limits.PACKAGE_BYTES and self._kind != "bundle":
            raise LimitError(f"it has {self.size} bytes, and the limit is {limits.PACKAGE_BYTES}")
        digest = hashlib.sha256()
        self._file.seek(0)
        for start in range(0, end, READ_BYTES):
            digest.update(self._file.read(min(READ_BYTES, end - start)))
        if self._file.read(_CHECKSUM_BYTES) != digest.digest():
            raise ChecksumError("it was altered or damaged, as its checksum does not match")
