from dataclasses import replace
from itertools import pairwise

import msgspec
import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

from slimcast_codec.errors import SelfTestError, SlimcastError
from slimcast_codec.packages import selftest
from slimcast_codec.packages.package import Package
from slimcast_server import packing
from slimcast_server.graphs.half.emulation import emulate_half
from slimcast_server.packing import Calibrated, calibrated
from slimcast_server.packing.search import allocation
from slimcast_server.progress import Progress
from tests.support.graphs import Builder, classifier, run, smooth_noise

SAMPLES = {"x": smooth_noise(400, 3, 12, 12)}
UNSEEN = smooth_noise(2000, 3, 12, 12, seed=1)


def retrained(model, noise, names=("stem", "body", "head"), seed=0):
    copy, rng = onnx.ModelProto(), np.random.default_rng(seed)
    copy.CopyFrom(model)
    for tensor in copy.graph.initializer:
        if tensor.name in names:
            old = numpy_helper.to_array(tensor)
            new = (old + noise * old.std() * rng.normal(size=old.shape)) / np.hypot(1, noise)
            tensor.raw_data = new.astype(np.float32).tobytes()
    return copy


@pytest.mark.parametrize("budget", [None, 0.002])
def test_the_budget_is_met_on_new_samples_and_not_wasted(packed, budget):
    outcome = packed(classifier(), SAMPLES, max_drift=budget)
    budget = budget or 0.02
    assert outcome.result.drift.value <= budget and outcome.result.drift.samples == 100
    assert 0.4 * budget < outcome.kl(x=UNSEEN) < 1.1 * budget


@pytest.mark.parametrize("goal, sizes", [({}, [80, 40, 40]), ({"ratio": 5}, [104, 16, 40])])
def test_the_three_splits_share_no_sample(packed, monkeypatch, goal, sizes):
    seen, split = [], calibrated.split

    def spy(*arguments, **options):
        roles, unchecked = split(*arguments, **options)
        steering = roles.search if goal == {} else roles.sensitivity
        parts = roles.calibration, steering.feeds, roles.check.feeds
        seen.extend({feed["x"].tobytes() for feed in part} for part in parts)
        return roles, unchecked

    monkeypatch.setattr(calibrated, "split", spy)
    packed(classifier(), {"x": np.concatenate([smooth_noise(160, 3, 12, 12)] * 3)}, **goal)
    assert [len(part) for part in seen] == sizes and len(set.union(*seen)) == 160


@pytest.fixture
def refused(packed, monkeypatch):
    """Pack with a check that refuses so many roundings. Return each attempt's samples, by use."""

    def pack(times, samples=SAMPLES):
        attempts, round_once = [], Calibrated.round

        def refusing(model, *arguments):
            roles, verified = model.roles, round_once(model, *arguments)
            uses = {"calibration": roles.calibration, "search": roles.search.feeds}
            uses["check"] = roles.check.feeds
            attempts.append({use: {f["x"].tobytes() for f in feeds} for use, feeds in uses.items()})
            over = replace(verified.fidelity, drift=replace(verified.fidelity.drift, value=0.06))
            passes = len(attempts) > times or verified.fidelity.drift.value < 1e-12
            return verified if passes else replace(verified, fidelity=over)

        monkeypatch.setattr(Calibrated, "round", refusing)
        return packed(classifier(), samples), attempts

    return pack


def test_samples_that_refuse_steer_the_next_try_and_new_ones_check_it(refused):
    _, attempts = refused(2)
    assert len(set.union(*(each["check"] for each in attempts))) == 300
    for before, after in pairwise(attempts):
        assert after["search"] == before["search"] | before["check"]
        assert len(after["calibration"]) == 200 and not after["calibration"] & before["check"]
        assert not after["check"] & (after["search"] | after["calibration"])


def test_one_unlucky_check_does_not_waste_the_budget(refused):
    assert 0.4 * 0.02 < refused(1)[0].kl(x=UNSEEN) < 1.1 * 0.02


@pytest.mark.parametrize("times, rounded", [(3, True), (np.inf, False)])
def test_a_default_pack_never_gives_up(refused, times, rounded):
    outcome, _ = refused(times, {"x": SAMPLES["x"][:160]})
    assert outcome.compressed("body") == rounded and outcome.kl(x=UNSEEN) < 0.005


@pytest.mark.parametrize("ratio", [3, 8, 16])
def test_a_ratio_is_hit(packed, ratio):
    result = packed(classifier(width=64), ratio=ratio).result
    assert ratio <= result.original_bytes / result.path.stat().st_size <= 1.03 * ratio
    assert result.drift.value > 0


def test_a_size_is_hit_and_never_passed(packed):
    assert 19_400 <= packed(classifier(width=64), size=20_000).result.path.stat().st_size <= 20_000


@pytest.mark.parametrize(
    "options, lost",
    [
        ({}, "agreement fell by"),
        ({"task": "other"}, "the drift is"),
        (
            {"task": "other", "measure": lambda a, b: 1e-9 * np.abs(a["y"] - b["y"]).max()},
            "drift is",
        ),
    ],
)
def test_a_size_that_ruins_the_model_is_refused_until_accepted(packed, tmp_path, options, lost):
    with pytest.raises(packing.TargetError, match=f"ruins the model.*{lost}.*--max-drift inf"):
        packed(classifier(width=64), SAMPLES, ratio=48, **options)
    assert not (tmp_path / "model.slim").exists()
    assert (
        packed(classifier(width=64), SAMPLES, ratio=48, max_drift=np.inf, **options).result.ratio
        >= 40
    )


def test_a_size_out_of_reach_names_the_nearest_and_keeps_the_old_file(packed, tmp_path):
    (tmp_path / "model.slim").write_bytes(b"SLIM before")
    with pytest.raises(packing.TargetError, match=r"smallest package of this model has \d+ bytes"):
        packed(classifier(), size=300)
    assert (tmp_path / "model.slim").read_bytes() == b"SLIM before"


def test_a_budget_that_no_rounding_meets_keeps_the_weights(packed, caplog):
    outcome = packed(classifier(), max_drift=1e-30)
    assert all(layer.exact for layer in outcome.layers.values())
    assert outcome.kl(x=UNSEEN) == 0
    assert "the weights are not rounded" in caplog.text


def test_packing_is_repeatable(packed):
    first, second = (packed(classifier(), name=name).result.path for name in "ab")
    assert first.read_bytes() == second.read_bytes()


def test_the_number_of_cores_changes_nothing(packed, monkeypatch):
    def on(cores):
        monkeypatch.setattr("slimcast_codec.packages.parallel.cores", lambda: cores)
        return packed(classifier(), name=f"on{cores}").result.path.read_bytes()

    assert on(1) == on(3)


class Stages(Progress):
    def __init__(self):
        super().__init__()
        self.begun = []

    def __call__(self, items, stage, count=None):
        self.begun.append(stage)
        return items


def test_a_large_model_meets_its_budget_after_one_trial(packed, monkeypatch):
    monkeypatch.setattr("slimcast_server.packing.search.goals.MANY_WEIGHTS", 0)
    outcome = packed(classifier(width=64), SAMPLES, task="other", progress=(stages := Stages()))
    assert stages.begun.count("Measuring the drift") == 1
    assert 0.013 < outcome.result.drift.value < 0.017


def test_a_trial_that_is_far_off_is_not_trusted(packed, monkeypatch):
    monkeypatch.setattr("slimcast_server.packing.search.goals.MANY_WEIGHTS", 0)
    weighed = allocation.sensitivities
    monkeypatch.setattr(
        allocation, "sensitivities", lambda *a: {q: s / 9 for q, s in weighed(*a).items()}
    )
    outcome = packed(classifier(width=64), SAMPLES, task="other", progress=(stages := Stages()))
    assert stages.begun.count("Measuring the drift") == 2
    assert 0.013 < outcome.result.drift.value < 0.017


def test_nan_on_a_sample_that_only_calibrates_is_refused(packed, monkeypatch):
    monkeypatch.setattr("slimcast_server.packing.splits.SETTLING_BATCHES", 1)
    b = Builder()
    b.MatMul(b.Log("x"), b.weight(8, 8), out="y")
    samples = np.random.default_rng(0).uniform(1, 2, (64, 8)).astype(np.float32)
    samples[6] *= -1  # samples are ordered by their hash, and this one comes late
    with pytest.raises(packing.ModelError, match="NaN") as raised:
        packed(b.model({"x": [1, 8]}, {"y": [1, 8]}), {"x": samples})
    assert any(entry.name == "calibrate" for entry in raised.traceback)


def test_fp16_is_inside_the_budget(packed):
    outcome = packed(classifier(), SAMPLES, fp16=True)
    assert outcome.layers["body"].dtype == "float16" and outcome.compressed("body")
    assert outcome.rebuilt.graph.input == outcome.original.graph.input
    assert outcome.rebuilt.graph.output[0].type.tensor_type.elem_type == TensorProto.FLOAT
    outcome.rebuilt = emulate_half(outcome.rebuilt)
    assert outcome.kl(x=UNSEEN) < 0.022
    with pytest.raises(packing.TargetError, match="unrounded"):
        packed(classifier(), fp16=True, max_drift=1e-12)


def test_fp16_that_would_give_nan_on_one_sample_stays_fp32(packed):
    b = Builder()
    h = b.Conv("x", b.weight(16, 3, 3, 3, name="loud", gain=100))
    b.Conv(b.Tanh(b.Div(b.Relu(h), b.constant(100))), b.weight(16, 16, 3, 3, name="w"), out="y")
    samples = SAMPLES["x"][:80].copy()
    samples[17] *= 1000
    outcome = packed(b.model({"x": ["n", 3, 12, 12]}, {"y": None}), {"x": samples}, fp16=True)
    assert (outcome.layers["loud"].dtype, outcome.layers["w"].dtype) == ("float32", "float16")
    assert np.isfinite(run(emulate_half(outcome.rebuilt), {"x": samples})[0]).all()


@pytest.mark.parametrize("options", [{}, {"lossless": True}])
def test_the_self_test_is_small_and_fails_wrong_weights(packed, options):
    outcome = packed(classifier(), **options)
    with Package(outcome.result.path) as package:
        test = package.description.self_test
    assert len(msgspec.json.encode(test)) < 4096

    def check(model):
        selftest.check(test, {"y": run(model, selftest.inputs(test))[0]})

    check(retrained(outcome.rebuilt, 0.0005))
    for name in ("stem", "body", "head"):
        with pytest.raises(SelfTestError):
            check(retrained(outcome.rebuilt, 0.1, [name]))


def test_the_self_test_rouses_a_detector_that_sees_nothing_in_noise(packed):
    b = Builder()
    h = b.Conv("x", b.weight(16, 3, 3, 3, name="stem"), b.constant(np.full(16, -4)))
    b.Conv(b.Relu(h), b.weight(4, 16, 3, 3), out="y")
    outcome = packed(b.model({"x": [1, 3, 12, 12]}, {"y": [1, 4, 8, 8]}), lossless=True)
    with Package(outcome.result.path) as package:
        test = package.description.self_test
    feed = selftest.inputs(test)
    selftest.check(test, {"y": run(outcome.rebuilt, feed)[0]})
    with pytest.raises(SelfTestError):
        selftest.check(test, {"y": run(retrained(outcome.rebuilt, 0.2, ["stem"]), feed)[0]})


@pytest.fixture(scope="module")
def first(packed_once):
    return packed_once(classifier(width=128), SAMPLES, name="first")


class TestBase:
    def test_a_retrained_last_layer_costs_about_that_layer(self, packed, first):
        new = retrained(first.original, 0.4, ["head"])
        outcome = packed(new, SAMPLES, base=first.result.path)
        assert (
            outcome.result.patch_bytes < outcome.layers["head"].bytes + 0.1 * outcome.result.bytes
        )
        assert outcome.kl(x=UNSEEN) < 0.025

    def test_drift_does_not_creep_and_patches_stay_small(self, packed, first):
        outcome, patches = first, []
        for seed in range(5):
            new = retrained(outcome.original, 0.014, seed=seed)
            outcome = packed(new, SAMPLES, name=f"v{seed}", base=outcome.result.path)
            patches.append(outcome.result.patch_bytes / outcome.result.bytes)
            assert outcome.kl(x=UNSEEN) < 0.025
        assert np.mean(patches) < 0.15
        assert outcome.result.bytes < 1.1 * first.result.bytes

    @pytest.mark.parametrize("new", [{"seed": 5, "width": 128}, {"width": 32}])
    def test_another_model_is_packed_as_if_it_had_no_base(self, packed, first, new):
        fresh = packed(classifier(**new), SAMPLES, name="fresh").result
        based = packed(classifier(**new), SAMPLES, base=first.result.path).result
        assert (based.model_sha256, based.patch_bytes) == (fresh.model_sha256, based.bytes)

    @pytest.mark.parametrize("noise, most", [(0.05, 0.35), (0.1, 0.5)])
    def test_a_retraining_pays_for_its_patch_and_the_package_hardly_grows(
        self, packed, first, noise, most
    ):
        new = retrained(first.original, noise)
        fresh = packed(new, SAMPLES, name="fresh").result
        outcome = packed(new, SAMPLES, base=first.result.path)
        assert outcome.result.patch_bytes <= most * fresh.bytes
        assert outcome.result.bytes < 1.1 * first.result.bytes
        assert outcome.kl(x=UNSEEN) < 0.022

    def test_an_added_class_costs_about_the_last_layer(self, packed, first):
        outcome = packed(classifier(width=128, classes=11), SAMPLES, base=first.result.path)
        assert outcome.result.patch_bytes < 0.25 * outcome.result.bytes
        assert outcome.kl(x=UNSEEN) < 0.025

    def test_layers_are_found_when_an_exporter_has_swapped_their_names(self, packed):
        first = packed(classifier(width=48, depth=3), SAMPLES, name="first")
        new = retrained(first.original, 0.01)
        names = [tensor.name for tensor in new.graph.initializer]
        renamed = dict(zip(names, [*names[2:], *names[:2]], strict=True))
        for tensor in new.graph.initializer:
            tensor.name = renamed[tensor.name]
        for node in new.graph.node:
            node.input[:] = [renamed.get(name, name) for name in node.input]
        result = packed(new, SAMPLES, base=first.result.path).result
        assert result.patch_bytes < 0.2 * result.bytes

    def test_a_tighter_budget_than_the_base_is_met(self, packed, first):
        outcome = packed(first.original, SAMPLES, base=first.result.path, max_drift=0.002)
        assert outcome.kl(x=UNSEEN) < 0.0025

    def test_a_slightly_tighter_budget_halves_some_steps(self, packed):
        first = packed(classifier(width=48, depth=8), SAMPLES, name="first")
        budget = 0.85 * first.result.drift.value
        result = packed(first.original, SAMPLES, base=first.result.path, max_drift=budget).result
        assert result.drift.value <= budget
        assert 0 < result.bytes - first.result.bytes < result.patch_bytes < 0.25 * result.bytes

    def test_a_ratio_keeps_the_grids_where_it_can(self, packed):
        first = packed(classifier(width=128), SAMPLES, name="first", ratio=10)
        result = packed(
            retrained(first.original, 0.01), SAMPLES, base=first.result.path, ratio=10
        ).result
        assert 10 <= result.ratio <= 10.3 and result.patch_bytes < 0.15 * result.bytes

    def test_the_task_the_names_and_fp16_are_kept_unless_changed(self, packed):
        model, names = classifier(named=False), list("abcdefghij")
        base = packed(model, name="first", task="other", fp16=True, class_names=names).result.path
        kept, changed = (
            Package(packed(model, name=name, base=base, **options).result.path)
            for name, options in (("kept", {}), ("changed", {"fp16": False, "task": "classifier"}))
        )
        with kept, changed:
            assert (kept.description.task, kept.description.precision) == ("other", "fp16")
            assert (changed.description.task, changed.description.precision) == (
                "classifier",
                "fp32",
            )
            assert kept.description.class_names == tuple(names)


def test_a_models_own_budget_is_the_default(packed):
    model = classifier()
    model.metadata_props.add(key="slimcast.max_drift", value="0.001")
    own, given = (packed(model, SAMPLES, **o).result.drift for o in ({}, {"max_drift": 0.02}))
    assert own.value < 0.001 < given.value


def test_a_tiny_budget_still_rounds(packed):
    outcome = packed(classifier(width=64), task="other", max_drift=0.0005)
    assert 0 < outcome.result.drift.value < 0.0005 and outcome.result.ratio > 1.6


@pytest.mark.parametrize("name", ["model.onnx", "x.npy", "base.slim", "names.txt", "labels.csv"])
def test_no_input_is_ever_replaced(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", SAMPLES["x"])
    onnx.save(classifier(), "model.onnx")
    packing.pack("model.onnx", "base.slim", lossless=True)
    (tmp_path / "names.txt").write_text("\n".join("abcdefghij"))
    (tmp_path / "labels.csv").write_text("x.npy[0],a")
    inputs = {
        "data": "x.npy",
        "base": "base.slim",
        "class_names": "names.txt",
        "labels": "labels.csv",
    }
    before = (tmp_path / name).read_bytes()
    with pytest.raises(SlimcastError, match="is an input"):
        packing.pack("model.onnx", tmp_path / name, force=True, **inputs)
    assert (tmp_path / name).read_bytes() == before
