"""What a device knows about one model, and the only ways in which that changes."""

from __future__ import annotations

import hashlib
from typing import Dict, Literal, Optional, Sequence, Tuple

from msgspec import Struct
from msgspec.structs import replace

from slimcast_client.runtimes import Prepared
from slimcast_client.usage import FrameCheck, UpdateCost
from slimcast_codec.releases.records import (
    SHA256,
    SOLE,
    Blob,
    Endorsed,
    Member,
    Record,
    Release,
    Seen,
    short,
    title,
)
from slimcast_codec.releases.targets import Target, listed

MAX_TRIES = 5  # of a release for which memory or disk ran out
FAILURES_KEPT = 20

Fault = Literal["release", "resources", "store"]


class PassedOver(Struct, frozen=True):
    """A variant that suited the device better than the one that it has, and how that failed."""

    variant: str
    cause: str


def place_of(release: str, members: Sequence[Member]) -> str:
    """Name a release's folder. Each choice of variants has its own, so a change is a switch."""
    chosen = "".join(member.content.sha256 for member in members if member.target)
    return f"{release}-{short(hashlib.sha256(chosen.encode()).hexdigest())}" if chosen else release


class Installed(Struct, frozen=True, omit_defaults=True):
    """A release that has been rebuilt, verified and self-tested."""

    id: str
    model: Blob
    prepared: Prepared  # in a bundle, that of the first part
    label: Optional[str] = None
    note: Optional[str] = None
    bundled: Tuple[Member, ...] = ()  # empty unless it is a bundle
    parts: Dict[str, Prepared] = {}
    sole: Optional[Member] = None  # the variant, if the release is one model that has several
    chosen_for: Tuple[Target, ...] = ()  # what the device was, if the release has variants
    passed_over: Tuple[PassedOver, ...] = ()
    cost: Optional[UpdateCost] = None

    def __post_init__(self) -> None:
        if not SHA256.fullmatch(self.id):
            raise ValueError("a release's id is a SHA-256")

    @property
    def title(self) -> str:
        return title(self.id, self.label)

    @property
    def members(self) -> Tuple[Member, ...]:
        """What the device has of it. The size of a plain package is not kept, and is given as 0."""
        return self.bundled or (self.sole or Member(SOLE, Blob(self.id, 0), self.model),)

    @property
    def place(self) -> str:
        return place_of(self.id, self.members)

    @property
    def variant(self) -> Optional[str]:
        return listed(member.target for member in self.members) or None

    @property
    def runtimes(self) -> Dict[str, Prepared]:
        """How each of its models was prepared, by the member's name."""
        return self.parts or {SOLE: self.prepared}


class Trial(Struct, frozen=True):
    """The active release has yet to pass the health command. Only it can be on trial."""

    displaced: Optional[Installed]  # `previous` again, should the trial fail
    runs: int = 0  # in a row that reached no verdict, counting one that is under way


class Failure(Struct, frozen=True, omit_defaults=True):
    release: str  # or the hash of a variant's package, if another was left to try
    cause: str
    fault: Fault
    tries: int
    runtime: Optional[str] = None  # the one that was asked for, if another might succeed
    finds_less: bool = False  # than the release that was serving, which is no fault in a way back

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
    saved_bytes: int = 0  # the sizes of the files that were packed, less what was fetched for them
    wanted_label: Optional[str] = None
    secret: Optional[str] = None  # the id of its channel's last one, which reports are concealed by
    switches: int = 0  # how often the served files have changed, repairs included
    stated: Tuple[Target, ...] = ()  # the last targets that an update was given
    found: Tuple[Target, ...] = ()  # what the device was when its channel last offered variants
    spent: Dict[str, UpdateCost] = {}  # by release, on the one whose download was last cut short
    frame_check: Optional[FrameCheck] = None  # of the last release that was prepared

    @property
    def targets(self) -> Tuple[Target, ...]:
        return self.stated or self.found

    def suits(self, installed: Installed) -> bool:
        """Say whether any variants of this release were chosen for what the device is now."""
        return installed.chosen_for in ((), self.targets)

    def targeting(self, stated: Tuple[Target, ...], found: Tuple[Target, ...]) -> State:
        """Note what the device is. What failed while it was something else may now succeed."""
        state = replace(self, stated=stated, found=found)
        return replace(state, failures=()) if self.targets not in ((), state.targets) else state

    @property
    def kept(self) -> Tuple[Installed, ...]:
        releases = (self.active, self.previous, self.trial and self.trial.displaced)
        return tuple(release for release in releases if release)

    @property
    def fallbacks(self) -> Tuple[Installed, ...]:
        """The other releases that have served here and have not been withdrawn, newest first."""
        others = (each for each in self.kept if not self.active or each.place != self.active.place)
        return tuple(release for release in others if release.id not in self.withdrawn)

    @property
    def fallback(self) -> Optional[Installed]:
        return next(iter(self.fallbacks), None)

    @property
    def ways_back(self) -> Tuple[Installed, ...]:
        """The fallbacks, less one that was rolled back on this device."""
        return tuple(release for release in self.fallbacks if release.id != self.held)

    @property
    def serves_withdrawn(self) -> bool:
        return self.active is not None and self.active.id in self.withdrawn

    def following(self, record: Record, seen: Seen) -> State:
        """Take up a record that has been accepted, with the releases that it withdraws."""
        before = self.seen.get(record.channel)
        emptied = before is not None and before.epoch < record.first_epoch
        withdrawn = {*self.withdrawn, *record.withdrawn}
        return replace(
            self,
            channel=record.channel,
            secret=record.secret or self.secret,
            seen={**self.seen, record.channel: seen},
            withdrawn=tuple(sorted({r.id for r in self.kept if emptied or r.id in withdrawn})),
        )

    def wanting(self, named: Release, stable: Optional[Release]) -> State:
        """Note the release that the channel names for this device, and what it now calls it.

        A channel that sends the device back, as a narrowed rollout does, takes back what it left,
        unless that is its `stable` release. A device is never held on a withdrawn release.
        """
        release = named.id
        withdrawn, active = set(self.withdrawn), self.active.id if self.active else None
        goes_back = self.fallback and self.fallback.id == release != self.held
        if active and active == self.wanted and goes_back:
            withdrawn.add(active)
        withdrawn -= {release, (stable or named).id}
        state = replace(
            self,
            active=_relabelled(self.active, named),
            wanted=release,
            wanted_label=named.label,
            withdrawn=tuple(sorted(withdrawn)),
        )
        cornered = state.serves_withdrawn and not state.ways_back
        return replace(state, held=None) if cornered and state.held == release else state

    def goes_back_to(self, named: Release, record: Record) -> bool:
        """Say whether the channel sends the device back, or leaves it where it is."""
        if not self.active:
            return False
        candidate = record.candidate.release.id if record.candidate else None
        left = self.active.id == candidate or self.serves_withdrawn
        return left or named.id in (each.id for each in (self.active, *self.ways_back))

    def allowing_less(self) -> State:
        """Forget what was refused for finding less, as a way back may."""
        return replace(self, failures=tuple(each for each in self.failures if not each.finds_less))

    def failure_of(self, release: Optional[str]) -> Optional[Failure]:
        return next((failure for failure in self.failures if failure.release == release), None)

    def failure_on(self, release: str, runtime: str) -> Optional[Failure]:
        """Return how the release has failed, unless that was on another runtime."""
        failure = self.failure_of(release)
        return failure if failure and failure.runtime in (None, runtime) else None

    def counting_a_switch(self) -> State:
        return replace(self, switches=self.switches + 1)

    def mended(self) -> State:
        """Note that the active release is whole. A repair that was killed late still counts."""
        return replace(self.counting_a_switch(), damaged=False) if self.damaged else self

    def switched_to(self, new: Installed, *, on_trial: bool, saved_bytes: int) -> State:
        if self.active and self.active.place == new.place:  # repaired, or moved to another runtime
            return replace(self.forgiving(new.id).counting_a_switch(), active=new, damaged=False)
        if self.trial:  # the active release never passed, so it is not one to come back to
            before = self.falling_back(self.previous)
            return before.switched_to(new, on_trial=on_trial, saved_bytes=saved_bytes)
        state = replace(
            self.counting_a_switch(),
            active=new,
            damaged=False,
            previous=self.active,
            trial=Trial(self.previous),
            held=None if self.held == new.id else self.held,
            saved_bytes=self.saved_bytes + saved_bytes,
        )
        return state if on_trial else state.passing_its_trial()

    def with_trial_runs(self, runs: int) -> State:
        return replace(self, trial=self.trial and replace(self.trial, runs=runs))

    def passing_its_trial(self) -> State:
        """Keep the active release. Only now are its failures forgotten, and any hold lifted."""
        if not (self.trial and self.active):  # it was rolled back meanwhile
            return self
        was_a_variant = self.previous and self.previous.id == self.active.id
        previous = self.trial.displaced if was_a_variant else self.previous
        return replace(self.forgiving(self.active.id), previous=previous, trial=None, held=None)

    def failing_its_trial(self, earlier: Optional[Installed]) -> State:
        """Give the active release up, even if it has also served here before."""
        if not (self.trial and self.active):
            return self
        state = self.falling_back(earlier)
        served_before = state.previous and state.previous.id == self.active.id
        return replace(state, previous=None) if served_before else state

    def falling_back(self, earlier: Optional[Installed]) -> State:
        """Return to an earlier release, or to none, as if the active one had never come."""
        if self.trial:
            previous = self.trial.displaced if earlier == self.previous else None
        else:  # a withdrawn release never serves again, but a patch may start from it
            previous = self.active if self.serves_withdrawn else None
        return replace(
            self.counting_a_switch(),
            active=earlier,
            previous=previous,
            trial=None,
            held=None if earlier and earlier.id == self.held else self.held,
            damaged=False,
        )

    def rolled_back(self) -> State:
        assert self.active and self.ways_back
        return replace(
            self.falling_back(self.ways_back[0]),
            previous=None if self.trial else self.active,
            held=self.active.id,
            error=None,
        )

    def failing(
        self,
        release: str,
        cause: str,
        fault: Fault,
        runtime: Optional[str] = None,
        finds_less: bool = False,
    ) -> State:
        """Record a failure. Only those of one kind in a row count toward `MAX_TRIES`."""
        before = self.failure_of(release)
        again = before and (before.fault, before.runtime) == (fault, runtime)
        failure = Failure(
            release, cause, fault, before.tries + 1 if before and again else 1, runtime, finds_less
        )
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
