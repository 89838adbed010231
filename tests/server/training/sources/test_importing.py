import numpy as np
import pytest
import torch

from slimcast_server.errors import ModelError
from slimcast_server.graphs import to_half
from slimcast_server.training.sources.onnx.exporting import export_model
from slimcast_server.training.sources.onnx.importing import import_model
from slimcast_server.training.sources.onnx.operators import RULES
from tests.support.graphs import Builder, classifier, run, smooth_noise

SHAPE = (4, 7, 6)
FEEDS = [{"x": each[None]} for each in smooth_noise(3, *SHAPE)]


def ints(b, *values):
    return b.constant(values, "int64")


def vector(b, *shape):
    return b.constant(b.rng.uniform(0.5, 1.5, shape or (4,)))


def unary(op, positive=False, **attributes):
    return lambda b, h: getattr(b, op)(b.Exp(h) if positive else h, **attributes)


def resize(sizes=None, **attributes):
    scales = [1, 1, 2.5, 0.5]
    return lambda b, h: b.Resize(
        h, "", *(["", ints(b, *sizes)] if sizes else [b.constant(scales)]), **attributes
    )


def second_part(b, h):
    b.Split(h, ints(b, 1, 3), axis=1, out=["first", "second"])
    return "second"


def tied(b, h):
    weight = b.weight(168, 168)
    return b.Gemm(b.Gemm(b.Flatten(h), weight), weight, transB=1)


def scatter(b, h):
    places = np.stack(np.indices((1, 2)), -1)
    return b.ScatterND(
        h, b.constant(places, "int64"), b.Slice(h, ints(b, 2), ints(b, 4), ints(b, 1))
    )


def queries(b, h):
    """Pick rows of a constant table and of the features, by places that are then divided."""
    rows = b.Reshape(h, ints(b, 1, 4, 42))
    b.TopK(b.ReduceMax(rows, ints(b, 1), keepdims=0), ints(b, 5), out=["best", "places"])
    tiled = b.Tile(b.Unsqueeze("places", ints(b, 1)), ints(b, 1, 4, 1))
    picked = [b.GatherElements(each, tiled, axis=2) for each in (rows, vector(b, 1, 4, 42))]
    numbers = b.Add(b.Div("places", ints(b, 6)), b.Mod("places", ints(b, 6)))
    return b.Add(b.Mul(*picked), b.Unsqueeze(b.Add("best", b.Cast(numbers, to=1)), ints(b, 1)))


def tokens_first(b, h):
    tokens = b.Transpose(b.Reshape(h, ints(b, 1, 4, 42)), perm=[2, 0, 1])
    rows = b.Gemm(b.Reshape(tokens, ints(b, 42, 4)), b.weight(4, 4))
    return b.Transpose(b.Reshape(rows, ints(b, 42, 1, 4)), perm=[1, 0, 2])


def sampling(b, h):
    grid = b.Transpose(b.Slice(h, ints(b, 0), ints(b, 2), ints(b, 1)), perm=[0, 2, 3, 1])
    return b.GridSample(h, grid)


def stacked(b, h):
    both = b.Concat(*(b.Unsqueeze(each, ints(b, 0)) for each in (h, b.Neg(h))), axis=0)
    return b.Gather(both, b.constant(-1, "int64"))


PLAIN = """Abs Cos Dropout Elu Erf Exp Flatten GlobalAveragePool GlobalMaxPool HardSigmoid
HardSwish Identity LeakyRelu LogSoftmax Mish Neg Relu Selu Sigmoid Sin Softmax Softplus Softsign
Tanh"""
SAME = {"auto_pad": "SAME_UPPER", "strides": [2, 2]}
CASES = {
    **{op: unary(op) for op in PLAIN.split()},
    **{op: unary(op, positive=True) for op in ("Floor", "Log", "Reciprocal", "Sqrt")},
    **{
        op: lambda b, h, op=op: getattr(b, op)(h, vector(b, 4, 1, 1))
        for op in ("Div", "PRelu", "Sub", "Min")
    },
    **{
        op: lambda b, h, op=op: getattr(b, op)(h, b.Tanh(h), b.constant(0.5))
        for op in ("Max", "Mean", "Sum")
    },
    **{
        f"Reduce{op}": lambda b, h, op=op: getattr(b, f"Reduce{op}")(h, ints(b, 1, -1), keepdims=0)
        for op in ("L2", "Max", "Mean", "Min", "Sum")
    },
    "numbers first": lambda b, h: b.Pow(
        b.constant(2), b.Sub(b.constant([1]), b.Mul(h, b.Add(h, h)))
    ),
    "choices": lambda b, h: b.Where(
        b.Less(h, b.constant(0)),
        b.Cast(b.Greater(h, b.Neg(h)), to=1),
        b.Where(b.IsNaN(h), b.constant(0), h),
    ),
    "Clip": lambda b, h: b.Clip(h, "", b.constant(0.3)),
    "Gelu": unary("Gelu", approximate="tanh"),
    "padded MaxPool": unary("MaxPool", kernel_shape=[3, 3], pads=[1] * 4),
    "uneven MaxPool": unary("MaxPool", kernel_shape=[2, 3], **SAME),
    "rounded MaxPool": unary("MaxPool", kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
    "AveragePool": unary("AveragePool", kernel_shape=[3, 3], pads=[1] * 4),
    "uneven AveragePool": unary(
        "AveragePool", kernel_shape=[2, 3], pads=[0, 0, 1, 2], count_include_pad=1
    ),
    "nearest": resize(
        (1, 4, 14, 12), coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    ),
    "bilinear": resize((1, 4, 9, 9), mode="linear"),
    "TensorFlow's bilinear": resize(mode="linear", coordinate_transformation_mode="asymmetric"),
    "cubic": resize(mode="cubic"),
    "uneven Conv": lambda b, h: b.Conv(h, b.weight(6, 2, 3, 3), group=2, **SAME),
    "dilated Conv": lambda b, h: b.Conv(
        h, b.weight(4, 1, 3, 3), vector(b), group=4, dilations=[2, 2]
    ),
    "Conv of lines": lambda b, h: b.Conv(b.Reshape(h, ints(b, 0, 4, -1)), b.weight(5, 4, 3)),
    "a distribution's mean": lambda b, h: b.Conv(
        b.Softmax(h, axis=1), b.constant(np.arange(4).reshape(1, 4, 1, 1))
    ),
    "ConvTranspose": lambda b, h: b.ConvTranspose(
        h, b.weight(4, 5, 3, 3), vector(b, 5), strides=[2, 2], pads=[1] * 4, output_padding=[1, 1]
    ),
    "uneven ConvTranspose": lambda b, h: b.ConvTranspose(
        h, b.weight(4, 2, 3, 3), group=2, pads=[0, 1, 1, 0]
    ),
    **{
        f"ConvTranspose with {value}": lambda b, h, more={key: value}: b.ConvTranspose(
            h, b.weight(4, 2, 3, 3), strides=[2, 2], **more
        )
        for key, value in (
            ("auto_pad", "SAME_UPPER"),
            ("auto_pad", "SAME_LOWER"),
            ("output_shape", [14, 11]),
        )
    },
    "Gemm": lambda b, h: b.Gemm(b.Flatten(h), b.weight(168, 5), vector(b, 5)),
    "a row of biases": lambda b, h: b.Gemm(b.Flatten(h), b.weight(168, 5), vector(b, 1, 5)),
    "a weight and its transpose": tied,
    "scaled Gemm": lambda b, h: b.Gemm(
        b.Flatten(h), b.weight(5, 168), vector(b, 5), transB=1, alpha=2.0
    ),
    "MatMul": lambda b, h: b.Add(vector(b, 5), b.MatMul(h, b.weight(6, 5))),
    "attention": lambda b, h: b.Einsum(
        b.MatMul(h, b.Transpose(h, perm=[0, 1, 3, 2])), h, equation="nchk,nckw->nchw"
    ),
    "BatchNormalization": lambda b, h: b.BatchNormalization(h, *(vector(b) for _ in range(4))),
    "InstanceNormalization": lambda b, h: b.InstanceNormalization(h, vector(b), vector(b)),
    "GroupNormalization": lambda b, h: b.GroupNormalization(h, vector(b), vector(b), num_groups=2),
    "LayerNormalization": lambda b, h: b.LayerNormalization(h, vector(b, 6)),
    "a class token": lambda b, h: b.Concat(vector(b, 1, 1, 7, 6), h, axis=1),
    "Expand": lambda b, h: b.Expand(b.GlobalMaxPool(h), ints(b, 1, 4, 2, 2)),
    "Gather": lambda b, h: b.Gather(
        b.Gather(h, ints(b, 2, 0), axis=1), b.constant(-1, "int64"), axis=2
    ),
    "heads in the batch": lambda b, h: b.Reshape(
        b.Relu(b.Reshape(h, ints(b, 2, -1))), ints(b, 1, 4, 42)
    ),
    "the batch behind three parts": lambda b, h: b.Squeeze(
        b.Gather(b.Transpose(h, perm=[1, 0, 2, 3]), ints(b, 2)), ints(b, 0)
    ),
    "squeezes": lambda b, h: b.Squeeze(b.Unsqueeze(h, ints(b, 1, 3)), ints(b, 1)),
    "Pad": lambda b, h: b.Pad(h, ints(b, 0, 1, 0, 2, 0, 0, 1, 0), b.constant(3)),
    "reflected Pad": lambda b, h: b.Pad(h, ints(b, 0, 0, 1, 2, 0, 0, 1, 0), mode="reflect"),
    "Slice": lambda b, h: b.Slice(h, ints(b, 1, -5), ints(b, 99, -1), ints(b, 2, 3), ints(b, 2, 1)),
    "Split": second_part,
    "queries": queries,
    "the batch behind the tokens": tokens_first,
    "sorting": lambda b, h: (b.TopK(h, ints(b, 3), out=["sorted", "unused"]), "sorted")[1],
    "ArgMax": lambda b, h: b.GatherElements(h, b.ArgMax(h, axis=1), axis=1),
    "ArgMin": lambda b, h: b.Add(
        h, b.Unsqueeze(b.Cast(b.ArgMin(h, axis=1, keepdims=0), to=1), ints(b, 1))
    ),
    "GridSample": sampling,
    "stacked answers": stacked,
    "ScatterND": scatter,
    "DepthToSpace": unary("DepthToSpace", blocksize=2),
    "pixel shuffle": lambda b, h: b.SpaceToDepth(
        b.DepthToSpace(h, blocksize=2, mode="CRD"), blocksize=2
    ),
}
OLD_CASES = {
    "Clip": unary("Clip", min=0.1, max=0.5),
    "Dropout": lambda b, h: b.Dropout(h, out=["kept", "mask"]),
    "Pad": unary("Pad", pads=[0, 0, 1, 0, 0, 0, 0, 2]),
    "ReduceMean": unary("ReduceMean", axes=[2]),
    "Slice": unary("Slice", starts=[1], ends=[3], axes=[1]),
    "Softmax": unary("Softmax", axis=2),
    "Upsample": lambda b, h: b.Upsample(h, b.constant([1, 1, 2, 2]), mode="linear"),
}


def model_with(case, opset=21):
    b = Builder()
    b.Identity(case(b, b.Tanh(b.Conv("x", b.weight(4, 4, 1, 1, gain=2)))), out="y")
    return b.model({"x": [1, *SHAPE]}, {"y": None}, opset, 10)


@pytest.mark.parametrize(
    ("name", "opset"), [*((name, 21) for name in CASES), *((name, 9) for name in OLD_CASES)]
)
def test_an_operator_computes_what_onnx_runtime_does_and_goes_back(name, opset):
    model = model_with((OLD_CASES if opset == 9 else CASES)[name], opset)
    imported, new = import_model(model, ["y"], FEEDS), smooth_noise(2, *SHAPE, seed=1)
    with torch.no_grad():
        for parameter in imported.trunk.parameters():
            parameter *= 0.9
    changed = export_model(imported, imported.trunk, FEEDS[:1])

    (got,) = imported.tail(*imported.trunk(torch.tensor(new)))
    wanted = np.concatenate([run(changed, {"x": each[None]})[0] for each in new])
    np.testing.assert_allclose(got.detach(), wanted, atol=1e-4)
    assert not np.allclose(wanted[:1], run(model, {"x": new[:1]})[0], atol=1e-4)


def test_every_rule_has_a_case():
    models = [model_with(case) for case in (*CASES.values(), *OLD_CASES.values())]
    assert {node.op_type for model in models for node in model.graph.node} >= set(RULES)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (unary("LRN", size=3, name="/old/norm"), r"training: LRN \(/old/norm\)"),
        (lambda b, h: b.Slice(h, *(ints(b, n) for n in (-1, -99, 3, -1))), "in this form: Slice"),
        (lambda b, h: b.Transpose(h, perm=[1, 0, 2, 3]), "several images at once"),
    ],
)
def test_what_cannot_be_imported_is_named(case, words):
    with pytest.raises(ModelError, match=words):
        import_model(model_with(case), ["y"], FEEDS)


def test_a_rule_that_differs_from_onnx_runtime_is_caught(monkeypatch):
    monkeypatch.setitem(RULES, "Elu", RULES["Relu"])
    with pytest.raises(ModelError, match="in this form: Elu"):
        import_model(model_with(unary("Elu")), ["y"], FEEDS)


def test_weights_that_the_graph_computes_are_refused():
    b = Builder()
    b.Conv("x", b.Cast(b.weight(4, 4, 1, 1, dtype="float16"), to=1), out="y")
    with pytest.raises(ModelError, match="give the plain FP32 export"):
        import_model(b.model({"x": [1, *SHAPE]}, {"y": None}), ["y"], FEEDS)


def test_fp16_is_refused():
    feeds = [{"x": smooth_noise(1, 3, 12, 12)}]
    with pytest.raises(ModelError, match="give the FP32 file"):
        import_model(to_half(classifier(), feeds), ["y"], feeds)
