"""A channel's canaries: the named devices that are in every one of its rollouts."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from slimcast_client.stores import REPORTS
from slimcast_client.system import KeyFiles
from slimcast_codec.releases.records import (
    DEFAULT_CHANNEL,
    MAX_CANARIES,
    NAME,
    canary_tag,
    check_name,
)
from slimcast_server.publishing.channels.channel import (
    Signer,
    editing,
    read_record,
    store_holding,
)
from slimcast_server.publishing.errors import PublishError


@dataclass(frozen=True)
class Canaries:
    name: str
    channel: str
    devices: tuple[str, ...]  # those that have reported on the model
    unheard: int  # the others, of which the store has only hashes


def canaries(store: str | Path, name: str, *, channel: str = DEFAULT_CHANNEL) -> Canaries:
    """List a channel's canaries, by matching its hashes with the devices that have reported."""
    opened = store_holding(store, name)
    tags = set(read_record(opened, name, channel)[1].canaries)
    keys = (entry.key for entry in opened.entries(REPORTS) if entry.key.endswith(f"/{name}.json"))
    heard = filter(NAME.fullmatch, {key.split("/")[1] for key in keys})
    devices = sorted(device for device in heard if canary_tag(name, device) in tags)
    return Canaries(name, channel, tuple(devices), len(tags) - len(devices))


def set_canaries(
    store: str | Path,
    name: str,
    devices: str | Iterable[str],
    *,
    key: str | Path,
    channel: str = DEFAULT_CHANNEL,
    trust: KeyFiles = (),
) -> Canaries:
    """Replace a channel's list of canaries with these device ids. An empty list clears it."""
    ids = devices.replace(",", " ").split() if isinstance(devices, str) else devices
    tags = tuple(sorted({canary_tag(name, check_name(each, "device id")) for each in ids}))
    if len(tags) > MAX_CANARIES:
        raise PublishError(
            f"A channel has up to {MAX_CANARIES} canaries, and this list has {len(tags)}; give a "
            "larger group a channel of its own."
        )
    with editing(store_holding(store, name), name, Signer.load(key, trust)) as editor:
        read_record(editor.blobs.store, name, channel)  # so that a mistyped channel is not begun
        editor.edit(channel, lambda history: replace(history, canaries=tags))
    return canaries(store, name, channel=channel)
