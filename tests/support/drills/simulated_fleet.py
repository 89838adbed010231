"""A simulated fleet of cameras, whose reports go to the real verdicts of `rollout --watch`.

Time passes in slots of five minutes, which is how often an application writes its figures.
"""

import hashlib
import math
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone

import numpy as np
from msgspec.structs import replace

from slimcast_client.agent import DeviceReport
from slimcast_client.usage import Figures, Latency, Period, Tally, Usage
from slimcast_client.usage.figures import BUCKETS_PER_DOUBLING, bucket_of
from slimcast_codec.releases.records import (
    CANARIES_ONLY,
    Blob,
    Record,
    Release,
    Rollout,
    canary_tag,
)
from slimcast_server.publishing import Policy, Sighting
from slimcast_server.publishing.fleets.verdicts import Judge

SLOT, HOUR, DAY = 300, 12, 288  # seconds; slots; slots
PAST, LIMIT = 2 * DAY, 4 * DAY  # slots before the release, and until the watch is given up
AGES = (0, 1, 2, 4, 7, 12, 21, 36, 63, 110, 190, 330, PAST)  # periods lengthen, as a device's do
PUBLISHED = datetime(2030, 1, 1, tzinfo=timezone.utc)
SPEEDS = {"jetpack6": (6, 12, 25), "jetpack5": (20, 45), "cpu": (60, 110, 200)}  # ms, by board
OLD, NEW = (
    Release(blob, 1, blob)
    for blob in (Blob(hashlib.sha256(word).hexdigest(), 1) for word in (b"old", b"new"))
)


@dataclass(frozen=True)
class Change:
    """What the new release does, as factors on the old one's answers and time."""

    answers: float = 1
    time: float = 1
    errors: float = 0  # the share of calls that fail
    only_on: str | None = None


@dataclass(frozen=True)
class Ending:
    outcome: str
    percent: float  # the widest that it went
    passed: int  # steps that it was found well at
    devices: int  # that had it
    hours: float
    cause: str | None = field(default=None, compare=False)


def spells(rng, mean_on, mean_off):
    """Return whether each slot is in a spell. Spells and gaps have these mean lengths."""
    count = 8 + 3 * (PAST + LIMIT) // (mean_on + mean_off)
    lengths = rng.geometric(np.tile([1 / mean_off, 1 / mean_on], count))
    return np.resize(np.repeat(np.tile([False, True], count), lengths), PAST + LIMIT)


class Camera:
    def __init__(self, rng, name, target, hour, calls, busy, weather, heat):
        self.name, self.target, self.rng = name, target, rng
        self.ms = rng.choice(SPEEDS[target]) * rng.lognormal(0, 0.1)
        hours = (hour + np.arange(-PAST, LIMIT) / HOUR) % 24
        opens, closes = rng.normal(7, 0.7), rng.normal(19, 1)
        is_day = (opens < hours) & (hours < closes)
        night = rng.choice((0, 0.03, 0.5), p=(0.5, 0.35, 0.15))
        scene = 0 if rng.random() < 0.15 else busy * rng.lognormal(0, 1)
        bursts = np.where(spells(rng, 2, 24), 6, 1) * np.where(spells(rng, 4, 20), 0, 1)
        noise = rng.gamma(3, 1 / 3, len(hours))
        self.rate = scene * np.where(is_day, 1, night) * bursts * noise * weather
        working = is_day if rng.random() < 0.1 else True
        self.calls = rng.poisson(calls * rng.lognormal(0, 0.5), len(hours)) * working
        self.calls *= ~spells(rng, 6, 600)  # the application is down
        self.flaky = np.where(spells(rng, 2, 40), 0.2, 0) if rng.random() < 0.03 else 0
        is_hot = (hours > 13) & (hours < 17) | heat
        self.throttled = spells(rng, 2, 150) | (is_hot & spells(rng, 6, 3) & (rng.random() < 0.3))
        self.penalty = round(BUCKETS_PER_DOUBLING * math.log2(rng.uniform(1.3, 2.2)))
        self.old, self.new, self.switched = self._counted(Change()), None, None

    def switch(self, slot, change):
        self.switched = slot
        self.new = self._counted(change if change.only_on in (None, self.target) else Change())

    def _counted(self, change):
        """Return the bucket of a call's time, and running sums of what the calls came to."""
        rate = self.rate * change.answers
        errors = np.rint(self.calls * np.minimum(1, self.flaky + change.errors)).astype(int)
        done = self.calls - errors
        found = self.rng.poisson(done * -np.expm1(-rate)).clip(max=done)
        answers = np.maximum(found, np.rint(done * rate).astype(int)) * (found > 0)
        columns = self.calls, errors, done - found, answers, done * self.throttled
        sums = np.cumsum(np.stack(columns, 1), 0)
        return bucket_of(self.ms * change.time), np.vstack([np.zeros((1, 5), int), sums])

    def _usage(self, counted, first, last, now):
        bucket, sums = counted
        edges = [last - age for age in AGES if last - age > first] + [first]
        rows = sums[edges]
        parts = [self._tally(bucket, *row) for row in (rows[:-1] - rows[1:]).tolist()]
        periods = (
            Period((now - end) * SLOT, (end - start) * SLOT, tally)
            for end, start, tally in zip(edges, edges[1:], parts, strict=False)
            if tally.calls
        )
        total = self._tally(bucket, *(rows[0] - rows[-1]).tolist())
        return {"": Usage(total, tuple(periods))} if total.calls else {}

    def _tally(self, bucket, calls, errors, empty, answers, slow):
        done = calls - errors
        quick, gap = done - slow, (0,) * (self.penalty - 2)
        counts = (quick - quick // 3, quick // 3, *gap, slow - slow // 3, slow // 3)
        latency = Latency(bucket, counts if slow else counts[:2])
        return Tally(calls, errors, done, empty, answers, 0.6 * answers, latency)

    def sighting(self, slot, sequence):
        moved = self.switched is not None
        last = self.switched if moved else slot
        figures, previous = Figures(OLD.id, parts=self._usage(self.old, 0, last, slot)), None
        if moved:
            parts = self._usage(self.new, self.switched, slot, slot)
            figures, previous = Figures(NEW.id, parts=parts), figures
        report = DeviceReport(
            client="0.3.0",
            standing="current",
            channel="stable",
            sequence=sequence,
            release=figures.release,
            target=self.target,
            figures=figures,
            previous_figures=previous,
        )
        return Sighting(self.name, moment(slot), report, None)


def moment(slot):
    return PUBLISHED + timedelta(seconds=(slot - PAST) * SLOT)


def cameras(rng, size, canaries):
    """Draw a fleet: its hardware, its time zones, its traffic, and the hour of the release.

    Canaries share one office, and so its hours and its weather.
    """
    targets = rng.permutation(list(SPEEDS))
    mix = ((1, 0, 0), (0.7, 0.3, 0), (0.6, 0.3, 0.1))[rng.integers(3)]
    zones = ((0,), (0, 1, -5), (0, -5, -8, 8, 2))[rng.integers(3)]
    hour, busy = rng.uniform(0, 24), rng.choice((0.05, 0.5, 5))
    calls = rng.choice((30, 300, 3000))  # in a slot
    weathers = {zone: np.where(spells(rng, 24, 250), 0.2, 1) for zone in zones}
    heats = {zone: spells(rng, 24, 500) for zone in zones}
    fleet = []
    for number in range(size):
        zone = zones[0] if number < canaries else zones[rng.integers(len(zones))]
        target, place = str(rng.choice(targets, p=mix)), (weathers[zone], heats[zone])
        fleet.append(Camera(rng, f"camera-{number}", target, hour + zone, calls, busy, *place))
    return fleet


def simulate(seed, size, change, *, canaries=0, policy=None, tamper=None):
    """Watch one release, from 10% or from the canaries. `tamper` may alter each look's sightings.

    The watch looks at every slot for an hour after each move, and then less and less often.
    """
    rng = np.random.default_rng(seed)
    fleet, policy = cameras(rng, size, canaries), policy or Policy()
    rollout = Rollout(NEW, CANARIES_ONLY if canaries else policy.steps[0], str(seed))
    tags = tuple(canary_tag("model", each.name) for each in fleet[:canaries])
    record = Record(
        name="model", channel="stable", sequence=1, stable=OLD, candidate=rollout, canaries=tags
    )
    judge, slot, moved, passed = Judge(policy, PUBLISHED), PAST, PAST, 0
    while True:
        for camera in fleet:
            if camera.switched is None and record.includes(camera.name):
                camera.switch(slot, change)
        sightings = [camera.sighting(slot, record.sequence) for camera in fleet]
        verdict = judge.decide(record, tamper(record, sightings) if tamper else sightings)
        passed += verdict.passed
        outcome = {0: "withdrawn", 100: "complete"}.get(verdict.move)
        if verdict.move and not outcome:
            rollout, moved = replace(rollout, percent=verdict.move), slot
            record = replace(record, sequence=record.sequence + 1, candidate=rollout)
            continue
        slot += 1 + (slot - moved) // HOUR
        if outcome or slot >= PAST + LIMIT:
            had = sum(camera.switched is not None for camera in fleet)
            waiting = "; ".join(str(each) for each in verdict.findings if each.state == "waiting")
            hours = (sightings[0].last_contact - PUBLISHED) / timedelta(hours=1)
            cause = verdict.cause or waiting
            return Ending(outcome or "waiting", rollout.percent, passed, had, hours, cause)
