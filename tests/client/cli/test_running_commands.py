import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from slimcast_client.cli import main
from slimcast_client.runtimes import ResourcesError
from tests.support.releases import images
from tests.support.repository import Repository

NAMES = tuple(f"\x1b[31m{letter}" for letter in "abcdefghij")


@pytest.fixture
def repo(tmp_path):
    return Repository(tmp_path)


@pytest.fixture
def photo(tmp_path):
    Image.new("RGB", (40, 30), "orange").save(tmp_path / "photo.jpg")
    return tmp_path / "photo.jpg"


def command(repo, *words, code=0):
    arguments = [*map(str, words), "--dir", str(repo.device.directory)]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("photo.jpg -o photo.jpg", "is an input"),
        ("link.jpg -o drawn/../drawn/photo.png", "is an input"),
        ("drawn/photo.png --draw drawn", "is an input"),
        ("photo.jpg link.jpg --draw drawn", "is an input"),
        ("photo.jpg drawn/photo.png drawn/photo.jpg.1.png --draw drawn", "photo.jpg.1.png"),
        ("photo.jpg --draw new -o new/photo.png", "Two results"),
        ("photo.jpg -o device/models/model/current/model.onnx", "model's own folder"),
    ],
)
def test_run_replaces_no_input_even_by_force(repo, no_child, photo, monkeypatch, words, said):
    monkeypatch.chdir(photo.parent)
    repo.install()
    Path("drawn").mkdir()
    for name in ("photo.png", "photo.jpg.1.png"):
        shutil.copy(photo, Path("drawn", name))
    Path("link.jpg").symlink_to("drawn/photo.png")
    files = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert said in command(repo, "run", "model", *words.split(), "--force", code=1)
    assert all(path.read_bytes() == content for path, content in files.items())


def test_run(repo, no_child, photo, tmp_path):
    repo.install(class_names=NAMES)
    model, tensors, out = repo.device.load("model"), tmp_path / "two.npy", tmp_path / "out.npz"
    np.save(tensors, images(2))
    best = model.classify(photo)[0]

    lines = command(repo, "run", "model", photo, tensors, "--top", 1, "-o", out).splitlines()
    assert lines[::2] == [str(photo), f"{tensors}[0]", f"{tensors}[1]"]
    assert lines[1].split() == [f"{best.probability:.1%}", ascii(best.name)[1:-1]]
    with np.load(out) as saved:
        np.testing.assert_allclose(saved["logits"][1:], model(images(2)), atol=1e-6)

    (result,) = json.loads(command(repo, "run", "model", photo, "--json"))["results"]
    assert [each["name"] for each in result["classes"]] == [p.name for p in model.classify(photo)]
    assert "is an input" in command(repo, "run", "model", tensors, "-o", tensors, code=1)
    assert "no active release" in command(repo, "run", "other", photo, code=1)


def test_run_answers_for_the_good_files_and_replaces_only_its_own(repo, no_child, photo, tmp_path):
    repo.install()
    (broken := tmp_path / "broken.jpg").write_text("<html>")
    said = command(repo, "run", "model", broken, photo, "--top", 1, code=1)
    assert "broken.jpg is not an image" in said and "%" in said and "1 of 2 files" in said

    np.savez(mine := tmp_path / "mine.npz", precious=1)
    assert "--force" in command(repo, "run", "model", photo, "-o", mine, code=1)
    assert list(np.load(mine)) == ["precious"]
    for options in (["--force"], []):
        command(repo, "run", "model", photo, "-o", mine, *options)
    assert list(np.load(mine)) == ["logits"]


def test_run_on_another_kind_of_model_lists_the_outputs(repo, no_child, photo):
    repo.install(task="other")
    assert command(repo, "run", "model", photo).split()[1:] == ["logits", "float32", "(1,", "10)"]


def test_run_and_help_import_only_what_they_need(repo, no_child, photo):
    repo.install()

    def imported(*words):
        line = [sys.executable, "-X", "importtime", "-m", "slimcast_client", *map(str, words)]
        log = subprocess.run(line, capture_output=True, text=True, check=True).stderr
        return {entry.rpartition("|")[2].strip() for entry in log.splitlines()}

    by_run = imported("run", "model", photo, "--dir", repo.device.directory, "--runtime", "cpu")
    assert by_run & {"onnxruntime", "boto3", "onnx", "torch", "google.protobuf"} == {"onnxruntime"}
    assert imported("--help") & {"click", "numpy", "boto3", "cryptography", "PIL"} == {"click"}


def test_bench(repo, no_child, pretend_gpu):
    release = repo.install()
    pretend_gpu()
    chosen = ("--runtime", "tensorrt", "--runtime", "cpu")
    output = command(repo, "bench", *chosen, "--runs", 5, "--json")
    report = json.loads(output[output.index("{") :])
    assert report["model_sha256"] == release.model.sha256
    assert report["hardware"]["cores"] >= 1
    assert [timing["runtime"] for timing in report["timings"]] == ["tensorrt", "cpu"]
    for timing in report["timings"]:
        assert 0 < timing["p50_ms"] <= timing["p99_ms"]
        assert timing["peak_memory_bytes"] > 10**7
        assert timing["difference"] < 1e-5


def test_bench_names_int8(repo, no_child):
    repo.install(int8="cpu")
    assert "INT8 for a CPU" in command(repo, "bench", "--runtime", "cpu", "--runs", 1)


def test_bench_fails_if_a_named_runtime_does_not_work(repo, no_child, pretend_gpu):
    repo.install()
    pretend_gpu(faults=["no GPU"])
    assert "no usable GPU" in command(repo, "bench", "model", "--runtime", "tensorrt", code=1)


def test_the_old_model_serves_when_an_engine_build_is_killed_for_memory(repo, pretend_gpu):
    machine = pretend_gpu()
    old = repo.install(1)
    model = repo.device.load("model")
    before = model(images())
    machine.set(faults=["build is killed"])
    repo.publish(2)
    with pytest.raises(ResourcesError):
        repo.update()
    assert repo.serves(old) and model.runtime == "tensorrt"
    np.testing.assert_array_equal(model(images()), before)
    assert "memory ran out" in command(repo, "status")
