"""Judging one step of a rollout by the devices' reports. Nothing here reads a store or a clock."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from slimcast_codec.releases.records import CANARIES_ONLY, Record, Rollout
from slimcast_server.publishing.fleets.census import NO_TARGET, Census, Roll, Tally, target_of
from slimcast_server.publishing.fleets.comparing import QUORUM, Finding, compare
from slimcast_server.publishing.fleets.policy import Policy
from slimcast_server.publishing.fleets.reports import Sighting


@dataclass(frozen=True)
class Verdict:
    tally: Tally
    findings: tuple[Finding, ...]
    unchecked: tuple[str, ...]
    move: float | None = None  # the percentage to go to; 0 withdraws, and None stays
    passed: bool = False  # with no move, it was the last step
    cause: str | None = None  # of a withdrawal


class Judge:
    """Follows one release from look to look."""

    def __init__(self, policy: Policy, published: datetime) -> None:
        self._policy, self._census = policy, Census(policy.soak, published)

    def decide(self, record: Record, sightings: Sequence[Sighting]) -> Verdict:
        """Judge the record's rollout by the whole fleet's reports."""
        policy, rollout = self._policy, record.candidate
        assert rollout
        roll = self._census.take(record, sightings)
        if rollout.percent == CANARIES_ONLY:  # there may be fewer of them than a step needs
            policy = replace(policy, min_devices=min(policy.min_devices, roll.tally.devices or 1))
        findings = () if policy.ignore_figures else tuple(compare(record, roll, policy))
        verdict = Verdict(roll.tally, findings, tuple(_unchecked(roll, findings, policy)))

        # A fleet without figures has only its failures to go by, so there one is enough.
        if roll.tally.fails(policy, seconded=bool(findings)):
            return replace(verdict, move=0, cause=roll.tally.cause)
        if worse := [each for each in findings if each.state == "worse"]:
            cause = f"Worse {worse[0]}. If that is intended, set {worse[0].option}."
            return replace(verdict, move=0, cause=cause)

        step = policy.step_after(rollout.percent)
        wanted = [*_second_opinions(rollout, roll, policy), *_more_figures(findings, step)]
        if not roll.tally.devices:
            return replace(verdict, move=_first_devices(record, roll, step, wanted))
        if not (roll.tally.passes(policy, seconded=bool(findings)) or _needs_second(roll, policy)):
            return verdict
        if any(each.state == "waiting" and not each.wanted for each in findings):
            return verdict
        if wanted and step:
            return replace(verdict, move=min(step, max(wanted)))
        is_waiting = any(each.state == "waiting" for each in findings)
        if is_waiting or not roll.tally.passes(policy, seconded=bool(findings)):
            return verdict
        if step == 100:  # after which nothing is watched, so every target must have had its turn
            step = _step_to_every_target(rollout, roll) or step
        return replace(verdict, move=step, passed=True)


def _first_devices(
    record: Record, roll: Roll, step: float | None, wanted: Sequence[float]
) -> float | None:
    """Widen a step that has no device, if it is the canaries' or if the figures need devices."""
    if not (step and any(s.report and s.report.sequence == record.sequence for s in roll.behind)):
        return None
    if record.candidate and record.candidate.percent == CANARIES_ONLY and step < 100:
        return step
    return min(step, max(wanted)) if wanted else None


def _needs_second(roll: Roll, policy: Policy) -> bool:
    """Whether all is well but for one failure, which too few other devices contradict."""
    tally = roll.tally
    lone = any(each.has_lone_failure(policy) for each in (tally, *tally.targets.values()))
    return lone and 100 * tally.healthy >= policy.min_healthy * (tally.devices - 1)


def _second_opinions(rollout: Rollout, roll: Roll, policy: Policy) -> Iterator[float]:
    """Yield the percentages that would bring in devices to confirm a lone failure, or not."""
    for target, tally in ((None, roll.tally), *roll.tally.targets.items()):
        if tally.has_lone_failure(policy) and tally.devices < QUORUM and target != NO_TARGET:
            others = [each for each in roll.behind if target in (None, target_of(each))]
            coming = (rollout.percent_for(each.device) for each in others[: QUORUM - tally.devices])
            yield from (percent for percent in coming if percent < 100)


def _more_figures(findings: Sequence[Finding], step: float | None) -> Iterator[float]:
    """A target with too few devices so far needs more only before the end, or if it waits."""
    for each in findings:
        if each.wanted and (each.target is None or each.state == "waiting" or step == 100):
            yield each.wanted


def _step_to_every_target(rollout: Rollout, roll: Roll) -> float:
    """Return the least percentage that includes a device of each target, or 0 if this one does.

    A target that only 100% would include is left out.
    """
    least: dict[str, float] = {}
    for each in roll.behind:
        if target_of(each) not in (NO_TARGET, *roll.tally.targets):
            least.setdefault(target_of(each), rollout.percent_for(each.device))
    return max((percent for percent in least.values() if percent < 100), default=0)


def _unchecked(roll: Roll, findings: Sequence[Finding], policy: Policy) -> Iterator[str]:
    if not findings:
        why = "fewer than two devices send figures of their calls"
        why = "the figures are ignored" if policy.ignore_figures else why
        yield f"latency, errors and answers: {why}"
    elif not policy.min_answers:
        yield "answers: --min-answers is 0"
    yield from (str(each) for each in findings if each.state == "unchecked")
    for each, condition in roll.step:
        groups = roll.tally, roll.tally.targets.get(target_of(each), roll.tally)
        if condition == "failed" and any(group.has_lone_failure(policy) for group in groups):
            yield f"the failure on {each.device}: no other device confirms it"
    if roll.excused:
        yield (
            f"{roll.excused} of the canaries: they do not report on this channel, have long been "
            "silent, or run a client before 0.3"
        )
