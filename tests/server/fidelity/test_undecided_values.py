"""Values that the weights do not decide must not change how much the others may be damaged."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.support.graphs import Builder, run, smooth_noise

RNG = np.random.default_rng(0)
X, MASK = RNG.normal(size=(400, 64)).astype("f"), RNG.random((400, 32)) > 0.7
MASK[:, :2] = True
SAMPLES, UNSEEN = ({"x": X[rows], "mask": MASK[rows]} for rows in (slice(200), slice(200, None)))
LIVE = UNSEEN["mask"]


def ending_in(ending, gain=1.0):
    b = Builder()
    h = b.MatMul(b.Relu(b.MatMul("x", b.weight(64, 128, name="w"))), b.weight(128, 32, gain=gain))
    b.Identity(ending(b, h), out="y")
    return b.model({"x": ["n", 64], "mask": (TensorProto.BOOL, ["n", 32])}, {"y": None})


def filled(fill):
    return lambda b, h: b.Where("mask", h, b.constant(fill))


def added(fill):
    return lambda b, h: b.Add(h, b.Where("mask", b.constant(0), b.constant(fill)))


def answers(outcome):
    return (run(model, UNSEEN)[0] for model in (outcome.original, outcome.rebuilt))


def logit(p):
    return np.log(p / (1 - p))


def some_inputs(b):
    return b.Slice("x", *(b.constant([each], "int64") for each in (0, 32, 1)))


ENDINGS = {
    "a large fill": filled(-1e9),
    "minus infinity": filled(-np.inf),
    "a mask that is added": added(-1e4),
    "an infinite mask that is added": added(-np.inf),
    "padding beside values far from zero": lambda b, h: b.Mul(
        b.Add(h, b.constant(100)), b.Cast("mask", to=TensorProto.FLOAT)
    ),
    "inputs in the masked places": lambda b, h: b.Where(
        "mask", h, b.Mul(some_inputs(b), b.constant(100))
    ),
}


@pytest.mark.parametrize("ending", ENDINGS.values(), ids=ENDINGS)
def test_the_drift_is_the_error_of_the_live_values(packed, ending):
    outcome = packed(ending_in(ending), SAMPLES)
    before, after = (each[LIVE] for each in answers(outcome))
    error = (after - before).std() / before.std()
    assert outcome.compressed("w") and error == pytest.approx(outcome.result.drift.value, rel=0.3)


def test_an_input_that_is_added_hides_nothing(packed):
    model = ending_in(lambda b, h: b.Add(h, b.Mul(some_inputs(b), b.constant(100))))
    before, after = answers(packed(model, SAMPLES))
    assert 0.005 < (after - before).std() / (before - 100 * UNSEEN["x"][:, :32]).std() < 0.025


def test_a_relus_zeros_are_not_padding(packed, monkeypatch):
    model = ending_in(lambda b, h: b.Relu(h))
    size = packed(model, SAMPLES).result.bytes
    monkeypatch.setattr("slimcast_server.fidelity.recognising.settling.baselines_of", lambda *_: ())
    assert packed(model, SAMPLES).result.bytes == pytest.approx(size, rel=0.01)


def test_scores_beside_padding_are_still_compared_as_logits(packed):
    model = ending_in(lambda b, h: b.Sigmoid(filled(0)(b, b.Sub(h, b.constant(9)))), gain=3)
    before, after = (each[LIVE] for each in answers(packed(model, SAMPLES)))
    doubtful = (before > 0.05) & (before < 0.95)
    assert 0.04 < (logit(after[doubtful]) - logit(before[doubtful])).std() < 0.12


@pytest.mark.parametrize("softmax", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("mask", [filled(-np.inf), added(-1e4)])
def test_a_mask_does_not_make_faint_scores_look_telling(packed, softmax, mask):
    model = ending_in(lambda b, h: getattr(b, softmax)(mask(b, h)), gain=0.05)
    outcome = packed(model, SAMPLES)
    before, after = answers(outcome)
    assert outcome.result.drift.measure == "relative"
    assert np.mean(before.argmax(1) == after.argmax(1)) > 0.95


@pytest.mark.parametrize("classes", [1, 4])
def test_a_segmenters_padding_is_not_taken_for_doubt(packed, classes):
    def error(live_rows):
        b, region = Builder(), np.arange(24).reshape(-1, 1) < live_rows
        h = b.Relu(b.Conv("x", b.weight(32, 3, 3, 3), pads=[1] * 4))
        b.Mul(b.Conv(h, b.weight(classes, 32, 1, 1, gain=30)), b.constant(region), out="y")
        outcome = packed(b.model({"x": [1, 3, 24, 24]}, {"y": None}), task="segmenter")
        feeds = [{"x": each[None]} for each in smooth_noise(20, 3, 24, 24, seed=1)]
        misses = [run(outcome.original, x)[0] - run(outcome.rebuilt, x)[0] for x in feeds]
        return np.array(misses)[..., :live_rows, :].std()

    assert error(live_rows=4) < 1.5 * error(live_rows=24)
