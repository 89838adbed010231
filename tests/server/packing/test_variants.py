"""`pack --for`, and the other commands on what it writes."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from slimcast_codec.files import file_sha256
from slimcast_server import packing
from slimcast_server.cli import main
from slimcast_server.progress import Progress
from tests.server.packing.test_goals import retrained
from tests.support.graphs import classifier, smooth_noise

TARGETS = "cpu,jetpack5,jetpack7:int8"


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A folder with a model and its samples, its variants, and the stages that made them."""
    folder, stages = tmp_path_factory.mktemp("variants"), []
    onnx.save(classifier(), model := folder / "a.onnx")
    onnx.save(retrained(classifier(), 0.003), folder / "b.onnx")
    np.save(data := folder / "x.npy", smooth_noise(96, 3, 12, 12))
    progress = Progress(lambda status: status.stage in stages[-1:] or stages.append(status.stage))
    options = {"data": data, "max_drift": 0.05, "progress": progress}
    return packing.pack(model, folder / "a.slim", targets=TARGETS, **options), stages


@pytest.fixture(autouse=True)
def folder(first, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for file in first[0].path.parent.iterdir():
        Path(file.name).write_bytes(file.read_bytes())


def run(line, code=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output if code else result.stdout


def test_each_variant_has_its_own_precision_hash_and_drift_from_one_calibration(first):
    packed, stages = first
    assert list(packed.variants) == TARGETS.split(",") and stages.count("Calibrating") == 1
    found = json.loads(run("inspect a.slim --json"))["variants"]
    assert [each["precision"] for each in found.values()][:2] == ["fp32", "fp16"]
    assert "== jetpack7:int8 ==" in run("inspect a.slim")
    for target, variant in packed.variants.items():
        run(f"unpack a.slim --for {target.split(':')[0]} -o out.onnx --force")
        assert (
            file_sha256(Path("out.onnx")) == variant.model_sha256 == found[target]["model_sha256"]
        )
        assert 0 < variant.drift.value == found[target]["drift"]["value"] <= 0.05


@pytest.mark.parametrize("option", ["", "--for cuda", "--for jetpack7:fp16"])
def test_unpack_never_guesses_a_variant(option):
    assert "cpu, jetpack5, jetpack7:int8" in run(f"unpack a.slim {option} -o out.onnx", code=1)


def test_a_release_keeps_the_targets_and_the_grids_of_its_base():
    line = "pack b.onnx --data x.npy --max-drift 0.05 --base a.slim -o b.slim --json"
    kept, added = (
        json.loads(run(line + more))["variants"] for more in ("", " --for jetpack6,cuda")
    )
    assert list(kept) == TARGETS.split(",")
    for variant in (*kept.values(), added["jetpack6"]):  # whose devices have jetpack5's
        assert variant["patch_bytes"] < 0.4 * variant["bytes"]
    assert added["cuda"]["patch_bytes"] is None
    assert "own precision" in run(f"{line} --fp16", code=2)


def test_lossless_variants_are_fp32_and_need_no_samples():
    assert "jetpack6:fp32" in run("pack a.onnx --lossless --for cpu,jetpack6 -o a.slim")
    run("unpack a.slim --for jetpack6 -o out.onnx")
    assert Path("out.onnx").read_bytes() == Path("a.onnx").read_bytes()
    assert "losses" in run("pack a.onnx --lossless --for cpu:int8 -o a.slim", code=2)
    assert "not a target" in run("pack a.onnx --lossless --for orin -o a.slim", code=2)


def test_a_bundle_has_a_variant_of_every_part_for_each_of_its_devices(first):
    run("pack b.onnx --lossless -o plain.slim")
    run("pack b.onnx --lossless --for cpu,jetpack5 -o b.slim")
    assert "a/jetpack5" in run("bundle a=a.slim b=b.slim c=plain.slim -o all.slim")
    run("unpack all.slim --for jetpack7 -o out")
    assert file_sha256(Path("out/a.onnx")) == first[0].variants["jetpack7:int8"].model_sha256
    assert sorted(path.name for path in Path("out").iterdir()) == ["a.onnx", "b.onnx", "c.onnx"]
    run("pack b.onnx --lossless --for cpu,jetpack7 -o b.slim")
    assert "for jetpack5, but b has none" in run("bundle a=a.slim b=b.slim -o all.slim", code=1)
    assert "--force" in run("bundle b=plain.slim -o a.slim", code=1)
