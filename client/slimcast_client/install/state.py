"""What a device knows about one model, and the only ways in which that changes."""

from __future__ import annotations

from typing import Dict, Literal, Optional, Tuple

from msgspec import Struct
from msgspec.structs import replace

from slimcast_client.runtimes import Prepared
from slimcast_codec.records import (
    SHA256,
    SOLE,
    Blob,
    Endorsed,
    Member,
    Record,
    Release,
    Seen,
    title,
)

MAX_TRIES = 5  # of a release for which memory or disk ran out
FAILURES_KEPT = 20

Fault = Literal["release", "resources", "store"]


class Installed(Struct, frozen=True, omit_defaults=True):
    """A release that has been rebuilt, verified and self-tested."""

    id: str
    model: Blob
    prepared: Prepared  # in a bundle, that of the first part
    label: Optional[str] = None
    note: Optional[str] = None
    bundled: Tuple[Member, ...] = ()  # empty unless it is a bundle
    parts: Dict[str, Prepared] = {}

    def __post_init__(self) -> None:
        if not SHA256.fullmatch(self.id):
            raise ValueError("a release's id is a SHA-256")

    @property
    def title(self) -> str:
        return title(self.id, self.label)

    @property
    def members(self) -> Tuple[Member, ...]:
        """What it consists of. The size of a sole package is not kept, and is given as 0."""
        return self.bundled or (Member(SOLE, Blob(self.id, 0), self.model),)

    @property
    def runtimes(self) -> Dict[str, Prepared]:
        """How each of its models was prepared, by the member's name."""
        return self.parts or {SOLE: self.prepared}


class Trial(Struct, frozen=True):
    """The active release has yet to pass the health command."""

    displaced: Optional[Installed]  # `previous` again, should the trial fail
    runs: int = 0


class Failure(Struct, frozen=True):
    release: str
    cause: str
    fault: Fault
    tries: int

    @property
    def final(self) -> bool:
        """A store's fault never is, since it can be mended without reaching the device."""
        return self.fault == "release" or (self.fault == "resources" and self.tries >= MAX_TRIES)


class State(Struct, frozen=True, kw_only=True):
    active: Optional[Installed] = None
    damaged: bool = False  # the active release has to be fetched again
    previous: Optional[Installed] = None
    trial: Optional[Trial] = None
    held: Optional[str] = None  # the release that was rolled back here, and is not taken again
    withdrawn: Tuple[str, ...] = ()  # the kept releases that their channel has taken back
    failures: Tuple[Failure, ...] = ()
    channel: Optional[str] = None
    device_id: Optional[str] = None  # the last one that an update was given
    wanted: Optional[str] = None  # the release that the channel last named for this device
    seen: Dict[str, Seen] = {}  # by channel
    endorsed: Optional[Endorsed] = None
    error: Optional[str] = None  # why the last update failed, if it did
    saved_bytes: int = 0  # the installed models' sizes, less what was fetched for them
    wanted_label: Optional[str] = None
    switches: int = 0  # how often the served files have changed, repairs included

    @property
    def kept(self) -> Tuple[Installed, ...]:
        releases = (self.active, self.previous, self.trial and self.trial.displaced)
        return tuple(release for release in releases if release)

    @property
    def fallback(self) -> Optional[Installed]:
        """The previous release, unless it has been withdrawn."""
        return self.previous if self.previous and self.previous.id not in self.withdrawn else None

    def following(self, record: Record, seen: Seen) -> State:
        """Take up a record that has been accepted, with the releases that it withdraws."""
        before = self.seen.get(record.channel)
        emptied = before is not None and before.epoch < record.first_epoch
        withdrawn = {*self.withdrawn, *record.withdrawn}
        return replace(
            self,
            channel=record.channel,
            seen={**self.seen, record.channel: seen},
            withdrawn=tuple(sorted({r.id for r in self.kept if emptied or r.id in withdrawn})),
        )

    def wanting(self, named: Release) -> State:
        """Note the release that the channel names for this device, and what it now calls it.

        A channel that sends the device back, as a narrowed rollout does, takes back what it left.
        A device is never held on a withdrawn release.
        """
        release = named.id
        withdrawn, active = set(self.withdrawn), self.active.id if self.active else None
        goes_back = self.fallback and self.fallback.id == release != self.held
        if active and active == self.wanted and goes_back:
            withdrawn.add(active)
        withdrawn.discard(release)
        return replace(
            self,
            active=_relabelled(self.active, named),
            wanted=release,
            wanted_label=named.label,
            withdrawn=tuple(sorted(withdrawn)),
            held=None if active in withdrawn else self.held,
        )

    def failure_of(self, release: Optional[str]) -> Optional[Failure]:
        return next((failure for failure in self.failures if failure.release == release), None)

    def counting_a_switch(self) -> State:
        return replace(self, switches=self.switches + 1)

    def mended(self) -> State:
        """Note that the active release is whole. A repair that was killed late still counts."""
        return replace(self.counting_a_switch(), damaged=False) if self.damaged else self

    def switched_to(self, new: Installed, *, on_trial: bool, saved_bytes: int) -> State:
        if self.active and self.active.id == new.id:  # repaired, or moved to another runtime
            return replace(self.forgiving(new.id).counting_a_switch(), active=new, damaged=False)
        return replace(
            self.forgiving(new.id).counting_a_switch(),
            active=new,
            damaged=False,
            previous=self.active,
            trial=Trial(self.previous) if on_trial else None,
            held=None,
            saved_bytes=self.saved_bytes + saved_bytes,
        )

    def without_active(self) -> State:
        """Fall back to the previous release, as if the active one had never come."""
        displaced = self.trial.displaced if self.trial else None
        held = None if self.previous and self.previous.id == self.held else self.held
        return replace(
            self.counting_a_switch(),
            active=self.previous,
            previous=displaced,
            trial=None,
            held=held,
            damaged=False,
        )

    def rolled_back(self) -> State:
        assert self.active and self.fallback
        return replace(
            self.counting_a_switch(),
            active=self.previous,
            previous=self.active,
            trial=None,
            held=self.active.id,
            damaged=False,
            error=None,
        )

    def failing(self, release: str, cause: str, fault: Fault) -> State:
        before = self.failure_of(release)
        failure = Failure(release, cause, fault, before.tries + 1 if before else 1)
        others = tuple(other for other in self.failures if other is not before)
        return replace(self, failures=(*others, failure)[-FAILURES_KEPT:])

    def forgiving(self, release: str) -> State:
        return replace(
            self,
            failures=tuple(failure for failure in self.failures if failure.release != release),
            held=None if self.held == release else self.held,
        )


def _relabelled(installed: Optional[Installed], named: Release) -> Optional[Installed]:
    if installed and installed.id == named.id:
        return replace(installed, label=named.label, note=named.note)
    return installed
