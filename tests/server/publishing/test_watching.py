"""A rollout that watches itself. test_drills.py has it with real agents."""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from click.testing import CliRunner

from slimcast_client.agent.report import DeviceReport
from slimcast_client.errors import LinkError
from slimcast_codec.releases.records import CANARIES_ONLY
from slimcast_server import publishing
from slimcast_server.cli import main
from slimcast_server.publishing import Policy, PublishError
from slimcast_server.publishing.channels.channel import read_record
from slimcast_server.publishing.fleets import watching
from slimcast_server.publishing.store.writable import open_writable
from tests.support.site import NAME, Site

IDS = [f"unit-{number}" for number in range(20)]


class Fleet:
    """Devices that report at each of the watch's sleeps, by a clock that only those move."""

    def __init__(self, site, monkeypatch):
        self.site, self.store, self.now = site, open_writable(site.store), time.time()
        self.says = lambda device, record: {}  # what a device with the candidate reports, if at all
        self.percents = []
        clock = SimpleNamespace(sleep=self.report, monotonic=lambda: self.now)
        monkeypatch.setattr(watching, "time", clock)
        salt = SimpleNamespace(token_hex=lambda _: "salt")
        monkeypatch.setattr("slimcast_server.publishing.channels.history.secrets", salt)
        self.old = site.publish(1)
        self.report()
        self.new = site.publish(2, rollout=25, label="2.0")

    def report(self, seconds=0):
        self.now += seconds
        record = read_record(self.store, NAME, "stable")[1]
        if record.candidate and record.candidate.percent not in self.percents:
            self.percents.append(record.candidate.percent)
        for device in IDS:
            release = record.release_for(device)
            if (said := self.says(device, record) if release != record.stable else {}) is not None:
                usual = {"channel": "stable", "sequence": record.sequence, "release": release.id}
                self.write(device, **{**usual, **said})

    def write(self, device, age=0, standing="current", **fields):
        path = Path(self.site.store, f"reports/{device}/{NAME}.json")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.encode(DeviceReport(client="0", standing=standing, **fields)))
        os.utime(path, (0, self.now - age))

    def watch(self, **policy):
        return self.site.do(publishing.watch, policy=Policy(**policy), interval=200, timeout=2000)


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    return Fleet(Site(tmp_path, tmp_path / "store"), monkeypatch)


def test_a_good_release_takes_every_step_though_the_watch_is_killed(fleet):
    def die(device, record):
        if record.candidate.percent == 50:
            raise KeyboardInterrupt
        return {}

    fleet.says = die
    with pytest.raises(KeyboardInterrupt):
        fleet.watch(steps=(50, 75, 100))
    fleet.says = lambda *_: {}
    assert fleet.watch(steps=(50, 75)).outcome == "paused"
    assert fleet.watch().outcome == fleet.watch().outcome == "complete"
    assert (fleet.percents, fleet.site.roles()[fleet.new]) == ([25, 50, 75], "stable")


@pytest.mark.parametrize("standing", ["failed", "damaged", "held"])
def test_failures_past_the_limit_withdraw_it(fleet, standing):
    fleet.says = lambda *_: {"standing": standing, "release": fleet.old, "error": "No."}
    watched = fleet.watch()
    assert (watched.outcome, watched.tally.cause, fleet.percents) == ("withdrawn", "No.", [25])
    assert fleet.site.roles() == {fleet.new: "withdrawn", fleet.old: "stable"}
    command = ["rollout", fleet.site.store, NAME, "--watch", "--key", str(fleet.site.pair.private)]
    result = CliRunner().invoke(main, command)
    assert result.exit_code == 1 and "2.0" in result.output and "withdrawn" in result.output


@pytest.mark.parametrize(
    "said",
    [
        None,
        {"standing": "pending"},
        {"standing": "failed", "link_trouble": True},
        {"standing": "failed", "sequence": 1},
        {"sequence": 1},
        {"channel": "beta"},
        {"release": "0" * 64},
    ],
)
def test_silence_is_neither_success_nor_failure(fleet, said):
    fleet.says = lambda *_: said
    assert (fleet.watch(soak=0).outcome, fleet.percents) == ("waiting", [25])


def test_a_device_that_reports_well_once_and_goes_down_is_not_healthy(fleet):
    fleet.report()
    fleet.says = lambda *_: None
    watched = fleet.watch()
    assert (watched.outcome, watched.tally.healthy) == ("waiting", 0) and watched.tally.soaking


def test_the_shares_count_silent_devices_and_not_retired_ones(fleet):
    rollout = read_record(fleet.store, NAME, "stable")[1].candidate
    first, *others = filter(rollout.includes, IDS)
    for retired in filter(rollout.includes, map(str, range(40))):
        fleet.write(retired, age=8 * 86_400)
    fleet.says = lambda device, _: None if device == first else {}
    assert fleet.watch().tally == publishing.Tally(healthy=len(others), silent=1)
    fleet.says = lambda device, _: {"standing": "failed"} if device == first else {}
    tolerant = {"min_healthy": 50, "max_failed": 50}
    assert fleet.watch(min_devices=len(others) + 1, **tolerant).outcome == "waiting"
    assert fleet.watch(**tolerant).outcome == "complete"


def mixed(fleet, **rare):
    """Add 200 healthy Orins to the fleet, whose own devices are Xaviers that report `rare`."""
    for number in range(200):
        fleet.write(f"orin-{number}", target="jetpack6")

    def says(device, record):
        if device == included[0]:
            usual = {"channel": "stable", "sequence": record.sequence, "release": fleet.new}
            for orin in filter(record.candidate.includes, (f"orin-{n}" for n in range(200))):
                fleet.write(orin, target="jetpack6", **usual)
        return {"target": "jetpack5", **rare} if device in included[:2] else None

    included = list(filter(read_record(fleet.store, NAME, "stable")[1].candidate.includes, IDS))
    fleet.says = says


@pytest.mark.parametrize(
    ("said", "outcome"),
    [
        ({"standing": "failed"}, "withdrawn"),
        ({"standing": "failed", "target": None}, "withdrawn"),
        ({"standing": "pending"}, "waiting"),
        ({"standing": "pending", "target": None}, "paused"),
    ],
)
def test_a_few_of_one_target_are_not_lost_among_many_of_another(fleet, said, outcome):
    mixed(fleet, **said)
    watched = fleet.watch(steps=(25,), soak=0)
    assert watched.outcome == outcome and watched.tally.failed < 0.05 * watched.tally.devices
    assert watched.tally.targets["jetpack6"].passes(Policy()) and "jetpack6: " in str(watched.tally)


def test_the_last_step_waits_until_every_target_has_had_the_release(fleet):
    rollout = read_record(fleet.store, NAME, "stable")[1].candidate
    late = next(each for each in map(str, range(99)) if 60 < rollout.percent_for(each) < 90)
    fleet.write(late, target="jetpack5")

    def says(_, record):
        if record.candidate.includes(late):
            fleet.write(late, standing="failed", target="jetpack5", sequence=record.sequence)
        return {"target": "jetpack6"}

    fleet.says = says
    assert fleet.watch(steps=(50, 100), soak=0).outcome == "withdrawn"
    assert fleet.percents == [25, 50, rollout.percent_for(late)]


def run(fleet, command, *words):
    place = [fleet.site.store, NAME, "--key", str(fleet.site.pair.private)]
    return CliRunner().invoke(main, [command, *place, *words])


def test_canaries_are_named_once_and_go_first_in_every_release(fleet):
    site = fleet.site
    site.do(publishing.rollback)
    named = run(fleet, "canaries", "unit-3,unit-4", "typo").output
    assert "3 canaries" in named and "unit-4" in named and "1 with no report" in named
    assert b"unit" not in read_record(fleet.store, NAME, "stable")[0].data
    for seed in (3, 4):
        new = site.publish(package := site.package(seed))
        assert site.publish(package) and site.roles()[new] == "candidate"
        assert [site.update(each).release == new for each in ("unit-3", "unit-5")] == [True, False]
        fleet.percents.clear()
        assert fleet.watch(steps=(50, 100)).outcome == "complete"
        assert fleet.percents == [CANARIES_ONLY, 50]
    assert site.publish(5, rollout=1) == site.update("unit-4").release
    assert site.publish(6, rollout=100) == site.update("unit-5").release
    assert "0 canaries" in run(fleet, "canaries", "--clear").output
    assert site.publish(7) == site.update("unit-5").release


@pytest.mark.parametrize(
    "words", [["a/b"], [""], ["a", "--clear"], ["a", "--channel=beta"], [*map(str, range(501))]]
)
def test_a_bad_list_of_canaries_changes_nothing(fleet, words):
    before = publishing.releases(fleet.site.store, NAME)
    assert "Error: " in run(fleet, "canaries", *words).output
    assert publishing.releases(fleet.site.store, NAME) == before


def test_what_was_not_checked_is_in_the_log_and_the_json(fleet, caplog):
    fleet.watch(steps=(25,))
    assert caplog.text.count("Not checked, latency, errors and answers") == 1
    said = json.loads(run(fleet, "rollout", "--watch", "--json", "--max-slowdown=inf").stdout)
    assert said["outcome"] == "complete" and "send figures" in said["unchecked"][0]


def test_it_outlasts_a_bad_link_and_leaves_a_newer_rollout_alone(fleet, monkeypatch):
    def overtaken(*arguments):
        monkeypatch.setattr(watching, "read_record", read_record)
        fleet.site.publish(3, rollout=5)
        raise LinkError("Cut.")

    monkeypatch.setattr(watching, "read_record", overtaken)
    assert (fleet.watch(soak=0).outcome, fleet.percents) == ("withdrawn", [5])


@pytest.mark.parametrize(
    "policy",
    [
        {"steps": (50, 10)},
        {"min_healthy": 0},
        {"min_devices": 0},
        {"soak": float("nan")},
        {"max_slowdown": 1},
        {"min_answers": 100},
        {"max_errors": float("nan")},
        {"min_calls": 0},
    ],
)
def test_a_policy_that_makes_no_sense(policy):
    with pytest.raises(PublishError):
        Policy(**policy)
