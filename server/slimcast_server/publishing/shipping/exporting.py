"""Copying what one channel offers into a folder, such as a USB stick."""

from __future__ import annotations

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

from slimcast_client import AlteredError, MissingError
from slimcast_client.stores import blobs_prefix, channel_key, model_prefix, scheme_of
from slimcast_client.system import locked
from slimcast_codec.releases.documents import DocumentError
from slimcast_codec.releases.records import DEFAULT_CHANNEL, Blob, Record, Release
from slimcast_codec.releases.signing import SignatureError
from slimcast_server.publishing.channels.channel import channel_names, read_record, store_holding
from slimcast_server.publishing.errors import PublishError
from slimcast_server.publishing.shipping.garbage import is_ours
from slimcast_server.publishing.store.blobs import Blobs, open_blobs
from slimcast_server.publishing.store.inventory import inventory_of
from slimcast_server.publishing.store.writable import WritableFolder

_DAMAGE = (AlteredError, DocumentError, MissingError, SignatureError)  # as on a stick pulled early

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Exported:
    folder: Path
    name: str
    channel: str
    sequence: int
    releases: tuple[Release, ...]  # during a rollout, the candidate and the stable one
    bytes: int


def export(
    store: str | Path, name: str, output: str | Path, *, channel: str = DEFAULT_CHANNEL
) -> Exported:
    """Make `output` a store from which devices can update to what the channel offers now.

    The record is copied as it was signed, and last, so no key or secret is needed, and an
    interrupted export leaves the one before. One folder can hold several models and channels.
    """
    source = store_holding(store, name)
    version, record = read_record(source, name, channel)
    if not record.offered:
        raise MissingError(f"Channel {channel} of {name} has no release at present; publish one.")
    if scheme_of(output) != "folder":
        raise PublishError("An export goes to a folder; give a folder's path.")
    target = WritableFolder(output)
    if isinstance(source, WritableFolder) and target.root.resolve() == source.root.resolve():
        raise PublishError(f"{target} is the store itself; export to another folder.")
    with open_blobs(source, name) as blobs:
        needed = _needs(blobs, record) - _lost_patches(blobs, record)
        if target.make_root():
            log.warning("The folder %s was not there, and has been made.", target)
        with locked(target.root / ".lock"):
            try:
                others = _other_exports(target, name, channel)
            except _DAMAGE as error:
                raise PublishError(
                    f"What {target} already holds of {name} is damaged; if it is only an export, "
                    f"remove {target.root / model_prefix(name)} and export again."
                ) from error
            _require_room(target, name, needed)
            for blob in needed:
                target.upload(blobs_prefix(name) + blob.sha256, blobs.get(blob))
            target.write(channel_key(name, channel), version.data)
            _remove_all_but(target, name, needed | others)
    size = sum(blob.size for blob in needed)
    return Exported(target.root, name, channel, record.sequence, record.offered, size)


def _needs(blobs: Blobs, record: Record) -> set[Blob]:
    needed = {release.shipment.inventory for release in record.offered if release.shipment}
    return needed.union(*(inventory_of(blobs, release).blobs for release in record.offered))


def _lost_patches(blobs: Blobs, record: Record) -> set[Blob]:
    """Return the patches that `gc` took before a rollback. Devices fetch the whole instead."""
    prefix = blobs_prefix(blobs.name)
    stored = {entry.key for entry in blobs.store.entries(prefix)}
    patches = (blob for each in record.offered for blob in inventory_of(blobs, each).patches)
    return {patch for patch in patches if prefix + patch.sha256 not in stored}


def _other_exports(target: WritableFolder, name: str, channel: str) -> set[Blob]:
    """Return what the folder's other channels need. A store that is published to is refused."""
    needed: set[Blob] = set()
    with open_blobs(target, name) as blobs:
        for each in channel_names(target, name):
            record = read_record(target, name, each)[1]
            if record.history and _path(target, name, record.history).exists():
                raise PublishError(
                    f"{target} is a store that {name} is published to, and would lose its history; "
                    "export to another folder."
                )
            if each != channel:
                needed |= _needs(blobs, record)
    return needed


def _require_room(target: WritableFolder, name: str, needed: set[Blob]) -> None:
    size = sum(blob.size for blob in needed if not _path(target, name, blob).exists())
    if size > (free := shutil.disk_usage(target.root).free):
        raise PublishError(
            f"The export needs {size / 1e6:.1f} MB in {target}, where {free / 1e6:.1f} MB are "
            "free; free some space."
        )


def _remove_all_but(target: WritableFolder, name: str, needed: set[Blob]) -> None:
    """Remove earlier exports' blobs, which may be plain where the new ones are encrypted."""
    prefix, kept = blobs_prefix(name), {blob.sha256 for blob in needed}
    for entry in list(target.entries(prefix)):
        if is_ours(file := entry.key.removeprefix(prefix)) and file not in kept:
            target.delete(entry.key)


def _path(target: WritableFolder, name: str, blob: Blob) -> Path:
    return target.root / blobs_prefix(name) / blob.sha256
