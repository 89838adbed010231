"""A release's files on the device: where each lies, checking it, and rebuilding a model."""

from __future__ import annotations

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Iterable, Optional

from slimcast_client.errors import DamagedError, NotInstalledError
from slimcast_client.install.folder import ModelFolder
from slimcast_client.install.state import Installed, State
from slimcast_client.runtimes.manifest_copy import read_manifest, write_manifest_copy
from slimcast_client.runtimes.release_files import FILES, PACKAGE_FILE, PARTS, model_file
from slimcast_codec.errors import ChecksumError, PackageError
from slimcast_codec.files import atomic_write, has_contents
from slimcast_codec.packages.package import Package
from slimcast_codec.packages.rebuild import rebuild
from slimcast_codec.releases.records import SOLE, Blob, Member

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Slot:
    """The place of one member in a release's folder."""

    release: Path
    member: Member

    @property
    def place(self) -> Path:
        """The folder of a model's package and engines."""
        return self.release if self.member.name == SOLE else self.release / PARTS / self.member.name

    @property
    def served(self) -> Path:
        """The file that applications read."""
        if self.member.model:
            return model_file(self.place)
        return self.release / FILES / self.member.name

    @property
    def content(self) -> Path:
        """The package or the plain file, from which repairs and patches start."""
        return self.place / PACKAGE_FILE if self.member.model else self.served

    @property
    def original_bytes(self) -> int:
        """The size of what would be sent without Slimcast: the ONNX file that was packed."""
        if self.member.model:
            return read_manifest(self.place).description.original_bytes
        return self.member.content.size

    def has_served(self) -> bool:
        served = self.member.served
        try:
            return has_contents(self.served, served.sha256, served.size)
        except PermissionError:
            raise
        except OSError:
            return False

    def has_content(self) -> bool:
        if not self.member.model:
            return self.has_served()
        try:
            with Package(self.content) as package:
                return package.model_sha256 == self.member.model.sha256
        except PermissionError:
            raise
        except (OSError, PackageError):
            return False


def slots_of(folder: ModelFolder, installed: Installed) -> list[Slot]:
    return [Slot(folder.release(installed.place), member) for member in installed.members]


def find_slot(folder: ModelFolder, installed: Installed, name: str, *, model: bool) -> Slot:
    """Return the slot of a part, of a file unless a `model` is needed, or of a `SOLE` model."""
    slots = [slot for slot in slots_of(folder, installed) if slot.member.model or not model]
    for slot in slots:
        if name in (slot.member.name, slot.member.file_name):
            return slot
    if not installed.bundled:
        raise NotInstalledError(
            f"{folder.name} is one model, and has no parts; give its name alone."
        )
    names = ", ".join(f"{folder.name}/{slot.member.name}" for slot in slots)
    cause = f"has no part {name[:80]!r}" if name else "is a bundle, which `load_bundle` loads whole"
    raise NotInstalledError(f"{folder.name} {cause}; name one of {names}.")


def rebuild_model(place: Path, model: Blob, source: str = PACKAGE_FILE) -> None:
    """Write the ONNX file, or raise `PackageError` if it would not be the signed `model`."""
    model_file(place).parent.mkdir(exist_ok=True)
    with Package(place / source) as package, atomic_write(model_file(place)) as out:
        if (package.model_sha256, package.model_bytes) != (model.sha256, model.size):
            raise ChecksumError(
                "The package does not hold the model that its record names; publish it again."
            )
        rebuild(package, out)
        write_manifest_copy(place, package.manifest)


def mend(folder: ModelFolder, installed: Installed) -> bool:
    """Say whether the release can be served, after rebuilding any model that was damaged."""
    return all(_mend(folder, installed, slot) for slot in slots_of(folder, installed))


def first_whole(folder: ModelFolder, releases: Iterable[Installed]) -> Optional[Installed]:
    """Return the first of these releases that can be served, once it is mended."""
    return next((release for release in releases if mend(folder, release)), None)


def _mend(folder: ModelFolder, installed: Installed, slot: Slot) -> bool:
    model = slot.member.model
    if model is None:
        return slot.has_served()
    if not slot.has_content():
        try:
            return read_manifest(slot.place).model_sha256 == model.sha256 and slot.has_served()
        except (OSError, PackageError):
            return False
    if not slot.has_served():

        def count(state: State) -> State:
            return state.counting_a_switch() if state.active == installed else state

        try:
            folder.change(count)  # first, so that a kill cannot hide the repair from on-switch
            with folder.changing():
                rebuild_model(slot.place, model)
        except PermissionError:  # an application may be allowed only to read
            return False
        log.warning("The ONNX file of %s was damaged, and has been rebuilt.", folder.name)
    return True


def verified_active(folder: ModelFolder) -> Installed:
    """Return the active release, after checking its files and rebuilding a damaged model."""
    while True:
        active = folder.state().active
        if active is None:
            raise folder.not_installed()
        if mend(folder, active):
            if folder.current.resolve() != folder.served_folder(active).resolve():
                with suppress(OSError):
                    folder.settle_links()
            return active
        if folder.state().active == active:  # else it was cleaned up meanwhile
            raise DamagedError(
                f"The active release of {folder.name} is damaged; run `slimcast-device update`."
            )
