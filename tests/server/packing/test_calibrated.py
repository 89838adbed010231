"""One calibration, rounded many times."""

import io

import numpy as np
import onnx
import pytest

from slimcast_server import packing
from slimcast_server.fidelity import Spec, load_original
from slimcast_server.graphs import read_onnx
from slimcast_server.packing import Goal, Precision, calibrate
from slimcast_server.progress import Progress
from slimcast_server.samples import find_samples
from tests.support.graphs import classifier, smooth_noise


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


def test_a_calibration_for_int8_serves_floats_and_other_goals_with_no_more_measuring(files):
    model, stages = calibrated_for(Goal(), files, int8 := Precision(int8="cpu")), set()
    loose = Goal(max_drift=0.05)
    assert model.round(model.in_precision(int8, loose), loose).drift < 0.05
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
