"""Moving a channel: publish, promote, widen a rollout, roll back.

Each takes `key`, the private key's file, and `trust`, the `.pub` files of any colleagues whose
records it may build on. If one raises or is killed, the channel is as it was.
"""

from __future__ import annotations

import shutil
from pathlib import Path

from msgspec.structs import replace

from slimcast_client.keyfiles import KeyFiles
from slimcast_client.paths import local_path
from slimcast_client.stores.layout import channel_key
from slimcast_codec.package import Package
from slimcast_codec.records import DEFAULT_CHANNEL, Blob, Release, short
from slimcast_server.publishing import succession
from slimcast_server.publishing.channel import (
    Editor,
    Published,
    Signer,
    editing,
    read_channel,
    store_holding,
)
from slimcast_server.publishing.errors import PublishError
from slimcast_server.publishing.history import History
from slimcast_server.publishing.stores import open_writable


def publish(
    package: str | Path,
    store: str | Path,
    name: str,
    *,
    key: str | Path,
    channel: str = DEFAULT_CHANNEL,
    rollout: float = 100,
    trust: KeyFiles = (),
    allow_interface_change: bool = False,
) -> Published:
    """Give a package to `rollout` percent of a channel's devices, with patches where they pay."""
    package, signer = local_path(package), Signer.load(key, trust)
    channel_key(name, channel)  # bad names are refused before anything is made
    _require_percent(rollout)
    with Package(package), editing(open_writable(store, create=True), name, signer) as editor:
        shutil.copyfile(package, editor.blobs.draft)  # a copy cannot change once it is checked
        with Package(editor.blobs.draft) as copy:
            succession.require_rebuilds(copy)
        model = Blob(copy.model_sha256, copy.model_bytes)
        release = Release(editor.blobs.seal(), copy.version, model)
        return _offer(editor, channel, release, rollout, allow_interface_change)


def promote(
    store: str | Path,
    name: str,
    *,
    key: str | Path,
    source: str,
    channel: str = DEFAULT_CHANNEL,
    rollout: float = 100,
    trust: KeyFiles = (),
    allow_interface_change: bool = False,
) -> Published:
    """Publish the release of channel `source` to `channel`."""
    _require_percent(rollout)
    with editing(store_holding(store, name), name, Signer.load(key, trust)) as editor:
        origin = read_channel(editor.blobs, source).require_signed_by(editor.signer.trusted).record
        if origin.stable is None or origin.candidate:
            raise PublishError(
                f"{name}/{source} has no single release to promote; publish one, or finish or "
                "withdraw its rollout."
            )
        editor.blobs.get(origin.stable.package)
        return _offer(editor, channel, origin.stable, rollout, allow_interface_change)


def rollout(
    store: str | Path,
    name: str,
    percent: float,
    *,
    key: str | Path,
    channel: str = DEFAULT_CHANNEL,
    trust: KeyFiles = (),
) -> Published:
    """Widen or narrow the channel's rollout. 100 completes it, and 0 withdraws it."""
    if percent != 0:
        _require_percent(percent)
    with editing(store_holding(store, name), name, Signer.load(key, trust)) as editor:
        meant = read_channel(editor.blobs, channel).record.candidate

        def change(history: History) -> History:
            item = history.first("candidate")
            if not item or not meant or item.release.id != meant.release.id:
                raise PublishError(
                    f"{name}/{channel} has no rollout to change; `slimcast releases` shows it, "
                    "and `publish --rollout` starts one."
                )
            return history.offering(item.release, percent) if percent else history.withdrawing(item)

        return editor.edit(channel, change)


def rollback(
    store: str | Path,
    name: str,
    *,
    key: str | Path,
    channel: str = DEFAULT_CHANNEL,
    trust: KeyFiles = (),
) -> Published:
    """Withdraw the rollout, or if there is none, the stable release in favour of the one before."""
    with editing(store_holding(store, name), name, Signer.load(key, trust)) as editor:
        # What is to go is settled once, so that a lost race never rolls back a second step.
        record = read_channel(editor.blobs, channel).record
        meant = record.candidate.release if record.candidate else record.stable

        def change(history: History) -> History:
            leaving = history.find(meant.id) if meant else None
            if leaving is None or leaving.role == "stable":
                earlier = history.first("superseded")
                if leaving is None or earlier is None:
                    raise PublishError(
                        f"{name}/{channel} has no earlier release to go back to; publish one."
                    )
                editor.blobs.get(earlier.release.package)  # it must still be there, and whole
            return history.withdrawing(leaving)

        return editor.edit(channel, change)


def _offer(
    editor: Editor, channel: str, release: Release, percent: float, allow_interface_change: bool
) -> Published:
    patcher = succession.Patcher(editor.blobs, release)

    def change(history: History) -> History:
        stable = history.stable
        if percent < 100 and (stable is None or stable.id == release.id):
            raise PublishError(
                f"A rollout of {short(release.id)} needs another release on channel {channel} "
                "for the other devices to get; publish without --rollout."
            )
        widening = history.rollout is not None and history.rollout.release.id == release.id
        if stable and not widening and not allow_interface_change:
            succession.require_same_interface(editor.blobs, stable, release)
        editor.blobs.put(release.package)
        return history.offering(replace(release, patches=patcher.patches(history)), percent)

    return editor.edit(channel, change)


def _require_percent(percent: float) -> None:
    if not 0 < percent <= 100:
        raise PublishError(f"A rollout of {percent:g}% is not possible; give above 0, up to 100.")
