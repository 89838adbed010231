import json
import os
import subprocess
import sys

import msgspec
import numpy as np
import pytest
from click.testing import CliRunner

from slimcast_client.agent.config import load_config
from slimcast_client.agent.loop import Agent
from slimcast_client.cli import main
from slimcast_client.errors import FailedBeforeError
from slimcast_client.runtimes import FindsLessError, ReleaseRejectedError, ResourcesError
from slimcast_client.stores.layout import report_key
from slimcast_codec.releases.records import Rollout
from tests.client.frames.spots import frame, stored, write_frames

BLIND, WEAK = {"blind": (0, 1, 2)}, {"blind": (1, 2)}


def shifted(output):
    return output + np.eye(output.shape[1], 1, dtype=np.float32) * 6


def update_to(repo, frames, **options):
    repo.offer(stored(repo, **options))
    return repo.update(frames=frames).frame_check


def test_the_command_refuses_a_blind_release_and_runs_no_model_itself(repo, frames, machine):
    update_to(repo, frames)
    good, _ = repo.device.status("model").release, repo.offer(stored(repo, **BLIND))
    script = (
        "import atexit, sys; from slimcast_client.cli import main; "
        "atexit.register(lambda: print({'onnxruntime', 'PIL'} & {*sys.modules})); main()"
    )
    command = [sys.executable, "-c", script, *repo.update_arguments(), "--frames", frames]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "set()\n")
    assert "finds 0% of the serving release's 24 confident objects" in done.stderr
    status = repo.device.status("model")
    assert (status.release, status.standing) == (good, "failed")
    shown = CliRunner().invoke(main, ["status", "--dir", str(repo.device.directory)]).output
    assert f"{status.wanted[:12]} finds less on 24 frames" in shown


def test_a_refusal_stands_until_a_retry_without_frames(repo, frames, machine):
    assert update_to(repo, frames).gaps == ("first install",)
    with pytest.raises(FindsLessError):
        update_to(repo, frames, **BLIND)
    with pytest.raises(FailedBeforeError):
        repo.update()
    with pytest.raises(FindsLessError):
        repo.update(frames=frames, retry=True)
    assert repo.update(retry=True).outcome == "installed"
    assert repo.device.status("model").frame_check is None


@pytest.mark.parametrize(
    ("live", "new", "verdict", "kept"),
    [
        (WEAK, {}, "passed", 1),
        ({}, {"blind": (2,)}, "passed", 0.667),
        ({}, {"side": 32}, "passed", 1),
        ({}, {"colours": (2, 0, 1)}, "passed", 1),
        ({}, {"colours": (1,)}, "passed", 1),
        ({}, {**WEAK, "kept_classes": (0,)}, "passed", 1),
        ({}, {"class_names": ("crimson", "lime", "blue")}, "passed", 1),
        ({}, {"class_names": ("a", "b", "c")}, "unchecked", None),
        ({"class_names": ()}, {"class_names": (), "colours": (2, 1)}, "unchecked", None),
        (BLIND, {}, "unchecked", None),
        ({}, {**BLIND, "task": "other", "head": None}, "unchecked", None),
        ({}, {**BLIND, "preprocessing": None}, "unchecked", None),
        ({"preprocessing": None}, BLIND, "unchecked", None),
    ],
)
def test_what_may_follow_what(repo, frames, machine, live, new, verdict, kept):
    update_to(repo, None, **live)
    check = update_to(repo, frames, **new)
    assert (check.verdict, check.kept, bool(check.gaps)) == (verdict, kept, kept is None)


@pytest.mark.parametrize("way", ["withdrawn", "kept", "narrowed", "refused before"])
def test_a_way_back_is_never_refused_for_finding_less(repo, frames, machine, way):
    old, new = stored(repo, **BLIND), stored(repo)
    if way == "kept":
        update_to(repo, None, **BLIND)
    if way == "refused before":
        update_to(repo, None, side=32)
        with pytest.raises(FindsLessError):
            update_to(repo, frames, **BLIND)
    if way == "narrowed":
        repo.offer(old, candidate=Rollout(new, 99.999, "salt"))
    else:
        repo.offer(new)
    repo.update(device_id="gate")
    assert repo.serves(new)
    if way == "narrowed":
        repo.offer(old, candidate=Rollout(new, 0.001, "salt"))
    else:
        repo.offer(old, withdrawn=() if way == "kept" else (new.id,))
    repo.update(frames=frames)
    assert repo.serves(old)


def test_a_rollback_to_what_has_served_is_not_held_up_by_its_runtime(repo, frames, machine):
    machine.runtimes["tensorrt"] = shifted
    old = repo.offer(stored(repo))
    repo.update()
    update_to(repo, None, side=32)
    repo.offer(old, withdrawn=(repo.device.status("model").release,))
    assert repo.update(frames=frames).release == old.id


@pytest.mark.parametrize("fault", [shifted, lambda output: output * np.nan])
def test_a_runtime_that_strays_gives_way_to_the_next(repo, frames, machine, fault):
    machine.runtimes.update(tensorrt=fault, cuda=lambda output: output * 1.002)
    check = update_to(repo, frames)
    assert (check.runtime, check.verdict, check.agreement) == ("cuda", "passed", 1)
    assert "agrees with the CPU on 0.0%" in repo.device.status("model").skipped[0].reason
    with pytest.raises(ReleaseRejectedError, match="strays"):
        repo.update(frames=frames, runtime="tensorrt")
    assert repo.device.status("model").runtime == "cuda"


def test_with_no_onnx_runtime_the_releases_are_still_compared(repo, frames, machine):
    machine.runtimes = {"tensorrt": None}
    assert "the runtime was not checked" in str(update_to(repo, frames))
    with pytest.raises(FindsLessError, match="the runtime was not checked"):
        update_to(repo, frames, **BLIND)


def test_a_release_that_cannot_answer_is_refused_even_at_first(repo, frames, machine):
    machine.runtimes["cpu"] = lambda output: output * np.nan
    with pytest.raises(ReleaseRejectedError, match="broken"):
        update_to(repo, frames)


@pytest.mark.parametrize(
    ("pictures", "gap"),
    [
        (None, "no folder"),
        ([], "no frames"),
        ([frame(n) // 10 for n in range(24)], "no frames"),
        ([frame(n) for n in range(7)], "few objects"),
        ([frame(0)] * 24, "few objects"),
        ([frame(3 * n, place=5) for n in range(24)], "few objects"),
    ],
    ids=["missing", "empty", "dark", "few", "repeated", "one object that stays"],
)
def test_too_little_evidence_refuses_nothing(repo, machine, tmp_path, pictures, gap):
    if pictures is not None:
        write_frames(tmp_path / "frames", pictures)
    update_to(repo, None)
    check = update_to(repo, tmp_path / "frames", **BLIND)
    assert (check.verdict, check.gaps) == ("unchecked", (gap,))


def test_stray_and_half_written_files_are_passed_over(repo, machine, tmp_path):
    folder = tmp_path / "frames"
    folder.mkdir()
    whole = write_frames(folder / "Monday") / "0.png"
    (folder / "half.png").write_bytes(whole.read_bytes()[:150])
    whole.rename(folder / "FIRST.PNG")
    for name in ("notes.txt", "._0.jpg", "text.jpg", "recording.mp4"):
        (folder / name).write_text("not a picture")
    os.mkfifo(folder / "pipe.jpg")
    (folder / "gone.jpg").symlink_to("nowhere")
    assert update_to(repo, folder).frames == 24


@pytest.mark.parametrize("name", ["clip.mp4", "clip.h264"])
def test_a_video_serves_as_frames(repo, machine, tmp_path, name):
    videos = pytest.importorskip("tests.support.videos")
    videos.write_video(tmp_path / name, (frame(n // 25) for n in range(25 * 16)), rate=1)
    update_to(repo, None)
    with pytest.raises(FindsLessError, match="finds less on 16 frames"):
        update_to(repo, tmp_path / name, **BLIND)


@pytest.mark.parametrize(
    ("deaths", "gap"), [(["reading"] * 2, "no folder"), (["serving"] * 2, "serving failed")]
)
def test_a_death_that_is_not_the_releases_is_not_held_against_it(
    repo, frames, machine, deaths, gap
):
    update_to(repo, None)
    machine.deaths += deaths
    assert update_to(repo, frames, side=32).gaps == (gap,)


def test_one_kill_neither_passes_a_release_nor_fails_it_for_good(repo, frames, machine):
    update_to(repo, None)
    machine.deaths += ["release", "serving"]
    with pytest.raises(ResourcesError):
        update_to(repo, frames, **BLIND)
    with pytest.raises(FindsLessError):
        repo.update(frames=frames)


def test_the_agent_reports_figures_and_nothing_of_the_frames(repo, machine):
    write_frames(repo.folder / "porch")
    (repo.folder / "agent.toml").write_text(
        'store = "store"\ndir = "device"\ntrust = ["model.pub"]\nreport = true\n'
        'device_id = "gate"\nframes = "porch"\n[[models]]\nname = "model"\n'
    )
    agent = Agent(load_config(repo.folder / "agent.toml"))
    for options in ({}, BLIND):
        release = repo.offer(stored(repo, **options))
        agent.poll()
    text = (repo.store / report_key("gate", "model")).read_text()
    check = json.loads(text)["frame_check"]
    assert (check["release"], check["verdict"], check["kept"]) == (release.id[:12], "finds less", 0)
    assert "frames" in json.loads(text)["figures"]["update"]["seconds"]
    assert len(msgspec.json.encode(check)) < 300
    assert not any(word in text for word in ("porch", ".png", "green"))
