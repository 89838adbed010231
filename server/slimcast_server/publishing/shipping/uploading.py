"""Turning a release's members into blobs in the store: each whole, and patches where they pay."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from slimcast_codec.packages.bundle import format_of
from slimcast_codec.packages.file_patch import (
    MAX_FRAME_PATCH_BYTES,
    compress_file,
    expand_file,
    make_delta,
)
from slimcast_codec.packages.package import Package
from slimcast_codec.packages.parcels import Parcel, encode_index
from slimcast_codec.packages.patch import PATCH_PAYS, apply_patch, make_patch
from slimcast_codec.releases.encryption import Secret
from slimcast_codec.releases.records import SOLE, Blob, Member, Patch, Release, Shipment
from slimcast_codec.releases.targets import Target
from slimcast_server.publishing.channels.history import ChannelHistory
from slimcast_server.publishing.shipping.interfaces import UNREADABLE, Interface
from slimcast_server.publishing.shipping.library import Library, require_rebuilds
from slimcast_server.publishing.store.inventory import Inventory

PATCH_BASES = 3  # the newest releases, besides the stable one, that get a patch

Coding = Callable[[Path, BinaryIO, Path], None]  # writes the patch to a new file from an old one

log = logging.getLogger(__name__)


class Shipper:
    """Uploads one release, whose members are in the library. Each blob is made at most once.

    With a `secret`, nothing reaches the store unencrypted but the inventory's hashes and sizes.
    """

    def __init__(
        self,
        library: Library,
        file: Blob,
        members: Sequence[Member],
        secret: Secret | None,
        own: Secret,
    ) -> None:
        self._library, self._blobs = library, library.blobs
        self._file, self._members, self._secret, self._own = file, members, secret, own
        self._targets = dict.fromkeys(member.target for member in members if member.target)
        self._is_shipment = bool(secret or self._targets or members[0].name != SOLE)
        self._wholes: dict[Member, Blob] = {}
        self._patches: dict[tuple[Blob, Member], dict[Coding, Patch]] = {}
        self.interface = Interface.of((each, self._blobs.local(each.content)) for each in members)
        self.secret = secret.id if secret else None
        self.outline = self._outline()

    def ship(self, history: ChannelHistory, *, retired: bool) -> Release:
        """Upload all that the release needs on a channel with this history.

        `retired` says that the release's secret has been replaced.
        """
        bases = self._bases(history, exposed=retired or not self.secret)
        parcels = tuple(self._parcel(member, bases) for member in self._members)
        if not self._is_shipment:
            return replace(self.outline, patches=parcels[0].patches, deltas=parcels[0].deltas)
        self._blobs.draft.write_bytes(encode_index(parcels))
        index = self._upload(self._blobs.seal())
        inventory = Inventory(
            (index, *(parcel.blob for parcel in parcels)),
            tuple(patch.blob for parcel in parcels for patch in parcel.every_patch),
            self.interface.encrypted(self._own) if self._secret else b"",
        )
        whole = _download_bytes(parcels, ())
        costs = ((base.id, _download_bytes(parcels, had)) for base, had in bases.items())
        shipment = Shipment(
            index,
            self._blobs.put(self._blobs.seal_document(inventory)),
            self.secret,
            bundle=self._members[0].name != SOLE,
            patch_bytes=tuple((base, index.size + cost) for base, cost in costs if cost < whole),
            varied=bool(self._targets),
            targets=() if self._secret else tuple(map(str, self._targets)),
        )
        model = Blob(self._file.sha256, sum(member.served.size for member in self._members))
        return replace(self.outline, model=model, shipment=shipment)

    def _outline(self) -> Release:
        """Return what the release is, apart from how it is stored."""
        versions = [format_of(self._members)] if self._is_shipment else []
        for member in self._members:
            if member.model:
                with Package(self._blobs.local(member.content)) as package:
                    versions.append(package.version)
        return Release(self._file, max(versions), self._members[0].served)

    def _bases(
        self, history: ChannelHistory, *, exposed: bool
    ) -> dict[Release, tuple[Parcel, ...]]:
        """Return the releases to patch from.

        A patch gives its base away, so an `exposed` release has none from a better kept one.
        """
        recent = [item.release for item in history.items if item.release.id != self._file.sha256]
        bases = {}
        for rank, base in enumerate(recent):
            if rank >= PATCH_BASES and base != history.stable:
                continue
            if exposed and base.secret not in (None, self.secret):
                continue
            if not self._library.can_open(base):
                log.warning("There will be no patch from %s without its --secret.", base.title)
                continue
            try:
                bases[base] = self._library.parcels(base)
            except UNREADABLE as error:
                log.warning("There will be no patch from %s. %s", base.title, error)
        return bases

    def _parcel(self, member: Member, bases: dict[Release, tuple[Parcel, ...]]) -> Parcel:
        whole = self._whole(member)
        found = [
            self._patches_from(base, old, member)
            for base, parcels in bases.items()
            for old in self._forerunners(member, parcels)
            if old.member.content != member.content
        ]
        coded = dict.fromkeys(pair for each in found for pair in each.items())
        patches = tuple(patch for coding, patch in coded if coding not in _OF_FORMAT_3)
        deltas = tuple(patch for coding, patch in coded if coding in _OF_FORMAT_3)
        return Parcel(member, whole, patches, deltas)

    def _forerunners(self, member: Member, earlier: Sequence[Parcel]) -> list[Parcel]:
        """Return what the devices that will take this member may have of an earlier release.

        They keep their target, unless it has gone or this one is new. Then they keep their runtime.
        """
        same = [
            old
            for old in earlier
            if (old.member.name, old.member.file_name) == (member.name, member.file_name)
        ]
        new = member.target
        is_added = new not in (old.member.target for old in same)

        def leads_here(old: Target | None) -> bool:
            if not (old and new) or old == new:
                return True
            return old.runtime == new.runtime and (is_added or old not in self._targets)

        return [old for old in same if leads_here(old.member.target)]

    def _whole(self, member: Member) -> Blob:
        if member not in self._wholes:
            blob = member.content
            if not member.model:
                with self._blobs.draft.open("wb") as out:
                    compress_file(self._blobs.local(blob), out)
                blob = self._blobs.seal()
            self._wholes[member] = self._upload(blob)
        return self._wholes[member]

    def _patches_from(self, base: Release, old: Parcel, member: Member) -> dict[Coding, Patch]:
        """Return the patch in each coding that pays, and that beats the older codings."""
        key = (old.member.content, replace(member, target=None))  # two may share a package
        if key not in self._patches:
            self._patches[key] = found = dict[Coding, Patch]()
            try:
                content = self._library.content(base, old)
                most = PATCH_PAYS * self._whole(member).size
                for coding in _codings(old.member, member):
                    if blob := self._proven_patch(coding, content, member, most):
                        found[coding] = Patch(old.member.content.sha256, self._upload(blob))
                        most = blob.size - 1
            except UNREADABLE as error:
                log.warning("There will be no patch from %s. %s", base.title, error)
            except MemoryError:
                log.warning(
                    "Memory ran out, so devices on %s will fetch %s whole; to add the patch, "
                    "publish again with more memory.",
                    base.title,
                    member.name or "the package",
                )
        return self._patches[key]

    def _proven_patch(self, coding: Coding, old: Path, member: Member, most: float) -> Blob | None:
        """Make a patch of up to `most` bytes, and prove it by applying it as a device will."""
        blobs, new = self._blobs, self._blobs.local(member.content)
        with blobs.draft.open("wb") as out:
            coding(new, out, old)
        patch = blobs.seal()
        if patch.size > most:
            return None
        with blobs.draft.open("wb") as out:
            if member.model:
                with Package(old) as base:
                    apply_patch(base, blobs.local(patch), out)
            else:
                expand_file(blobs.local(patch), member.content, out, old)
        if member.model:
            require_rebuilds(blobs.draft)
        return patch

    def _upload(self, plain: Blob) -> Blob:
        if not self._secret:
            return self._blobs.put(plain)
        with self._blobs.local(plain).open("rb") as source, self._blobs.draft.open("wb") as out:
            self._secret.encrypt(source, out)
        return self._blobs.put(self._blobs.seal())


def _codings(old: Member, new: Member) -> tuple[Coding, ...]:
    """Return the ways to patch a member, with the one that every device reads first."""
    if new.model:
        return (_patch_package, _predict_package)
    is_small = max(old.content.size, new.content.size) <= MAX_FRAME_PATCH_BYTES
    return (compress_file, make_delta) if is_small else (make_delta,)


def _patch_package(new: Path, out: BinaryIO, old: Path, predicting: bool = False) -> None:
    with Package(old) as base, Package(new) as package:
        make_patch(base, package, out, predicting=predicting)


_predict_package = partial(_patch_package, predicting=True)
_OF_FORMAT_3 = (make_delta, _predict_package)


def _download_bytes(parcels: Sequence[Parcel], had: Sequence[Parcel]) -> int:
    """Return the most that a device with these members must fetch, apart from the index."""
    here = {parcel.member.content.sha256 for parcel in had}
    by_name: dict[str, int] = {}
    for parcel in parcels:
        if parcel.member.content.sha256 not in here:
            patches = (patch.blob for patch in parcel.every_patch if patch.base in here)
            size = min(blob.size for blob in (parcel.blob, *patches))
            by_name[parcel.member.name] = max(size, by_name.get(parcel.member.name, 0))
    return sum(by_name.values())
