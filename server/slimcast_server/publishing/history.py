"""Every release that a channel has had, and the changes that an operator can make to that."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from datetime import datetime, timezone
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from slimcast_codec.records import MAX_WITHDRAWN, Record, Release, Rollout

Role = Literal["stable", "candidate", "superseded", "withdrawn"]


class Item(Struct, frozen=True):
    release: Release
    role: Role
    published: datetime  # by the publisher's clock, and for people only
    percent: float = 0.0  # this and `salt` are a candidate's
    salt: str = ""


class History(Struct, frozen=True):
    """One item for each release, newest first. At most one is stable, and one a candidate."""

    items: tuple[Item, ...] = ()

    @classmethod
    def salvaged(cls, record: Record, readable: Sequence[Item]) -> History:
        """Rebuild a history from what its record offers, and the items that can still be read."""
        items = [Item(record.stable, "stable", _now())] if record.stable else []
        if rollout := record.candidate:
            items.insert(
                0, Item(rollout.release, "candidate", _now(), rollout.percent, rollout.salt)
            )
        known = {item.release.id for item in readable}
        return cls((*(item for item in items if item.release.id not in known), *readable))

    def first(self, role: Role) -> Item | None:
        return next((item for item in self.items if item.role == role), None)

    def find(self, release: str) -> Item | None:
        return next((item for item in self.items if item.release.id == release), None)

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

    def offering(self, release: Release, percent: float) -> History:
        """Give `release` to that share of the devices. Any other candidate is withdrawn."""
        before = self.find(release.id)
        on_offer = before is not None and before.role in ("stable", "candidate")
        published = before.published if before and on_offer else _now()
        changes: dict[Role, Role] = {"candidate": "withdrawn"}
        if percent == 100:
            item = Item(release, "stable", published)
            changes["stable"] = "superseded"
        else:
            salt = before.salt if before and before.salt else secrets.token_hex(8)
            item = Item(release, "candidate", published, percent, salt)
        others = (
            replace(other, role=changes.get(other.role, other.role))
            for other in self.items
            if other is not before
        )
        return History((item, *others))

    def withdrawing(self, leaving: Item) -> History:
        """When the stable release leaves, the one that it superseded comes back."""
        returning = self.first("superseded") if leaving.role == "stable" else None

        def role(item: Item) -> Role:
            return "withdrawn" if item is leaving else "stable" if item is returning else item.role

        return History(tuple(replace(item, role=role(item)) for item in self.items))


def _now() -> datetime:
    return datetime.now(timezone.utc).replace(microsecond=0)
