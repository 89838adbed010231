"""What a channel says: which release each device should run, and the blobs that make it."""

from __future__ import annotations

import hashlib
import re
from typing import Optional, Tuple

from msgspec import Struct

from slimcast_codec.documents import Document
from slimcast_codec.errors import SlimcastError
from slimcast_codec.redaction import refuse_secret

DEFAULT_CHANNEL = "stable"
MAX_RECORD_BYTES = 64_000  # a record with a rollout, its patches and a key list is under 4 kB
MAX_WITHDRAWN = 100  # ids in a record, at 67 bytes each
MAX_SEQUENCE = 2**63 - 1

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
SHA256 = re.compile(r"[0-9a-f]{64}")


class BadNameError(SlimcastError):
    """A name is not one that can stand in a path, a key and a URL as it is."""


def check_name(name: str, kind: str) -> str:
    refuse_secret(str(name))
    if not NAME.fullmatch(name):
        raise BadNameError(
            f"{name[:80]!r} is not a valid {kind}; use up to 64 letters, digits, dots, dashes and "
            "underscores, starting with a letter or a digit."
        )
    return name


def short(digest: str) -> str:
    """As much of a release's hash, or of a public key, as people are shown."""
    return digest[:12]


class Blob(Struct, frozen=True):
    sha256: str
    size: int

    def __post_init__(self) -> None:
        if not SHA256.fullmatch(self.sha256) or self.size < 0:
            raise ValueError("a blob needs a SHA-256 and a size")


class Patch(Struct, frozen=True):
    base: str  # the id of the release that it applies to
    blob: Blob


class Release(Struct, frozen=True):
    package: Blob
    package_format: int  # of its patches too
    model: Blob  # the ONNX file that the package rebuilds to
    patches: Tuple[Patch, ...] = ()

    @property
    def id(self) -> str:
        """A release is known by its content, whichever channel or sequence names it."""
        return self.package.sha256


class Rollout(Struct, frozen=True):
    release: Release
    percent: float
    salt: str

    def __post_init__(self) -> None:
        if not 0 < self.percent < 100:
            raise ValueError("a rollout's percentage lies between 0 and 100")

    def includes(self, device: str) -> bool:
        """Whether `device` takes part. One that does still does when the rollout is widened."""
        digest = hashlib.sha256(f"{self.salt}:{device}".encode()).digest()
        return int.from_bytes(digest[:4], "big") < self.percent / 100 * 2**32


class Record(Document, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    channel: str
    epoch: int = 0  # of the key list that it was signed under, or 0 when the store has none
    sequence: int
    stable: Optional[Release] = None  # None after a stolen key's releases were discarded
    candidate: Optional[Rollout] = None
    history: Optional[Blob] = None  # for publishers; a device never fetches it
    withdrawn: Tuple[str, ...] = ()  # the newest releases that no device may go back to
    first_epoch: int = 0  # in which the channel began or was emptied: all before that is withdrawn

    def __post_init__(self) -> None:
        if not 0 <= self.sequence <= MAX_SEQUENCE:
            raise ValueError("the sequence is out of range")

    def release_for(self, device: Optional[str]) -> Optional[Release]:
        """A device without an identity takes part in no rollout."""
        if self.candidate and device and self.candidate.includes(device):
            return self.candidate.release
        return self.stable


class KeyList(Document, frozen=True, omit_defaults=True):
    """The keys that may sign records. A list replaces every list of an earlier epoch."""

    epoch: int
    keys: Tuple[str, ...]


class Endorsed(Struct, frozen=True):
    """A key list whose signature has been checked, and the root key that made it."""

    root: str
    key_list: KeyList


class Seen(Struct, frozen=True):
    """The newest record that a device has accepted on one channel."""

    epoch: int
    sequence: int
    sha256: str
