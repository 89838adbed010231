"""Removing the blobs that no channel needs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from slimcast_client import MissingError
from slimcast_codec.releases.records import Blob
from slimcast_server.publishing.channels.channel import (
    ChannelSnapshot,
    read_channels,
    store_holding,
)
from slimcast_server.publishing.errors import PublishError
from slimcast_server.publishing.store.blobs import Blobs, open_blobs
from slimcast_server.publishing.store.inventory import blobs_of
from slimcast_server.publishing.store.leases import collecting

DEFAULT_KEEP = 5


@dataclass(frozen=True)
class Collected:
    removed: tuple[str, ...]
    freed_bytes: int
    dry_run: bool


def gc(
    store: str | Path, name: str, *, keep: int = DEFAULT_KEEP, dry_run: bool = False
) -> Collected:
    """Delete a model's old releases from the store.

    It keeps the releases that each channel offers, those that a rollback would return to, and
    `keep` earlier ones. Nothing is deleted while a publish is in progress, or if any channel cannot
    be read.
    """
    if keep < 0:
        raise PublishError("The number of earlier releases to keep cannot be negative.")
    opened = store_holding(store, name)
    with collecting(opened, name) as lease, open_blobs(opened, name) as blobs:
        needed = {blob for each in read_channels(blobs) for blob in _needs(blobs, each, keep)}
        garbage = blobs.all_but(needed)
        if not dry_run:
            for entry in garbage:
                lease.require_held()
                opened.delete(entry.key)
    return Collected(
        tuple(entry.key for entry in garbage), sum(entry.size for entry in garbage), dry_run
    )


def _needs(blobs: Blobs, channel: ChannelSnapshot, keep: int) -> Iterator[Blob]:
    if channel.salvaged:
        raise PublishError(
            f"The history of channel {channel.record.channel} is lost, so nothing is removed; "
            "restore it, or publish to the channel, which starts a new one."
        )
    history = channel.history
    earlier = [item for item in history.items if item.role in ("superseded", "withdrawn")]
    roles = (history.first("stable"), history.first("candidate"), history.first("superseded"))
    for item in (*filter(None, roles), *earlier[:keep]):
        try:
            yield from blobs_of(blobs, item.release)
        except MissingError:
            if item.role in ("stable", "candidate"):  # an earlier one may have been collected
                raise
    yield from channel.pages
