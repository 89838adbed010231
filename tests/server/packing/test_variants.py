"""`pack --for`, and the other commands on what it writes."""

import json
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from slimcast_client.runtimes import ReleaseRejectedError
from slimcast_codec.files import file_sha256
from slimcast_codec.packages.package import Package
from slimcast_server import packing, reporting
from slimcast_server.cli import main
from slimcast_server.graphs import trial_build
from slimcast_server.packing import variants
from slimcast_server.packing.bundles import write_variants
from slimcast_server.progress import Progress
from tests.server.packing.test_goals import retrained
from tests.support.graphs import classifier, smooth_noise
from tests.support.nvidia.trials import needs_builder

TARGETS = "cuda:fp32,jetpack5,cpu:int8"


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A folder with a model and its samples, its variants, and the stages that made them."""
    folder, stages = tmp_path_factory.mktemp("variants"), []
    onnx.save(classifier(), model := folder / "a.onnx")
    onnx.save(retrained(classifier(), 0.003), folder / "b.onnx")
    np.save(data := folder / "x.npy", smooth_noise(384, 3, 12, 12))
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
    forms = [(each["precision"], each["int8"]) for each in found.values()]
    assert forms == [("fp32", None), ("fp16", None), ("fp32", "cpu")]
    assert "== cpu:int8 ==" in run("inspect a.slim")
    for target, variant in packed.variants.items():
        run(f"unpack a.slim --for {target.split(':')[0]} -o out.onnx --force")
        assert (
            file_sha256(Path("out.onnx")) == variant.model_sha256 == found[target]["model_sha256"]
        )
        assert 0 < variant.drift.value == found[target]["drift"]["value"] <= 0.05


@pytest.mark.parametrize("option", ["", "--for jetpack7", "--for cpu:fp32"])
def test_unpack_never_guesses_a_variant(option):
    assert "cuda:fp32, jetpack5, cpu:int8" in run(f"unpack a.slim {option} -o out.onnx", code=1)


def test_a_release_keeps_the_targets_and_the_grids_of_its_base():
    line = "pack b.onnx --data x.npy --max-drift 0.05 --base a.slim -o b.slim --json"
    kept, added = (json.loads(run(line + more))["variants"] for more in ("", " --for jetpack6"))
    assert list(kept) == TARGETS.split(",")
    for variant in (*kept.values(), added["jetpack6"]):  # whose devices have jetpack5's
        assert variant["patch_bytes"] < 0.4 * variant["bytes"]
    assert "own precision" in run(f"{line} --fp16", code=2)


def test_lossless_variants_are_fp32_and_need_no_samples():
    assert "jetpack6:fp32" in run("pack a.onnx --lossless --for cpu,jetpack6 -o a.slim")
    run("unpack a.slim --for jetpack6 -o out.onnx")
    assert Path("out.onnx").read_bytes() == Path("a.onnx").read_bytes()
    assert "lossy" in run("pack a.onnx --lossless --for cpu:int8 -o a.slim", code=2)
    assert "not a target" in run("pack a.onnx --lossless --for orin -o a.slim", code=2)


def test_a_bundle_has_a_variant_of_every_part_for_each_of_its_devices(first):
    run("pack b.onnx --lossless -o plain.slim")
    run("pack b.onnx --lossless --for cpu,cuda,jetpack5 -o b.slim")
    assert "a/jetpack5" in run("bundle a=a.slim b=b.slim c=plain.slim -o all.slim")
    run("unpack all.slim --for cpu:int8 -o out")
    assert file_sha256(Path("out/a.onnx")) == first[0].variants["cpu:int8"].model_sha256
    assert sorted(path.name for path in Path("out").iterdir()) == ["a.onnx", "b.onnx", "c.onnx"]
    run("pack b.onnx --lossless --for cpu,cuda,jetpack7 -o b.slim")
    assert "for jetpack5, but b has none" in run("bundle a=a.slim b=b.slim -o all.slim", code=1)
    assert "--force" in run("bundle b=plain.slim -o a.slim", code=1)


def test_a_report_judges_and_gates_each_variant(first, quick_reports):
    np.save("new.npy", smooth_noise(96, 3, 12, 12, seed=1))
    result = reporting.report("a.onnx", "a.slim", "a.html", data="new.npy", max_drop=100)
    assert result.passed and Path("a.html").read_text().count("<h2>Fidelity") == 3
    hashes = {target: each.model_sha256 for target, each in first[0].variants.items()}
    assert {target: each.model_sha256 for target, each in result.variants.items()} == hashes
    assert len({each.fidelity.drift.value for each in result.variants.values()}) == 3

    # Against itself each variant is perfect, so this fails only for the one that was swapped.
    onnx.save(classifier(seed=1), "other.onnx")
    run("pack other.onnx --lossless -o other.slim")
    with packing.packages_of("a.slim") as packages:
        cuda, jetpack5, _ = packages
        write_variants({cuda: packages[cuda], jetpack5: Path("other.slim")}, Path("b.slim"))
    output = run("report a.slim b.slim --data new.npy --max-drop 0", code=1)
    assert "\n== jetpack5 ==\n" in output
    assert "Error: jetpack5: Failed" in output and "fp32: Failed" not in output


def test_float_variants_share_one_search(first):
    stages = first[1]
    half = stages[stages.index("Finding FP16's limits") : stages.index("Finding INT8's limits")]
    assert "Checking" in half and "Rounding layers" not in half


@pytest.fixture
def pooled_by_axes():
    """The classifier as opset 18 has it, in `axes.onnx`."""
    model = classifier()
    (pool,) = (node for node in model.graph.node if node.op_type == "GlobalAveragePool")
    pool.op_type, pool.name, model.opset_import[0].version = "ReduceMean", "pool", 18
    pool.input.append("axes")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([2, 3]), "axes"))
    onnx.save(model, "axes.onnx")
    return model


@pytest.mark.parametrize("goal", [{"lossless": True}, {"data": "x.npy", "ratio": 3}])
def test_a_variant_is_lowered_and_a_plain_package_warns(pooled_by_axes, caplog, goal):
    packing.pack("axes.onnx", "b.slim", targets="jetpack6", **goal)
    assert "misread" not in caplog.text
    assert onnx.load(packing.unpack("b.slim", "b.out").path).opset_import[0].version == 17
    with packing.packages_of("b.slim") as packages, Package(*packages.values()) as package:
        assert package.description.opset == 17
    packing.pack("axes.onnx", "b.slim", lossless=True)
    assert "JetPack 5 and 6.0 would refuse or misread the ReduceMean node 'pool'" in caplog.text


def test_a_model_that_a_target_cannot_run_is_refused_before_calibrating(pooled_by_axes):
    pooled_by_axes.graph.node.append(onnx.helper.make_node("Unique", ["y"], ["u"], name="odd"))
    pooled_by_axes.graph.output.append(onnx.helper.make_tensor_value_info("u", 1, [None]))
    onnx.save(pooled_by_axes, "axes.onnx")
    stages = set()
    with pytest.raises(packing.ModelError, match=r"For jetpack7, .* node 'odd'"):
        progress = Progress(lambda status: stages.add(status.stage))
        packing.pack("axes.onnx", "b.slim", data="x.npy", targets="cpu,jetpack7", progress=progress)
    assert stages <= {"Reading samples"} and not Path("b.slim").exists()


@needs_builder
def test_each_tensorrt_variant_is_built_before_anything_is_written(monkeypatch):
    monkeypatch.setattr(variants, "trial_build", trial_build)
    packed = packing.pack("a.onnx", "b.slim", lossless=True, targets="cpu,jetpack6,jetpack7")
    assert [bool(each.built_by) for each in packed.variants.values()] == [False, True, True]
    monkeypatch.setattr(variants, "trial_build", Mock(side_effect=ReleaseRejectedError("No.")))
    with pytest.raises(packing.ModelError, match="For jetpack6:fp32, the trial build failed"):
        packing.pack("a.onnx", "c.slim", lossless=True, targets="cpu,jetpack6")
    assert not Path("c.slim").exists()
