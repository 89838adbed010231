import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from slimcast_server.cli import main
from slimcast_server.cli.packing import byte_count
from tests.support.graphs import classifier, smooth_noise
from tests.support.videos import footage, write_video


@pytest.fixture
def slimcast(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = classifier()
    model.graph.initializer[0].name = model.graph.node[0].input[1] = "stem\x1b[2J"
    onnx.save(model, "m.onnx")
    np.save("x.npy", smooth_noise(80, 3, 12, 12))
    return lambda line: CliRunner().invoke(main, line, catch_exceptions=False)


def test_pack_inspect_unpack(slimcast, tmp_path):
    packed = json.loads(slimcast("pack m.onnx -o m.slim --data x.npy --size 9kB --json").stdout)
    assert 8730 <= packed["bytes"] == (tmp_path / "m.slim").stat().st_size <= 9000
    found = json.loads(slimcast("inspect m.slim --json").stdout)
    assert found["drift"] == packed["drift"]
    assert [layer["shape"] for layer in found["layers"]] == [
        [32, 3, 3, 3],
        [32, 32, 3, 3],
        [10, 32],
    ]
    assert 0.8 < sum(layer["share"] for layer in found["layers"]) < 1
    text = slimcast("inspect m.slim").stdout
    assert "9 of 9" in text and "stem\\x1b[2J" in text and "\x1b" not in text
    assert packed["model_sha256"] in slimcast("unpack m.slim -o back.onnx").stdout
    onnx.checker.check_model("back.onnx", full_check=True)


def test_preprocessing_is_printed(slimcast):
    result = slimcast("pack m.onnx -o m.slim --lossless --preprocess YOLO --mean 1,2,3")
    assert "letterboxed" in result.stderr and "mean 1,2,3" in result.stderr
    assert "lossless" in result.stdout


@pytest.mark.parametrize(
    ("line", "code", "cause"),
    [
        ("pack m.onnx -o out", 1, "--lossless"),
        ("pack x.npy -o out --lossless", 1, "not an ONNX model"),
        ("pack gone.onnx -o out --lossless", 1, "gone.onnx"),
        ("pack m.onnx -o out --data gone", 1, "gone"),
        ("pack m.onnx -o out --data x.npy --base m.onnx", 1, "not a Slimcast package"),
        ("pack m.onnx -o m.onnx --lossless", 1, "would be lost"),
        ("pack m.onnx -o gone/out --lossless", 1, "not a folder"),
        ("pack m.onnx -o x.npy --lossless", 1, "--force"),
        ("unpack m.onnx -o out", 1, "not a Slimcast package"),
        ("inspect x.npy", 1, "not a Slimcast package"),
        ("pack m.onnx -o out --data x.npy --ratio 5 --size 1MB", 2, "only one"),
        ("pack m.onnx -o out --data x.npy --ratio nan", 2, "above zero"),
        ("pack m.onnx -o out --data x.npy --size big", 2, "such as 2MB"),
        ("pack m.onnx -o out --lossless --fp16", 2, "either"),
    ],
)
def test_a_failure_names_its_cause_and_writes_nothing(slimcast, tmp_path, line, code, cause):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = slimcast(line)
    assert (result.exit_code, result.stdout) == (code, "") and cause in result.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_unpack_replaces_the_original_only_by_force(slimcast, tmp_path):
    original = (tmp_path / "m.onnx").read_bytes()
    slimcast("pack m.onnx -o m.slim --data x.npy")
    assert "--force" in slimcast("unpack m.slim -o m.onnx").stderr
    assert (tmp_path / "m.onnx").read_bytes() == original
    for options in ("--force", ""):
        assert slimcast(f"unpack m.slim -o m.onnx {options}").exit_code == 0
    assert (tmp_path / "m.onnx").read_bytes() != original


def test_a_log_names_each_stage_once(slimcast):
    lines = slimcast("pack m.onnx -o m.slim --data x.npy --ratio 4 --max-drift inf").stderr
    stages = [line.partition("...")[0] for line in lines.splitlines() if "..." in line]
    assert "Rounding layers" in stages and len(stages) == len(set(stages))


def test_sizes():
    sizes = ["2MB", "1.5 mib", "800k", "12345", "7B"]
    assert list(map(byte_count, sizes)) == [2_000_000, 1_572_864, 800_000, 12345, 7]


def test_looking_inside_a_package_imports_no_onnx(tmp_path):
    package = min((Path(__file__).parents[2] / "golden").rglob("*.slim"))
    for arguments in (["inspect", package], ["unpack", package, "-o", tmp_path / "a.onnx"]):
        script = "import sys, slimcast_server.cli as c; c.main(standalone_mode=False)"
        command = [sys.executable, "-c", f"{script}; print(*sys.modules)", *arguments]
        imported = set(subprocess.check_output(command, text=True).split())
        assert "slimcast_codec" in imported and not imported & {"onnx", "onnxruntime"}


def test_footage_of_one_scene_is_said_to_be_so(slimcast):
    write_video("cam.mp4", footage(1, 12))
    packed = slimcast("pack m.onnx -o m.slim --data cam.mp4 --preprocess unit --same-scenes")
    assert "show 1 scene" in packed.stderr and "unknown on any other" in packed.stdout
    assert "show only 1 scene" in slimcast("report m.onnx m.slim --data cam.mp4").stdout
