"""Keeping a model secret: in which form, plain or under which secret, a release may go out.

Each channel has its own copy of a release, and the copies may differ in form. Whoever reads the
store reads every channel, so these rules look at all of a model's channels at once.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cached_property

from slimcast_client import AlteredError, MissingError
from slimcast_codec.releases.records import Release
from slimcast_server.publishing.channels.channel import (
    FORGED,
    ChannelEditor,
    ChannelSnapshot,
    channel_names,
    read_channel,
)
from slimcast_server.publishing.channels.history import ChannelHistory
from slimcast_server.publishing.errors import PlainError, PublishError, SecretError
from slimcast_server.publishing.shipping.interfaces import UNREADABLE, publishers_copy
from slimcast_server.publishing.shipping.library import Library
from slimcast_server.publishing.store.inventory import require_stored


class Secrecy:
    """Judges what is to go to one channel, whose present `history` each method is given."""

    def __init__(self, editor: ChannelEditor, library: Library, channel: str) -> None:
        self._editor, self._library, self._channel = editor, library, channel
        self._name = editor.blobs.name

    def retired(self, history: ChannelHistory) -> set[str]:
        """Return the ids of the secrets that any channel has replaced."""
        histories = (history, *(other.history for other in self._others))
        return {secret for each in histories for secret in each.secrets[1:]}

    def copies(self, release: Release) -> list[Release]:
        """Return what the other channels hold of a release, where a trusted key vouches for it."""
        trusted = (each for each in self._others if each.signer in self._editor.signer.trusted)
        items = (each.history.find(release.id) for each in trusted)
        return [item.release for item in items if item]

    def best_copy(
        self, history: ChannelHistory, copies: Iterable[Release], *, to_open: bool = False
    ) -> Release:
        """Choose, of the copies that are still stored, the one whose form suits the channel.

        If it is only needed `to_open` and encrypt anew, any that can be opened will do.
        """
        retired = self.retired(history)

        def merit(copy: Release) -> tuple[bool, ...]:
            live, own = copy.secret not in retired, copy.secret == history.secret
            opens = self._library.can_open(copy)
            return (opens,) if to_open else (bool(copy.secret), live, own, opens)

        ranked = sorted(dict.fromkeys(copies), key=merit, reverse=True)
        best = next(filter(self._is_stored, ranked), ranked[0])
        require_stored(self._editor.blobs, best)
        for other in ranked:
            if not to_open and merit(other) == merit(best) and other.secret != best.secret:
                raise SecretError(
                    f"Release {best.title} is stored under secrets {best.secret} and "
                    f"{other.secret}; name the channel to take it from with --from."
                )
        return best

    def require_live(self, history: ChannelHistory, release: Release, secret: str) -> None:
        if secret in self.retired(history):
            raise SecretError(
                f"Secret {secret} of {self._name} has been replaced, and release {release.title} "
                "would be encrypted with it; give the new one with --encrypt, or pass "
                "--allow-retired-secret to let its holders read the release."
            )

    def require_no_change(self, history: ChannelHistory, release: Release) -> None:
        """Refuse a copy that would replace the channel's secret, which no one has asked for."""
        own = history.secret
        if history.encrypted and own not in (None, release.secret, *self.retired(history)):
            raise SecretError(
                f"Release {release.title} is encrypted with secret {release.secret}, and "
                f"{self._name}/{self._channel} with {own}; give the release's with --secret, and "
                "the one that the channel is to have with --encrypt."
            )

    def require_public(
        self, history: ChannelHistory, release: Release, contents: Collection[str]
    ) -> None:
        """Refuse a plain release, whose members have these hashes, if it is meant to be secret."""
        advice = f"give it to {self._channel} with --encrypt"
        histories = {self._channel: history}
        histories.update((other.record.channel, other.history) for other in self._others)
        for channel, each in histories.items():
            if each.encrypted and (channel == self._channel or not history.items):
                raise plain_error(self._name, channel, release, advice)
        hidden = [
            (channel, item.release)
            for channel, each in histories.items()
            for item in each.items
            if item.release.secret
        ]
        news = {release.id, *contents} - self._on_offer(history) if hidden else set()
        for channel, other in hidden:
            if news and self._may_hold(other, news):
                verb = "is" if other.id == release.id else "may give away part of"
                raise PlainError(
                    f"Release {release.title} {verb} what {self._name}/{channel} keeps encrypted "
                    f"as {other.title}; {advice}, or pass --allow-plain to let anyone with the "
                    "store read it."
                )

    def plain_copies(self, release: Release) -> list[str]:
        """Return the other channels whose plain copy of a release is still in the store."""
        items = ((each.record.channel, each.history.find(release.id)) for each in self._others)
        return [
            channel
            for channel, item in items
            if item and not item.release.secret and self._is_stored(item.release)
        ]

    def _may_hold(self, encrypted: Release, contents: set[str]) -> bool:
        """Whether it has one of the `contents`, or has members that this key cannot see."""
        if encrypted.id in contents:
            return True
        shipment = encrypted.shipment
        if not (shipment and (shipment.bundle or shipment.varied)):
            return False
        try:
            known = publishers_copy(self._library, encrypted, self._editor.signer.key.own_secret())
        except MissingError:  # `gc` has removed it
            return False
        except AlteredError:
            return True
        return not (known and known.contents and contents.isdisjoint(known.contents))

    def _on_offer(self, history: ChannelHistory) -> set[str]:
        """Return the hashes of what a plain channel already shows to everyone."""
        shown = set()
        for release in history.offered:
            shown.add(release.id)
            with suppress(*UNREADABLE):
                shown.update(each.member.content.sha256 for each in self._library.parcels(release))
        return shown

    def _is_stored(self, release: Release) -> bool:
        with suppress(AlteredError, MissingError, PublishError):
            require_stored(self._editor.blobs, release)
            return True
        return False

    @cached_property
    def _others(self) -> list[ChannelSnapshot]:
        """Another channel's damage does not stop this one, but a bad link does."""
        blobs, found = self._editor.blobs, []
        for channel in channel_names(blobs.store, blobs.name):
            if channel != self._channel:
                with suppress(*FORGED):
                    found.append(read_channel(blobs, channel))
        return found


def plain_error(name: str, channel: str, release: Release, advice: str) -> PlainError:
    return PlainError(
        f"{name}/{channel} is encrypted, and release {release.title} is not; {advice}, or pass "
        "--allow-plain to let anyone with the store read it."
    )
