"""What a device knows about one model, and the only ways in which that changes."""

from __future__ import annotations

from typing import Dict, Literal, Optional, Tuple

from msgspec import Struct
from msgspec.structs import replace

from slimcast_client.runtimes import Prepared
from slimcast_codec.records import SHA256, Blob, Endorsed, Record, Seen

MAX_TRIES = 5  # of a release for which memory or disk ran out
FAILURES_KEPT = 20

Fault = Literal["release", "resources", "store"]


class Installed(Struct, frozen=True):
    """A release that has been rebuilt, verified and self-tested."""

    id: str
    model: Blob
    prepared: Prepared

    def __post_init__(self) -> None:
        if not SHA256.fullmatch(self.id):
            raise ValueError("a release's id is a SHA-256")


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

    def wanting(self, release: str) -> State:
        """Note the release that the channel names for this device.

        A channel that sends the device back, as a narrowed rollout does, takes back what it left.
        A device is never held on a withdrawn release.
        """
        withdrawn, active = set(self.withdrawn), self.active.id if self.active else None
        goes_back = self.fallback and self.fallback.id == release != self.held
        if active and active == self.wanted and goes_back:
            withdrawn.add(active)
        withdrawn.discard(release)
        return replace(
            self,
            wanted=release,
            withdrawn=tuple(sorted(withdrawn)),
            held=None if active in withdrawn else self.held,
        )

    def failure_of(self, release: Optional[str]) -> Optional[Failure]:
        return next((failure for failure in self.failures if failure.release == release), None)

    def switched_to(self, new: Installed, *, on_trial: bool, saved_bytes: int) -> State:
        if self.active and self.active.id == new.id:  # repaired, or moved to another runtime
            return replace(self.forgiving(new.id), active=new, damaged=False)
        return replace(
            self.forgiving(new.id),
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
            self, active=self.previous, previous=displaced, trial=None, held=held, damaged=False
        )

    def rolled_back(self) -> State:
        assert self.active and self.fallback
        return replace(
            self,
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
