"""Weights whose inputs calibration cannot see, and what `pack` says of those that stay exact."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from slimcast_server.cli.packing import echo_packed
from slimcast_server.fidelity import Evaluator
from slimcast_server.packing.quantiser.model import fit_grids
from slimcast_server.packing.search import sensitivity
from slimcast_server.progress import silent
from tests.support.graphs import Builder, classifier, smooth_noise


def errors(outcome):
    """On new samples whose sum is above zero, and on others."""
    samples = smooth_noise(8, 1, 32, seed=1)
    samples *= np.sign(samples.sum((1, 2), keepdims=True))
    return [np.mean([outcome.error(x=sign * x) for x in samples]) for sign in (1, -1)]


def ints(b, *values):
    return b.constant(values, "int64")


def branch(seed, constant_node=False):
    """Its weights are its own, and are named as those of every other branch."""
    b = Builder(seed)
    b.MatMul("x", b.weight(32, 32, name="w"), out="chosen")
    if constant_node:
        b.nodes.insert(0, helper.make_node("Constant", [], ["w"], value=b.tensors.pop()))
    return b.model({}, {"chosen": None}).graph


def branches(b, threshold=0.0):
    sign = b.Greater(b.ReduceSum("x", keepdims=0), b.constant(threshold))
    return b.If(sign, then_branch=branch(11), else_branch=branch(12, constant_node=True))


def recurrent(op, gates):
    def build(b):
        steps = b.Tile(b.Unsqueeze("x", ints(b, 0)), ints(b, 3, 1, 1))
        w = b.Unsqueeze(b.weight(gates * 16, 32), ints(b, 0))
        getattr(b, op)(steps, w, b.weight(1, gates * 16, 16, gain=4), hidden_size=16, out=["", "h"])
        return b.Squeeze("h", ints(b, 0))

    return build


def tied(b):
    w = b.weight(32, 48)
    return b.MatMul(b.Tanh(b.MatMul("x", w)), b.Transpose(w))


GRAPHS = {
    "LSTM": recurrent("LSTM", 4),
    "GRU": recurrent("GRU", 3),
    "on the left": lambda b: b.Transpose(b.MatMul(b.weight(40, 32), b.Transpose("x"))),
    "Einsum": lambda b: b.Einsum("x", b.weight(4, 10, 32), equation="bi,hoi->bho"),
    "tied": tied,
    "subgraphs": branches,
    "a function": lambda b: b.Dense("x", b.weight(32, 32), domain="own"),
}


def model_of(build):
    b = Builder(seed=9)
    b.Identity(build(b), out="y")
    model = b.model({"x": [1, 32]}, {"y": None})
    if any(node.domain for node in b.nodes):
        body = [helper.make_node("MatMul", ["a", "b"], ["c"])]
        dense = helper.make_function("own", "Dense", "ab", "c", body, model.opset_import)
        model.functions.append(dense)
        model.opset_import.append(helper.make_opsetid("own", 1))
    return model


def reasons(outcome):
    return {each.reason: each.tensors for each in outcome.result.exact}


@pytest.mark.parametrize("case", GRAPHS)
def test_every_weight_is_compressed_within_the_budget(packed, case):
    outcome = packed(model_of(GRAPHS[case]))
    assert outcome.layers and all(map(outcome.compressed, outcome.layers))
    assert all(0.003 < error < 0.03 for error in errors(outcome))
    assert not outcome.result.exact


def test_subgraphs_in_fp16_and_as_a_patch(packed):
    first = packed(model_of(branches), name="first", fp16=True, max_drift=0.03)
    second = packed(first.original, name="second", base=first.result.path, max_drift=0.03)
    assert second.rebuilt == first.rebuilt and max(errors(second)) < 0.04


def test_int8_beside_an_opaque_weight(packed):
    model = classifier(width=64)
    model.graph.node[-1].CopyFrom(
        helper.make_node("Einsum", model.graph.node[-1].input, ["y"], equation="bi,oi->bo")
    )
    outcome = packed(model, int8="cpu", max_drift=0.1)
    assert "body" in outcome.result.int8_layers and outcome.compressed("head")


def test_a_branch_that_no_sample_takes_stays_exact_and_is_named(packed, monkeypatch, capsys):
    monkeypatch.setattr(sensitivity, "MOST_RUNS", 1)
    outcome = packed(model_of(lambda b: b.Add(branches(b, 1e9), b.weight(2, 1, 32, name="places"))))
    (untaken,) = reasons(outcome)["with no effect that the samples show"]
    assert reasons(outcome)["read by Add"] == ("places",)
    assert [name for name, layer in outcome.layers.items() if layer.exact] == ["places", untaken]
    echo_packed(outcome.result)
    assert "48.5% of the weights, with no effect that the samples show" in capsys.readouterr().out


def test_floats_that_become_indices_stay_exact(packed):
    def shuffled(b):
        table = b.constant(b.rng.integers(0, 32, (4, 32)), name="orders")
        order = b.Gather(b.Cast(table, to=TensorProto.INT64), b.constant(1, "int64"))
        return b.MatMul(b.Gather("x", order, axis=1), b.weight(32, 32, name="w"))

    outcome = packed(model_of(shuffled))
    assert reasons(outcome) == {"read by Cast": ("orders",)} and outcome.compressed("w")


def test_many_layers_without_gradients_take_no_more_runs(packed, monkeypatch):
    def chain(b, h="x"):
        for _ in range(12):
            h = b.Add(h, b.Einsum(h, b.weight(32, 32, gain=0.3), equation="bi,oi->bo"))
        return h

    runs, disturbance = [], Evaluator.disturbance
    monkeypatch.setattr(sensitivity, "MOST_RUNS", 2)
    monkeypatch.setattr(sensitivity, "MOST_TRIALS", 1)
    monkeypatch.setattr(Evaluator, "disturbance", lambda *a: runs.append(1) or disturbance(*a))
    outcome = packed(model_of(chain))
    assert len(runs) == 2 and all(map(outcome.compressed, outcome.layers))
    assert max(errors(outcome)) < 0.03


def test_a_touchy_layer_stays_exact_alone(packed):
    def cancelling(b):
        weights = b.rng.normal(size=(32, 32))
        nothing = b.Sub(b.MatMul("x", b.constant(weights, name="touchy")), "known")
        return b.MatMul(b.Add("x", b.Mul(nothing, b.constant(1e3))), b.weight(32, 32, name="w"))

    model = model_of(cancelling)
    model.graph.input.append(helper.make_tensor_value_info("known", TensorProto.FLOAT, [1, 32]))
    x = smooth_noise(96, 32)
    outcome = packed(
        model, {"x": x, "known": x @ onnx.numpy_helper.to_array(model.graph.initializer[0])}
    )
    assert reasons(outcome)["too sensitive to round"] == ("touchy",) and outcome.compressed("w")


def test_an_outlier_coarsens_only_its_own_input():
    weights = np.random.default_rng(0).normal(size=(8, 1024))
    weights[0, 0] = 1000
    model = model_of(lambda b: b.Einsum("x", b.constant(weights), equation="bi,oi->bo"))
    (quantiser,) = fit_grids(model, (), (), [{}], None, silent).new
    step = 4 * quantiser.step_range[0]
    quantised = quantiser.round(step, trellis=False).quantised
    assert np.flatnonzero(quantised.column_factors > quantiser.input_scales[0]).tolist() == [0]
    assert quantiser.error(quantised) < 1.2 * weights.size * step**2 / 12
