"""The backward pass, against differences of ONNX Runtime's own answers."""

import numpy as np
import pytest

from slimcast_server.fidelity.measures.decided import Observed
from slimcast_server.fidelity.measures.relative import relative
from slimcast_server.graphs.endings import Part
from slimcast_server.graphs.gradients.backward import Backward
from slimcast_server.graphs.gradients.rules import RULES
from slimcast_server.graphs.layers import find_layers
from slimcast_server.graphs.runner import Runner
from slimcast_server.packing.calibration.moments import input_moments
from slimcast_server.packing.calibration.observation import observe
from tests.server.packing.test_operators import CONVOLUTIONS, OTHERS
from tests.support.graphs import Builder, smooth_noise

SHAPE = (2, 4, 6, 6)
UNARY = [
    *("Identity", "Dropout", "Flatten", "Transpose", "Relu", "LeakyRelu", "Sigmoid", "HardSigmoid"),
    *("HardSwish", "Tanh", "Softplus", "Gelu", "Erf", "Exp", "ReduceMean", "GlobalAveragePool"),
    *("GlobalMaxPool", "Neg", "Abs", "Elu", "Selu", "Mish", "LpNormalization", "Sin", "Cos"),
]


def ints(b, *values):
    return b.constant(values, "int64")


def positive(b, x):
    return b.Add(b.Mul(x, x), b.constant(1))


def places(b, size, *shape):
    return b.constant(b.rng.integers(-size, size, shape), "int64")


def sampled(**attributes):
    """The grid depends on the input too, and reaches outside it."""

    def build(b, x):
        offsets = b.Slice(x, ints(b, 0), ints(b, 2), ints(b, 3))
        return b.GridSample(x, b.Mul(offsets, b.constant(0.5)), **attributes)

    return build


def weighted(op, weights, attributes):
    return lambda b, x: getattr(b, op)(x, b.weight(*weights), **attributes)


GRAPHS = {
    **{op: lambda b, x, op=op: getattr(b, op)(x) for op in UNARY},
    "broadcasts": lambda b, x: b.Sub(b.Mul(x, b.GlobalAveragePool(x)), b.Tanh(x)),
    "division": lambda b, x: b.Div(x, b.Sqrt(b.Pow(positive(b, x), b.constant(1.5)))),
    "choices": lambda b, x: b.Where(b.Less(x, b.constant(0)), b.Min(x, b.Tanh(x)), b.Max(x)),
    "Log": lambda b, x: b.Sum(b.Log(positive(b, x)), b.Reciprocal(positive(b, x)), x),
    "instance norm": lambda b, x: b.InstanceNormalization(x, b.weight(4), b.weight(4)),
    "group norm": lambda b, x: b.GroupNormalization(x, b.weight(4), b.weight(4), num_groups=2),
    "inner softmax": lambda b, x: b.Conv(b.Softmax(x, axis=1), b.weight(1, 4, 1, 1)),
    "SpaceToDepth": lambda b, x: b.SpaceToDepth(x, blocksize=2),
    "Clip": lambda b, x: b.Clip(x, "", b.constant(0.5)),
    "PRelu": lambda b, x: b.PRelu(x, b.weight(4, 1, 1)),
    "batch norm": lambda b, x: b.BatchNormalization(x, *[b.constant([1, 2, 3, 4])] * 4),
    "layer norm": lambda b, x: b.LayerNormalization(x, b.weight(6, 6), axis=2),
    "sums": lambda b, x: b.ReduceSum(b.ReduceMax(x, ints(b, 1)), ints(b, -1, 0), keepdims=0),
    "norm": lambda b, x: b.ReduceL2(x, ints(b, 2), keepdims=0),
    "attention": lambda b, x: b.MatMul(b.Softmax(b.MatMul(x, b.Tanh(x))), x, out="layer"),
    "LogSoftmax": lambda b, x: b.Tanh(b.LogSoftmax(x, axis=1), out="layer"),
    "vectors": lambda b, x: b.MatMul(
        b.MatMul(x, b.weight(6)), b.ReduceSum(x, ints(b, 0, 1, 2), keepdims=0)
    ),
    "Gemm of two": lambda b, x: b.Gemm(
        b.Flatten(x), b.Flatten(b.Tanh(x)), b.ReduceSum(x, keepdims=0), transA=1, beta=0.1
    ),
    "MaxPool": lambda b, x: b.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1),
    "a pooling of a pooling": lambda b, x: b.GlobalMaxPool(
        b.MaxPool(b.MaxPool(x, kernel_shape=[3, 3]), kernel_shape=[3, 3])
    ),
    "AveragePool": lambda b, x: b.AveragePool(x, kernel_shape=[2, 3], strides=[2, 1]),
    "Resize": lambda b, x: b.Resize(x, "", b.constant([1, 1, 2, 3])),
    "Concat": lambda b, x: b.Concat(b.Tanh(x), b.weight(2, 1, 6, 6), x, axis=-3),
    "Split": lambda b, x: b.Mul(b.Split(x, ints(b, 2, 2), axis=1, out=["p", "q"]), "q"),
    "Slice": lambda b, x: b.Slice(x, ints(b, 1, -1), ints(b, 2, 0), "", ints(b, 1, -2)),
    "Gather": lambda b, x: b.Gather(x, ints(b, 3, 0, 3), axis=1),
    "Slice of some axes": lambda b, x: b.Slice(x, ints(b, -4), ints(b, 2**62), ints(b, -2)),
    "TopK": lambda b, x: b.TopK(x, ints(b, 2), axis=2, out=["best", "places"]),
    "ReduceMin": lambda b, x: b.ReduceMin(x, ints(b, 1)),
    "Compress": lambda b, x: b.Compress(x, b.constant([1, 0, 1], "bool"), axis=1),
    "GatherElements": lambda b, x: b.GatherElements(x, places(b, 6, 2, 3, 9, 5), axis=2),
    "GatherND": lambda b, x: b.GatherND(x, places(b, 4, 2, 5, 2), batch_dims=1),
    "ScatterND": lambda b, x: b.ScatterND(
        x, b.constant([[1]], "int64"), b.Tanh(b.Gather(x, ints(b, 0)))
    ),
    "Einsum": lambda b, x: b.Einsum(
        b.Einsum(x, b.Tanh(x), equation="...qc,...kc"), x, equation="bhkq, bhkc -> bqc"
    ),
    "GridSample": sampled(),
    "GridSample to the border": sampled(padding_mode="border", align_corners=1),
    "Pad": lambda b, x: b.Pad(x, ints(b, 0, 0, 1, 2, 0, 0, 3, 0), b.constant(5)),
    "copies": lambda b, x: b.Tile(b.Expand(x, ints(b, 3, 1, 1, 1, 1)), ints(b, 1, 1, 2, 1, 1)),
    "DepthToSpace": lambda b, x: b.DepthToSpace(x, blocksize=2),
    "shapes": lambda b, x: b.Reshape(
        b.Squeeze(b.Unsqueeze(b.Cast(x, to=1), ints(b, 0))), b.Shape(x)
    ),
}
CASES = {
    **{name: (SHAPE, build) for name, build in GRAPHS.items()},
    **{n: ((2, *x), weighted("Conv", w, a)) for n, (x, w, a) in CONVOLUTIONS.items()},
    **{n: ((2, *x), weighted(op, w, a)) for n, (op, x, w, a) in OTHERS.items()},
}


def model_of(shape, build):
    b = Builder()
    b.Identity(build(b, b.Identity("x", out="start")), out="y")
    return b.model({"x": list(shape)}, {"y": None}, opset=21, ir_version=10)


def gradients(model, x, seed, starts=("start",)):
    backward = Backward(model, starts, ["y"])
    return backward(Runner(model, backward.reads, shapes=backward.shapes)({"x": x}), {"y": seed})


@pytest.mark.parametrize("case", CASES)
def test_a_gradient_predicts_the_change(case):
    model, rng = model_of(*CASES[case]), np.random.default_rng(0)
    run, x = Runner(model, ["y"]), smooth_noise(*CASES[case][0])
    seed = rng.normal(size=run({"x": x})["y"].shape)
    gradient = gradients(model, x, seed)["start"]
    moves = rng.normal(0, 1e-3, (8, *x.shape)).astype(np.float32)
    found = [np.sum(seed * (run({"x": x + m})["y"] - run({"x": x - m})["y"])) / 2 for m in moves]
    predicted = np.tensordot(moves, gradient, x.ndim)
    assert np.linalg.norm(predicted - found) < 0.04 * np.linalg.norm(found)


def test_every_rule_is_tested():
    old_resize = {"Upsample"}
    assert RULES.keys() - old_resize <= {
        n.op_type for c in CASES.values() for n in model_of(*c).graph.node
    }


def test_a_path_without_a_rule_leaves_no_partial_gradient():
    model = model_of(SHAPE, lambda b, x: b.Relu(b.Add(x, b.Atan(x), out="layer")))
    assert Backward(model, {"start"}, ["y"]).unknown == {"Atan"}
    found = gradients(model, smooth_noise(*SHAPE), np.ones(SHAPE), {"start", "layer"})
    assert found.keys() == {"layer"}


def test_a_class_that_never_comes_up_counts_as_much_as_the_others():
    model, x = model_of((1, 3), lambda b, x: b.Softmax(x)), np.float32([[9, 0, -90]])
    assert np.abs(gradients(model, x, np.ones((1, 3)))["start"]).tolist() == [[1, 1, 1]]


def test_a_graph_that_the_backward_pass_fails_on_still_packs(packed, caplog):
    caplog.set_level("INFO")
    b = Builder()
    b.ReduceMean(b.Conv("x", b.weight(8, 4, 3, 3, name="w")), axes=[3, -1], keepdims=0, out="y")
    assert packed(b.model({"x": ["n", 4, 6, 6]}, {"y": None})).compressed("w")
    assert "no gradients" in caplog.text


def test_windows_come_from_where_the_outputs_depend_on_them():
    b = Builder()
    b.Mul(b.Conv("x", b.weight(64, 1, 1)), b.constant([0, 0, 1, 0]), out="y")
    model, feed = b.model({"x": [1, 1, 4]}, {"y": None}), {"x": np.float32([[[5, 6, 7, 8]]])}
    measure = relative([Part("y")], Observed([Runner(model, ["y"])(feed)]))
    ((seen,),) = observe(model, dict.fromkeys(find_layers(model), 4), [feed], measure)
    assert seen.windows.ravel().tolist() == [7] * 4


def test_channels_that_matter_little_make_the_package_smaller(packed, monkeypatch):
    b = Builder()
    hidden = b.Relu(b.Conv("x", b.weight(256, 32, 3, 3, name="w")))
    gate = b.constant(np.where(np.arange(256) % 16, 0.01, 1).reshape(-1, 1, 1))
    b.Conv(b.Mul(hidden, gate), b.weight(4, 256, 1, 1), out="y")
    model = b.model({"x": ["n", 32, 8, 8]}, {"y": None})
    weighed = packed(model).layers["w"].bytes

    def without_gradients(model, wanted, feeds, measure, progress):
        return input_moments(model, wanted, feeds, None, progress)

    monkeypatch.setattr("slimcast_server.packing.quantiser.model.input_moments", without_gradients)
    assert weighed < 0.85 * packed(model).layers["w"].bytes
