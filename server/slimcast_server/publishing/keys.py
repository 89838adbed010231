"""Making keys, and telling devices over the air which ones to trust."""

from __future__ import annotations

import logging
import os
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from slimcast_client import MissingError
from slimcast_client.stores import KEY_LIST, Version, channel_key
from slimcast_client.system import KeyFiles, local_path, read_public_keys
from slimcast_codec.files import sync_folder
from slimcast_codec.releases.documents import DocumentError, NewerDocumentError, decode
from slimcast_codec.releases.encryption import Secret
from slimcast_codec.releases.records import KeyList, short
from slimcast_codec.releases.signing import KeyListFile, SigningKey
from slimcast_server.publishing.channels.beginnings import new_store
from slimcast_server.publishing.channels.channel import (
    FORGED,
    ChannelEditor,
    ChannelSnapshot,
    Signer,
    channel_names,
    editing,
    model_names,
    open_key_list,
    read_record,
)
from slimcast_server.publishing.channels.history import ChannelHistory
from slimcast_server.publishing.errors import BusyError, PublishError, UnverifiedError
from slimcast_server.publishing.store.writable import (
    WritableStore,
    open_writable,
    read_if_there,
    replace_version,
)

MAX_KEYS = 100

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class KeyPair:
    private: Path
    public: Path
    id: str


@dataclass(frozen=True)
class SecretFile:
    secret: Path
    id: str


@dataclass(frozen=True)
class KeyChange:
    epoch: int
    keys: tuple[str, ...]
    revoked: tuple[str, ...]  # on the store's previous list, and not on this one
    signed_again: tuple[str, ...]  # as name/channel
    emptied: tuple[str, ...]


def keygen(prefix: str | Path) -> KeyPair:
    """Make a signing key: PREFIX.key, which only its owner can read, and PREFIX.pub.

    Raises `PublishError`, and writes nothing, if either file exists.
    """
    key = SigningKey.generate()
    pair = KeyPair(local_path(f"{prefix}.key"), local_path(f"{prefix}.pub"), short(key.public))
    _create((pair.private, key.private_pem(), 0o600), (pair.public, key.public_pem(), 0o644))
    return pair


def make_secret(prefix: str | Path) -> SecretFile:
    """Make a secret for encrypting releases: PREFIX.secret, which only its owner can read.

    Raises `PublishError` if the file exists.
    """
    secret, path = Secret.generate(), local_path(f"{prefix}.secret")
    _create((path, secret.text(), 0o600))
    return SecretFile(path, secret.id)


def _create(*files: tuple[Path, bytes, int]) -> None:
    """Write all of these new files, each with its mode, or none."""
    with ExitStack() as undo:
        for path, data, mode in files:
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
            except FileExistsError:
                raise PublishError(
                    f"{path} exists, and a key is never overwritten; choose another prefix."
                ) from None
            undo.callback(path.unlink)
            with os.fdopen(descriptor, "wb") as out:
                out.write(data)
                out.flush()
                os.fsync(out.fileno())
            sync_folder(path.parent)
        undo.pop_all()


def set_keys(
    store: str | Path,
    *,
    root: str | Path,
    key: str | Path,
    allow: KeyFiles = (),
    retire: KeyFiles = (),
    discard: bool = False,
) -> KeyChange:
    """Make `key` and `allow` the only keys that may sign releases, and sign every channel again.

    The whole list must be given each time, because the list in the store may have come from an
    attacker or an old backup. A channel keeps its releases if it was last signed by a listed key or
    by one in `retire`. Any other channel makes this fail before it writes anything, unless
    `discard` is set, which empties that channel.
    """
    root_key = Signer.load(root).key
    listed = Signer.load(key, allow)
    retired = read_public_keys(retire)
    if (
        root_key.public in listed.trusted
        or retired & listed.trusted
        or len(listed.trusted) > MAX_KEYS
    ):
        raise PublishError(
            f"A key list may have at most {MAX_KEYS} keys, and may include neither the root key "
            "nor a retired one; `slimcast keygen` makes a separate key."
        )
    signer = Signer(listed.key, listed.trusted | retired)
    opened = open_writable(store, create=not (retired or discard))
    names = model_names(opened)
    if (retired or discard) and not names and not _has_key_list(opened):
        raise MissingError(
            f"{opened} has no models and no key list, so no key to revoke; check the address."
        )

    with ExitStack() as stack:
        channels = [
            _Resigning(editor, channel, discard)
            for name in names
            for editor in [stack.enter_context(editing(opened, name, signer))]
            for channel in channel_names(opened, name)
        ]
        for channel in channels:
            channel.rehearse()

        version = read_if_there(opened, KEY_LIST)
        old = _genuine_list(version, root_key.public, discard)
        # The time outruns any list that devices have and a restored bucket has lost.
        new = KeyList(max(old.epoch + 1, int(time.time() * 1000)), tuple(sorted(listed.trusted)))
        data = msgspec.json.encode(KeyListFile(root_key.sign(new)))
        if not replace_version(opened, KEY_LIST, data, version):
            raise BusyError("Someone else changed the key list just now; run the command again.")

        for channel in channels:
            channel.sign()
    if not names and not version:
        log.warning("%s", new_store(opened))
    return KeyChange(
        new.epoch,
        new.keys,
        revoked=tuple(sorted(set(old.keys) - set(new.keys))),
        signed_again=tuple(channel.label for channel in channels if not channel.emptied),
        emptied=tuple(channel.label for channel in channels if channel.emptied),
    )


def _has_key_list(store: WritableStore) -> bool:
    """Whether keys.json is Slimcast's: in a mistyped folder, it may be another program's."""
    version = read_if_there(store, KEY_LIST)
    with suppress(DocumentError):
        return bool(version and decode(version.data, KeyListFile, KEY_LIST))
    return False


def _genuine_list(version: Version | None, root: str, discard: bool) -> KeyList:
    if version:
        with suppress(*FORGED):
            signed, key_list = open_key_list(version)
            if signed.key == root:
                return key_list
        if not discard:
            raise UnverifiedError(
                "The store's key list was not signed by this root key; check --root, or pass "
                "--discard to replace the list."
            )
    return KeyList(0, ())


class _Resigning:
    """One channel's part in a change of keys."""

    def __init__(self, editor: ChannelEditor, channel: str, discard: bool) -> None:
        self._editor, self._channel, self._discard = editor, channel, discard
        self.label = f"{editor.blobs.name}/{channel}"
        self.emptied = False

    def rehearse(self) -> None:
        blobs = self._editor.blobs
        if version := read_if_there(blobs.store, channel_key(blobs.name, self._channel)):
            self._build_on(self._channel, version)

    def sign(self) -> None:
        self._editor.edit(self._channel, self._change, self._build_on)

    def _change(self, history: ChannelHistory) -> ChannelHistory:
        """Leave an emptied channel its secrecy, so that no plain release or old secret slips in."""
        if self.emptied:
            with suppress(*FORGED):
                blobs = self._editor.blobs
                record = read_record(blobs.store, blobs.name, self._channel)[1]
                return ChannelHistory((), record.encrypted, record.secrets)
        return history

    def _build_on(self, channel: str, version: Version) -> ChannelSnapshot | None:
        self.emptied = False
        try:
            return self._editor.verified(channel, version)
        except FORGED as error:
            if self._discard:
                self.emptied = True
                return None
            if isinstance(error, NewerDocumentError):
                raise
            raise UnverifiedError(
                f"{self.label} was last signed by a key that is not on the new list, or has been "
                "altered; pass --retire OLD.pub if that key was never stolen, or --discard to "
                "empty the channel."
            ) from error
