"""Moving a channel: publish, promote, widen a rollout, roll back.

Each takes `key`, the private key's file, and `trust`, the `.pub` files of any colleagues whose
records it may build on. If one raises or is killed, the channel is as it was.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from slimcast_client.stores import channel_key
from slimcast_client.system import KeyFiles, local_path, read_secrets
from slimcast_codec.packages.bundle import Bundle, starts_as_bundle
from slimcast_codec.packages.package import Package
from slimcast_codec.packages.parcels import secret_for
from slimcast_codec.releases.encryption import Secret
from slimcast_codec.releases.records import CANARIES_ONLY, DEFAULT_CHANNEL, Release
from slimcast_server.publishing.channels import labels
from slimcast_server.publishing.channels.beginnings import beginning
from slimcast_server.publishing.channels.channel import (
    ChannelEditor,
    Published,
    Signer,
    channel_names,
    editing,
    read_channel,
    read_record,
    store_holding,
)
from slimcast_server.publishing.channels.history import ChannelHistory, Item
from slimcast_server.publishing.errors import LabelError, PlainError, PublishError
from slimcast_server.publishing.shipping.interfaces import interface_of, require_compatible
from slimcast_server.publishing.shipping.library import Library
from slimcast_server.publishing.shipping.secrecy import Secrecy, plain_error
from slimcast_server.publishing.shipping.uploading import Shipper
from slimcast_server.publishing.store.writable import open_writable

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Terms:
    """Where a release is to go, and what its publisher has agreed to."""

    channel: str
    percent: float | None  # None for the canaries, or all devices if there are none
    allow_interface_change: bool
    allow_plain: bool
    allow_retired_secret: bool
    over: Collection[str] | None = None
    recipe: str | None = None

    def __post_init__(self) -> None:
        if self.percent is not None:
            _require_percent(self.percent)


def publish(
    package: str | Path,
    store: str | Path,
    name: str,
    *,
    key: str | Path,
    channel: str = DEFAULT_CHANNEL,
    rollout: float | None = None,
    trust: KeyFiles = (),
    allow_interface_change: bool = False,
    label: str | None = None,
    note: str | None = None,
    allow_finding_less: bool = False,
    encrypt: str | Path | None = None,
    secrets: KeyFiles = (),
    allow_plain: bool = False,
    allow_retired_secret: bool = False,
    over: Collection[str] | None = None,
    recipe: str | None = None,
) -> Published:
    """Upload a package or a bundle, with patches from earlier releases, and offer it on a channel.

    The channel's record is replaced last and atomically, so a failure leaves the channel as it was.
    Raises `InterfaceError` if applications that use the channel's release could not use this one,
    and `PlainError` if it would expose a model that has been encrypted. The `allow_` options
    override such checks.

    `rollout` is the percentage of devices that get the release. By default it goes to the channel's
    canaries, or to every device if there are none. With `allow_finding_less`, devices do not refuse
    it for finding less in their own frames than their current release does.

    `encrypt` is the `.secret` file to encrypt it with. `secrets` decrypt earlier releases that use
    another secret, so that patches can be made from them.

    The last two options are for `release`. `over` has the ids of the releases that this one was
    judged against, and it is refused if the channel now offers any other. `recipe` is stored in the
    channel's history.
    """
    package, signer = local_path(package), Signer.load(key, trust)
    channel_key(name, channel)  # bad input is refused before anything is made
    allowed = allow_interface_change, allow_plain, allow_retired_secret
    terms = _Terms(channel, rollout, *allowed, over, recipe)
    label, note = labels.checked_label(label), labels.checked_note(note)
    secret, keyring = _read_keyring(encrypt, secrets)
    if keyring and not secret and not allow_plain:
        raise PlainError(
            "--secret only decrypts earlier releases, so this one would be published "
            "unencrypted; give the file with --encrypt, or pass --allow-plain to let anyone with "
            "the store read it."
        )
    checked = Bundle(package) if starts_as_bundle(package) else Package(package)
    with checked, editing(open_writable(store, create=True), name, signer) as editor:
        library = Library(editor.blobs, keyring)
        shipper = Shipper(library, *library.take_in(package), secret, signer.key.own_secret())
        release = replace(shipper.outline, label=label, note=note, may_find_less=allow_finding_less)
        return _offer(editor, library, terms, lambda *_: (release, shipper))


def promote(
    store: str | Path,
    name: str,
    *,
    key: str | Path,
    source: str | None = None,
    label: str | None = None,
    channel: str = DEFAULT_CHANNEL,
    rollout: float | None = None,
    trust: KeyFiles = (),
    allow_interface_change: bool = False,
    encrypt: str | Path | None = None,
    secrets: KeyFiles = (),
    allow_plain: bool = False,
    allow_retired_secret: bool = False,
) -> Published:
    """Offer on `channel` the release of channel `source`, or the release with that `label`.

    It makes the same checks as `publish`, and an encrypted release stays encrypted. If its secret
    is among `secrets`, it gets new patches from the releases of `channel`. Otherwise it keeps the
    patches that it has. `encrypt` is a `.secret` file to re-encrypt it with.
    """
    terms = _Terms(channel, rollout, allow_interface_change, allow_plain, allow_retired_secret)
    label = labels.checked_label(label)
    anew, keyring = _read_keyring(encrypt, secrets)
    with editing(store_holding(store, name), name, Signer.load(key, trust)) as editor:
        library, own = Library(editor.blobs, keyring), editor.signer.key.own_secret()
        named = _labelled(editor, label, source) if label else _current(editor, source)

        def goods(history: ChannelHistory, secrecy: Secrecy) -> tuple[Release, Shipper | None]:
            copies = [named] if source else [named, *secrecy.copies(named)]
            if (here := history.find(named.id)) and (named.secret or not source):
                copies.append(here.release)
            copy = secrecy.best_copy(history, copies, to_open=anew is not None)
            if copy.secret and not anew and copy.secret not in secrecy.retired(history):
                secrecy.require_no_change(history, copy)
            if not anew and not library.can_open(copy):
                return copy.offered_as(named), None
            members, secret = library.take_from_store(copy), anew or secret_for(copy, keyring)
            shipper = Shipper(library, copy.package, members, secret, own)
            return shipper.outline.offered_as(named), shipper

        return _offer(editor, library, terms, goods)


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

        def change(history: ChannelHistory) -> ChannelHistory:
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
    """Withdraw the release that is being rolled out, or else the stable release.

    Devices then return to the release before it. With `to`, a label or an id, they return to that
    release, and every later one is withdrawn.
    """
    to = labels.checked_label(to)
    with editing(store_holding(store, name), name, Signer.load(key, trust)) as editor:
        # What is to go is settled once, so that a lost race never rolls back a second step.
        offered = read_record(editor.blobs.store, name, channel)[1].offered

        secrecy = Secrecy(editor, Library(editor.blobs, ()), channel)

        def servable(history: ChannelHistory, earlier: Item) -> Release:
            """Return a stored copy that the channel's devices can open."""
            release = earlier.release
            known = (release.secret, history.secret if history.encrypted else None)
            copies = (copy for copy in secrecy.copies(release) if copy.secret in known)
            copy = secrecy.best_copy(history, [release, *copies])
            if history.encrypted and not copy.secret and not allow_plain:
                raise plain_error(name, channel, copy, "go back to another")
            if copy.secret in history.secrets[1:]:
                log.warning(
                    "Release %s is stored under the earlier secret %s, which a device needs unless "
                    "it still has the release; `promote --encrypt` moves it to the present one.",
                    release.title,
                    copy.secret,
                )
            return copy

        def one_step(history: ChannelHistory) -> ChannelHistory:
            leaving = history.find(offered[0].id) if offered else None
            if leaving is None or leaving.role == "stable":
                earlier = history.first("superseded")
                if leaving is None or earlier is None:
                    raise PublishError(
                        f"{name}/{channel} has no earlier release to go back to; publish one."
                    )
                return history.withdrawing(leaving).stored_as(servable(history, earlier))
            return history.withdrawing(leaving)

        def to_the_label(history: ChannelHistory) -> ChannelHistory:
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
                return history.returning_to(target).stored_as(servable(history, target))
            return history.returning_to(target)

        return editor.edit(channel, to_the_label if to else one_step)


def _read_keyring(
    encrypt: str | Path | None, secrets: KeyFiles
) -> tuple[Secret | None, tuple[Secret, ...]]:
    """Return the secret to encrypt with, and all those that may open earlier releases."""
    (secret,) = (None,) if encrypt is None else read_secrets(encrypt)
    return secret, (*filter(None, [secret]), *read_secrets(secrets))


def _current(editor: ChannelEditor, source: str | None) -> Release:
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


def _labelled(editor: ChannelEditor, label: str, source: str | None) -> Release:
    """Find a release that has not been withdrawn, in channel `source` or else in any."""
    blobs, found = editor.blobs, []
    for channel in [source] if source else channel_names(blobs.store, blobs.name):
        snapshot = read_channel(blobs, channel)
        if item := snapshot.history.called(label):
            snapshot.require_signed_by(editor.signer.trusted)
            if item.role == "withdrawn":
                raise PublishError(
                    f"Release {item.release.title} was withdrawn from {blobs.name}/{channel}; if "
                    "you want it anyway, publish it again, or name a channel that has it with "
                    "--from."
                )
            found.append(item)
    if not found:
        raise LabelError(f"{blobs.name} has no release {label} there; see `slimcast releases`.")
    item = max(found, key=lambda item: item.published)
    return replace(item.release, label=label) if label in item.labels else item.release


def _offer(
    editor: ChannelEditor,
    library: Library,
    terms: _Terms,
    prepare: Callable[[ChannelHistory, Secrecy], tuple[Release, Shipper | None]],
) -> Published:
    """Offer the release that `prepare` gives. With no shipper, it goes as it is stored."""
    store, name, own = editor.blobs.store, editor.blobs.name, editor.signer.key.own_secret()
    notices: list[str] = []  # of the try that wins

    def change(history: ChannelHistory) -> ChannelHistory:
        notices.clear()
        secrecy = Secrecy(editor, library, terms.channel)
        release, shipper = prepare(history, secrecy)
        stable, secret = history.stable, shipper.secret if shipper else release.secret
        if terms.over is not None and {each.id for each in history.offered} != {*terms.over}:
            raise PublishError(
                f"Someone has changed {name}/{terms.channel} since release {release.title} was "
                "judged against it, so nothing was published; run the command again."
            )
        percent = terms.percent or history.first_step(release)
        if percent < 100 and (stable is None or stable.id == release.id):
            raise PublishError(
                f"A rollout of {release.title} needs another release on channel {terms.channel} "
                "for the other devices to get; publish without --rollout."
            )
        if secret and not terms.allow_retired_secret:
            secrecy.require_live(history, release, secret)
        if shipper and not secret and not terms.allow_plain:
            secrecy.require_public(history, release, shipper.interface.contents)
        labels.require_free(store, name, release, history)
        is_new = release.id not in (each.id for each in history.offered)
        if stable and is_new and not terms.allow_interface_change:
            after = shipper.interface if shipper else interface_of(library, release, own)
            require_compatible(interface_of(library, stable, own), after)
        retired = secret is not None and secret in secrecy.retired(history)
        shipped = shipper.ship(history, retired=retired) if shipper else release
        labels.claim(store, name, release)
        shipped = shipped.offered_as(release)
        ousted = history.rollout and history.rollout.release
        if ousted and ousted.id != release.id:
            notices.append(f"The rollout of {ousted.title} has ended, and it is withdrawn.")
        if percent == CANARIES_ONLY:
            notices.append("Only the canaries get it; `slimcast rollout` takes it further.")
        history = history.offering(shipped, percent, terms.recipe)
        if not secret:
            return history
        for channel in secrecy.plain_copies(release):
            notices.append(
                f"Anyone with the store can read release {release.title}, which {name}/{channel} "
                "holds unencrypted, until that channel no longer needs the copy and `gc` removes "
                "it."
            )
        return history.under(secret, reinstated=retired)

    news = beginning(store, name, terms.channel)
    published = editor.edit(terms.channel, change)
    for text in filter(None, (news, *notices)):
        log.warning("%s", text)
    return published


def _require_percent(percent: float) -> None:
    if not 0 < percent <= 100:
        raise PublishError(
            f"A rollout of {percent:g}% is not possible; give a percentage above 0 and at most 100."
        )
