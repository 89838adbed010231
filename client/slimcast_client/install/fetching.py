"""Getting each member of a release the cheapest way: from this disk, by a patch, or whole."""

from __future__ import annotations

import logging
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Optional, Sequence

from slimcast_client.errors import AccessError, AlteredError, DiskFullError, MissingError
from slimcast_client.install.contents import Slot, rebuild_model, slots_of
from slimcast_client.install.folder import PARTIAL_SUFFIX, ModelFolder
from slimcast_client.install.state import Installed, place_of
from slimcast_client.runtimes.choice import ENGINES_FOLDER
from slimcast_client.stores.download import Downloader
from slimcast_client.system.disk import make_folder
from slimcast_client.usage import UpdateCost
from slimcast_client.usage.stopwatch import Stopwatch
from slimcast_codec.errors import PackageError
from slimcast_codec.files import atomic_write, sync_folder
from slimcast_codec.packages.file_patch import expand_file
from slimcast_codec.packages.package import Package
from slimcast_codec.packages.parcels import Parcel, index_blob, open_index, secret_for, sole_parcel
from slimcast_codec.packages.patch import apply_patch
from slimcast_codec.releases.encryption import Secret
from slimcast_codec.releases.records import Blob, Member, Patch, Release

SPARE_BYTES = 1_000_000  # left free for the state, so that a failure can still be recorded

_PATCH_FAILURES = (
    AccessError,
    AlteredError,
    FileNotFoundError,
    MemoryError,
    MissingError,
    PackageError,
)

log = logging.getLogger(__name__)


class Fetcher:
    """Fills one release's folder, a member at a time. It goes on from whatever a kill left."""

    def __init__(
        self,
        folder: ModelFolder,
        release: Release,
        downloader: Downloader,
        secrets: Sequence[Secret],
    ) -> None:
        self._release, self._downloader, self._secrets = release, downloader, secrets
        self._folder = folder
        self._place = folder.release(release.id)  # until variants are chosen
        self._kept = [slot for each in folder.state().kept for slot in slots_of(folder, each)]
        self.patched = False  # whether a patch, or a member that was here, spared a download
        self.cost = 0  # the sizes of the blobs that were used
        self.accounted = False  # whether an installed release bears what was `spent`
        self._before = folder.state().spent.get(release.id, UpdateCost(0, 0))
        self.stopwatch = Stopwatch(self._before.seconds)

    @property
    def received(self) -> int:
        """The bytes that have been downloaded."""
        return self._downloader.received

    def spent(self, onnx_bytes: int = 0) -> UpdateCost:
        """What this try and those before it took. Of a killed one, only the bytes are known."""
        fetched = max(self._before.fetched_bytes + self.received, self.cost)
        return UpdateCost(fetched, onnx_bytes, dict(self.stopwatch.seconds))

    def parcels(self, here: Optional[Installed]) -> Sequence[Parcel]:
        """Find out what the release consists of. One that is still `here` needs no download."""
        if not self._release.shipment:
            return [sole_parcel(self._release)]
        if here and all(slot.has_content() for slot in slots_of(self._folder, here)):
            return [Parcel(member, member.content) for member in here.members]
        secret, index = self._secret(), index_blob(self._release)
        make_folder(self._place)
        self._download(index)
        return open_index(self._release, self._partial(index).read_bytes(), secret)

    def make_room(self, parcels: Sequence[Parcel]) -> None:
        """Make the folder for these parcels, one of each name, and check that they will fit."""
        members = [parcel.member for parcel in parcels]
        self._place = self._folder.release(place_of(self._release.id, members))
        make_folder(self._place)
        needed = sum(each.content.size + (each.model.size if each.model else 0) for each in members)
        needed += max(map(self._scratch_bytes, parcels))
        needed -= sum(file.stat().st_size for file in self._place.rglob("*") if file.is_file())
        free = shutil.disk_usage(self._place).free
        if needed > 0 and free < needed + SPARE_BYTES:
            raise DiskFullError(
                f"The disk is too full for release {self._release.title}, which needs "
                f"{(needed + SPARE_BYTES) / 1e6:.1f} MB in {self._place.parent} where "
                f"{free / 1e6:.1f} MB are free; free some space and update again."
            )

    def obtain(self, parcels: Sequence[Parcel]) -> list[Slot]:
        """Leave every member in its slot, verified and synced."""
        slots = [Slot(self._place, parcel.member) for parcel in parcels]
        for slot, parcel in zip(slots, parcels):
            for parent in (slot.content.parent, slot.served.parent):
                make_folder(parent)
            if not slot.has_content():
                self._fill(slot, parcel)
            for blob in (parcel.blob, *(patch.blob for patch in parcel.every_patch)):
                self._discard(blob)
            if slot.member.model and not slot.has_served():
                with self.stopwatch.step("rebuild"):
                    rebuild_model(slot.place, slot.member.model)
        for place in {self._place, *(slot.place for slot in slots if slot.member.model)}:
            for partial in place.glob(f"*{PARTIAL_SUFFIX}"):
                partial.unlink()
        for other in self._place.parent.glob(f"{self._release.id}*"):  # the index, other variants
            if other != self._place and not self._folder.uses(other):
                shutil.rmtree(other, ignore_errors=True)
        # This also covers what a killed update named and never synced.
        inner = (path for path in self._place.rglob("*") if path.is_dir())
        for parent in (*inner, self._place, self._place.parent):
            sync_folder(parent)
        return slots

    def give_up(self, failed: Slot, slots: Sequence[Slot]) -> None:
        """Free the room of a variant that failed. The next choice copies the other members."""
        self._kept += [slot for slot in slots if slot != failed]
        if not self._folder.uses(failed.release):
            failed.served.unlink(missing_ok=True)
            shutil.rmtree(failed.place, ignore_errors=True)

    def _fill(self, slot: Slot, parcel: Parcel) -> None:
        patch = self._choose_patch(parcel)
        if self._by_copy(slot) or (patch and self._by_patch(slot, patch)):
            self.patched = True
            return
        fetched = self._fetch(parcel.blob)
        if slot.member.model:
            fetched.replace(slot.content)
        else:
            with atomic_write(slot.content) as out:
                expand_file(fetched, slot.member.content, out)
        self.cost += parcel.blob.size

    def _by_copy(self, slot: Slot) -> bool:
        """Copy an unchanged member. A link would let one bad sector damage both releases."""
        twin = self._whole(slot.member.content.sha256, like=slot.member)
        if twin is None:
            return False
        if slot.member.model:
            with suppress(OSError):  # engines take minutes to build, and carry their own checksums
                old, new = twin.place / ENGINES_FOLDER, slot.place / ENGINES_FOLDER
                shutil.copytree(old, new, dirs_exist_ok=True)
        with twin.content.open("rb") as source, atomic_write(slot.content) as out:
            shutil.copyfileobj(source, out)
        return slot.has_content()

    def _by_patch(self, slot: Slot, patch: Patch) -> bool:
        """Try a patch. A package gets its name only once the model has been rebuilt from it."""
        base = self._whole(patch.base, like=slot.member)
        if base is None:
            log.warning(
                "The release that the patch starts from is damaged, so the whole file is fetched "
                "instead."
            )
            return False
        try:
            fetched = self._fetch(patch.blob)
            if slot.member.model:
                patched = slot.place / f"patched{PARTIAL_SUFFIX}"
                with self.stopwatch.step("rebuild"):
                    with Package(base.content) as old, atomic_write(patched) as out:
                        apply_patch(old, fetched, out)
                    rebuild_model(slot.place, slot.member.model, patched.name)
                patched.replace(slot.content)
            else:
                with atomic_write(slot.content) as out:
                    expand_file(fetched, slot.member.content, out, base.content)
        except _PATCH_FAILURES as error:
            log.warning("The patch failed, so the whole package is fetched instead. %s", error)
            return False
        self.cost += patch.blob.size
        return True

    def _whole(self, sha256: str, like: Member) -> Optional[Slot]:
        """Return a kept member with that content, undamaged and of the same kind as `like`."""
        same = (slot for slot in self._kept if slot.member.content.sha256 == sha256)
        alike = (slot for slot in same if bool(slot.member.model) == bool(like.model))
        return next((slot for slot in alike if slot.has_content()), None)

    def _choose_patch(self, parcel: Parcel) -> Optional[Patch]:
        """Return the smallest patch whose base is here, unless less is left of the whole."""
        started = self._partial(parcel.blob)
        left = parcel.blob.size - (started.stat().st_size if started.exists() else 0)
        bases = {slot.member.content.sha256 for slot in self._kept}
        usable = [p for p in parcel.every_patch if p.base in bases and p.blob.size < left]
        return min(usable, key=lambda patch: patch.blob.size, default=None)

    def _scratch_bytes(self, parcel: Parcel) -> int:
        """Return the room that a member's download needs for a while, beside the member itself."""
        if Slot(self._place, parcel.member).content.exists():
            return 0
        patch = self._choose_patch(parcel)
        unpacked = self._release.secret or not parcel.member.model
        return max(patch.blob.size if patch else 0, parcel.blob.size if unpacked else 0)

    def _fetch(self, blob: Blob) -> Path:
        """Download a blob, check its signed hash, and only then decrypt it."""
        self._download(blob)
        secret = self._secret()
        if secret is None:
            return self._partial(blob)
        with self._partial(blob).open("rb") as source, atomic_write(self._plain(blob)) as out:
            secret.decrypt(source, out)
        return self._plain(blob)

    def _download(self, blob: Blob) -> None:
        with self.stopwatch.step("download"):
            self._downloader.fetch(blob, self._partial(blob))

    def _discard(self, blob: Blob) -> None:
        for path in (self._partial(blob), self._plain(blob)):
            path.unlink(missing_ok=True)

    def _secret(self) -> Optional[Secret]:
        return secret_for(self._release, self._secrets)

    def _partial(self, blob: Blob) -> Path:
        return self._place / f"{blob.sha256}{PARTIAL_SUFFIX}"

    def _plain(self, blob: Blob) -> Path:
        return self._place / f"{blob.sha256}.plain{PARTIAL_SUFFIX}"
