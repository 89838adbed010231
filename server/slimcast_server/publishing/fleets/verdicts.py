"""Judging one step of a rollout by the devices' reports. Nothing here reads a store or a clock."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Literal

from slimcast_codec.releases.records import Record
from slimcast_codec.releases.targets import TARGETS
from slimcast_server.publishing.errors import PublishError
from slimcast_server.publishing.fleets.reports import Sighting

RETIRED_AFTER = timedelta(days=7)  # of silence before the release was published
STALE_AFTER = timedelta(hours=2)  # behind the newest report; agents report at least hourly

NO_TARGET = "no target"  # for devices that have yet to meet variants, or that predate them

Condition = Literal["healthy", "soaking", "failed", "silent"]


@dataclass(frozen=True)
class Policy:
    """When to widen a rollout, and when to withdraw it. Shares are of the devices in the step."""

    steps: Sequence[float] = (10, 25, 50, 100)
    min_healthy: float = 90  # percent
    max_failed: float = 5  # percent
    min_devices: int = 1  # that must be healthy
    soak: float = 300  # seconds over which a device must keep reporting healthy

    def __post_init__(self) -> None:
        steps = list(self.steps)
        if not steps or steps != sorted(set(steps)) or not all(0 < s <= 100 for s in steps):
            raise PublishError("The steps must be rising percentages, such as 10,50,100.")
        shares = 0 < self.min_healthy <= 100 and 0 <= self.max_failed < 100
        if not (
            shares and self.min_devices >= 1 and 0 <= self.soak <= RETIRED_AFTER.total_seconds()
        ):
            raise PublishError(
                "The healthy share must be above 0 and the failed one under 100 percent, the "
                "devices at least 1, and the soak from 0 seconds to 7 days."
            )

    def step_after(self, percent: float) -> float | None:
        return next((step for step in self.steps if step > percent), None)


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
        return f"{total} ({shares})" if shares else total

    @property
    def devices(self) -> int:
        return self.healthy + self.soaking + self.failed + self.silent

    def fails(self, policy: Policy) -> bool:
        tallies = (self, *self.targets.values())
        return any(100 * each.failed > policy.max_failed * each.devices for each in tallies)

    def passes(self, policy: Policy) -> bool:
        """Devices with no target count only in the total, as they may be just the offline ones."""
        tallies = (self, *(tally for name, tally in self.targets.items() if name != NO_TARGET))
        enough = all(100 * each.healthy >= policy.min_healthy * each.devices for each in tallies)
        return enough and self.healthy >= policy.min_devices and not self.fails(policy)


class Census:
    """Tallies reports, and remembers since when each device has been well, by the store's clock.

    A device is healthy once two reports, a soak apart, both say so. One that reports well and then
    goes down therefore never is.
    """

    def __init__(self, soak: float, published: datetime) -> None:
        self._soak, self._published = timedelta(seconds=soak), published
        self._well_since: dict[str, datetime] = {}

    def tally(self, record: Record, sightings: Sequence[Sighting]) -> Tally:
        """Count the `sightings`, which are those of the devices that the rollout includes."""
        counted = [each for each in sightings if self._counts(record, each)]
        newest = max((each.last_contact for each in counted), default=self._published)
        judged = [(each, self._condition(record, each, newest)) for each in counted]
        by_target = defaultdict(list)
        for each, condition in judged:
            by_target[_target(each)].append((each, condition))
        if set(by_target) <= {NO_TARGET}:
            return _tally(judged)
        return replace(_tally(judged), targets={t: _tally(by_target[t]) for t in sorted(by_target)})

    def step_to_every_target(self, record: Record, sightings: Sequence[Sighting]) -> float:
        """Return the least percentage that includes a device of each target, or 0 with none.

        `sightings` are the whole fleet's. A target that only 100% would include is left out.
        """
        least: dict[str, float] = {}
        for each in sightings:
            if record.candidate and self._counts(record, each) and _target(each) != NO_TARGET:
                percent = record.candidate.percent_for(each.device)
                least[_target(each)] = min(percent, least.get(_target(each), percent))
        return max((percent for percent in least.values() if percent < 100), default=0)

    def _counts(self, record: Record, sighting: Sighting) -> bool:
        channel = sighting.report and sighting.report.channel
        retired = sighting.last_contact < self._published - RETIRED_AFTER
        return channel in (None, record.channel) and not retired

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


def _target(sighting: Sighting) -> str:
    target = sighting.report and sighting.report.target
    return target if target and target in TARGETS else NO_TARGET


def _tally(judged: Sequence[tuple[Sighting, Condition]]) -> Tally:
    counts = Counter(condition for _, condition in judged)
    causes = Counter(
        each.problem or "It was rolled back or damaged on the device."
        for each, condition in judged
        if condition == "failed"
    )
    cause = causes.most_common(1)[0][0] if causes else None
    return Tally(counts["healthy"], counts["soaking"], counts["failed"], counts["silent"], cause)
