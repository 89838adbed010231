"""What a rollout makes of the devices' figures. benchmarks/rollouts.py measures its errors."""

import random
from dataclasses import replace
from datetime import timedelta

import pytest
from msgspec import structs

from slimcast_client.agent import DeviceReport
from slimcast_client.usage import ClassCount, Figures, Latency, Period, Tally, Usage
from slimcast_codec.releases.records import CANARIES_ONLY, Record, Rollout, canary_tag
from slimcast_server.publishing import Policy, Sighting
from slimcast_server.publishing.fleets.verdicts import Judge
from tests.support.drills.simulated_fleet import NEW, OLD, PUBLISHED, Change, simulate

ROLLOUT = Rollout(NEW, 25, "salt")
IDS = sorted((f"unit-{number}" for number in range(40)), key=ROLLOUT.percent_for)
STEP = [each for each in IDS if ROLLOUT.includes(each)]
RECORD = Record(name="model", channel="stable", sequence=2, stable=OLD, candidate=ROLLOUT)
MOST = 2**53 - 1


def calls(count=300, ms=10, answers=2, errors=0, score=0.8, classes=()):
    done = count - errors
    found, shares = int(answers * done), enumerate(classes)
    counts = tuple(ClassCount(index, int(share * found), 0) for index, share in shares)
    latency = Latency(Latency.of([ms]).first, (done,))
    return Tally(count, errors, done, 0 if found else done, found, score * found, latency, counts)


USUAL, BLIND, SLOW = calls(), calls(answers=0), calls(ms=20)


def seen(device, now=USUAL, past=USUAL, *, switched=True, part="", minutes=10, **fields):
    """A report of the minutes since the release, and of the hour before."""

    def figures(release, *periods):
        kept = tuple(each for each in periods if each.tally)
        usage = Usage(Tally.total(each.tally for each in kept), kept)
        return Figures(release.id, parts={part: usage} if kept else {})

    new, old = Period(0, 60 * minutes, now), Period(60 * minutes, 3600, past)
    present = figures(NEW, new) if switched else figures(OLD, new, old)
    said = {"client": "0.3.0", "standing": "current", "sequence": 2, "release": present.release}
    said |= {"figures": present, "previous_figures": figures(OLD, old) if switched else None}
    report = DeviceReport(**said | fields)
    return Sighting(device, PUBLISHED + timedelta(minutes=minutes), report, report.error)


def fleet(now=USUAL, past=USUAL, behind=None, ids=IDS, record=RECORD, **fields):
    return [
        seen(each, now, past, **fields)
        if record.includes(each)
        else seen(each, behind or past or USUAL, past or USUAL, switched=False, **fields)
        for each in ids
    ]


def decide(sightings, record=RECORD, **policy):
    return Judge(Policy(soak=0, **policy), PUBLISHED).decide(record, sightings)


def at(percent, canaries=()):
    tags = tuple(canary_tag("model", each) for each in canaries)
    return structs.replace(RECORD, candidate=Rollout(NEW, percent, "salt"), canaries=tags)


@pytest.mark.parametrize(
    ("now", "measure", "meant"),
    [
        (BLIND, "answers", {"min_answers": 0}),
        (calls(answers=0.3), "answers", {"min_answers": 10}),
        (SLOW, "latency", {"max_slowdown": 2.5}),
        (SLOW, "latency", {"max_slowdown": float("inf")}),
        (calls(errors=30), "errors", {"max_errors": 20}),
    ],
)
def test_a_worse_release_is_withdrawn_unless_that_is_meant(now, measure, meant):
    verdict = decide(fleet(now))
    assert verdict.move == 0 and verdict.cause.startswith(f"Worse {measure}: ")
    assert f"--{next(iter(meant)).replace('_', '-')}" in verdict.cause
    assert decide(fleet(now), **meant).move == decide(fleet(now), ignore_figures=True).move == 50
    assert decide(fleet(now, behind=now)).move != 0  # as at nightfall, or in a heat wave


def test_a_better_release_passes_with_everything_checked():
    verdict = decide(fleet(calls(ms=3, answers=20)))
    assert (verdict.move, verdict.unchecked) == (50, ())
    assert {each.state for each in verdict.findings} == {"well"}


@pytest.mark.parametrize("now", [calls(answers=1, classes=[1]), calls(answers=1, score=0.1)])
def test_a_classifier_that_has_one_answer_or_no_confidence(now):
    past = calls(answers=1, classes=[0.2] * 5)
    assert decide(fleet(past, past)).move == 50
    assert decide(fleet(now, past)).move == 0


@pytest.mark.parametrize("now", [None, calls(count=19)])
def test_too_few_calls_is_silence(now):
    verdict = decide(fleet(now))
    assert verdict.move is None and "too few calls" in str(verdict.findings[0])


def test_a_night_is_silence_and_a_scene_that_is_always_empty_is_unchecked():
    assert decide(fleet(BLIND, behind=BLIND)).move is None
    verdict = decide(fleet(BLIND, BLIND))
    assert verdict.move == 50 and [text.split(":")[0] for text in verdict.unchecked] == ["answers"]


def test_with_nobody_behind_or_no_past_the_other_yardstick_serves():
    for now, move in ((USUAL, 50), (BLIND, 0), (SLOW, 0)):
        assert decide(fleet(now, ids=STEP[:3])).move == move
        assert decide(fleet(now, past=None)).move == move


def test_devices_behind_are_heard_before_a_release_is_blamed():
    """They report less often than those that have just switched, and may be in the same heat."""
    assert decide(fleet(SLOW, behind=calls(count=5, ms=20))).move is None
    assert decide(fleet(SLOW, behind=calls(count=5, ms=20), minutes=150)).move == 0


def test_a_withdrawn_release_is_no_yardstick():
    record = structs.replace(RECORD, withdrawn=("bad",))
    past = Figures("bad", parts={"": Usage(SLOW)})
    step = [seen(each, SLOW, previous_figures=past) for each in STEP]
    assert decide([*step, *fleet(ids=IDS[len(STEP) :])], record).move == 0


def test_a_step_with_too_few_devices_grows_just_enough():
    for ids in (IDS[len(STEP) :], IDS[len(STEP) - 1 :]):
        verdict = decide(fleet(SLOW, ids=ids), steps=(90, 100))
        assert (verdict.move, verdict.passed) == (ROLLOUT.percent_for(ids[2]), False)


def test_one_target_or_one_part_is_not_lost_among_the_others():
    others = fleet(ids=IDS[3:], target="jetpack6")
    verdict = decide([*fleet(SLOW, ids=IDS[:3], target="jetpack5"), *others])
    assert verdict.move == 0 and "latency on jetpack5" in verdict.cause
    assert "answers of det" in decide(fleet(BLIND, part="det")).cause


def absurd(device, rng):
    def tally():
        count = rng.choice((1, 50, MOST))
        errors, answers = rng.choice((0, count)), rng.choice((0, count, MOST))
        latency = Latency(rng.choice((0, 255)), (rng.choice((0, count)),))
        classes = rng.choice(((), (ClassCount(7, answers, 0),)))
        decoded = rng.choice((0, count))
        return Tally(count, errors, decoded, 0, answers, rng.choice((0, answers)), latency, classes)

    def figures(release):
        times = (0, 10**10)
        periods = [Period(rng.choice(times), rng.choice(times), tally()) for _ in range(3)]
        usage = Usage(tally(), tuple(periods[rng.randrange(4) :]))
        return Figures(release.id, parts={rng.choice(("", "", "\x1b[2J")): usage})

    switched = RECORD.includes(device)
    said = {"figures": figures(NEW if switched else OLD), "previous_figures": figures(OLD)}
    said |= {"standing": rng.choice(("current", "current", "failed"))}
    return seen(device, switched=switched, target=rng.choice((None, "cpu", "\n")), **said)


@pytest.mark.parametrize(("now", "move"), [(USUAL, 50), (BLIND, 0), (SLOW, 0)])
def test_no_single_report_turns_a_verdict(now, move):
    rng, honest = random.Random(0), fleet(now, ids=[*STEP[1:7], *IDS[-9:-1]], target="cpu")
    for _ in range(150):
        assert decide([*honest, absurd(rng.choice((STEP[0], IDS[-1])), rng)]).move == move


def test_one_failure_asks_for_a_second_and_two_withdraw():
    failed = [seen(each, standing="failed", error="No.") for each in STEP[-2:]]
    behind = fleet(ids=IDS[len(STEP) :])
    asking = decide([failed[0], *behind], steps=(90, 100))
    assert asking.move == ROLLOUT.percent_for(behind[1].device)
    outvoted = decide([failed[0], *fleet(ids=STEP[:2]), *behind])
    assert outvoted.move == 50 and STEP[-2] in outvoted.unchecked[-1]
    assert decide([*failed, *behind]).move == decide([failed[0], *behind], max_failed=0).move == 0


def test_the_one_device_of_a_target_holds_a_rollout_and_does_not_withdraw_it():
    rare = seen(STEP[0], standing="failed", target="jetpack5")
    verdict = decide([rare, *fleet(ids=IDS[1:], target="jetpack6")])
    assert verdict.move is None and STEP[0] in verdict.unchecked[-1]


def test_a_fleet_without_figures_goes_by_its_updates_and_is_told_so():
    verdict = decide(fleet(figures=None))
    assert verdict.move == 50 and "fewer than two devices send figures" in verdict.unchecked[0]
    one_failed = [seen(STEP[0], standing="failed"), *fleet(ids=IDS[1:], figures=None)]
    assert decide(one_failed).move == 0


def test_canaries_whose_lights_were_out_already_do_not_withdraw_a_release():
    record = at(CANARIES_ONLY, IDS[-5:])
    assert decide(fleet(BLIND, record=record), record).move == 0
    evening = Usage(USUAL + BLIND, (Period(600, 300, BLIND), Period(900, 3600, USUAL)))
    past = Figures(OLD.id, parts={"": evening})
    office = [seen(each, BLIND, previous_figures=past) for each in IDS[-5:]]
    assert decide([*office, *fleet(ids=IDS[:-5], record=record)], record).move is None


@pytest.mark.parametrize(
    ("silent_for", "others", "a_day_later", "move"),
    [
        (9, 0, 0, 10),
        (1, 2, 0, 10),
        (1, 0, 0, None),
        (1, 0, 1, 10),
        (0, 2, 0, None),
        (0, 2, 1, 10),
        (0, 0, 1, None),
    ],
)
def test_how_long_a_silent_canary_is_waited_for(silent_for, others, a_day_later, move):
    record = at(CANARIES_ONLY, IDS[: others + 1])
    gone = seen(IDS[0], switched=False, sequence=1)
    gone = replace(gone, last_contact=PUBLISHED - timedelta(days=silent_for))
    rest = fleet(ids=IDS[1:], record=record, figures=None)
    rest = [replace(each, last_contact=each.last_contact + timedelta(a_day_later)) for each in rest]
    verdict = decide([gone, *rest], record, min_devices=5)
    assert verdict.move == move and ("1 of the canaries" in verdict.unchecked[-1]) == bool(move)


def test_a_canary_that_is_too_old_to_know_it_is_not_waited_for():
    record = at(CANARIES_ONLY, IDS[:1])
    assert decide(fleet(record=at(CANARIES_ONLY), client="0.2.0", figures=None), record).move == 10


@pytest.mark.parametrize(
    ("change", "outcome"),
    [(Change(), "complete"), (Change(answers=0), "withdrawn"), (Change(time=2), "withdrawn")],
)
def test_simulated_fleets(change, outcome):
    assert [simulate(seed, 20, change).outcome for seed in range(2)] == [outcome] * 2
