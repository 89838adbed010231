"""The two files of a release: getting the package, and rebuilding the model from it."""

from __future__ import annotations

import logging
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Optional

from slimcast_client.disk import make_folder
from slimcast_client.errors import (
    AccessError,
    AlteredError,
    DamagedError,
    DiskFullError,
    MissingError,
)
from slimcast_client.install.folder import PARTIAL_SUFFIX, ModelFolder
from slimcast_client.install.state import Installed
from slimcast_client.release_files import MODEL_FILE, PACKAGE_FILE
from slimcast_client.spare_manifest import read_manifest, write_spare
from slimcast_codec.errors import ChecksumError, PackageError
from slimcast_codec.files import atomic_write, file_sha256, sync_folder
from slimcast_codec.package import Package
from slimcast_codec.patch import apply_patch
from slimcast_codec.rebuild import rebuild
from slimcast_codec.records import Blob, Patch, Release, short

if TYPE_CHECKING:
    from slimcast_client.stores.download import Downloader

SPARE_BYTES = 1_000_000  # left free for the state, so that a failure can still be recorded

log = logging.getLogger(__name__)


def has_package(place: Path, model: Blob) -> bool:
    try:
        with Package(place / PACKAGE_FILE) as package:
            return package.model_sha256 == model.sha256
    except PermissionError:
        raise
    except (OSError, PackageError):
        return False


def has_model(place: Path, model: Blob) -> bool:
    try:
        return file_sha256(place / MODEL_FILE) == model.sha256
    except PermissionError:
        raise
    except OSError:
        return False


def rebuild_model(place: Path, model: Blob, source: str = PACKAGE_FILE) -> None:
    """Write `model.onnx`, or raise `PackageError` if it would not be the signed `model`."""
    with Package(place / source) as package, atomic_write(place / MODEL_FILE) as out:
        if (package.model_sha256, package.model_bytes) != (model.sha256, model.size):
            raise ChecksumError(
                "The package does not hold the model that its record names; publish it again."
            )
        rebuild(package, out)
        write_spare(place, package.manifest)


def mend(folder: ModelFolder, release: str, model: Blob) -> bool:
    """Whether the release can be served, after rebuilding its model if that was damaged."""
    place = folder.release(release)
    if not has_package(place, model):
        try:
            return read_manifest(place).model_sha256 == model.sha256 and has_model(place, model)
        except (OSError, PackageError):
            return False
    if not has_model(place, model):
        try:
            with folder.changing():
                rebuild_model(place, model)
        except PermissionError:  # an application may be allowed only to read
            return False
        log.warning("The model of %s was damaged, and has been rebuilt.", folder.name)
    return True


def verified_active(folder: ModelFolder) -> Installed:
    """Return the active release, after checking its files and rebuilding a damaged model."""
    while True:
        active = folder.state().active
        if active is None:
            raise folder.not_installed()
        if mend(folder, active.id, active.model):
            return active
        if folder.state().active == active:  # else it was cleaned up meanwhile
            raise DamagedError(
                f"The active release of {folder.name} is damaged; run `slimcast-device update`."
            )


def require_room(place: Path, release: Release, patch: Optional[Patch]) -> None:
    make_folder(place)
    needed = release.model.size + release.package.size + (patch.blob.size if patch else 0)
    needed -= sum(file.stat().st_size for file in place.iterdir() if file.is_file())
    free = shutil.disk_usage(place).free
    if needed > 0 and free < needed + SPARE_BYTES:
        raise DiskFullError(
            f"The disk is too full for release {short(release.id)}, which needs "
            f"{(needed + SPARE_BYTES) / 1e6:.1f} MB in {place.parent} where {free / 1e6:.1f} MB "
            "are free; free some space and update again."
        )


def choose_patch(folder: ModelFolder, release: Release) -> Optional[Patch]:
    """The smallest patch whose base is here, unless less than that is left of the package."""
    started = _partial(folder.release(release.id), release.package)
    left = release.package.size - (started.stat().st_size if started.exists() else 0)
    bases = {kept.id for kept in folder.state().kept}
    usable = [patch for patch in release.patches if patch.base in bases and patch.blob.size < left]
    return min(usable, key=lambda patch: patch.blob.size, default=None)


def obtain(
    folder: ModelFolder, release: Release, patch: Optional[Patch], downloader: Downloader
) -> Optional[Blob]:
    """Leave the release's package and model in its folder, verified.

    Returns the blob that they came from, or None if the package was there already.
    """
    place, source = folder.release(release.id), None
    if not has_package(place, release.model):
        if patch and _by_patch(folder, release, patch, downloader):
            source = patch.blob
        else:
            source = release.package
            downloader.fetch(source, _partial(place, source))
            _partial(place, source).replace(place / PACKAGE_FILE)
    for partial in place.glob(f"*{PARTIAL_SUFFIX}"):
        partial.unlink()
    if not has_model(place, release.model):
        rebuild_model(place, release.model)
    for parent in (place, place.parent):  # also for what a killed update named and never synced
        sync_folder(parent)
    return source


def _by_patch(folder: ModelFolder, release: Release, patch: Patch, downloader: Downloader) -> bool:
    """The package gets its name only once the model has been rebuilt from it."""
    place = folder.release(release.id)
    patched = place / f"patched{PARTIAL_SUFFIX}"
    try:
        with Package(folder.release(patch.base) / PACKAGE_FILE) as base:
            downloader.fetch(patch.blob, _partial(place, patch.blob))
            with atomic_write(patched) as out:
                apply_patch(base, _partial(place, patch.blob), out)
        rebuild_model(place, release.model, patched.name)
    except (AccessError, AlteredError, FileNotFoundError, MissingError, PackageError) as error:
        log.warning("The patch failed, so the whole package is fetched instead. %s", error)
        return False
    patched.replace(place / PACKAGE_FILE)
    return True


def _partial(place: Path, blob: Blob) -> Path:
    return place / f"{blob.sha256}{PARTIAL_SUFFIX}"
