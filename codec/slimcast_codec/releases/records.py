"""What a channel says: which release each device should run, and the blobs that make it."""

from __future__ import annotations

import hashlib
import re
from typing import Optional, Tuple

from msgspec import Struct, field
from msgspec.structs import replace

from slimcast_codec.errors import SlimcastError
from slimcast_codec.redaction import refuse_secret
from slimcast_codec.releases.documents import Document
from slimcast_codec.releases.targets import Target

DEFAULT_CHANNEL = "stable"
MAX_RECORD_BYTES = 64_000  # a record with a rollout, its patches and a key list is under 4 kB
MAX_WITHDRAWN = 100  # ids in a record, at 67 bytes each
MAX_CANARIES = 500  # tags in a record, at 19 bytes each
# The percentage of a rollout to the canaries alone. Released devices refuse 0, and this one
# includes one device in four billion.
CANARIES_ONLY = 1e-9
MAX_LABEL, MAX_NOTE = 64, 1000  # characters
MAX_SEQUENCE = 2**63 - 1
SOLE = ""  # the name of the one member of a release that is no bundle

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


def title(release: str, label: Optional[str]) -> str:
    """Return a release as people are shown it: its label, if it has one, and its short id."""
    return f"{label} ({short(release)})" if label else short(release)


def reach(percent: float) -> str:
    """Say how far a rollout has got."""
    return "the canaries" if percent == CANARIES_ONLY else f"{round(percent, 6):g}%"


def canary_tag(name: str, device: str) -> str:
    """What stands for a device in model `name`'s records, which anyone may be able to read."""
    return hashlib.sha256(f"canary:{name}:{device}".encode()).hexdigest()[:16]


class Blob(Struct, frozen=True):
    sha256: str
    size: int

    def __post_init__(self) -> None:
        if not SHA256.fullmatch(self.sha256) or self.size < 0:
            raise ValueError("a blob needs a SHA-256 and a size")


class Member(Struct, frozen=True, omit_defaults=True):
    """One thing in a release: a package, which in a bundle is called a part, or a plain file."""

    name: str
    content: Blob  # the package or the file
    model: Optional[Blob] = None  # what a package rebuilds to
    target: Optional[Target] = None  # if this is one of the variants that share its name

    @property
    def served(self) -> Blob:
        """The file that an application reads."""
        return self.model or self.content

    @property
    def file_name(self) -> str:
        return f"{self.name}.onnx" if self.model else self.name


class Patch(Struct, frozen=True):
    base: str  # the SHA-256 of the package or the file that it applies to
    blob: Blob


class Shipment(Struct, frozen=True, omit_defaults=True):
    """Where to start on a bundled, varied or encrypted release, which is not stored as one file."""

    index: Blob  # for devices: the members, and their blobs
    inventory: Blob  # for publishers: those blobs again, readable without the secret
    secret: Optional[str] = None  # the id of the one that it is encrypted with
    bundle: bool = False
    patch_bytes: Tuple[Tuple[str, int], ...] = ()  # the download from each recent release
    varied: bool = False  # whether it has variants
    targets: Tuple[str, ...] = ()  # theirs, for listings, unless it is encrypted


class Release(Struct, frozen=True, omit_defaults=True):
    package: Blob  # the file that was published
    package_format: int  # of its `patches` too
    # The ONNX file that it rebuilds to. A shipment gives only its own id, and the size of all.
    model: Blob
    patches: Tuple[Patch, ...] = field(default_factory=lambda: ())  # written even when empty
    label: Optional[str] = None
    note: Optional[str] = None
    shipment: Optional[Shipment] = None
    may_find_less: bool = False  # so a device's check on its frames does not refuse it for that
    deltas: Tuple[Patch, ...] = ()  # patches of format 3, which earlier devices ignore

    @property
    def every_patch(self) -> Tuple[Patch, ...]:
        return self.patches + self.deltas

    def offered_as(self, other: Release) -> Release:
        """Return this copy of a release, with what its publisher has said of the `other`."""
        return replace(self, label=other.label, note=other.note, may_find_less=other.may_find_less)

    @property
    def id(self) -> str:
        """A release is known by its content, whichever channel or sequence names it."""
        return self.package.sha256

    @property
    def title(self) -> str:
        return title(self.id, self.label)

    @property
    def secret(self) -> Optional[str]:
        return self.shipment.secret if self.shipment else None

    @property
    def patch_bytes(self) -> dict[str, int]:
        """What a device fetches, by the release that it has, where that is less than the whole."""
        if self.shipment:
            return dict(self.shipment.patch_bytes)
        return {patch.base: patch.blob.size for patch in self.every_patch}


class Rollout(Struct, frozen=True):
    release: Release
    percent: float
    salt: str

    def __post_init__(self) -> None:
        if not 0 < self.percent < 100:
            raise ValueError("a rollout's percentage lies between 0 and 100")

    def includes(self, device: str) -> bool:
        """Whether `device` takes part. One that does still does when the rollout is widened."""
        return self._draw(device) < self.percent / 100 * 2**32

    def percent_for(self, device: str) -> float:
        """Return the least whole percentage that includes `device`."""
        return self._draw(device) * 100 // 2**32 + 1

    def _draw(self, device: str) -> int:
        return int.from_bytes(hashlib.sha256(f"{self.salt}:{device}".encode()).digest()[:4], "big")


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
    encrypted: bool = False  # for publishers: a plain release needs their consent
    secrets: Tuple[str, ...] = ()  # for publishers: the channel's, then those that it has replaced
    canaries: Tuple[str, ...] = ()  # the tags of the devices that are in every rollout

    def __post_init__(self) -> None:
        if not 0 <= self.sequence <= MAX_SEQUENCE:
            raise ValueError("the sequence is out of range")

    @property
    def offered(self) -> Tuple[Release, ...]:
        """The candidate, if there is one, and the stable release."""
        candidate = self.candidate.release if self.candidate else None
        return tuple(release for release in (candidate, self.stable) if release)

    @property
    def secret(self) -> Optional[str]:
        """The id of the channel's secret, if it has ever had one."""
        return next(filter(None, (*self.secrets, *(each.secret for each in self.offered))), None)

    def is_canary(self, device: str) -> bool:
        return bool(self.canaries) and canary_tag(self.name, device) in self.canaries

    def includes(self, device: str) -> bool:
        """Whether there is a rollout, and `device` is in it, by its draw or as a canary."""
        rollout = self.candidate
        return rollout is not None and (rollout.includes(device) or self.is_canary(device))

    def release_for(self, device: Optional[str]) -> Optional[Release]:
        """A device without an identity takes part in no rollout."""
        if self.candidate and device and self.includes(device):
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
