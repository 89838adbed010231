"""One calibration, rounded many times."""

import io
from unittest import mock

import numpy as np
import onnx
import pytest

from slimcast_server import packing
from slimcast_server.fidelity import Spec, load_original
from slimcast_server.graphs import Runner, read_onnx
from slimcast_server.packing import Goal, Precision, calibrate
from slimcast_server.packing.calibration import tracing
from slimcast_server.packing.resources import paging
from slimcast_server.progress import Progress
from slimcast_server.samples import find_samples
from tests.support.graphs import Builder, classifier, smooth_noise


@pytest.fixture
def files(tmp_path):
    onnx.save(classifier(), model := tmp_path / "m.onnx")
    np.save(data := tmp_path / "x.npy", smooth_noise(96, 3, 12, 12))
    return model, data


def calibrated_for(goal, files, precision):
    original = load_original(read_onnx(files[0]), Spec(), find_samples(files[1]), io.BytesIO())
    return calibrate(original, goal, precision)


def test_each_rounding_is_the_package_that_pack_makes_afresh(files, tmp_path):
    model = calibrated_for(Goal(ratio=3), files, Precision())
    for ratio, fp16, trellis in [(3, False, True), (2, True, False), (3, False, True)]:
        shipped = model.in_precision(Precision(fp16), goal := Goal(ratio=ratio))
        rounded = model.round(shipped, goal, trellis=trellis)
        options = {"ratio": ratio, "fp16": fp16, "trellis": trellis}
        packed = packing.pack(files[0], tmp_path / "m.slim", data=files[1], **options)
        assert b"".join(rounded.pieces) == packed.path.read_bytes()


@pytest.mark.parametrize("has_room", [True, False])
def test_a_large_models_savings_of_memory_change_no_byte(files, tmp_path, monkeypatch, has_room):
    usual = packing.pack(files[0], tmp_path / "usual.slim", data=files[1], ratio=3)
    monkeypatch.setattr(paging, "SMALLEST_PAGED", 1)
    monkeypatch.setattr(paging, "FILE_BYTES", 1 << 16)
    monkeypatch.setattr(tracing, "TRACED_BYTES", 1)
    if not has_room:
        monkeypatch.setattr("os.pwrite", mock.Mock(side_effect=OSError("No space left on device")))
    packed = packing.pack(files[0], tmp_path / "paged.slim", data=files[1], ratio=3)
    assert packed.path.read_bytes() == usual.path.read_bytes()


def test_a_paged_array_outlasts_paging_out_and_takes_its_file_with_it():
    before, array = set(paging._files), np.arange(1 << 19, dtype=np.float32).reshape(2, 512, -1).T
    kept = paging.paged(array)
    paging.page_out()
    assert np.array_equal(kept, array) and kept.strides == array.strides
    assert not kept.flags.writeable
    del kept
    assert set(paging._files) <= before


def test_a_runner_that_is_lent_its_matrices_answers_alike():
    b, feed = Builder(), {"x": smooth_noise(16, 16)}
    turned = b.Transpose(
        b.MatMul("x", b.weight(16, 16)), perm=[1, 0]
    )  # the runtime would turn the table too
    b.MatMul(b.Transpose(b.Add(turned, b.weight(16, 16)), perm=[1, 0]), b.weight(16, 8), out="y")
    model = b.model({"x": [16, 16]}, {"y": None})
    lent = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}
    answers = (Runner(model, ["y"], lent=each)(feed)["y"] for each in (None, lent))
    np.testing.assert_allclose(*answers, atol=1e-5)


def test_a_calibration_for_int8_serves_floats_and_other_goals_with_no_more_measuring(files):
    model, stages = calibrated_for(Goal(), files, int8 := Precision(int8="cpu")), set()
    loose = Goal(max_drift=0.05)
    in_int8 = model.round(model.in_precision(int8, loose), loose)
    assert in_int8.description.int8 and model.judge("search").drift(in_int8.model) < 0.05
    progress, tight = Progress(lambda status: stages.add(status.stage)), Goal(max_drift=0.002)
    rounded = model.round(model.in_precision(Precision(), tight, progress), tight, progress)
    assert 0 < rounded.drift < 0.003 and rounded.description.int8 is None
    assert "Rounding layers" in stages and not stages & {"Calibrating", "Measuring sensitivities"}


def test_a_weak_self_test_is_reported_only_when_it_is_written(files, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("slimcast_server.packing.self_test.recording.LEAST_POWER", np.inf)
    model = calibrated_for(goal := Goal(ratio=3), files, Precision())
    model.round(model.in_precision(Precision(), goal), goal)
    assert "hardly depend" not in caplog.text
    packing.pack(files[0], tmp_path / "m.slim", data=files[1], ratio=3)
    assert caplog.text.count("hardly depend") == 1
