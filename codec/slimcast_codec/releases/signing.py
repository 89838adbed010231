"""Ed25519 keys, and the signed files of a store. A public key is 64 hexadecimal digits."""

from __future__ import annotations

import hashlib
from typing import Optional, Type, TypeVar, Union

import msgspec
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from slimcast_codec.errors import BadKeyError, SlimcastError
from slimcast_codec.releases.documents import Document, decode
from slimcast_codec.releases.encryption import Secret
from slimcast_codec.releases.records import KeyList, Record

MAX_KEY_BYTES = 10_000  # a PEM key has about 120

# Signed along with the contents, so that one kind of document never passes for the other. The 1
# is no document's format: that is in the contents, where a device can tell "newer" from "altered".
_CONTEXTS = {Record: b"slimcast record 1\n", KeyList: b"slimcast key list 1\n"}

Signable = TypeVar("Signable", Record, KeyList)


class SignatureError(SlimcastError):
    """Signed bytes were altered."""


class Signed(msgspec.Struct, frozen=True):
    signed: msgspec.Raw  # JSON, kept byte for byte
    key: str
    signature: str

    def open(self, kind: Type[Signable], subject: str) -> Signable:
        """The contents, if `self.key` signed them. Whether to trust that key is not asked here."""
        contents = bytes(self.signed)
        try:
            Ed25519PublicKey.from_public_bytes(bytes.fromhex(self.key)).verify(
                bytes.fromhex(self.signature), _CONTEXTS[kind] + contents
            )
        except (InvalidSignature, ValueError) as error:
            raise SignatureError(
                f"{subject} does not match its signature, so it was altered after signing; "
                "find out who can write to the store."
            ) from error
        return decode(contents, kind, subject)


class ChannelFile(Document, frozen=True):
    """A record travels with the key list, so that one request tells a device everything."""

    record: Signed
    key_list: Optional[Signed] = None


class KeyListFile(Document, frozen=True):
    key_list: Signed


class SigningKey:
    def __init__(self, secret: Ed25519PrivateKey) -> None:
        self._secret = secret
        self.public = secret.public_key().public_bytes_raw().hex()

    @classmethod
    def generate(cls) -> SigningKey:
        return cls(Ed25519PrivateKey.generate())

    @classmethod
    def from_pem(cls, pem: bytes, source: str) -> SigningKey:
        try:
            secret = serialization.load_pem_private_key(pem, password=None)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            secret = None
        if not isinstance(secret, Ed25519PrivateKey):
            raise BadKeyError(
                f"{source} is not an unencrypted Ed25519 private key; give the .key file that "
                "`slimcast keygen` wrote."
            )
        return cls(secret)

    def private_pem(self) -> bytes:
        return self._secret.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )

    def public_pem(self) -> bytes:
        return self._secret.public_key().public_bytes(
            serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
        )

    def own_secret(self) -> Secret:
        """Return a secret that only this key's holder has, for notes to its future self."""
        seed = b"slimcast publisher's secret\n" + self._secret.private_bytes_raw()
        return Secret(hashlib.sha256(seed).digest())

    def sign(self, document: Union[Record, KeyList]) -> Signed:
        contents = msgspec.json.encode(document)
        signature = self._secret.sign(_CONTEXTS[type(document)] + contents)
        return Signed(msgspec.Raw(contents), self.public, signature.hex())


def public_key_from_pem(pem: bytes, source: str) -> str:
    try:
        key = serialization.load_pem_public_key(pem)
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise BadKeyError(
            f"{source} is not an Ed25519 public key; give the .pub file that `slimcast keygen` "
            "wrote."
        )
    return key.public_bytes_raw().hex()
