"""Layers behind a TopK are scored, cut and trained with the original's choices held."""

import copy

import onnx
import pytest
import torch

from slimcast_server.pruning import prune
from slimcast_server.training.loop import Distillation
from slimcast_server.training.loop.losses import output_error
from slimcast_server.training.sources.onnx.importing import as_batch, import_model
from tests.support.graphs import Builder, smooth_noise
from tests.support.photos import photo_folder


def two_stages():
    """Choose 16 of 64 places, and pass their features through a wide second stage."""
    b = Builder()

    def ints(*values):
        return b.constant(values, "int64")

    features = b.Tanh(b.Conv(b.Sub("x", b.constant(0.5)), b.weight(8, 3, 4, 4), strides=[4, 4]))
    rows = b.Transpose(b.Reshape(features, ints(1, 8, 64)), perm=[0, 2, 1])
    scores = b.Reshape(b.MatMul(rows, b.weight(8, 1, name="scores")), ints(1, 64))
    b.TopK(scores, ints(16), out=["best", "places"])
    picked = b.GatherElements(rows, b.Tile(b.Unsqueeze("places", ints(2)), ints(1, 1, 8)), axis=1)
    hidden = b.Relu(b.MatMul(picked, b.weight(8, 256, name="second stage")))
    b.MatMul(hidden, b.weight(256, 4), out="y")
    return b.model({"x": [1, 3, 32, 32]}, {"y": [1, 16, 4]})


def test_a_student_that_would_choose_otherwise_lines_up_with_its_teacher():
    feeds = [{"x": each[None]} for each in smooth_noise(4, 3, 32, 32)]
    teacher, images = import_model(two_stages(), ["y"], feeds).trunk, as_batch(feeds)
    student = copy.deepcopy(teacher)
    (scoring,) = (name for name, label in student.labels.items() if label == "scores")
    with torch.no_grad():
        student.get_submodule(scoring).weight.neg_()
        assert output_error(student(images), teacher(images)) > 0.5
        assert Distillation(teacher, output_error, layers={})(student, images) == 0


@pytest.mark.parametrize("scoring", ["gradient", "exact"])
def test_the_second_stage_is_cut_within_the_gate(scoring, tmp_path, monkeypatch):
    monkeypatch.setattr("slimcast_server.training.sources.onnx.loader.MOST_FITTING", 8)
    monkeypatch.setattr("slimcast_server.pruning.methods.gradual.MOST_CUTS", 1)
    onnx.save(two_stages(), tmp_path / "m.onnx")
    frames = photo_folder(tmp_path / "frames", 32)
    options = {"epochs": 1, "batch_size": 8, "mixed_precision": False, "preprocess": "unit"}
    summary = prune(
        tmp_path / "m.onnx", frames, tmp_path / "run", macs=0.7, scoring=scoring, **options
    )
    before, after = summary.widths["second stage"]
    assert after < 0.6 * before
