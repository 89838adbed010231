"""Damage must show in the drift, whatever the shape of the output."""

import numpy as np
import pytest
from onnx import TensorProto

from slimcast_server import packing
from slimcast_server.fidelity.measures.decided import Observed
from slimcast_server.fidelity.measures.relative import relative
from slimcast_server.fidelity.tasks.classifier import (
    few_stand_out,
    kl,
    log_probabilities,
    softening,
)
from slimcast_server.graphs.endings import Part, ends_as_classifier, observed_tensors
from tests.support.graphs import Builder, classifier, run, smooth_noise

BUDGET = 0.02  # the default that docs/explanation/drift.md gives
RNG = np.random.default_rng(0)


def relative_drift(originals, rebuilt):
    samples = [{"y": original[None]} for original in originals]
    measure = relative([Part("y")], Observed(samples))
    errors = [measure.errors(a, {"y": b[None]}) for a, b in zip(samples, rebuilt, strict=True)]
    return measure.drift(np.array(errors))


def detections(classes, boxes=300):
    """(samples, boxes, 4 + classes), with coordinates up to 640 and few scores above nothing."""
    scores = 1 / (1 + np.exp(-RNG.normal(-7, 2, (16, boxes, classes))))
    return np.concatenate([RNG.uniform(0, 640, (16, boxes, 4)), scores], axis=2)


LAYOUTS = {
    "channels last": lambda y: y,
    "channels first": lambda y: y.swapaxes(1, 2),
    "anchors and a grid": lambda y: y.reshape(16, 3, 10, 10, -1),
    "an axis in the middle": lambda y: np.moveaxis(y.reshape(16, 1, 3, 10, 10, -1), -1, 3),
    "fewer boxes than channels": lambda y: y[:, :3],
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize(("classes", "ruined"), [(1, 1), (80, 80), (80, 1)])
def test_ruined_scores_beside_intact_boxes_fail(layout, classes, ruined):
    good = detections(classes)
    bad = good.copy()
    bad[..., -ruined:] = 0
    assert np.linalg.norm(good - bad) < 0.001 * np.linalg.norm(good)
    assert relative_drift(layout(good), layout(bad)) > 3 * BUDGET
    assert relative_drift(layout(good), layout(good * 1.001)) < BUDGET


def test_noisy_boxes_among_80_intact_classes_fail():
    good = detections(80)
    bad = good.copy()
    bad[..., :4] += RNG.normal(0, 8, bad[..., :4].shape)
    assert relative_drift(good, bad) > 2 * BUDGET


def test_a_dead_channel_of_an_embedding_counts_for_nothing():
    good = RNG.normal(size=(16, 10, 32)) * np.r_[1e-32, np.ones(31)]
    assert relative_drift(good, good * np.r_[3, np.ones(31)]) < 1e-6


def test_a_pattern_that_every_sample_shares_hides_nothing():
    signal, grid = RNG.normal(size=(16, 4, 100)), 100 * RNG.normal(size=(4, 100))
    assert relative_drift(grid + signal, grid + 0 * signal) > 0.4


def test_a_sparse_map_does_not_pass_by_being_mostly_zeros():
    maps = np.zeros((16, 1, 200, 200))
    for index, each in enumerate(maps):
        each[:, 10 * index : 10 * index + 3, 90:110] = 1
    assert relative_drift(maps, np.zeros_like(maps)) > 0.9
    assert relative_drift(maps, maps + 1e-5) < BUDGET


def test_nan_is_infinite_drift():
    good = detections(2)
    assert relative_drift(good, np.where(good > 639, np.nan, good)) == np.inf


def test_kl_is_the_same_for_logits_and_probabilities():
    p, q = np.array([[0.7, 0.2, 0.1]]), np.array([[0.5, 0.25, 0.25]])
    expected = (p * np.log(p / q)).sum()
    assert kl("y", "probabilities").errors({"y": p}, {"y": q}) == pytest.approx(expected)
    logits = ({"y": np.log(p) + 3}, {"y": np.log(q) - 1})
    assert kl("y", "logits").errors(*logits) == pytest.approx(expected)


def detector(b):
    h = b.Relu(b.Conv("x", b.weight(32, 3, 3, 3)))
    flat = b.constant([0, 4, -1], "int64")
    boxes = b.Mul(b.Sigmoid(b.Conv(h, b.weight(4, 32, 3, 3))), b.constant(640))
    scores = b.Sigmoid(b.Conv(h, b.weight(4, 32, 3, 3, name="scoring"), b.constant([-5] * 4)))
    return b.Reshape(boxes, flat), b.Reshape(scores, flat, out="scores")


def test_a_packed_detector_keeps_its_scores(packed):
    b = Builder()
    b.Concat(*detector(b), axis=1, out="y")
    outcome = packed(b.model({"x": ["n", 3, 12, 12]}, {"y": ["n", 8, 64]}))
    feed = {"x": smooth_noise(100, 3, 12, 12, seed=1)}
    before, after = (run(model, feed)[0][:, 4:] for model in (outcome.original, outcome.rebuilt))
    assert outcome.compressed("scoring")
    assert (before - after).std() < 0.05 * before.std()


def test_what_goes_into_nms_is_compared(packed):
    b = Builder()
    boxes, scores = detector(b)
    boxes = b.Transpose(boxes, perm=[0, 2, 1], out="boxes")
    kept = b.NonMaxSuppression(
        boxes, scores, b.constant([9], "int64"), b.constant([0.5]), b.constant([0.02])
    )
    b.Gather(boxes, b.Gather(kept, b.constant(2, "int64"), axis=1), axis=1, out="y")
    model = b.model({"x": [1, 3, 12, 12]}, {"y": [1, "found", 4]})
    assert sorted(observed_tensors(model)) == ["boxes", "scores"]
    outcome = packed(model)
    assert outcome.compressed("scoring") and 0.005 < outcome.result.drift.value <= 0.02


def test_what_goes_into_argmax_and_thresholds_is_compared():
    b = Builder()
    h = b.Conv("x", b.weight(4, 3, 3, 3), out="logits")
    b.Cast(b.ArgMax(h, axis=1), to=TensorProto.UINT8, out="classes")
    b.Not(b.Greater(b.Sigmoid(h, out="chances"), b.constant(0.5)), out="mask")
    outputs = {"classes": (TensorProto.UINT8, None), "mask": (TensorProto.BOOL, None)}
    assert sorted(observed_tensors(b.model({"x": [1, 3, 9, 9]}, outputs))) == ["chances", "logits"]


@pytest.mark.parametrize(
    ("ending", "scores"),
    [
        ("Identity", "logits"),
        ("LogSoftmax", "logits"),
        ("Softmax", "probabilities"),
        ("LpNormalization", None),
        ("Sigmoid", None),
        ("Relu", None),
    ],
)
def test_the_guess_at_a_classifier(ending, scores):
    b = Builder()
    getattr(b, ending)(b.Add(b.weight(9), b.MatMul("x", b.weight(9, 9))), out="y")
    assert ends_as_classifier(b.model({"x": ["n", 9]}, {"y": ["n", 9]})) == bool(scores)


def test_outputs_that_kl_cannot_see_are_not_ruined(packed):
    small = classifier(gain=0.05)  # such as an embedding or a regression that ends in a Gemm
    outcome = packed(small)
    assert outcome.result.drift.measure == "relative"
    assert outcome.error(x=smooth_noise(50, 3, 12, 12, seed=1)) < 0.025
    assert packed(small, task="classifier").result.drift.measure == "kl"


def test_the_users_own_measure(packed):
    def worst(original, rebuilt):
        return np.abs(original["y"] - rebuilt["y"]).max()

    outcome = packed(classifier(), measure=worst, max_drift=0.1)
    feed = {"x": smooth_noise(200, 3, 12, 12, seed=1)}
    errors = np.abs(run(outcome.original, feed)[0] - run(outcome.rebuilt, feed)[0]).max(1)
    assert outcome.result.drift.measure == "custom" and 0.05 < errors.mean() < 0.11
    with pytest.raises(packing.UsageError, match="give max_drift"):
        packed(classifier(), measure=worst)


@pytest.mark.parametrize("outputs", [4, 64])
def test_a_regression_or_an_embedding_is_not_taken_for_a_classifier(packed, outputs):
    outcome = packed(classifier(classes=outputs, named=False))
    assert outcome.result.drift.measure == "relative"
    assert outcome.error(x=smooth_noise(50, 3, 12, 12, seed=1)) < 0.025


def test_scores_of_which_one_stands_out_are_a_classifiers():
    logits = RNG.normal(size=(48, 20)) + 6 * np.eye(20)[RNG.integers(20, size=48)]
    assert few_stand_out(log_probabilities(logits, "logits"))
    assert not few_stand_out(log_probabilities(RNG.normal(size=(48, 20)), "logits"))


@pytest.mark.parametrize("margin, temperature", [(3, 2), (20, 8), (500, 16)])
def test_a_surer_classifier_is_softened_more_to_weigh_its_layers(margin, temperature):
    assert softening(np.array([[0, -margin], [-margin, 0], [0, -0.1]])) == temperature


@pytest.mark.parametrize("task", [None, "other"])
def test_a_softmax_that_is_spelled_out_packs_as_the_operator_does(packed, task):
    def spelled_out(b, h):
        exponential = b.Exp(b.Sub(h, b.ReduceMax(h, axes=[1])))
        total = b.Expand(b.ReduceSum(exponential, b.constant([1], "int64")), b.Shape(h))
        return b.Div(exponential, total)

    samples, results = {"x": np.random.default_rng(0).normal(size=(200, 64)).astype("f")}, []
    for softmax in (spelled_out, lambda b, h: b.Softmax(h)):
        b = Builder()
        h = b.MatMul(b.Relu(b.MatMul("x", b.weight(64, 128))), b.weight(128, 100, gain=12))
        b.Identity(softmax(b, h), out="y")
        results.append(packed(b.model({"x": ["n", 64]}, {"y": None}), samples, task=task).result)
    spelled, plain = results
    assert (spelled.task, spelled.drift.measure) == (plain.task, plain.drift.measure)
    assert spelled.bytes == pytest.approx(plain.bytes, rel=0.05)
