"""From counts, costs and handed-in files to a report."""

import json
import os
import random

import pytest

from slimcast_client.agent.config import load_config
from slimcast_client.agent.loop import Agent
from slimcast_client.agent.report import MAX_REPORT_BYTES, DeviceReport
from slimcast_client.usage import ClassCount, Figures, Latency, Period, Tally, Usage, history
from slimcast_client.usage.ledgers import Moment
from slimcast_codec.releases.documents import decode
from slimcast_codec.releases.encryption import Secret
from slimcast_codec.releases.records import Rollout
from tests.support.repository import Repository

pytestmark = pytest.mark.usefixtures("no_child")


@pytest.fixture
def repo(tmp_path):
    return Repository(tmp_path)


def reporting_agent(repo):
    (path := repo.folder / "agent.toml").write_text(
        'store = "store"\ndir = "device"\ntrust = ["model.pub"]\nreport = true\n'
        'device_id = "unit-7"\n[[models]]\nname = "model"\n'
    )
    return Agent(load_config(path))


def report_of(repo):
    return decode((repo.store / "reports/unit-7/model.json").read_bytes(), DeviceReport, "It")


def hand_in(repo, text=None, **fields):
    path = repo.device.folder("model").usage.path / "camera.json"
    fields = {"release": repo.device.status("model").release, "calls": 3, **fields}
    path.write_bytes(text or b"\xef\xbb\xbf" + json.dumps(fields).encode())
    return path


def busy(classes=1000):
    times = [random.Random(n).lognormvariate(3, 0.3) for n in range(300)]
    found = tuple(ClassCount(index, 1, 0.5) for index in range(classes))
    return Tally(1000, 0, 1000, 0, 1000, 500, Latency.of(times), found)


@pytest.fixture(scope="module")
def after_four_days():
    usage, tally = Usage(Tally(0)), busy(0)
    for _ in range(4 * 48):
        usage = history.extended(history.aged(usage, 1800), Period(0, 1800, tally))
    return history.extended(usage, Period(0, 1, busy()))


def test_recent_calls_keep_short_periods_and_old_ones_are_joined_or_go(after_four_days):
    periods = after_four_days.periods
    assert len(periods) <= 16 and after_four_days.total.calls == 193_000
    assert all(each.seconds <= max(1800, each.age) for each in periods)
    assert 2 * 86_400 <= periods[-1].age + periods[-1].seconds < 4 * 86_400
    assert all(each.tally.calls == 1000 * -(-each.seconds // 1800) for each in periods)


def test_the_date_counts_only_across_a_reboot_and_only_forwards():
    then = Moment("a", 500, 2_000_000_000)
    assert Moment("a", 560, 0).since(then) == 60
    assert Moment("b", 40, 40).since(then) == 40
    assert Moment("b", 40, then.date + 9000).since(then) == 9000


@pytest.mark.parametrize(("parts", "error"), [(1, ""), (1, "\0" * 1000), (4, ""), (256, "")])
def test_a_report_always_fits(after_four_days, parts, error):
    figures = Figures("a" * 64, parts={f"part-{n}": after_four_days for n in range(parts)})
    report = DeviceReport(
        client="1", standing="current", error=error, figures=figures, previous_figures=figures
    )
    text = report.encoded()
    assert len(text) < MAX_REPORT_BYTES
    usage = decode(text, DeviceReport, "It").figures.parts["part-0"]
    assert usage.total.latency == after_four_days.total.latency
    if parts == 1 and not error:
        assert (len(usage.periods), len(usage.total.classes)) == (len(after_four_days.periods), 20)
    assert usage.periods or parts > 4 or error


def test_an_encrypted_models_report_names_no_part_and_no_class(after_four_days):
    figures, secret = Figures("a", parts={"plates": after_four_days}), Secret.generate()
    report = DeviceReport(client="1", standing="current", previous_figures=figures)
    one, two, keyless = (
        report.concealed(Exception, secret.id, k) for k in ([secret], [secret], [])
    )
    (usage,) = one.previous_figures.parts.values()
    assert b"plates" not in one.encoded() and one == two and not keyless.previous_figures.parts
    assert usage.total.classes == () and usage.total.answers == after_four_days.total.answers


def test_an_update_counts_what_every_try_fetched(repo):
    def cut(done, _size):
        if done:
            raise KeyboardInterrupt

    release = repo.publish(width=80)
    with pytest.raises(KeyboardInterrupt):
        repo.update(progress=cut)
    next(repo.device.directory.rglob("*.part")).unlink()
    repo.update()
    cost = repo.device.status("model").figures.update
    assert (cost.fetched_bytes, cost.onnx_bytes) == (
        release.package.size + 8192,
        release.model.size,
    )
    assert list(cost.seconds) == ["download", "rebuild", "prepare"]
    patched = repo.install(width=80, tweak=1, base=release)
    assert repo.device.status("model").figures.update.fetched_bytes == patched.patches[0].blob.size
    repo.offer(release)
    repo.update()
    assert repo.device.status("model").figures.update == cost
    assert json.loads(repo.files("state.json")[0].read_bytes())["format"] == 1


@pytest.mark.parametrize("latency", [[10, 10, 40], {"10": 2, "40.0": 1}])
def test_a_handed_in_file_is_counted_once_and_sent(repo, latency):
    repo.install()
    path = hand_in(repo, latency_ms=latency, classes={"7": {"answers": 4, "score_sum": 3}})
    running = reporting_agent(repo)
    running.poll()
    running.poll()
    wanted = Tally(3, 0, 3, 0, 4, 3, Latency.of([10, 10, 40]), (ClassCount(7, 4, 3),))
    assert report_of(repo).figures.parts[""].total == wanted and not path.exists()
    assert repo.device.status("model").figures.parts[""].total == wanted
    assert report_of(repo).target == "cpu"


@pytest.mark.parametrize(
    "wrong",
    [
        {"text": b'{"calls": '},
        {"text": b" " * 300_000},
        {"release": "0" * 64},
        {"part": "../x"},
        {"errors": 4},
        {"latency": [1]},
        {"latency_ms": {"nan": 1}},
        {"classes": {"1": {"answers": 1, "score_sum": 90}}},
    ],
)
def test_a_wrong_file_is_set_aside_with_its_cause(repo, caplog, wrong):
    repo.install()
    os.utime(path := hand_in(repo, **wrong), (0, 0))
    repo.update()
    assert "camera.json' were not counted" in caplog.text
    assert [each.name for each in path.parent.iterdir()] == ["last-refused.txt"]
    assert not repo.device.status("model").figures.parts


def test_new_figures_are_sent_early_only_during_a_rollout(repo):
    def calls_reported():
        hand_in(repo)
        running.poll()
        return report_of(repo).figures.parts[""].total.calls

    stable, running = repo.install(), reporting_agent(repo)
    assert [calls_reported(), calls_reported()] == [3, 3]
    repo.offer(stable, candidate=Rollout(repo.release(1), 1e-9, "salt"))
    assert [calls_reported(), calls_reported()] == [9, 12]
    (repo.store / "reports/unit-7/model.json").unlink()
    running.poll()
    assert not (repo.store / "reports/unit-7/model.json").exists()
    assert repo.serves(stable)
