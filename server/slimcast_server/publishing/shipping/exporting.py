"""Copying what one channel offers into a folder, such as a USB stick."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from slimcast_client import AlteredError, MissingError
from slimcast_client.stores import channel_key, model_prefix, scheme_of
from slimcast_client.system import locked
from slimcast_codec.releases.documents import DocumentError
from slimcast_codec.releases.records import DEFAULT_CHANNEL, Blob, Record, Release
from slimcast_codec.releases.signing import SignatureError
from slimcast_server.publishing.channels.channel import channel_names, read_record, store_holding
from slimcast_server.publishing.errors import PublishError
from slimcast_server.publishing.store.blobs import Blobs, open_blobs
from slimcast_server.publishing.store.inventory import blobs_of, inventory_of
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
    """Copy what a channel offers into the folder `output`, from which devices can then update.

    The signed record is copied unchanged, so no key or secret is needed. It is written last, so an
    interrupted export leaves the previous one usable. One folder can hold several models and
    channels.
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
    with open_blobs(source, name) as blobs, open_blobs(target, name) as copies:
        needed = _needs(blobs, record) - _lost_patches(blobs, record)
        if target.make_root():
            log.warning("The folder %s was not there, and has been made.", target)
        with locked(target.root / ".lock"):
            try:
                others = _other_exports(copies, channel)
            except _DAMAGE as error:
                raise PublishError(
                    f"What {target} already holds of {name} is damaged; if it is only an export, "
                    f"remove {target.root / model_prefix(name)} and export again."
                ) from error
            _require_room(target, needed, copies.stored())
            for blob in needed:
                target.upload(blobs.key(blob), blobs.get(blob))
            target.write(channel_key(name, channel), version.data)
            # Earlier exports' blobs may be plain where the new ones are encrypted.
            for entry in copies.all_but(needed | others):
                target.delete(entry.key)
    size = sum(blob.size for blob in needed)
    return Exported(target.root, name, channel, record.sequence, record.offered, size)


def _needs(blobs: Blobs, record: Record) -> set[Blob]:
    return {blob for release in record.offered for blob in blobs_of(blobs, release)}


def _lost_patches(blobs: Blobs, record: Record) -> set[Blob]:
    """Return the patches that `gc` took before a rollback. Devices fetch the whole instead."""
    patches = (blob for each in record.offered for blob in inventory_of(blobs, each).patches)
    stored = blobs.stored()
    return {patch for patch in patches if patch.sha256 not in stored}


def _other_exports(copies: Blobs, channel: str) -> set[Blob]:
    """Return what the folder's other channels need. A store that is published to is refused."""
    target, name, needed = copies.store, copies.name, set[Blob]()
    for each in channel_names(target, name):
        record = read_record(target, name, each)[1]
        if record.history and record.history.sha256 in copies.stored():
            raise PublishError(
                f"{target} is a store that {name} is published to, and would lose its history; "
                "export to another folder."
            )
        if each != channel:
            needed |= _needs(copies, record)
    return needed


def _require_room(target: WritableFolder, needed: set[Blob], there: Collection[str]) -> None:
    size = sum(blob.size for blob in needed if blob.sha256 not in there)
    if size > (free := shutil.disk_usage(target.root).free):
        raise PublishError(
            f"The export needs {size / 1e6:.1f} MB in {target}, where {free / 1e6:.1f} MB are "
            "free; free some space."
        )
