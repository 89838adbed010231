"""Encrypted blobs: a short header, then Tink's AES-GCM-HKDF streaming AEAD.

That is the STREAM construction: each segment's nonce holds its number and whether it is the last,
so segments cannot be reordered, dropped or added. Each blob has a key of its own.
"""

from __future__ import annotations

import codecs
import hashlib
import io
import re
import secrets
import struct
from itertools import count
from typing import BinaryIO, Iterator, Tuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from slimcast_codec.errors import BadKeyError, ChecksumError
from slimcast_codec.files import READ_BYTES
from slimcast_codec.redaction import SECRET_PREFIX

SEGMENT_BYTES = 1 << 20  # of ciphertext; the first segment shares these with Tink's header
_KEY_BYTES, _PREFIX_BYTES, _TAG_BYTES, _ID_BYTES = 32, 7, 16, 6
_TINK_HEADER_BYTES = 1 + _KEY_BYTES + _PREFIX_BYTES  # its own length, a salt, a nonce prefix
_MAGIC = b"SLIE\x02\x00"  # with the format version
_NONCE_END = struct.Struct(">I?")  # the segment's number, and whether it is the last


class Secret:
    """A key that publishers and devices share. Its `id` is public, and tells nothing about it."""

    def __init__(self, value: bytes) -> None:
        self._value = value
        self.id = self._derive(b"slimcast secret id", _ID_BYTES).hex()
        self._header = _MAGIC + bytes.fromhex(self.id)

    @classmethod
    def generate(cls) -> Secret:
        return cls(secrets.token_bytes(_KEY_BYTES))

    @classmethod
    def from_text(cls, text: bytes, source: str) -> Secret:
        wide = text.startswith(codecs.BOM_UTF16_LE)  # as Windows PowerShell's `>` writes
        line = text.decode("utf-16" if wide else "utf-8-sig", "replace").strip()
        if not (found := re.fullmatch(SECRET_PREFIX + "1-([0-9a-f]{64})", line, re.IGNORECASE)):
            raise BadKeyError(
                f"{source} is not a secret; give the .secret file that `slimcast keygen --secret` "
                "wrote."
            )
        return cls(bytes.fromhex(found[1]))

    def text(self) -> bytes:
        return f"{SECRET_PREFIX}1-{self._value.hex()}\n".encode()

    def encrypt(self, source: BinaryIO, out: BinaryIO) -> None:
        """Encrypt a file that does not change meanwhile. The same bytes always give the same blob.

        The salt and the nonces are derived from the secret and the whole plaintext, as in SIV. So
        no two plaintexts share a key, and a part that has not changed is stored once.
        """
        digest = hashlib.sha256()
        while chunk := source.read(READ_BYTES):
            digest.update(chunk)
        source.seek(0)
        drawn = self._derive(b"slimcast blob salt" + digest.digest(), _TINK_HEADER_BYTES - 1)
        out.write(self._header + bytes([_TINK_HEADER_BYTES]) + drawn)
        cipher, prefix = self._cipher(drawn)
        for ending, segment in _segments(source, SEGMENT_BYTES - _TAG_BYTES):
            out.write(cipher.encrypt(prefix + ending, segment, None))

    def decrypt(self, source: BinaryIO, out: BinaryIO) -> None:
        """Write the plaintext. If this raises, what was written must be thrown away."""
        expected = self._header + bytes([_TINK_HEADER_BYTES])
        header, drawn = source.read(len(expected)), source.read(_TINK_HEADER_BYTES - 1)
        if header != expected or len(drawn) < _TINK_HEADER_BYTES - 1:
            raise self._unreadable()
        cipher, prefix = self._cipher(drawn)
        try:
            for ending, segment in _segments(source, SEGMENT_BYTES):
                out.write(cipher.decrypt(prefix + ending, segment, None))
        except InvalidTag:
            raise self._unreadable() from None

    def encrypted(self, data: bytes) -> bytes:
        self.encrypt(io.BytesIO(data), out := io.BytesIO())
        return out.getvalue()

    def decrypted(self, data: bytes) -> bytes:
        self.decrypt(io.BytesIO(data), out := io.BytesIO())
        return out.getvalue()

    def _cipher(self, drawn: bytes) -> Tuple[AESGCM, bytes]:
        """Return a blob's cipher and nonce prefix. Our header is Tink's associated data."""
        salt, prefix = drawn[:_KEY_BYTES], drawn[_KEY_BYTES:]
        return AESGCM(self._derive(self._header, _KEY_BYTES, salt)), prefix

    def _derive(self, purpose: bytes, length: int, salt: bytes | None = None) -> bytes:
        return HKDF(SHA256(), length, salt, purpose).derive(self._value)

    def _unreadable(self) -> ChecksumError:
        return ChecksumError(
            f"A file was altered, or was not encrypted with secret {self.id}; publish the release "
            "again."
        )


def _segments(source: BinaryIO, size: int) -> Iterator[Tuple[bytes, bytes]]:
    """Yield the end of each segment's nonce, and the segment. An empty file has one segment."""
    segment = source.read(size - _TINK_HEADER_BYTES)
    for number in count():
        following = source.read(size)
        yield _NONCE_END.pack(number, not following), segment
        if not following:
            return
        segment = following
