import json
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from slimcast_client.cli import main
from slimcast_client.vision.drawing import is_drawing
from slimcast_codec.packages.description import Columns, Head, Maps, Preprocessing
from tests.support.drills.cameras import PASSWORD, Camera, number_in, numbered, played, record
from tests.support.packages import package_of
from tests.support.releases import parse
from tests.support.repository import Repository

HEAD = Head(kind="yolov8", boxes=Columns("y", 6, 0, 4), scores=Columns("y", 6, 4, 6), overlap=0.5)
MILLISECONDS = [0, 40, 80, 200, 240, 1000, 1040]


@pytest.fixture
def repo(tmp_path, no_child, monkeypatch):
    monkeypatch.chdir(tmp_path)
    record("cam.mp4", MILLISECONDS)
    (repo := Repository(tmp_path)).install()
    return repo


@pytest.fixture
def run(repo, capsys):
    """Return the lines of standard output, and all of standard error."""

    def run(*words, code=0):
        with pytest.raises(SystemExit) as caught:
            main(["run", *words, "--dir", "device"])
        out, err = capsys.readouterr()
        assert caught.value.code == code, err
        return out.splitlines(), err

    return run


@pytest.fixture
def start(repo):
    started = []

    def start(*words):
        line = [sys.executable, "-m", "slimcast_client", "run", "model", *words, "--dir", "device"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        # A shell starts its background jobs deaf to Ctrl-C.
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        started.append(subprocess.Popen(line, text=True, **pipes))
        signal.signal(signal.SIGINT, before)
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def test_a_video_gives_a_line_for_each_frame_and_then_its_rate(run, repo):
    lines, said = run("model", "cam.mp4", "--json", "--top", "2")
    rows = list(map(json.loads, lines))
    assert [(row["input"], row["frame"], 1000 * row["seconds"]) for row in rows] == [
        ("cam.mp4", *each) for each in enumerate(MILLISECONDS)
    ]
    best = repo.device.load("model").classify(numbered(5), 2, channels="rgb")
    assert [each["index"] for each in rows[5]["classes"]] == [each.index for each in best]
    assert said.startswith("7 frames in") and "frames a second" in said and "inference" in said
    assert run("model", "cam.mp4")[0][5].startswith(f"cam.mp4[5]  1.00 s  class {best[0].index} ")


@pytest.mark.parametrize(
    ("described", "key", "text"),
    [
        ({"task": "detector", "head": HEAD}, "boxes", "1 class 1"),
        ({"task": "segmenter", "maps": Maps("y", "softmax", 6, "nhwc")}, "areas", "class 0 100.0%"),
        ({"task": "other"}, "outputs", "y (1, 1, 1, 6)"),
    ],
)
def test_each_task_has_its_line(run, repo, monkeypatch, described, key, text):
    output = np.array([8, 8, 4, 4, 0, 0.9], np.float32, ndmin=3 if key == "boxes" else 4)
    body = "m = ReduceMin<keepdims = 0>(x) zero = Sub(m, m) y = Add(fixed, zero)"
    model = parse(
        f"(float[1,3,16,16] x) => (float{list(output.shape)} y) {{ {body} }}", fixed=output
    )
    how = Preprocessing(16, 16, "stretch")
    package = partial(package_of, model, preprocessing=how, **described)
    monkeypatch.setattr("tests.support.repository.tiny_package", lambda path, _: package(path))
    repo.install()
    assert run("model", "cam.mp4")[0][0] == f"cam.mp4[0]  0.00 s  {text}"
    assert len(json.loads(run("model", "cam.mp4", "--json")[0][0])[key]) == 1
    run("model", "cam.mp4", "--draw", "out.mp4", code=2 if key == "outputs" else 0)


@pytest.mark.parametrize("name", ["out.mp4", "out.MKV", "out.mov"])
def test_a_drawn_video_keeps_the_frames_times_and_replaces_only_its_own(run, name):
    for _ in range(2):
        run("model", "cam.mp4", "--draw", name)
    times, pictures = zip(*played(name))
    assert 1000 * np.array(times) == pytest.approx(MILLISECONDS)
    assert list(map(number_in, pictures)) == list(range(7))
    assert np.ptp(pictures[0].astype(int), axis=2).max() > 50  # the source is grey

    mine = record(Path(name), [0]).read_bytes()
    assert "--force" in run("model", "cam.mp4", "--draw", name, code=1)[1]
    assert "is an input" in run("model", name, "--draw", f"./{name}", "--force", code=1)[1]
    assert Path(name).read_bytes() == mine


def test_a_folder_is_drawn_file_by_file_or_as_one_video(run):
    Path("in").mkdir()
    shutil.move("cam.mp4", "in/c.MP4")
    Image.new("RGB", (33, 21)).save("in/a.jpg")
    Path("in/b.jpg").write_text("<html>")
    lines, said = run("model", "in", "--json", "--draw", "out", code=1)
    assert list(json.loads(lines[1])) == ["input", "error"] and "1 of 3 files" in said
    assert is_drawing(Path("out/a.png")) and len(played("out/c.mp4")) == 7
    run("model", "in", "--draw", "all.mp4", code=1)
    assert [pixels.shape for _, pixels in played("all.mp4")] == [(22, 34, 3)] * 8


@pytest.mark.parametrize(
    ("words", "code", "cause"),
    [
        (["model", "absent", "--draw", "out.mp4"], 1, "No such file"),
        (["model", "cam.mp4", "--draw", "out.avi"], 1, ".mkv"),
        (["model", "cam.mp4", "-o", "out.npz"], 2, "use --json"),
        ([f"rtsp://me:{PASSWORD}@127.0.0.1/cam", "model"], 1, "order of the arguments"),
        (["model", "cam.mp4", "--draw", f"rtsp://127.0.0.1/?p={PASSWORD}"], 1, "order of the"),
        (["model", "cam.mp4", "--top", f"rtsp://me:{PASSWORD}@127.0.0.1/cam"], 2, "--top"),
        (["model", f"rstp://me:{PASSWORD}@127.0.0.1/cam", "--json"], 1, "RTSP address"),
    ],
)
def test_a_refusal_writes_nothing_and_shows_no_password(run, words, code, cause):
    before = sorted(Path().iterdir())
    lines, said = run(*words, code=code)
    assert cause in said and "hunter" not in said and not lines
    assert sorted(Path().iterdir()) == before


@pytest.mark.drill
@pytest.mark.parametrize("ending", ["Ctrl-C", "closed pipe"])
def test_a_run_that_is_cut_short_leaves_a_whole_video(start, ending):
    record("long.mp4", range(0, 20_000, 40))  # more lines than a pipe holds
    process = start("long.mp4", "--json", "--draw", "out.mp4")
    process.stdout.readline()
    if ending == "Ctrl-C":
        process.send_signal(signal.SIGINT)
        process.stdout.read()
        assert process.wait(60) == 130 and "frames a second" in process.stderr.read()
    else:
        process.stdout.close()
        assert process.stderr.read() == ""
    numbers = [number_in(pixels) for _, pixels in played("out.mp4")]
    assert 0 < len(numbers) < 500 and numbers == list(range(len(numbers)))


@pytest.mark.drill
@pytest.mark.skipif(not shutil.which("mediamtx"), reason="needs mediamtx on PATH")
def test_a_camera_is_followed_through_a_new_release_until_sigterm(start, repo, tmp_path):
    with Camera(tmp_path) as camera:
        process = start(camera.address, "--json", "--draw", "out.mp4")
        lines, new = [process.stdout.readline()], repo.install(2)
        while json.loads(lines[-1])["release"] != new.id:
            lines.append(process.stdout.readline())
        process.terminate()
        lines += process.stdout.readlines()
        assert process.wait(60) == 0
    rows, said = list(map(json.loads, lines)), process.stderr.read()
    assert "skipped" in said and "hunter" not in said + "".join(lines)
    times = [time for time, _ in played("out.mp4")][: len(rows)]
    assert times == pytest.approx([row["seconds"] - rows[0]["seconds"] for row in rows], abs=0.02)
