"""What one device's figures say: how its latency, errors and answers have changed."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from slimcast_client.usage import Period, Tally
from slimcast_server.publishing.fleets.policy import Policy

DAY = 86_400
SHORTEST_PAST = 900  # seconds
LAST_MOMENTS = 120  # seconds before a switch, which tell whether the scene was empty already
USUAL_ANSWERS = 30  # that a device's past must hold for their absence to mean anything
MISSED_ANSWERS = 20  # that must have been due before it counts as having lost them
SEEN_ANSWERS = 10  # that it must give before it counts as still finding things
FEWEST_ERRORS = 3  # that are more than a mishap
RARE, COMMON = 0.02, 0.2  # the range of the chance that a good release looks worse on one device


@dataclass(frozen=True)
class Windows:
    """One model's calls on one device, on both sides of the start of a rollout."""

    now: Tally
    before: Tally  # over about as long, or over longer if that held too little
    usual: Tally  # all its calls on the earlier release
    last: Tally  # in its last moments before
    seconds: float  # since the start
    must_be_sudden: bool = False  # whether a scene that was empty already excuses any loss


@dataclass(frozen=True)
class Reading:
    before: float
    now: float
    change: float  # higher is worse; the logarithm of a ratio, or for errors a difference
    can_blame: bool = True  # whether there is enough to show that it is worse
    can_clear: bool = True  # and that it is not
    is_sudden: bool = True  # whether it would be to blame by its last moments before, too


@dataclass(frozen=True)
class Measure:
    name: str
    unit: str
    option: str  # that sets its limit
    limit: float  # on a reading's change
    applies: Callable[[Windows], bool]  # whether the device's past gives something to compare with
    read: Callable[[Windows], Reading | None]  # None with too few calls
    chance: Callable[[Tally], float] = lambda usual: RARE  # that the scene alone makes it worse
    always: bool = True  # whether it is worth saying that it could not be checked


def measures(policy: Policy) -> list[Measure]:
    """List what the policy checks. A classifier always answers, so it has two more checks."""
    least = policy.min_calls

    def latency(calls: Windows) -> Reading | None:
        before, now = (each.latency.quantile_ms(0.5) for each in (calls.before, calls.now))
        if not (before and now and calls.now.latency.count >= least):
            return None
        return Reading(before, now, math.log(now / before))

    def errors(calls: Windows) -> Reading | None:
        if calls.now.calls < least:
            return None
        before, now = (100 * each.errors / each.calls for each in (calls.before, calls.now))
        return Reading(before, now, now - before, can_blame=calls.now.errors >= FEWEST_ERRORS)

    def answers(calls: Windows) -> Reading | None:
        now, before = calls.now, calls.before.answers_per_call or 0
        if not (reading := _kept(now.answers, now.decoded, least, before)):
            return None
        due = (calls.last.answers_per_call or 0) * now.decoded
        is_sudden = due >= MISSED_ANSWERS and 100 * now.answers < policy.min_answers * due
        # A night or a dawn would clear a release that is nearly blind, until a day has passed.
        floor = (calls.usual.answers_per_call or 0) * policy.min_answers / 100
        return replace(
            reading,
            can_blame=reading.can_blame and (is_sudden or not calls.must_be_sudden),
            can_clear=reading.can_clear and (reading.now >= floor or calls.seconds >= DAY),
            is_sudden=is_sudden,
        )

    def scores(calls: Windows) -> Reading | None:
        before, now = calls.before.mean_score, calls.now.mean_score
        if not before or now is None or calls.now.decoded < least:
            return None
        return Reading(before, now, math.log(max(before, 1e-9) / max(now, 1e-9)))

    def variety(calls: Windows) -> Reading | None:
        before = _other_classes(calls.usual) / calls.usual.decoded
        return _kept(_other_classes(calls.now), calls.now.decoded, least, before)

    def classifies(calls: Windows) -> bool:
        usual = calls.usual
        return usual.answers == usual.decoded >= least and not usual.empty

    def has_variety(calls: Windows) -> bool:
        is_hidden = calls.now.answers and not calls.now.classes  # as by encryption
        return classifies(calls) and _other_classes(calls.usual) >= USUAL_ANSWERS and not is_hidden

    found = [
        Measure(
            "latency",
            "ms",
            "--max-slowdown",
            math.log(policy.max_slowdown),
            lambda calls: calls.before.latency.count >= least,
            latency,
        ),
        Measure(
            "errors",
            "in 100 calls",
            "--max-errors",
            policy.max_errors,
            lambda calls: calls.before.calls >= least,
            errors,
        ),
    ]
    if not policy.min_answers:
        return found
    loss = math.log(100 / policy.min_answers)
    return [
        *found,
        Measure(
            "answers",
            "a call",
            "--min-answers",
            loss,
            lambda calls: calls.before.answers >= USUAL_ANSWERS,
            answers,
            lambda usual: usual.empty / max(usual.decoded, 1),
        ),
        Measure(
            "scores",
            "on average",
            "--min-answers",
            loss / 2,  # by default, half the mean score in place of a quarter of the answers
            classifies,
            scores,
            always=False,
        ),
        Measure(
            "answers outside the commonest class",
            "a call",
            "--min-answers",
            loss,
            has_variety,
            variety,
            lambda usual: 1 - _other_classes(usual) / usual.decoded,
            always=False,
        ),
    ]


def recent(periods: Sequence[Period], seconds: float, calls: int, answers: int = 0) -> Tally:
    """Add up the newest periods, until they cover this long and hold this much, or end."""
    taken = []
    for period in periods:
        taken.append(period.tally)
        calls, answers = calls - period.tally.calls, answers - period.tally.answers
        covered = period.age + period.seconds - periods[0].age
        if covered >= seconds and calls <= 0 and answers <= 0:
            break
    return Tally.total(taken)


def _kept(answers: int, calls: int, least: int, before: float) -> Reading | None:
    """Compare the answers with those due at the earlier rate. Half of one keeps 0 in range."""
    if calls < least:
        return None
    change = math.log((before * calls + 0.5) / (answers + 0.5))
    were_due = before * calls >= MISSED_ANSWERS
    return Reading(before, answers / calls, change, were_due, answers >= SEEN_ANSWERS)


def _other_classes(tally: Tally) -> int:
    return tally.answers - max(each.answers for each in tally.classes) if tally.classes else 0
