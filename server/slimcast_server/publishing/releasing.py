"""Moving a channel: publish, promote, widen a rollout, roll back.

Each takes `key`, the private key's file, and `trust`, the `.pub` files of any colleagues whose
records it may build on. If one raises or is killed, the channel is as it was.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from slimcast_client.keyfiles import KeyFiles, read_secrets
from slimcast_client.paths import local_path
from slimcast_client.stores.layout import channel_key
from slimcast_codec.bundle import Bundle, starts_as_bundle
from slimcast_codec.errors import SlimcastError
from slimcast_codec.package import Package
from slimcast_codec.parcels import secret_for
from slimcast_codec.records import DEFAULT_CHANNEL, Release
from slimcast_server.publishing import labels
from slimcast_server.publishing.channel import (
    Editor,
    Published,
    Signer,
    channel_names,
    editing,
    read_channel,
    read_record,
    store_holding,
)
from slimcast_server.publishing.errors import LabelError, PlainError, PublishError
from slimcast_server.publishing.history import History, Item
from slimcast_server.publishing.interfaces import Interface, interface_of, require_compatible
from slimcast_server.publishing.inventory import require_stored
from slimcast_server.publishing.library import Library
from slimcast_server.publishing.shipping import Shipper
from slimcast_server.publishing.stores import open_writable


@dataclass(frozen=True)
class _Terms:
    """Where a release is to go, and what its publisher has agreed to."""

    channel: str
    percent: float
    allow_interface_change: bool
    allow_plain: bool

    def __post_init__(self) -> None:
        _require_percent(self.percent)


@dataclass(frozen=True)
class _Goods:
    """A release on its way to a channel. `ship` uploads what it needs there, and returns it."""

    release: Release
    encrypted: bool
    interface: Callable[[], Interface]
    ship: Callable[[History], Release]

    @classmethod
    def of(cls, shipper: Shipper, label: str | None, note: str | None) -> _Goods:
        release = replace(shipper.outline, label=label, note=note)
        return cls(release, shipper.encrypts, lambda: shipper.interface, shipper.ship)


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
    label: str | None = None,
    note: str | None = None,
    encrypt: str | Path | None = None,
    secrets: KeyFiles = (),
    allow_plain: bool = False,
) -> Published:
    """Give a package or a bundle to `rollout` percent of a channel's devices, with patches.

    `encrypt` is the `.secret` file to encrypt it with. `secrets` open earlier releases that have
    another one, to patch from them.
    """
    package, signer = local_path(package), Signer.load(key, trust)
    channel_key(name, channel)  # bad input is refused before anything is made
    terms = _Terms(channel, rollout, allow_interface_change, allow_plain)
    label, note = labels.checked_label(label), labels.checked_note(note)
    (secret,) = (None,) if encrypt is None else read_secrets(encrypt)
    keyring = (*filter(None, [secret]), *read_secrets(secrets))
    if keyring and not secret and not allow_plain:
        raise PlainError(
            "--secret only opens earlier releases, so this one would be plain; give the file with "
            "--encrypt, or pass --allow-plain to let anyone with the store read it."
        )
    checked = Bundle(package) if starts_as_bundle(package) else Package(package)
    with checked, editing(open_writable(store, create=True), name, signer) as editor:
        library = Library(editor.blobs, keyring)
        shipper = Shipper(library, *library.take_in(package), secret, signer.key.own_secret())
        if not secret and not allow_plain:
            _refuse_beside_encrypted(editor, channel, shipper.outline)
        return _offer(editor, library, _Goods.of(shipper, label, note), terms)


def promote(
    store: str | Path,
    name: str,
    *,
    key: str | Path,
    source: str | None = None,
    label: str | None = None,
    channel: str = DEFAULT_CHANNEL,
    rollout: float = 100,
    trust: KeyFiles = (),
    allow_interface_change: bool = False,
    secrets: KeyFiles = (),
    allow_plain: bool = False,
) -> Published:
    """Publish the release of channel `source`, or the one with that `label`, to `channel`.

    An encrypted release stays so. With its secret among `secrets` it gets patches from the new
    channel's releases, and without, it keeps the patches that it has.
    """
    terms = _Terms(channel, rollout, allow_interface_change, allow_plain)
    label, keyring = labels.checked_label(label), read_secrets(secrets)
    with editing(store_holding(store, name), name, Signer.load(key, trust)) as editor:
        library, own = Library(editor.blobs, keyring), editor.signer.key.own_secret()
        release = _labelled(editor, label, source) if label else _current(editor, source)
        if library.can_open(release):
            members, secret = library.take_from_store(release), secret_for(release, keyring)
            shipper = Shipper(library, release.package, members, secret, own)
            goods = _Goods.of(shipper, release.label, release.note)
        else:
            require_stored(editor.blobs, release)
            goods = _Goods(
                release, True, lambda: interface_of(library, release, own), lambda _: release
            )
        return _offer(editor, library, goods, terms)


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
        meant = read_record(editor.blobs.store, name, channel)[1].candidate

        def change(history: History) -> History:
            item = history.first("candidate")
            if not item or not meant or item.release.id != meant.release.id:
                raise PublishError(
                    f"{name}/{channel} has no rollout to change; `slimcast releases` shows it, "
                    "and `publish --rollout` starts one."
                )
            return history.moving(item, percent)

        return editor.edit(channel, change)


def rollback(
    store: str | Path,
    name: str,
    *,
    key: str | Path,
    channel: str = DEFAULT_CHANNEL,
    trust: KeyFiles = (),
    to: str | None = None,
    allow_plain: bool = False,
) -> Published:
    """Withdraw the rollout, or if there is none, the stable release in favour of the one before.

    `to` is the label or the id of a release to go back to, which withdraws all that came after it.
    """
    to = labels.checked_label(to)
    with editing(store_holding(store, name), name, Signer.load(key, trust)) as editor:
        # What is to go is settled once, so that a lost race never rolls back a second step.
        offered = read_record(editor.blobs.store, name, channel)[1].offered

        def require_servable(history: History, earlier: Item) -> None:
            if history.encrypted and not earlier.release.secret and not allow_plain:
                raise _plain_error(name, channel, earlier.release, "go back to another")
            require_stored(editor.blobs, earlier.release)

        def one_step(history: History) -> History:
            leaving = history.find(offered[0].id) if offered else None
            if leaving is None or leaving.role == "stable":
                earlier = history.first("superseded")
                if leaving is None or earlier is None:
                    raise PublishError(
                        f"{name}/{channel} has no earlier release to go back to; publish one."
                    )
                require_servable(history, earlier)
            return history.withdrawing(leaving)

        def to_the_label(history: History) -> History:
            target = history.called(to or "")
            if target is None:
                raise LabelError(
                    f"{name}/{channel} has had no release {to}; see `slimcast releases`."
                )
            if target.role in ("withdrawn", "candidate"):
                state = "was withdrawn" if target.role == "withdrawn" else "is being rolled out"
                raise PublishError(
                    f"Release {target.release.title} of {name}/{channel} {state}, so it is not one "
                    "to go back to; to give it to every device, publish it again."
                )
            if target.role == "superseded":
                require_servable(history, target)
            return history.returning_to(target)

        return editor.edit(channel, to_the_label if to else one_step)


def _current(editor: Editor, source: str | None) -> Release:
    """Return the one release that channel `source` offers."""
    if source is None:
        raise PublishError("Say which release to promote, with --from CHANNEL or --label LABEL.")
    origin = read_channel(editor.blobs, source).require_signed_by(editor.signer.trusted).record
    if origin.stable is None or origin.candidate:
        raise PublishError(
            f"{origin.name}/{source} has no single release to promote; name one with --label, or "
            "finish or withdraw its rollout."
        )
    return origin.stable


def _labelled(editor: Editor, label: str, source: str | None) -> Release:
    """Find a release that has not been withdrawn, in channel `source` or else in any."""
    blobs, found = editor.blobs, []
    for channel in [source] if source else channel_names(blobs.store, blobs.name):
        snapshot = read_channel(blobs, channel)
        if item := snapshot.history.called(label):
            snapshot.require_signed_by(editor.signer.trusted)
            if item.role == "withdrawn":
                raise PublishError(
                    f"Release {item.release.title} was withdrawn from {blobs.name}/{channel}; if "
                    "it is meant, publish it again, or name a channel that has it with --from."
                )
            found.append(item)
    if not found:
        raise LabelError(f"{blobs.name} has no release {label} there; see `slimcast releases`.")
    item = max(found, key=lambda item: (bool(item.release.secret), item.published))
    return replace(item.release, label=label) if label in item.labels else item.release


def _offer(editor: Editor, library: Library, goods: _Goods, terms: _Terms) -> Published:
    store, name, release = editor.blobs.store, editor.blobs.name, goods.release

    def change(history: History) -> History:
        stable = history.stable
        if terms.percent < 100 and (stable is None or stable.id == release.id):
            raise PublishError(
                f"A rollout of {release.title} needs another release on channel {terms.channel} "
                "for the other devices to get; publish without --rollout."
            )
        if history.encrypted and not goods.encrypted and not terms.allow_plain:
            raise _plain_error(name, terms.channel, release, "publish it with --encrypt")
        labels.require_free(store, name, release, history)
        on_offer = (
            each.id for each in (stable, history.rollout and history.rollout.release) if each
        )
        if stable and release.id not in on_offer and not terms.allow_interface_change:
            before = interface_of(library, stable, editor.signer.key.own_secret())
            require_compatible(before, goods.interface())
        shipped = replace(goods.ship(history), label=release.label, note=release.note)
        labels.claim(store, name, release)
        return history.offering(shipped, terms.percent)

    return editor.edit(terms.channel, change)


def _refuse_beside_encrypted(editor: Editor, channel: str, release: Release) -> None:
    """Refuse a plain release that would begin a new channel of a model that is kept secret."""
    store, name = editor.blobs.store, editor.blobs.name
    others, encrypted = channel_names(store, name), False
    for other in () if channel in others else others:
        with suppress(SlimcastError):  # another channel's damage does not stop this one
            encrypted = read_record(store, name, other)[1].encrypted
        if encrypted:
            raise _plain_error(name, other, release, f"publish it to {channel} with --encrypt")


def _plain_error(name: str, channel: str, release: Release, advice: str) -> PlainError:
    return PlainError(
        f"{name}/{channel} is encrypted, and release {release.title} is not; {advice}, or pass "
        "--allow-plain to let anyone with the store read it."
    )


def _require_percent(percent: float) -> None:
    if not 0 < percent <= 100:
        raise PublishError(f"A rollout of {percent:g}% is not possible; give above 0, up to 100.")
