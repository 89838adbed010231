"""Counting a rollout's devices by how their updates went. Nothing here reads a store or a clock."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Literal

from slimcast_codec.releases.records import Record
from slimcast_codec.releases.targets import TARGETS
from slimcast_server.publishing.fleets.policy import RETIRED_AFTER, SECONDED, Policy
from slimcast_server.publishing.fleets.reports import Sighting

STALE_AFTER = timedelta(hours=2)  # behind the newest report; agents report at least hourly
CANARY_PATIENCE = timedelta(days=1)  # so that one that is off overnight keeps its turn
BEFORE_CANARIES = ("0.1.", "0.2.")  # the clients that ignore a record's list

NO_TARGET = "no target"  # for devices that have yet to meet variants, or that predate them

Condition = Literal["healthy", "soaking", "failed", "silent"]
Judged = Sequence[tuple[Sighting, Condition]]


@dataclass(frozen=True)
class Tally:
    """The reporting devices that a rollout includes. A silent one is neither well nor failed."""

    healthy: int = 0
    soaking: int = 0
    failed: int = 0
    silent: int = 0
    cause: str | None = None  # the commonest failure
    targets: dict[str, Tally] = field(default_factory=dict)  # each one's share, if any is known

    def __str__(self) -> str:
        if not self.devices:
            return "no device that reports is in this step"
        counts = f"{self.healthy} healthy, {self.soaking} soaking, {self.failed} failed"
        shares = "; ".join(f"{target}: {tally}" for target, tally in self.targets.items())
        total = f"{counts} and {self.silent} silent of {self.devices} devices"
        return f"{total} ({shares})" if len(self.targets) > 1 else total

    @property
    def devices(self) -> int:
        return self.healthy + self.soaking + self.failed + self.silent

    def fails(self, policy: Policy, *, seconded: bool = False) -> bool:
        """One failure never counts against a target, nor against the whole if `seconded`."""
        groups = [(self, seconded), *((each, True) for each in self.targets.values())]
        return any(
            each._over(policy) and not (needs_two and each.has_lone_failure(policy))
            for each, needs_two in groups
        )

    def passes(self, policy: Policy, *, seconded: bool = False) -> bool:
        """Devices with no target count only in the total, as they may be just the offline ones."""
        tallies = (self, *(tally for name, tally in self.targets.items() if name != NO_TARGET))
        enough = all(each._enough(policy) for each in tallies)
        failing = self.fails(policy, seconded=seconded)
        return enough and self.healthy >= policy.min_devices and not failing

    def has_lone_failure(self, policy: Policy) -> bool:
        """Whether one report is all that puts it over the limit. A limit of 0 means even that."""
        return self.failed == 1 and policy.max_failed > 0 and self._over(policy)

    def _over(self, policy: Policy) -> bool:
        return 100 * self.failed > policy.max_failed * self.devices

    def _enough(self, policy: Policy) -> bool:
        if self.has_lone_failure(policy):
            others = self.devices - 1
            return self.healthy >= SECONDED and 100 * self.healthy >= policy.min_healthy * others
        return 100 * self.healthy >= policy.min_healthy * self.devices


@dataclass(frozen=True)
class Roll:
    """A channel's devices, at one look."""

    tally: Tally
    step: Judged  # those that the rollout includes
    behind: Sequence[Sighting]  # the others, in the order in which it would reach them
    excused: int  # canaries that it does not wait for, since they are old or have long been silent
    newest: datetime  # of all the reports


class Census:
    """Tallies reports, and remembers since when each device has been well, by the store's clock.

    A device is healthy once two reports, a soak apart, both say so. One that reports well and then
    goes down therefore never is.
    """

    def __init__(self, soak: float, published: datetime) -> None:
        self._soak, self._published = timedelta(seconds=soak), published
        self._well_since: dict[str, datetime] = {}

    def take(self, record: Record, sightings: Sequence[Sighting]) -> Roll:
        """Sort the whole fleet's `sightings` into the rollout's devices and the others."""
        rollout = record.candidate
        assert rollout
        inside: list[Sighting] = []
        behind: list[Sighting] = []
        for each in sightings:
            if self._counts(record, each):
                is_old = each.report and each.report.client.startswith(BEFORE_CANARIES)
                includes = rollout.includes if is_old else record.includes
                (inside if includes(each.device) else behind).append(each)
        behind.sort(key=lambda each: rollout.percent_for(each.device))
        newest = max((each.last_contact for each in (*inside, *behind)), default=self._published)
        latest = max((each.last_contact for each in inside), default=self._published)
        judged = [(each, self._condition(record, each, latest)) for each in inside]
        some_well = any(condition == "healthy" for _, condition in judged)
        step = [
            (each, condition)
            for each, condition in judged
            if not (record.is_canary(each.device) and self._is_gone(each, newest, some_well))
        ]
        excused = len(record.canaries) - sum(record.is_canary(each.device) for each, _ in step)
        return Roll(_tally_by_target(step), step, behind, excused, newest)

    def _counts(self, record: Record, sighting: Sighting) -> bool:
        channel = sighting.report and sighting.report.channel
        retired = sighting.last_contact < self._published - RETIRED_AFTER
        return channel in (None, record.channel) and not retired

    def _is_gone(self, canary: Sighting, newest: datetime, others_are_well: bool) -> bool:
        """One that fell silent when the release came may be its victim, so it gets longer."""
        if canary.last_contact < self._published - STALE_AFTER:
            return others_are_well or newest - self._published > CANARY_PATIENCE
        return others_are_well and newest - canary.last_contact > CANARY_PATIENCE

    def _condition(self, record: Record, sighting: Sighting, newest: datetime) -> Condition:
        report, since = sighting.report, self._well_since.pop(sighting.device, None)
        if report is None or report.link_trouble or not record.candidate:
            return "silent"
        heard = report.sequence == record.sequence  # an older report is not about this step
        if report.standing in ("failed", "damaged", "held"):
            return "failed" if heard else "silent"
        if report.standing != "current" or report.release != record.candidate.release.id:
            return "silent"
        since = self._well_since[sighting.device] = since or sighting.last_contact
        if not heard or newest - sighting.last_contact > STALE_AFTER:
            return "silent"
        return "healthy" if sighting.last_contact - since >= self._soak else "soaking"


def target_of(sighting: Sighting) -> str:
    target = sighting.report and sighting.report.target
    return target if target and target in TARGETS else NO_TARGET


def _tally_by_target(judged: Judged) -> Tally:
    by_target = defaultdict(list)
    for each, condition in judged:
        by_target[target_of(each)].append((each, condition))
    if set(by_target) <= {NO_TARGET}:
        return _tally(judged)
    return replace(_tally(judged), targets={t: _tally(by_target[t]) for t in sorted(by_target)})


def _tally(judged: Judged) -> Tally:
    counts = Counter(condition for _, condition in judged)
    causes = Counter(
        each.problem or "It was rolled back or damaged on the device."
        for each, condition in judged
        if condition == "failed"
    )
    cause = causes.most_common(1)[0][0] if causes else None
    return Tally(counts["healthy"], counts["soaking"], counts["failed"], counts["silent"], cause)
