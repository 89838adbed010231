"""The members of releases as plain local files, from a file to publish or from the store."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from slimcast_codec.errors import ChecksumError
from slimcast_codec.packages.bundle import Bundle, starts_as_bundle
from slimcast_codec.packages.file_patch import expand_file
from slimcast_codec.packages.package import Package
from slimcast_codec.packages.parcels import Parcel, index_blob, open_index, secret_for, sole_parcel
from slimcast_codec.packages.rebuild import rebuild
from slimcast_codec.releases.encryption import Secret
from slimcast_codec.releases.records import SOLE, Blob, Member, Release
from slimcast_server.publishing.store.blobs import Blobs


def require_rebuilds(path: Path) -> Blob:
    """Rebuild a package to nowhere, and return the model that it gives."""
    with Package(path) as package, open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        rebuild(package, nowhere)
    return Blob(package.model_sha256, package.model_bytes)


class Library:
    """Opens releases with the `secrets` at hand. Each member is fetched at most once."""

    def __init__(self, blobs: Blobs, secrets: Sequence[Secret]) -> None:
        self.blobs, self.secrets = blobs, secrets
        self._local: set[Blob] = set()  # the contents that are in the scratch folder

    def take_in(self, path: Path) -> tuple[Blob, tuple[Member, ...]]:
        """Copy a package or a bundle, so that it cannot change, and prove that it rebuilds."""
        shutil.copyfile(path, self.blobs.draft)
        whole = self._keep()
        if not starts_as_bundle(copy := self.blobs.local(whole)):
            return whole, (Member(SOLE, whole, require_rebuilds(copy)),)
        with Bundle(copy) as bundle:
            for member in bundle.members:
                with self.blobs.draft.open("wb") as out:
                    bundle.extract(member, out)
                content = self.blobs.local(self._keep())
                if member.model and require_rebuilds(content) != member.model:
                    raise ChecksumError(
                        f"Part {member.name or member.target} of {path} is not the model that the "
                        "bundle names; bundle it again."
                    )
        copy.unlink()
        return whole, bundle.members

    def can_open(self, release: Release) -> bool:
        return release.secret in (None, *(secret.id for secret in self.secrets))

    def parcels(self, release: Release) -> tuple[Parcel, ...]:
        if not release.shipment:
            return (sole_parcel(release),)
        secret = secret_for(release, self.secrets)
        return open_index(release, self.blobs.get(index_blob(release)).read_bytes(), secret)

    def content(self, release: Release, parcel: Parcel) -> Path:
        """Return a member's package or plain file."""
        member, blobs = parcel.member, self.blobs
        if member.content not in self._local:
            path = blobs.get(parcel.blob)
            if secret := secret_for(release, self.secrets):
                with path.open("rb") as source, blobs.draft.open("wb") as out:
                    secret.decrypt(source, out)
                path = blobs.local(blobs.seal())
            if not member.model:
                with blobs.draft.open("wb") as out:
                    expand_file(path, member.content, out)
                path = blobs.local(blobs.seal())
            if path != blobs.local(member.content):
                raise ChecksumError(
                    f"Release {release.title} does not hold what its index names; publish it again."
                )
            self._local.add(member.content)
        return blobs.local(member.content)

    def take_from_store(self, release: Release) -> tuple[Member, ...]:
        """Bring all of a published release here, as `take_in` does for a file."""
        parcels = self.parcels(release)
        for parcel in parcels:
            self.content(release, parcel)
        return tuple(parcel.member for parcel in parcels)

    def _keep(self) -> Blob:
        self._local.add(blob := self.blobs.seal())
        return blob
