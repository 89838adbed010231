"""Undoing the compression that a CDN or a proxy applies even when it is asked for none."""

from __future__ import annotations

import zlib

from slimcast_client.errors import LinkError, StoreError
from slimcast_client.stores.base import Read

# Other values, such as "identity" and "aws-chunked", label bytes that arrive unchanged.
_DEFLATED, _UNSUPPORTED = {"gzip", "x-gzip", "deflate"}, {"br", "zstd", "compress"}
_GZIP_OR_ZLIB, _BARE = 32 + zlib.MAX_WBITS, -zlib.MAX_WBITS
_CHUNK_BYTES = 8192
_HEADER_BYTES = 65_536  # allowed beyond twice the output, so that an endless reply is not followed


def compressions(content_encoding: str) -> list[str]:
    """Return the compressions that a Content-Encoding header names, in the order applied."""
    names = (name.strip() for name in content_encoding.lower().split(","))
    return [name for name in names if name in _DEFLATED | _UNSUPPORTED]


def decompressed(read: Read, content_encoding: str, where: str) -> Read:
    """Return a reader of the file's own bytes, which never expands more than it is asked for."""
    for name in reversed(compressions(content_encoding)):
        if name in _UNSUPPORTED:
            raise StoreError(
                f"{where} came compressed with {name}, which was not asked for; turn that off in "
                "the CDN or the proxy."
            )
        read = _Inflater(read, name, where).read
    return read


class _Inflater:
    def __init__(self, source: Read, name: str, where: str) -> None:
        self._source, self._where = source, where
        self._pending = source(_CHUNK_BYTES)
        self._allowance = _HEADER_BYTES
        bare = name == "deflate" and int.from_bytes(self._pending[:2], "big") % 31 != 0
        self._stream = zlib.decompressobj(_BARE if bare else _GZIP_OR_ZLIB)
        # A file that was uploaded with the label, and never compressed, is passed on as it is.
        self._plain = name != "deflate" and not self._pending.startswith(b"\x1f")

    def read(self, count: int) -> bytes:
        if self._plain:
            data, self._pending = self._pending[:count], self._pending[count:]
            return data or self._source(count)
        while not self._stream.eof:
            try:
                data = self._stream.decompress(self._pending, count)
            except zlib.error:
                raise self._broken() from None
            self._pending = self._stream.unconsumed_tail
            if data or self._stream.eof:
                self._allowance += 2 * len(data)
                return data
            self._pending = self._source(_CHUNK_BYTES)
            self._allowance -= len(self._pending)
            if not self._pending or self._allowance < 0:
                raise self._broken()
        return b""

    def _broken(self) -> LinkError:
        return LinkError(
            f"{self._where} was compressed on its way, and arrived damaged; check the network, "
            "and any CDN or proxy."
        )
