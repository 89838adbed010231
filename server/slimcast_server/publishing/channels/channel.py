"""Reading a channel, and changing it by compare-and-swap."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec

from slimcast_client import AlteredError, MissingError
from slimcast_client.stores import KEY_LIST, MODELS, Version, channel_key, channels_prefix
from slimcast_client.system import KeyFiles, read_pem, read_public_keys
from slimcast_codec.releases.documents import DocumentError, decode
from slimcast_codec.releases.records import (
    MAX_SEQUENCE,
    NAME,
    Blob,
    KeyList,
    Record,
    Release,
    Rollout,
    short,
)
from slimcast_codec.releases.signing import (
    ChannelFile,
    KeyListFile,
    SignatureError,
    Signed,
    SigningKey,
)
from slimcast_codec.releases.trust import TrustError, open_record
from slimcast_server.publishing.channels.history import ChannelHistory
from slimcast_server.publishing.channels.history_pages import read_history, write_history
from slimcast_server.publishing.errors import BusyError, PublishError, UnverifiedError
from slimcast_server.publishing.store.blobs import Blobs, open_blobs
from slimcast_server.publishing.store.leases import Lease, publishing
from slimcast_server.publishing.store.writable import (
    WritableStore,
    open_writable,
    read_if_there,
    replace_version,
)

MAX_RACES = 50
# What reading a channel raises if its file is not as a trusted publisher left it.
FORGED = (AlteredError, DocumentError, MissingError, PublishError, SignatureError, TrustError)


@dataclass(frozen=True)
class Published:
    """The state of a channel after a command has changed it."""

    name: str
    channel: str
    sequence: int
    changed: bool
    stable: Release | None
    candidate: Rollout | None
    canaries: int = 0  # how many devices are in every rollout


@dataclass(frozen=True)
class Signer:
    """A publisher's key, and the keys whose records it will build on: its own among them."""

    key: SigningKey
    trusted: frozenset[str]

    @classmethod
    def load(cls, key: str | Path, trust: KeyFiles = ()) -> Signer:
        secret = SigningKey.from_pem(read_pem(key), str(key))
        return cls(secret, read_public_keys(trust) | {secret.public})


@dataclass(frozen=True)
class ChannelSnapshot:
    """A channel whose record matches its signature. Whether `signer` is trusted is still open."""

    signer: str
    record: Record
    history: ChannelHistory
    pages: tuple[Blob, ...]  # the blobs that hold the history

    @classmethod
    def parse(cls, blobs: Blobs, channel: str, version: Version) -> ChannelSnapshot:
        signed = _signed_record(version, blobs.name, channel)
        record = open_record(signed, blobs.name, channel)
        return cls(signed.key, record, *read_history(blobs, record))

    @property
    def salvaged(self) -> bool:
        """Whether some or all of the history was lost."""
        return self.record.history is not None and not self.pages

    def says(self, history: ChannelHistory, withdrawn: tuple[str, ...], epoch: int) -> bool:
        """Whether the channel already is as a change would leave it."""
        now = (self.history, self.record.withdrawn, self.record.epoch)
        return not self.salvaged and now == (history, withdrawn, epoch)

    def require_signed_by(self, trusted: frozenset[str]) -> ChannelSnapshot:
        if self.signer not in trusted:
            raise UnverifiedError(
                f"{self.record.name}/{self.record.channel} was last signed by key "
                f"{short(self.signer)}, which is not yours; if it is a colleague's, give its .pub "
                "file with --trust, and if it is a stranger's, use `slimcast keys --discard`."
            )
        return self


def channel_names(store: WritableStore, name: str) -> list[str]:
    prefix = channels_prefix(name)
    files = (entry.key.removeprefix(prefix) for entry in store.entries(prefix))
    return sorted(
        file.removesuffix(".json")
        for file in files
        if file.endswith(".json") and NAME.fullmatch(file.removesuffix(".json"))
    )


def model_names(store: WritableStore) -> list[str]:
    keys = (entry.key for entry in store.entries(MODELS) if entry.key.count("/") > 1)
    return sorted(filter(NAME.fullmatch, {key.split("/")[1] for key in keys}))


def store_holding(address: str | Path, name: str) -> WritableStore:
    """Open a store that has the model, so that a mistyped name writes nothing, not even a lease."""
    store = open_writable(address)
    if not channel_names(store, name):
        raise MissingError(f"{store} has no model {name}; check the address and the name.")
    return store


def read_channel(blobs: Blobs, channel: str) -> ChannelSnapshot:
    return ChannelSnapshot.parse(blobs, channel, read_record(blobs.store, blobs.name, channel)[0])


def read_record(store: WritableStore, name: str, channel: str) -> tuple[Version, Record]:
    """Read a channel's file and its record, which matches its signature, without the history."""
    version = read_if_there(store, channel_key(name, channel))
    if version is None:
        raise MissingError(f"{store} has no channel {channel} of {name}; see `slimcast releases`.")
    return version, open_record(_signed_record(version, name, channel), name, channel)


def _signed_record(version: Version, name: str, channel: str) -> Signed:
    return decode(version.data, ChannelFile, f"The record of {name}/{channel}").record


def read_channels(blobs: Blobs) -> list[ChannelSnapshot]:
    return [read_channel(blobs, channel) for channel in channel_names(blobs.store, blobs.name)]


def open_key_list(version: Version) -> tuple[Signed, KeyList]:
    signed = decode(version.data, KeyListFile, "The store's key list").key_list
    return signed, signed.open(KeyList, "The store's key list")


@dataclass(frozen=True)
class ChannelEditor:
    """The right to change one model's channels."""

    blobs: Blobs
    signer: Signer
    lease: Lease

    def verified(self, channel: str, version: Version) -> ChannelSnapshot:
        return ChannelSnapshot.parse(self.blobs, channel, version).require_signed_by(
            self.signer.trusted
        )

    def edit(
        self,
        channel: str,
        change: Callable[[ChannelHistory], ChannelHistory],
        build_on: Callable[[str, Version], ChannelSnapshot | None] | None = None,
    ) -> Published:
        """Apply `change` to the verified channel, again from the start if another write wins.

        The record is written last, so until then the channel is as it was.
        """
        store, name = self.blobs.store, self.blobs.name
        for race in range(MAX_RACES):
            version = read_if_there(store, channel_key(name, channel))
            old = (build_on or self.verified)(channel, version) if version else None
            signed_list, epoch = self._key_list()  # read second, so that it is never the older
            history = change(old.history if old else ChannelHistory())
            withdrawn = history.withdrawn(old.record.withdrawn if old else ())
            if old and old.says(history, withdrawn, epoch):
                return _published(old.record, changed=False)
            if old and old.record.sequence == MAX_SEQUENCE:
                raise PublishError(
                    f"{name}/{channel} is at the highest possible sequence, which suggests a "
                    "stolen key; replace the key with `slimcast keys --discard`."
                )
            record = Record(
                name=name,
                channel=channel,
                epoch=epoch,
                sequence=old.record.sequence + 1 if old else 1,
                stable=history.stable,
                candidate=history.rollout,
                history=write_history(self.blobs, history, old.pages if old else ()),
                withdrawn=withdrawn,
                first_epoch=old.record.first_epoch if old else epoch,
                encrypted=history.encrypted,
                secrets=history.secrets,
                canaries=history.canaries,
            )
            data = msgspec.json.encode(ChannelFile(self.signer.key.sign(record), signed_list))
            self.lease.require_held()
            if replace_version(store, channel_key(name, channel), data, version):
                return _published(record, changed=True)
            time.sleep(random.uniform(0, min(0.05 * 2**race, 2)))
        raise BusyError(f"Other publishers kept changing {name}/{channel}; run the command again.")

    def _key_list(self) -> tuple[Signed | None, int]:
        version = read_if_there(self.blobs.store, KEY_LIST)
        if version is None:
            return None, 0
        signed, key_list = open_key_list(version)
        if self.signer.key.public not in key_list.keys:
            raise UnverifiedError(
                f"Key {short(self.signer.key.public)} is not on the store's key list, so devices "
                "would refuse what it signs; use a listed key, or add it with `slimcast keys`."
            )
        return signed, key_list.epoch


@contextmanager
def editing(store: WritableStore, name: str, signer: Signer) -> Iterator[ChannelEditor]:
    with publishing(store, name) as lease, open_blobs(store, name) as blobs:
        yield ChannelEditor(blobs, signer, lease)


def _published(record: Record, *, changed: bool) -> Published:
    offers = record.stable, record.candidate, len(record.canaries)
    return Published(record.name, record.channel, record.sequence, changed, *offers)
