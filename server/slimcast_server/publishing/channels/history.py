"""Every release that a channel has had, and the changes that an operator can make to that."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from datetime import datetime, timezone
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from slimcast_codec.releases.records import (
    CANARIES_ONLY,
    MAX_WITHDRAWN,
    Record,
    Release,
    Rollout,
    short,
)

MAX_SECRETS = 100  # ids in a record, at 15 bytes each

Role = Literal["stable", "candidate", "superseded", "withdrawn"]


class Item(Struct, frozen=True, omit_defaults=True):
    release: Release
    role: Role
    published: datetime  # by the publisher's clock, and for people only
    # These two are a candidate's. With factories they are always written, as in format 1.
    percent: float = field(default_factory=float)
    salt: str = field(default_factory=str)
    former_labels: tuple[str, ...] = ()
    recipe: str | None = None  # the hash of all that `slimcast release` made it from

    @property
    def labels(self) -> tuple[str, ...]:
        return (self.release.label, *self.former_labels) if self.release.label else ()


class ChannelHistory(Struct, frozen=True):
    """One item for each release, newest first. At most one is stable, and one a candidate."""

    items: tuple[Item, ...] = ()
    was_encrypted: bool = False  # before it was emptied
    secrets: tuple[str, ...] = ()  # ids: the channel's secret, then those that it has replaced
    canaries: tuple[str, ...] = ()  # their tags

    @classmethod
    def stored(cls, record: Record, items: Sequence[Item]) -> ChannelHistory:
        """Join a record and its items, which give the secrets if the record does not list them."""
        used = dict.fromkeys(item.release.secret for item in items if item.release.secret)
        listed = record.secrets or tuple(used)[:MAX_SECRETS]
        return cls(tuple(items), record.encrypted and not items, listed, record.canaries)

    @classmethod
    def salvaged(cls, record: Record, readable: Sequence[Item]) -> ChannelHistory:
        """Rebuild a history from what its record offers, and the items that can still be read."""
        items = [Item(record.stable, "stable", _now())] if record.stable else []
        if rollout := record.candidate:
            items.insert(
                0, Item(rollout.release, "candidate", _now(), rollout.percent, rollout.salt)
            )
        known = {item.release.id for item in readable}
        return cls.stored(record, [*(i for i in items if i.release.id not in known), *readable])

    def first(self, role: Role) -> Item | None:
        return next((item for item in self.items if item.role == role), None)

    def find(self, release: str) -> Item | None:
        return next((item for item in self.items if item.release.id == release), None)

    def called(self, label: str) -> Item | None:
        """Find a release by a label that it has had here, or else by its id, short or whole."""
        labelled = (item for item in self.items if label in item.labels)
        ids = (item for item in self.items if label in (item.release.id, short(item.release.id)))
        return next(labelled, None) or next(ids, None)

    @property
    def encrypted(self) -> bool:
        """Whether the release that was offered last is encrypted, or any that is on offer."""
        items = (*self.items[:1], self.first("stable"), self.first("candidate"))
        return self.was_encrypted or any(item and item.release.secret for item in items)

    @property
    def secret(self) -> str | None:
        """The secret that the channel was last given. A rollback does not change it."""
        return self.secrets[0] if self.secrets else None

    @property
    def offered(self) -> tuple[Release, ...]:
        return tuple(item.release for item in self.items if item.role in ("stable", "candidate"))

    @property
    def stable(self) -> Release | None:
        item = self.first("stable")
        return item.release if item else None

    @property
    def rollout(self) -> Rollout | None:
        item = self.first("candidate")
        return Rollout(item.release, item.percent, item.salt) if item else None

    def withdrawn(self, earlier: Sequence[str]) -> tuple[str, ...]:
        """List the ids for a record. `earlier` is the last record's, which outlive a lost page."""
        own = (item.release.id for item in self.items if item.role == "withdrawn")
        return (*own, *(each for each in earlier if not self.find(each)))[:MAX_WITHDRAWN]

    def first_step(self, release: Release) -> float:
        """Return the share that gets `release` if its publisher states none.

        With canaries, publishing it a second time does not widen its rollout.
        """
        if not (self.canaries and self.stable and self.stable.id != release.id):
            return 100
        rollout = self.rollout
        return rollout.percent if rollout and rollout.release.id == release.id else CANARIES_ONLY

    def offering(
        self, release: Release, percent: float, recipe: str | None = None
    ) -> ChannelHistory:
        """Give `release` to that share of the devices. Any other candidate is withdrawn.

        A release that the channel has had keeps its label and its note, unless it brings others.
        """
        before = self.find(release.id)
        if before:
            label, note = release.label or before.release.label, release.note or before.release.note
            less = release.may_find_less or before.release.may_find_less
            release = replace(release, label=label, note=note, may_find_less=less)
        former = tuple(each for each in (before.labels if before else ()) if each != release.label)
        on_offer = before is not None and before.role in ("stable", "candidate")
        published = before.published if before and on_offer else _now()
        recipe = recipe or (before.recipe if before else None)
        changes: dict[Role, Role] = {"candidate": "withdrawn"}
        if percent == 100:
            item = Item(release, "stable", published, former_labels=former, recipe=recipe)
            changes["stable"] = "superseded"
        else:
            salt = before.salt if before and before.salt else secrets.token_hex(8)
            item = Item(release, "candidate", published, percent, salt, former, recipe)
        others = (
            replace(other, role=changes.get(other.role, other.role))
            for other in self.items
            if other is not before
        )
        return replace(self, items=(item, *others), was_encrypted=False)

    def under(self, secret: str, *, reinstated: bool) -> ChannelHistory:
        """Make `secret` the channel's. That retires the one before, unless it is a step back."""
        replaced = self.secrets[1:] if reinstated else self.secrets
        return replace(self, secrets=tuple(dict.fromkeys((secret, *replaced)))[:MAX_SECRETS])

    def stored_as(self, copy: Release) -> ChannelHistory:
        """Point a release's item at another copy of it. Its label and its note stay."""

        def pointed(item: Item) -> Item:
            release = copy.offered_as(item.release)
            return replace(item, release=release) if item.release.id == copy.id else item

        return replace(self, items=tuple(map(pointed, self.items)))

    def moving(self, candidate: Item, percent: float) -> ChannelHistory:
        """Widen or narrow the rollout. 100 completes it, and 0 withdraws it."""
        return self.offering(candidate.release, percent) if percent else self.withdrawing(candidate)

    def returning_to(self, target: Item) -> ChannelHistory:
        """Make a stable or superseded release the stable one, and withdraw all that came after."""
        place = self.items.index(target)

        def role(rank: int, item: Item) -> Role:
            leaves = rank < place or item.role in ("candidate", "stable")
            return "stable" if rank == place else "withdrawn" if leaves else item.role

        items = (replace(item, role=role(n, item)) for n, item in enumerate(self.items))
        return replace(self, items=tuple(items))

    def withdrawing(self, leaving: Item) -> ChannelHistory:
        """When the stable release leaves, the one that it superseded comes back."""
        returning = self.first("superseded") if leaving.role == "stable" else None

        def role(item: Item) -> Role:
            return "withdrawn" if item is leaving else "stable" if item is returning else item.role

        return replace(self, items=tuple(replace(item, role=role(item)) for item in self.items))


def _now() -> datetime:
    return datetime.now(timezone.utc).replace(microsecond=0)
