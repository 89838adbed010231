"""Reading a release back: where a channel stands, and the very file that was published."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from slimcast_client import MissingError
from slimcast_client.stores import channel_key, open_store, scheme_of
from slimcast_client.system import (
    KeyFiles,
    check_destination,
    local_path,
    opening,
    read_public_keys,
    read_secrets,
)
from slimcast_codec.errors import ChecksumError
from slimcast_codec.files import atomic_write, has_contents
from slimcast_codec.packages.bundle import write_bundle
from slimcast_codec.packages.container import MAGIC
from slimcast_codec.releases.records import DEFAULT_CHANNEL, SOLE, Release, Rollout, reach, short
from slimcast_server.publishing.channels.beginnings import beginning
from slimcast_server.publishing.channels.channel import (
    ChannelSnapshot,
    Signer,
    channel_names,
    read_channel,
    store_holding,
)
from slimcast_server.publishing.channels.history import Item
from slimcast_server.publishing.channels.labels import checked_label
from slimcast_server.publishing.errors import LabelError, PublishError, UnverifiedError
from slimcast_server.publishing.shipping.library import Library
from slimcast_server.publishing.store.blobs import Blobs, open_blobs
from slimcast_server.publishing.store.inventory import require_stored
from slimcast_server.publishing.store.writable import LINK, WritableStore, open_writable

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pulled:
    path: Path
    name: str
    channel: str
    release: str
    label: str | None
    bytes: int


@dataclass(frozen=True)
class Standing:
    """What a channel offers, and what one label names."""

    stable: Release | None
    candidate: Rollout | None
    labelled: dict[str, Item]  # by each channel that has had the label
    canaries: int = 0


def pull(
    store: str | Path,
    name: str,
    output: str | Path,
    *,
    trust: KeyFiles = (),
    key: str | Path | None = None,
    channel: str | None = None,
    label: str | None = None,
    secrets: KeyFiles = (),
    force: bool = False,
) -> Pulled:
    """Download a channel's stable release, or the one with that `label` or id, to `output`.

    The file is exactly the one that was published. The channel must be signed by one of the public
    keys in `trust`, or by your own private `key`. If there is a `label` but no `channel`, every
    channel is searched. Nothing is written to the store.
    """
    output, label, keyring = local_path(output), checked_label(label), read_secrets(secrets)
    trusted, kinds = _trusted(key, trust), (MAGIC["package"], MAGIC["bundle"])
    check_destination(output, lambda path: opening(path).startswith(kinds), force)
    with _reading(store, name) as blobs:
        if label:
            channel, release = _find(Library(blobs, keyring), label, channel, trusted)
        else:
            channel = channel or DEFAULT_CHANNEL
            release = _stable(_verified(read_channel(blobs, channel), trusted))
        _write(Library(blobs, keyring), release, output)
    return Pulled(output, name, channel, release.id, release.label, release.package.size)


def standing(
    store: str | Path,
    name: str,
    label: str,
    *,
    channel: str = DEFAULT_CHANNEL,
    trust: KeyFiles = (),
    key: str | Path | None = None,
) -> Standing:
    """Return what a channel offers and what a label names, without writing anything.

    It is not an error if the store, the model or the channel does not exist yet.
    """
    label, trusted = checked_label(label) or label, _trusted(key, trust)
    channel_key(name, channel)
    opened = open_writable(store)
    if scheme_of(store) == "folder" and not (folder := local_path(store)).exists():
        if not folder.absolute().parent.is_dir():
            raise PublishError(f"{folder.parent} is not a folder; check that it is mounted.")
        return Standing(None, None, {})
    beginning(opened, name, channel)  # which refuses a slip in the letters' case
    with open_blobs(opened, name) as blobs:
        snapshots = {each: read_channel(blobs, each) for each in channel_names(opened, name)}
    labelled = {
        each: item
        for each, snapshot in snapshots.items()
        for item in snapshot.history.items
        if label in item.labels and _verified(snapshot, trusted)
    }
    if channel not in snapshots:
        return Standing(None, None, labelled)
    record = _verified(snapshots[channel], trusted).record
    return Standing(record.stable, record.candidate, labelled, len(record.canaries))


def _trusted(key: str | Path | None, trust: KeyFiles) -> frozenset[str]:
    if trusted := Signer.load(key, trust).trusted if key else read_public_keys(trust):
        return trusted
    raise UnverifiedError("No key is trusted; give the publisher's .pub file with --trust.")


def _verified(snapshot: ChannelSnapshot, trusted: frozenset[str]) -> ChannelSnapshot:
    if snapshot.signer not in trusted:
        raise UnverifiedError(
            f"{snapshot.record.name}/{snapshot.record.channel} is signed by key "
            f"{short(snapshot.signer)}, which is not trusted; if it is a colleague's, give its "
            ".pub file with --trust."
        )
    return snapshot


def _is_web(store: object) -> bool:
    return scheme_of(str(store)).startswith("http")


@contextmanager
def _reading(address: str | Path, name: str) -> Iterator[Blobs]:
    """A web server serves too, since nothing is written, and `_find` lists no more than it can."""
    web = _is_web(address)
    store = cast(WritableStore, open_store(address, LINK)) if web else store_holding(address, name)
    with open_blobs(store, name) as blobs:
        yield blobs


def _stable(snapshot: ChannelSnapshot) -> Release:
    record = snapshot.record
    if not record.stable:
        raise MissingError(f"{record.name}/{record.channel} has no release at present.")
    if rollout := record.candidate:
        log.info(
            "Release %s is being rolled out, and is at %s; --label gets that one.",
            *(rollout.release.title, reach(rollout.percent)),
        )
    return record.stable


def _find(
    library: Library, label: str, channel: str | None, trusted: frozenset[str]
) -> tuple[str, Release]:
    """Of the channels' copies, take one that can be opened, and best one that is on offer."""
    blobs, found = library.blobs, []
    web, only = _is_web(blobs.store), [channel or DEFAULT_CHANNEL]
    for each in only if channel or web else channel_names(blobs.store, blobs.name):
        snapshot = read_channel(blobs, each)
        if item := snapshot.history.called(label):
            merit = library.can_open(item.release), item.role in ("stable", "candidate")
            found.append(((snapshot.signer in trusted, *merit), snapshot, item))
    if not found:
        raise LabelError(f"{blobs.name} has no release {label} there; see `slimcast releases`.")
    _, snapshot, item = max(found, key=lambda each: each[0])
    channel = _verified(snapshot, trusted).record.channel
    if not web:
        require_stored(blobs, item.release)
    if item.role == "withdrawn":
        log.warning("Release %s was withdrawn from %s.", item.release.title, channel)
    return channel, item.release


def _write(library: Library, release: Release, output: Path) -> None:
    """A bundle is stored member by member, so it is joined again and held to its signed hash."""
    members = [(each.member, library.content(release, each)) for each in library.parcels(release)]
    with atomic_write(output) as out:
        if members[0][0].name != SOLE or members[0][0].target:
            write_bundle(out, members)
        else:
            with members[0][1].open("rb") as package:
                shutil.copyfileobj(package, out)
        out.flush()
        if not has_contents(Path(out.name), release.id, release.package.size):
            raise ChecksumError(
                f"What the store holds of release {release.title} is not the file that was "
                "signed; publish it again."
            )
