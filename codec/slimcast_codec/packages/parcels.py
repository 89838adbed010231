"""The blobs that carry a release's members. For a bundle or a secret, an index lists them."""

from __future__ import annotations

from typing import Iterable, Optional, Tuple

import msgspec
from msgspec import Struct

from slimcast_codec.errors import LimitError, PackageError, SlimcastError
from slimcast_codec.packages.bundle import validate_members
from slimcast_codec.releases.documents import Document, decode
from slimcast_codec.releases.encryption import Secret
from slimcast_codec.releases.records import SOLE, Blob, Member, Patch, Release
from slimcast_codec.weights import frames

MAX_INDEX_BYTES = 1_000_000  # the largest bundle, with all its patches, needs about half of this
_ZSTD_MAGIC = bytes.fromhex("28b52ffd")


class MissingSecretError(SlimcastError):
    """A release is encrypted, and its secret is not among those given."""


class Parcel(Struct, frozen=True, omit_defaults=True):
    """The ways to get one member: whole, or by a patch from a member with the `base`'s hash."""

    member: Member
    blob: Blob
    patches: Tuple[Patch, ...] = ()
    deltas: Tuple[Patch, ...] = ()  # patches of format 3, which earlier devices ignore

    @property
    def every_patch(self) -> Tuple[Patch, ...]:
        return self.patches + self.deltas


class Index(Document, frozen=True):
    """All that a device must know of a shipment. It is encrypted along with the rest."""

    parcels: Tuple[Parcel, ...]


def sole_parcel(release: Release) -> Parcel:
    """Return the parcel of a plain package, which its record describes in full."""
    member = Member(SOLE, release.package, release.model)
    return Parcel(member, release.package, release.patches, release.deltas)


def secret_for(release: Release, secrets: Iterable[Secret]) -> Optional[Secret]:
    """Return the secret that opens the release, or None if it is not encrypted."""
    by_id = {secret.id: secret for secret in secrets}
    if release.secret is None or release.secret in by_id:
        return by_id.get(release.secret or "")
    given = f"not with the one given ({', '.join(by_id)})" if by_id else "no secret was given"
    raise MissingSecretError(
        f"Release {release.title} is encrypted with secret {release.secret}, and {given}; name its "
        ".secret file with --secret, or in the agent's `secrets`."
    )


def index_blob(release: Release) -> Blob:
    """Return the blob of a shipment's index, if it is small enough to be read into memory."""
    assert release.shipment
    if release.shipment.index.size > MAX_INDEX_BYTES:
        raise LimitError(
            f"The index of release {release.title} is over its limit of {MAX_INDEX_BYTES:,} bytes; "
            "publish it again."
        )
    return release.shipment.index


def encode_index(parcels: Tuple[Parcel, ...]) -> bytes:
    """With variants it is compressed, as a device pays for the others' entries too."""
    text = msgspec.json.encode(Index(parcels))
    varied = any(parcel.member.target for parcel in parcels)
    return frames.compress([text], level=19) if varied else text


def open_index(release: Release, data: bytes, secret: Optional[Secret]) -> Tuple[Parcel, ...]:
    """Return a shipment's parcels, whose names are then safe to use as paths."""
    if secret:
        data = secret.decrypted(data)
    try:
        if data.startswith(_ZSTD_MAGIC):
            data = frames.decompress(data)
        parcels = decode(data, Index, f"The index of release {release.title}").parcels
        members = [parcel.member for parcel in parcels]
        if [(member.name, bool(member.model)) for member in members] != [(SOLE, True)]:
            validate_members(members)
    except PackageError as error:
        raise type(error)(
            f"Cannot use release {release.title}: {error}; bundle and publish it again."
        ) from error
    return parcels
