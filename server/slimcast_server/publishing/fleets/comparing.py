"""Comparing a rollout's devices with their own past, and with the devices that stayed behind.

Each device has one vote on each measure, whatever its numbers. It votes "worse" if it has changed
by more than the limit, beyond what the median device behind did over the same hours. The devices
behind vote too, which shows how often scenes and heat alone give such a vote. A release is worse
only if its own devices give far more of them.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Literal

from slimcast_client.usage import Tally, Usage
from slimcast_codec.releases.records import Record
from slimcast_server.publishing.fleets.census import NO_TARGET, STALE_AFTER, Roll, target_of
from slimcast_server.publishing.fleets.measures import (
    COMMON,
    DAY,
    LAST_MOMENTS,
    RARE,
    SHORTEST_PAST,
    USUAL_ANSWERS,
    Measure,
    Reading,
    Windows,
    measures,
    recent,
)
from slimcast_server.publishing.fleets.policy import SECONDED, Policy
from slimcast_server.publishing.fleets.reports import Sighting

SIGNIFICANCE = 0.001  # far under the 1% that is aimed at, since a watch looks many times
# A broken release is worse on nearly every device, while dusk and heat reach only some of them.
SPLIT = 1 / 5  # the fraction of votes for "well" from which a vote counts as split
SPLIT_SIGNIFICANCE = 1e-6
QUORUM = 3  # the fewest devices of which two can outvote one
MOST_ASKED = 9  # devices that a split vote is widened to
MOST_BEHIND = 200  # devices of each target that are compared with; more would add only time
MOST_PEERS = 20  # of those, for a device that has no past
WEEKEND = 3 * DAY
CONTROLS_DUE = 2 * 3600  # seconds that the devices behind, which report hourly, are waited for

# "waiting" holds a rollout where it is, and "unchecked" does not.
State = Literal["well", "worse", "waiting", "unchecked"]


@dataclass(frozen=True)
class Finding:
    """How one measure of one model stands, on one target or with None on all."""

    measure: str
    part: str  # of a bundle, as the devices name it
    target: str | None
    state: State
    devices: int  # in the step, with something to compare with
    well: int
    worse: int
    behind: int  # devices that stayed behind and have a vote
    worse_behind: int
    before: float | None  # medians over the devices that vote, or that vote "worse" if it is
    now: float | None
    unit: str
    option: str
    wanted: float | None = None  # the percentage that would bring in the devices that it lacks

    def __str__(self) -> str:
        subject = self.measure + (f" of {self.part[:64]}" if self.part else "")
        subject += f" on {self.target}" if self.target else ""
        if self.state == "unchecked":
            if self.worse:
                return f"{subject}: worse on one device, with too few others to confirm it"
            return f"{subject}: fewer than two devices have figures to compare"
        if self.now is None and self.measure == "latency":
            return (
                f"{subject}: too few calls so far, on {self.devices} devices; an application "
                "takes a release up when it restarts or calls `refresh`"
            )
        if self.now is None:
            return f"{subject}: too few calls or answers so far, on {self.devices} devices"
        figures = f"{subject}: {self.now:.3g} {self.unit}, against {self.before:.3g} before"
        votes = f"worse on {self.worse} and well on {self.well} of {self.devices} devices"
        behind = f", and worse on {self.worse_behind} of {self.behind} that stayed behind"
        if not self.behind:
            behind = ", with no vote from a device that stayed behind" if self.worse else ""
        return f"{figures}; {votes}{behind}"


@dataclass(frozen=True)
class _Device:
    target: str
    percent: float  # that includes it
    calls: Windows
    soaked: bool = True


def compare(record: Record, roll: Roll, policy: Policy) -> list[Finding]:
    """Return the findings, or none if the fleet sends no figures."""
    takers = [
        (each, state == "healthy") for each, state in roll.step if state in ("healthy", "soaking")
    ]
    stayers = _sample_behind(record, roll)
    names = [{*_present(record, each), *_past(record, each)} for each, _ in takers]
    names += [{*_past(record, each)} for each in stayers]
    called = _seconded([{*_present(record, each)} for each, soaked in takers if soaked])
    findings = []
    for part in _seconded(names):
        starts = [_start(each, _present(record, each).get(part)) for each, _ in takers]
        start = _late(starts) if starts else roll.newest.timestamp()
        step = [_taker(record, each, soaked, part, policy) for each, soaked in takers]
        behind = [_stayer(record, each, part, start, policy) for each in stayers]
        if called and part not in called:  # a bundle may have lost it, or call it seldom
            step = behind = []
        elapsed = roll.newest.timestamp() - start
        for measure in measures(policy):
            for target, ours, theirs in _groups(step, behind):
                finding = _finding(measure, ours, theirs, elapsed)
                if measure.always or finding.devices >= SECONDED:
                    findings.append(replace(finding, part=part, target=target))
    return findings


def _sample_behind(record: Record, roll: Roll) -> list[Sighting]:
    """Take the first that the rollout would reach, which is a fair draw."""
    counts: Counter[str] = Counter()
    sample = []
    for each in roll.behind:
        is_live = roll.newest - each.last_contact <= STALE_AFTER
        if is_live and counts[target_of(each)] < MOST_BEHIND and _past(record, each):
            counts[target_of(each)] += 1
            sample.append(each)
    return sample


def _present(record: Record, sighting: Sighting) -> dict[str, Usage]:
    figures = sighting.report and sighting.report.figures
    rollout = record.candidate
    return figures.parts if figures and rollout and figures.release == rollout.release.id else {}


def _past(record: Record, sighting: Sighting) -> dict[str, Usage]:
    """Return the calls of the release before. A withdrawn one's are nothing to be held to."""
    report, rollout = sighting.report, record.candidate
    if not (report and report.figures and rollout):
        return {}
    has_switched = report.figures.release == rollout.release.id
    figures = report.previous_figures if has_switched else report.figures
    return figures.parts if figures and figures.release not in record.withdrawn else {}


def _seconded(names: Sequence[set[str]]) -> list[str]:
    counts = Counter(name for each in names for name in each)
    return sorted(name for name, count in counts.items() if count >= SECONDED)


def _start(sighting: Sighting, usage: Usage | None) -> float:
    periods = usage.periods if usage else ()
    return sighting.last_contact.timestamp() - max((p.age + p.seconds for p in periods), default=0)


def _late(starts: Sequence[float]) -> float:
    """Return when the latest large group switched: at the upper quartile, and not by one device."""
    latest = len(starts) - (2 if len(starts) >= QUORUM else 1)
    return sorted(starts)[min(3 * len(starts) // 4, latest)]


def _taker(record: Record, sighting: Sighting, soaked: bool, part: str, policy: Policy) -> _Device:
    """Canaries are not drawn at random, and may all be in one office whose lights are out."""
    present, past = (each(record, sighting).get(part, Usage()) for each in (_present, _past))
    span = sighting.last_contact.timestamp() - _start(sighting, present)
    if past.periods and past.periods[0].age > span + WEEKEND:  # its application had stopped
        past = Usage()
    calls = _windows(present.total, past, span, policy)
    calls = replace(calls, must_be_sudden=record.is_canary(sighting.device) and span < WEEKEND)
    return _Device(target_of(sighting), 0, calls, soaked)


def _stayer(record: Record, sighting: Sighting, part: str, start: float, policy: Policy) -> _Device:
    """Cut a device's calls at `start`. A period across it would bring daylight into a night."""
    assert record.candidate
    usage = _past(record, sighting).get(part, Usage())
    span = sighting.last_contact.timestamp() - start
    if usage.periods and usage.periods[0].age > span + WEEKEND:
        usage = Usage()
    since = sum(each.age + each.seconds <= span for each in usage.periods)
    if not since and usage.periods and usage.periods[0].age < span:
        since = 1
    now = Tally.total(each.tally for each in usage.periods[:since])
    calls = _windows(now, usage, span, policy, since)
    return _Device(target_of(sighting), record.candidate.percent_for(sighting.device), calls)


def _windows(now: Tally, past: Usage, span: float, policy: Policy, skipped: int = 0) -> Windows:
    if not past.periods:  # a crowded report has only its totals
        return Windows(now, past.total, past.total, past.total, span)
    seconds, answers = max(span, SHORTEST_PAST), USUAL_ANSWERS if past.total.answers else 0
    before = recent(past.periods[skipped:], seconds, policy.min_calls, answers)
    last = recent(past.periods[skipped:], LAST_MOMENTS, policy.min_calls)
    return Windows(now, before, past.total, last, span)


def _groups(
    step: Sequence[_Device], behind: Sequence[_Device]
) -> Iterator[tuple[str | None, Sequence[_Device], Sequence[_Device]]]:
    yield None, step, behind
    targets = {each.target for each in (*step, *behind)}
    for target in sorted(targets - {NO_TARGET}) if len(targets) > 1 else ():
        ours, theirs = ([d for d in each if d.target == target] for each in (step, behind))
        yield target, ours, theirs


def _finding(
    measure: Measure, step: Sequence[_Device], behind: Sequence[_Device], elapsed: float
) -> Finding:
    able = [each for each in behind if measure.applies(each.calls)]
    controls = [reading for each in able if (reading := measure.read(each.calls))]
    drift = max(0, median(each.change for each in controls)) if len(controls) >= QUORUM else 0
    witnesses = list(_witnesses(measure, step, able))
    well, worse = _votes([reading for _, reading in witnesses if reading], measure.limit + drift)
    well_behind, worse_behind = _votes(controls, measure.limit + drift)

    usual = [each.calls.usual for each, _ in witnesses if measure.applies(each.calls)]
    chance = median(map(measure.chance, usual)) if usual else RARE
    chance = RARE if elapsed >= DAY else min(max(chance, RARE), COMMON)
    voters, devices = len(well) + len(worse), len(witnesses)
    is_split = voters == devices and len(well) >= SPLIT * voters
    lacking = SECONDED if is_split and QUORUM <= devices < MOST_ASKED else QUORUM - devices

    state: State = "waiting"
    # Devices behind whose night began earlier would hide a release that goes blind at once.
    counts = [
        (len(worse), len(worse_behind)),
        (sum(each.is_sudden for each in worse), sum(each.is_sudden for each in worse_behind)),
    ]
    if any(
        _is_beyond_chance(ours, len(well), theirs, len(well_behind), chance)
        for ours, theirs in counts
    ):
        are_awaited = len(controls) < QUORUM <= len(able) and elapsed < CONTROLS_DUE
        state = "waiting" if are_awaited else "worse"
    elif len(well) >= max(SECONDED, len(worse) + 1, devices / 4):
        state = "well"
    elif devices < SECONDED or (len(well), len(worse), devices) == (1, 1, SECONDED):
        state = "unchecked"
    all_soaked = all(each.soaked for each, _ in witnesses)
    wants_more = state in ("waiting", "unchecked") and lacking > 0 and all_soaked
    coming = [each.percent for each in able[:lacking] if each.percent < 100] if wants_more else []
    shown = worse if state == "worse" else [*well, *worse]
    return Finding(
        measure=measure.name,
        part="",
        target=None,
        state=state,
        devices=devices,
        well=len(well),
        worse=len(worse),
        behind=len(well_behind) + len(worse_behind),
        worse_behind=len(worse_behind),
        before=median(each.before for each in shown) if shown else None,
        now=median(each.now for each in shown) if shown else None,
        unit=measure.unit,
        option=measure.option,
        wanted=max(coming) if coming and devices + len(coming) >= SECONDED else None,
    )


def _witnesses(
    measure: Measure, step: Sequence[_Device], behind: Sequence[_Device]
) -> Iterator[tuple[_Device, Reading | None]]:
    """Yield the devices that can have a vote, with their readings once they have soaked.

    One with no past is held to the worst but one of its target's devices behind.
    """
    for device in step:
        calls = device.calls
        if measure.applies(calls):
            yield device, measure.read(calls) if device.soaked else None
        elif calls.now.calls and not calls.usual.calls:
            peers = [each.calls for each in behind if each.target == device.target][:MOST_PEERS]
            pairs = (
                Windows(calls.now, each.now, each.usual, each.now, calls.seconds) for each in peers
            )
            found = [r for pair in pairs if measure.applies(pair) and (r := measure.read(pair))]
            if len(found) >= QUORUM:
                found.sort(key=lambda reading: reading.change)
                yield device, found[1] if device.soaked else None


def _votes(readings: Sequence[Reading], limit: float) -> tuple[list[Reading], list[Reading]]:
    well = [each for each in readings if each.change <= limit and each.can_clear]
    return well, [each for each in readings if each.change > limit and each.can_blame]


def _is_beyond_chance(
    worse: int, well: int, worse_behind: int, well_behind: int, chance: float
) -> bool:
    significance = SPLIT_SIGNIFICANCE if well >= SPLIT * (worse + well) else SIGNIFICANCE
    is_enough = worse >= max(SECONDED, (worse + well) / 3)
    return (
        is_enough and _tail(worse, worse + well, worse_behind, well_behind, chance) <= significance
    )


def _tail(worse: int, voters: int, worse_behind: int, well_behind: int, chance: float) -> float:
    """Return the probability of so many votes for "worse", if the release changes nothing.

    It is the tail of a beta-binomial distribution. Its prior has the mean `chance` and the weight
    of half such a vote, so it decides only where few devices stay behind.
    """
    a, b = 0.5 + worse_behind, 0.5 / chance - 0.5 + well_behind

    def log_beta(x: float, y: float) -> float:
        return math.lgamma(x) + math.lgamma(y) - math.lgamma(x + y)

    def mass(count: int) -> float:
        log_ways = -log_beta(count + 1, voters - count + 1) - math.log(voters + 1)
        return math.exp(log_ways + log_beta(a + count, b + voters - count) - log_beta(a, b))

    return sum(map(mass, range(worse, voters + 1)))
