"""Every kind of weight is compressed, and the model keeps its function."""

import numpy as np
import pytest
from onnx import TensorProto

from slimcast_server.graphs.layers import find_layers
from slimcast_server.packing.calibration.windows import Windows
from tests.support.graphs import Builder, run, smooth_noise

CONVOLUTIONS = {
    "3x3": ((16, 9, 9), (24, 16, 3, 3), {"pads": [1, 1, 1, 1]}),
    "1x1": ((32, 5, 5), (48, 32, 1, 1), {}),
    "strided and dilated": ((8, 13, 13), (16, 8, 3, 3), {"strides": [2, 3], "dilations": [2, 1]}),
    "unevenly padded": ((8, 7, 7), (16, 8, 2, 3), {"pads": [0, 2, 1, 0]}),
    "same upper": ((8, 8, 8), (16, 8, 3, 3), {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
    "same lower": ((8, 8, 8), (16, 8, 4, 4), {"auto_pad": "SAME_LOWER"}),
    "depthwise": ((128, 6, 6), (128, 1, 3, 3), {"group": 128}),
    "depthwise, too few for bases": ((24, 9, 9), (48, 1, 5, 5), {"group": 24}),
    "grouped": ((32, 6, 6), (32, 8, 3, 3), {"group": 4}),
    "1-D": ((16, 30), (24, 16, 5), {}),
    "3-D": ((16, 5, 5, 5), (16, 16, 3, 3, 3), {}),
    "patches": ((3, 24, 24), (16, 3, 12, 12), {"strides": [12, 12]}),
}
OTHERS = {
    "transposed": ("ConvTranspose", (16, 4, 4), (16, 24, 3, 3), {"strides": [2, 2]}),
    "transposed, grouped": ("ConvTranspose", (32, 4, 4), (32, 8, 4, 4), {"group": 2}),
    "transposed, too few for bases": ("ConvTranspose", (16, 4, 4), (16, 2, 6, 6), {}),
    "Gemm": ("Gemm", (60,), (60, 40), {}),
    "Gemm, transB": ("Gemm", (60,), (40, 60), {"transB": 1}),
    "Gemm, alpha": ("Gemm", (60,), (60, 40), {"alpha": 0.5}),
    "MatMul": ("MatMul", (5, 60), (60, 40), {}),
    "wider than a span": ("MatMul", (2100,), (2100, 8), {}),
}
CASES = {name: ("Conv", *case) for name, case in CONVOLUTIONS.items()} | OTHERS


def one_layer(op, inputs, weights, attributes):
    b = Builder(seed=9)  # with the samples' seed, each sample would be one of the filters
    getattr(b, op)("x", b.weight(*weights, name="w"), out="y", **attributes)
    return b.model({"x": ["n", *inputs]}, {"y": None})


@pytest.mark.parametrize("case", CASES)
def test_a_layer_is_compressed_within_the_budget(packed, case):
    outcome = packed(one_layer(*CASES[case]))
    assert outcome.compressed("w")
    assert 0.005 < outcome.error(x=smooth_noise(50, *CASES[case][1], seed=1)) < 0.025


@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_windows_are_what_the_convolution_multiplies(case):
    model, x = one_layer(*CASES[case]), smooth_noise(2, *CASES[case][1])
    (layer,) = find_layers(model)
    windows = Windows(layer, layer.nodes[0]).sample(x, 10**6, np.random.default_rng(0))
    grouped = windows.reshape(*windows.shape[:2], layer.role.groups, -1)
    product = np.einsum("goit,twgi->wgo", layer.weights, grouped)
    expected = np.moveaxis(run(model, {"x": x})[0], 1, -1)
    np.testing.assert_allclose(product.reshape(expected.shape), expected, atol=1e-4)


@pytest.mark.parametrize("count", [1, 3, 5])
def test_a_layer_trained_on_n_bases_keeps_n(packed, count):
    b = Builder()
    kernels = b.rng.normal(size=(16, 16, count)) @ b.rng.normal(size=(count, 9))
    b.Conv("x", b.constant(kernels.reshape(16, 16, 3, 3), name="w"), out="y")
    assert packed(b.model({"x": ["n", 16, 8, 8]}, {"y": None})).layers["w"].bases == count


def test_embeddings_with_integer_inputs(packed):
    b = Builder()
    words = b.Gather(b.weight(500, 48, name="table"), "ids")
    masked = b.Mul(words, b.Unsqueeze(b.Cast("mask", to=1), b.constant([2], "int64")))
    b.Add(b.MatMul(masked, b.weight(48, 32, name="w")), b.weight(32), out="y")
    tokens = (TensorProto.INT64, ["n", "length"])
    model = b.model({"ids": tokens, "mask": tokens}, {"y": ["n", "length", 32]})
    ids = b.rng.integers(0, 300, (80, 6))
    outcome = packed(model, {"ids": ids.astype(np.int32), "mask": np.ones_like(ids)})
    assert outcome.compressed("table") and outcome.compressed("w")
    unseen = b.rng.integers(300, 500, (20, 9))
    assert outcome.error(ids=unseen, mask=np.ones_like(unseen)) < 0.025
