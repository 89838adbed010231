import datetime
import json
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import msgspec
import pytest

from slimcast_client import Device
from slimcast_client.agent import loop
from slimcast_client.agent.config import Window, load_config
from slimcast_client.agent.report import DeviceReport
from slimcast_client.errors import SettingError
from slimcast_client.install import updater
from slimcast_client.runtimes import ResourcesError
from slimcast_client.system import identity
from slimcast_codec.releases.documents import NewerDocumentError, decode
from tests.support.golden import GOLDEN, KEY_LIST, NEW, OLD
from tests.support.repository import Repository
from tests.support.s3 import wait_for
from tests.support.web import Answer, web_server

pytestmark = pytest.mark.usefixtures("no_child")
MODEL = '[[models]]\nname = "model"\n'


@pytest.fixture
def repo(tmp_path):
    return Repository(tmp_path)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def config(repo, models=MODEL, **settings):
    settings = {
        "store": "store",
        "dir": "device",
        "trust": ["model.pub"],
        "patience": 0,
        **settings,
    }
    lines = [f"{key} = {json.dumps(value)}\n" for key, value in settings.items()]
    path = repo.folder / "agent.toml"
    path.write_text("".join(lines) + models)
    return path


def agent(repo, **settings):
    return loop.Agent(load_config(config(repo, **settings)))


def reporting_agent(repo, **settings):
    return agent(repo, report=True, device_id="unit-7", **settings)


def report_of(repo):
    return decode(
        (repo.store / "reports/unit-7/model.json").read_bytes(), DeviceReport, "The report"
    )


def test_with_nothing_new_a_poll_is_one_conditional_request(repo):
    repo.publish()
    with web_server(repo.store) as web:
        running = agent(repo, store=web.url)
        running.poll()
        web.log.clear()
        running.poll()
        assert [(exchange.status, exchange.sent) for exchange in web.log] == [(304, 0)]
        new = repo.publish(1)
        running.poll()
    assert repo.serves(new)


def test_polls_are_jittered(repo, monkeypatch):
    def sleep(seconds):
        sleeps.append(seconds)
        if len(sleeps) == 20:
            raise KeyboardInterrupt

    sleeps = []
    monkeypatch.setattr(loop, "time", SimpleNamespace(sleep=sleep, monotonic=lambda: 0))
    with pytest.raises(KeyboardInterrupt):
        agent(repo, interval=100).run()
    assert len(set(sleeps)) == 20
    assert all(75 <= seconds <= 125 for seconds in sleeps[1:])


def test_it_reports_changes_failures_and_that_it_lives(repo, clock):
    release, running = repo.publish(), reporting_agent(repo)
    running.poll()
    report = report_of(repo)
    assert (report.standing, report.release, report.runtime) == ("current", release.id, "cpu")
    assert report.saved_bytes == release.model.size - release.package.size
    shutil.rmtree(repo.store / "reports")
    running.poll()
    assert not (repo.store / "reports").exists()
    clock.now += 3600
    running.poll()
    assert report_of(repo) == report
    repo.offer(msgspec.structs.replace(repo.release(1), package_format=99))
    running.poll()
    assert (report_of(repo).standing, report_of(repo).release) == ("failed", release.id)
    assert "format 99" in report_of(repo).error


def test_a_device_that_reads_http_reports_elsewhere(repo):
    repo.publish()
    with web_server(repo.store) as web:
        reporting_agent(repo, store=web.url, report_store="store").poll()
    assert report_of(repo).standing == "current"


def test_neither_a_failing_model_nor_a_failing_report_stops_the_others(repo):
    release = repo.publish()
    reporting_agent(
        repo, models='[[models]]\nname = "absent"\n' + MODEL, report_store="gone"
    ).poll()
    assert repo.serves(release)


def test_a_mistyped_name_is_reported_and_leaves_no_entry(repo):
    reporting_agent(repo).poll()
    assert (report_of(repo).standing, repo.device.names()) == ("failed", [])
    assert "no channel stable of model" in report_of(repo).error


def test_it_keeps_to_its_window_and_resumes_in_the_next(repo):
    def window(moment):
        answers.append(len(answers) < open_for)
        return answers[-1]

    old, new = repo.install(1), repo.publish(2, width=200)
    with web_server(repo.store) as web:
        running = reporting_agent(repo, store=web.url, report_store="store", window="1:00-2:00")
        running.window = SimpleNamespace(contains=window)
        for open_for, parts in ((0, 0), (5, 1)):  # noqa: B007
            answers = []
            running.poll()
            assert repo.serves(old)
            assert (len(repo.files("*.part")), report_of(repo).standing) == (parts, "pending")
        open_for = 1000
        running.poll()
        assert web.log[-1].status == 206
    assert repo.serves(new)


@pytest.mark.parametrize("kept", [True, False])
def test_a_channels_rollback_does_not_wait_for_the_window(repo, kept):
    good, bad = (repo.install if kept else repo.release)(1), repo.install(2)
    running = agent(repo)
    running.window = SimpleNamespace(contains=lambda moment: False)
    repo.offer(good, withdrawn=(bad.id,))
    running.poll()
    assert repo.serves(good)
    repo.offer(repo.release(3), withdrawn=(bad.id,))
    running.poll()
    assert repo.serves(good)


def test_a_window_is_read_from_the_local_clock(repo):
    def window(start, end):
        times = (datetime.datetime.now() + datetime.timedelta(hours=h) for h in (start, end))
        return "-".join(f"{time:%H:%M}" for time in times)

    release = repo.publish()
    agent(repo, window=window(2, 4)).poll()
    assert repo.device.status("model").release is None
    agent(repo, window=window(-2, 2)).poll()
    assert repo.serves(release)


def test_a_window_may_pass_midnight():
    window = Window.parse("22:00-04:30")
    assert [hour for hour in range(24) if window.contains(datetime.time(hour))] == [
        0,
        1,
        2,
        3,
        4,
        22,
        23,
    ]


def test_tries_after_a_passing_failure_are_spread_out_and_end(repo, clock, monkeypatch):
    def prepare(*_, **__):
        tried_at.append(clock.now)
        raise ResourcesError("Memory ran out.")

    tried_at = []
    monkeypatch.setattr(updater, "prepare", prepare)
    repo.publish()
    running = reporting_agent(repo, interval=1)
    for clock.now in range(400):
        running.poll()
        assert "Memory ran out" in report_of(repo).error
    assert tried_at == [0, 3, 12, 39, 120]


def test_a_failing_on_switch_command_does_not_put_off_the_next_try(repo, clock):
    running = agent(repo, interval=1, models=MODEL + 'on_switch = ["false"]')
    repo.publish(1)
    running.poll()
    new = repo.publish(2)
    with mock.patch.object(updater, "prepare", side_effect=MemoryError):
        running.poll()
    for clock.now in range(5):
        running.poll()
    assert repo.serves(new)


def test_it_repairs_a_model_that_rots_while_it_runs(repo, clock):
    release, running = repo.publish(), agent(repo)
    running.poll()
    repo.files("model.onnx")[0].write_bytes(b"rot")
    clock.now += 6 * 3600
    running.poll()
    assert repo.serves(release)


def test_sigterm_stops_it_cleanly_in_the_middle_of_a_download(repo):
    old, _ = repo.install(1), repo.publish(2, width=200)
    with web_server(repo.store) as web:
        web.blob_fault = lambda answer: Answer(200, answer.body, cut_after=20_000, stall=True)
        path = config(repo, store=web.url, interval=1, stall=3600)
        command = [sys.executable, "-m", "slimcast_client", "agent", "--config", path]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                wait_for(lambda: any(p.stat().st_size for p in repo.files("*.part")), "a part")
            finally:
                process.send_signal(signal.SIGTERM)
            assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 0
    assert repo.serves(old)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"intervall": 5}, "unknown field `intervall`"),
        ({"interval": 0}, "from 1 second"),
        ({"window": "25:00-3:00"}, "two different times"),
        ({"max_rate": 0}, "at least 1 byte"),
        ({"models": MODEL * 2}, "none twice"),
        ({"models": MODEL + 'runtime = "gpu"'}, "must be one of"),
        ({"models": MODEL + 'health = ["no-such-program"]'}, "not a program"),
        ({"models": "[[models"}, "cannot be used"),
        ({"models": "x = " + "[" * 5000}, "cannot be used"),
        ({"trust": []}, "No key is trusted"),
        ({"report": True}, "set `device_id`"),
        ({"report": True, "store": "http://127.0.0.1:9"}, "report_store"),
    ],
)
def test_a_mistake_in_the_configuration_is_named_at_the_start(
    repo, monkeypatch, settings, complaint
):
    monkeypatch.setattr(identity, "SERIAL_FILES", ())
    with pytest.raises(SettingError, match=complaint):
        agent(repo, **settings)


def test_a_health_command_is_found_beside_the_configuration(repo):
    path = config(repo)
    path.write_text(path.read_text() + '\nhealth = ["./check", "a/b"]\n')
    assert load_config(path).models[0].health == (str(repo.folder / "check"), "a/b")


def test_a_tilde_is_the_home_folder(repo, monkeypatch):
    monkeypatch.setenv("HOME", str(repo.folder))
    monkeypatch.chdir(repo.store)
    release = repo.publish()
    agent(repo, store="~/store", dir="~/device", trust=["~/model.pub"]).poll()
    assert repo.serves(release)
    assert Device("~/device").update("~/store", "model", trust="~/model.pub").outcome == "current"


def test_a_configuration_saved_on_windows(repo):
    path = config(repo)
    plain = load_config(path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert load_config(path) == plain
    assert plain.store == str(repo.store)


@pytest.mark.parametrize(
    ("serial", "expected"),
    [
        (b"1421021087906\0", "1421021087906"),
        (b"PF3 AB12\n", "PF3-AB12"),
        (b"To Be Filled By O.E.M.\n", None),
        (b"0000000000\0", None),
        (b"0123456789\n", None),
        (b"../1\xff", None),
    ],
)
def test_identity_comes_from_a_real_serial_number_only(tmp_path, monkeypatch, serial, expected):
    (tmp_path / "serial").write_bytes(serial)
    monkeypatch.setattr(identity, "SERIAL_FILES", (tmp_path / "absent", tmp_path / "serial"))
    assert identity.device_identity() == expected
    assert identity.device_identity("configured") == "configured"


def test_the_golden_state_and_report(tmp_path):
    shutil.copytree(GOLDEN / "device/models", tmp_path / "models")
    folder = Device(tmp_path).folder("model")
    state = folder.state()
    assert (state.active.id, state.previous.id, state.held) == (OLD.id, NEW.id, NEW.id)
    assert (state.seen["stable"].sequence, state.endorsed.key_list) == (7, KEY_LIST)

    report = DeviceReport.of(Device(tmp_path).status("model", verify=False), None)
    golden = decode((GOLDEN / "store/report.json").read_bytes(), DeviceReport, "It")
    assert msgspec.structs.replace(report.without_figures(), client="0.1.0", target=None) == golden


def test_the_golden_state_with_a_withdrawal(tmp_path):
    shutil.copytree(GOLDEN / "device/models", tmp_path / "models")
    folder, golden = (
        Device(tmp_path).folder("model"),
        (GOLDEN / "device/state-withdrawn.json").read_bytes(),
    )
    state = folder.change(
        lambda state: msgspec.structs.replace(state, withdrawn=(NEW.id,), device_id="unit-7")
    )
    written = json.loads((folder.path / "state.json").read_bytes())
    assert (
        written["format"] == 1 and json.loads(golden)["state"].items() <= written["state"].items()
    )
    (folder.path / "state.copy.json").unlink()
    (folder.path / "state.json").write_bytes(golden)
    assert folder.state() == state


def test_the_state_of_a_newer_client_is_not_taken_for_damage(repo):
    repo.install()
    (path,) = repo.files("state.json")
    path.write_bytes(b'{"format": 99}')
    with pytest.raises(NewerDocumentError):
        repo.update()
    assert path.read_bytes() == b'{"format": 99}'


@pytest.mark.parametrize("file", ["state.json", "state.copy.json"])
def test_a_flipped_bit_is_not_taken_for_a_newer_client(repo, file):
    repo.install()
    (path,) = repo.files(file)
    path.write_bytes(path.read_bytes().replace(b'"format":1', b'"format":9'))
    assert repo.update().outcome == "current"


def test_the_longest_report_is_within_the_readers_limit(repo):
    repo.install()
    report = DeviceReport.of(repo.device.status("model"), "\x1b" * 100_000)
    assert len(msgspec.json.encode(report)) <= 8000  # all that released servers read
