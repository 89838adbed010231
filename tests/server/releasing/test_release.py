"""`slimcast release`, on a small detector and unlabelled frames."""

import json
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from slimcast_client.runtimes import Prepared
from slimcast_codec.files import file_sha256
from slimcast_server import packing, publishing, reporting
from slimcast_server.cli import main
from slimcast_server.cli.release_file import read_plan
from slimcast_server.progress import silent
from slimcast_server.publishing import InterfaceError, LabelError, PublishError
from slimcast_server.releasing import GateError, Plan, ReleaseError, release
from slimcast_server.releasing.inputs import Samples
from tests.support.detectors import detector
from tests.support.forks import forks_with
from tests.support.photos import photo_folder
from tests.support.site import NAME, Site

FORKS = forks_with(__name__)
BIAS = -5.5
pytestmark = pytest.mark.usefixtures("quick_reports")


class Project(Site):
    def __init__(self, folder, photos, store="store"):
        super().__init__(folder, store if "://" in store else folder / store)
        self.file = folder / "slimcast.toml"
        self.keys = {"name": NAME, "model": "model.onnx", "store": store, "key": "release.key"}
        self.keys |= {"data": str(photos / "data"), "validation": str(photos / "validation")}
        self.write(lossless=True)
        self.train()

    def train(self, bias=BIAS, **options):
        onnx.save(detector(bias=bias, **options), self.folder / "model.onnx")

    def write(self, **keys):
        self.keys = {key: value for key, value in (self.keys | keys).items() if value is not None}
        self.file.write_text("".join(f"{k} = {json.dumps(v)}\n" for k, v in self.keys.items()))

    def release(self, label, **options):
        return release(read_plan(self.file), label, **options)

    def command(self, label, *words):
        return CliRunner().invoke(main, ["release", str(self.file), "--label", label, *words])


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    (folder / "validation").mkdir()
    for path in sorted(photo_folder(folder / "data", 44).iterdir())[:12]:
        path.rename(folder / "validation" / path.name)
    return folder


@pytest.fixture
def project(tmp_path, photos):
    return Project(tmp_path, photos)


@pytest.fixture
def work(monkeypatch):
    """The slow steps that have been taken since the list was last cleared."""
    done = []

    def noting(function):
        return lambda *given, **options: (
            done.append(function.__name__) or function(*given, **options)
        )

    monkeypatch.setattr(packing, "pack", noting(packing.pack))
    monkeypatch.setattr(reporting, "report", noting(reporting.report))
    return done


def test_two_weeks_of_variants_through_s3(tmp_path, photos, bucket):
    project = Project(tmp_path, photos, bucket)
    secret = publishing.make_secret(tmp_path / "fleet").secret
    project.write(lossless=None, encrypt="fleet.secret", **{"for": ["cpu", "jetpack6"]})
    assert project.command("1").exit_code == 0
    project.train(BIAS + 0.3)
    second = project.release("2")
    judged = [(each.target, each.against.split()[1], each.passed) for each in second.verdicts]
    assert judged == [(t, a, True) for a in ("original", "live") for t in ("cpu", "jetpack6")]
    assert all((second.folder / each.page).is_file() for each in second.verdicts)
    (patch,) = second.published.stable.patch_bytes.values()
    assert patch < second.published.stable.package.size / 3
    pulled = project.do(publishing.pull, tmp_path / "live.slim", secrets=secret)
    assert file_sha256(pulled.path) == second.release
    project.write(**{"for": ["cpu"]}, lossless=True, data=None)
    with pytest.raises(InterfaceError, match="jetpack6"):
        project.release("3", dry_run=True)


def test_a_better_model_passes_and_a_blind_one_does_not(project):
    project.write(max_drop=1)
    first = project.release("1").release
    project.train(BIAS - 4)
    result = project.command("2", "--json")
    assert result.exit_code == 1 and "Nothing was published" in result.stderr
    assert [each["passed"] for each in json.loads(result.stdout)["verdicts"]] == [True, False]
    assert project.roles() == {first: "stable"}
    project.train(BIAS + 1)
    better = project.release("2")
    assert project.roles()[better.release] == "stable"

    files = [str(better.folder / name) for name in ("_live.slim", f"{NAME}.slim")]
    words = ["report", *files, "--data", project.keys["validation"], "--gate"]
    assert better.verdicts[1].reason in CliRunner().invoke(main, words).output


def test_a_model_with_other_outputs_is_held_to_the_live_one_by_its_answers(project):
    project.release("1")
    project.train(keypoints=1)
    with pytest.raises(InterfaceError):
        project.release("2", dry_run=True)
    project.write(allow_interface_change=True)
    assert "100.0% of the live" in project.release("2", dry_run=True).verdicts[1].reason
    project.train(BIAS - 4, keypoints=1)
    with pytest.raises(GateError):
        project.release("2")


def test_a_dry_run_needs_no_key_and_its_very_file_is_published(project, work, monkeypatch):
    project.write(key="env:RELEASE_KEY", trust="release.pub", rollout=10)
    ready = project.release("1/β", dry_run=True)
    assert not ready.published and not Path(project.store).exists()
    assert "env:RELEASE_KEY" in project.command("1/β").output
    monkeypatch.setenv("RELEASE_KEY", project.pair.private.read_text())
    with pytest.raises(ReleaseError, match="which was reviewed"):
        project.release("1/β", reviewed="0" * 12)
    project.train(BIAS + 1)
    with pytest.raises(ReleaseError, match="no package that is up to date"):
        project.release("1/β", reviewed=ready.release)
    project.train()
    assert project.release("1/β", reviewed=ready.release[:12]).published.stable.id == ready.release
    assert work == ["pack", "report"]


def test_work_is_done_again_only_if_what_went_into_it_has_changed(project, photos, work):
    def again():
        work.clear()
        return project.release("1", dry_run=True) and work

    for name in ("data", "validation"):
        shutil.copytree(photos / name, project.folder / name)
    (names := project.folder / "names.txt").write_text("cat\ndog\nbird")
    project.write(data="data", validation="validation", class_names="names.txt")
    folder = project.release("1", dry_run=True).folder
    project.write(note="Only for publishing", data=str(photos / "data"))
    assert again() == []
    project.write(max_drop=3, data="data")
    assert again() == ["report"]
    min((project.folder / "validation").iterdir()).unlink()
    assert again() == ["report"]
    min((project.folder / "data").iterdir()).unlink()
    assert again()[0] == "pack"
    names.write_text("cat\ndog\nfish")
    assert again() == ["pack", "report"]
    (folder / f"{NAME}.slim").write_bytes(project.package().read_bytes())
    assert again() == ["pack"]


def test_a_label_that_is_published_is_a_finished_run_or_an_error(project, work):
    project.write(channel="beta")
    first = project.release("1").release
    shutil.rmtree(project.folder / "releases")
    work.clear()
    assert project.release("1").already_published and not work
    project.write(channel=None)
    assert project.release("1").published.stable.id == first and work == ["report"]
    project.train(BIAS + 0.3)
    with pytest.raises(LabelError, match="give a new label"):
        project.release("1")
    project.write(rollout=10)
    assert project.release("2").published.candidate.percent == 10
    with pytest.raises(ReleaseError, match="is at 10% in its rollout"):
        project.release("3")
    project.do(publishing.rollback)
    for channel in ("stable", "beta"):
        project.write(channel=channel)
        with pytest.raises(ReleaseError, match="withdrawn"):
            project.release("2")


def test_nothing_is_published_over_a_release_that_came_meanwhile(project, monkeypatch):
    report = reporting.report
    theirs = packing.pack(project.folder / "model.onnx", project.folder / "a.slim", lossless=True)
    project.train(BIAS + 0.3)
    with monkeypatch.context() as patch, pytest.raises(PublishError, match="Someone has changed"):
        patch.setattr(
            reporting, "report", lambda *a, **k: project.publish(theirs.path) and report(*a, **k)
        )
        project.release("1")
    assert [*project.roles()] == [file_sha256(theirs.path)]
    assert len(project.release("1").verdicts) == 2


def run_until(file, function, calls):
    """Be killed at a call of the function."""
    count = iter(range(calls - 1))
    module, _, name = function.rpartition(".")
    real = getattr(__import__(module, fromlist=[name]), name)

    def dying(*given, **options):
        if next(count, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*given, **options)

    mock.patch(function, dying).start()
    mock.patch("slimcast_server.reporting.delivery.TURNS", 1).start()
    mock.patch("slimcast_server.reporting.inference.SECONDS", 0).start()
    mock.patch("slimcast_server.reporting.inference._memory", return_value=None).start()
    mock.patch("slimcast_client.install.updater.prepare", return_value=Prepared("cpu")).start()
    release(read_plan(file), "2")


def test_it_is_killed_in_every_step_and_goes_on(project, work):
    first = project.release("1").release
    project.train(BIAS + 0.3)
    project.write(rollout=10, watch=True, timeout=0)
    made = project.folder / f"releases/{NAME}-2"
    times = {}
    for function, calls in [
        ("publishing.shipping.pulling.has_contents", 1),
        ("packing.pipeline.rebuild", 1),
        ("reporting.report", 1),
        ("reporting.report", 2),
        ("publishing.channels.channel.write_history", 1),
        ("publishing.watch", 1),
    ]:
        assert project.roles() == {first: "stable"}
        child = FORKS.Process(
            target=run_until, args=(project.file, f"slimcast_server.{function}", calls)
        )
        child.start()
        child.join()
        assert child.exitcode == -signal.SIGKILL, function
        for path in (*made.glob("*.slim"), *made.glob("*.html")):
            assert times.setdefault(path, path.stat().st_mtime_ns) == path.stat().st_mtime_ns
    work.clear()
    resumed = project.command("2")
    assert resumed.exit_code == 1 and "is still at 10%" in resumed.output and not work
    assert len(times) == 4 and not [*made.glob(".*.tmp")]
    project.do(publishing.rollout, 100)
    assert project.command("2").exit_code == 0


def divided(**keys):
    samples = Samples(Plan(NAME, "model.onnx", "store", "key", **keys), silent)
    sides = samples.data, samples.validation
    return [{file_sha256(side.root / name) for name in side.names} for side in sides]


def test_no_sample_is_both_packed_on_and_judged_on(photos, tmp_path):
    data, validation = divided(data=photos / "data", validation=photos / "validation")
    assert (len(data), len(validation)) == (32, 12)
    assert divided(data=photos, validation=photos / "validation") == [data, validation]
    assert divided(data=photos / "data", validation=photos) == [data, validation]
    copy = shutil.copytree(photos / "data", tmp_path / "copy")
    for keys in ({}, {"validation": copy}):
        packed, judged = divided(data=photos / "data", **keys)
        assert len(judged) >= 8 and packed | judged == data and not packed & judged
    np.save(tensors := tmp_path / "x.npy", np.zeros((9, 3)))
    with pytest.raises(ReleaseError, match="different tensors"):
        divided(data=tensors, validation=tensors)
