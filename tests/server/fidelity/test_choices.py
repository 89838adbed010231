"""With the original's choices held, what follows them is measured, and they hide no damage."""

import tempfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from slimcast_server import graphs
from slimcast_server.errors import ModelError
from slimcast_server.fidelity import Evaluator, Task, record, relative_measure
from slimcast_server.progress import silent
from slimcast_server.samples.feeds import spool_samples
from slimcast_server.samples.files import Origin, Sample
from tests.support.graphs import Builder, run

TOKENS = np.random.default_rng(1).normal(size=(64, 16, 32)).astype(np.float32)


def ints(b, *values):
    return b.constant(values, "int64")


def top_k(b, tokens, scores):
    b.TopK(scores, ints(b, 4), out=["best", "places"])
    return b.Mul(b.Gather(tokens, "places"), b.Unsqueeze("best", ints(b, 1)))


def suppressed(b, tokens, scores):
    boxes = b.constant(np.arange(16)[None, :, None] + [0, 0, 4, 4])
    limits = ints(b, 16), b.constant([0.3]), b.constant([0.0])
    kept = b.NonMaxSuppression(boxes, b.Unsqueeze(scores, ints(b, 0, 1)), *limits)
    return b.Gather(tokens, b.Gather(kept, b.constant(2, "int64"), axis=1))


def high(b, scores):
    return b.Greater(scores, b.constant(0.8))


def in_a_branch(b, tokens, scores):
    inner = Builder()
    inner.ArgMax(scores, out="inner")
    branch = inner.model({}, {"inner": (TensorProto.INT64, [1])}).graph
    return b.Gather(tokens, b.If(b.constant(True, "bool"), then_branch=branch, else_branch=branch))


CHOICES = {
    "TopK": top_k,
    "NMS": suppressed,
    "ArgMax": lambda b, tokens, scores: b.Gather(tokens, b.ArgMax(scores)),
    "NonZero": lambda b, t, scores: b.GatherND(t, b.Transpose(b.NonZero(high(b, scores)))),
    "Compress": lambda b, tokens, scores: b.Compress(tokens, high(b, scores), axis=0),
    "If": in_a_branch,
}


def two_stages(choose=top_k):
    """An encoder, a layer that only scores its tokens, a choice of them, and a decoder."""
    b = Builder()
    tokens = b.Tanh(b.MatMul(b.Squeeze("x", ints(b, 0)), b.weight(32, 32, name="encoder")))
    scores = b.ReduceSum(
        b.MatMul(tokens, b.weight(32, 4, name="scorer", gain=0.3)), ints(b, 1), keepdims=0
    )
    b.MatMul(choose(b, tokens, scores), b.weight(32, 32, name="decoder"), out="y")
    return b.model({"x": [1, 16, 32]}, {"y": ["chosen", 32]})


def noisy(model, name, share):
    (copy := onnx.ModelProto()).CopyFrom(model)
    (tensor,) = (each for each in copy.graph.initializer if each.name == name)
    array = numpy_helper.to_array(tensor)
    noise = np.random.default_rng(2).normal(0, share * array.std(), array.shape)
    graphs.set_data(tensor, (array + noise).astype(np.float32))
    return copy


@pytest.fixture
def judge_of():
    def judge(model):
        samples = (Sample(Origin(str(i)), {"x": x[None]}) for i, x in enumerate(TOKENS[:32]))
        seen = record(model, spool_samples(samples, graphs.input_ports(model), file), file, silent)
        return Evaluator(Task(measure := relative_measure(seen), measure), seen)

    with tempfile.TemporaryFile() as file:
        yield judge


@pytest.mark.parametrize("kind", CHOICES)
def test_drift_is_smooth_and_shows_every_layer(kind, judge_of):
    judge = judge_of(model := two_stages(CHOICES[kind]))
    assert judge.drift(model) == 0
    for layer in ("encoder", "scorer", "decoder"):
        small, large = (judge.drift(noisy(model, layer, share)) for share in (0.01, 0.1))
        assert 0.003 < small < 0.03 and large / small == pytest.approx(10, rel=0.1)
    feeds, other = [{"x": x[None]} for x in TOKENS[:32]], noisy(model, "scorer", 0.1)
    if kind != "TopK":  # whose values move anyway
        assert not all(np.array_equal(run(model, f)[0], run(other, f)[0]) for f in feeds)


@pytest.mark.parametrize("kind", CHOICES)
def test_gradients_pass_a_choice(kind):
    model = two_stages(CHOICES[kind])
    starts = [node.output[0] for node in model.graph.node if node.op_type == "MatMul"]
    backward = graphs.Backward(model, starts, ["y"])
    tensors = graphs.Runner(model, backward.reads, shapes=backward.shapes)({"x": TOKENS[:1]})
    found = backward(tensors, {"y": np.ones_like(tensors["y"])})
    assert not backward.unknown and found[starts[0]].any(1).sum() == len(tensors["y"]) > 0


@pytest.mark.parametrize("options", [{}, {"fp16": True}, {"int8": "cpu", "max_drift": 0.1}])
def test_a_decoder_is_rounded(packed, options):
    outcome = packed(two_stages(suppressed), {"x": TOKENS}, **options)
    assert outcome.compressed("decoder") and outcome.result.drift.value > 0.005
    assert [port.name for port in outcome.rebuilt.graph.input] == ["x"]


def test_choices_are_paired_by_their_order_if_their_names_differ(judge_of):
    judge, other = judge_of(model := two_stages()), noisy(two_stages(), "decoder", 0.1)
    drift = judge.drift(other)
    for node in other.graph.node:
        for names in (node.input, node.output):
            names[:] = [name.replace("places", "renamed") for name in names]
    assert judge.drift(other) == drift
    with pytest.raises(ModelError, match="export both alike"):
        judge.drift(two_stages(lambda b, tokens, scores: tokens))
    assert len(graphs.find_choices(model)) == 1


def test_sorted_values_need_no_holding_and_some_choices_allow_none():
    def sorting(b, tokens, scores):
        return b.TopK(tokens, ints(b, 32), out=["sorted", "unused"])

    model = two_stages(sorting)
    assert not graphs.find_choices(model)
    assert graphs.observed_tensors(model, holding=True) == ["y"]
    model.graph.node.append(helper.make_node("Unique", ["y"], ["distinct"]))
    model.graph.output[0].name = "distinct"
    assert graphs.observed_tensors(model, holding=True) == ["y"]
