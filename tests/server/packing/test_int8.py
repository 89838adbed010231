"""`pack --int8`, judged by what ONNX Runtime makes of the rebuilt file."""

import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from onnxruntime import quantization

from slimcast_client.serving.model import Model
from slimcast_codec.errors import SelfTestError
from slimcast_codec.packages import selftest
from slimcast_codec.packages.package import Package
from slimcast_server import graphs, packing
from slimcast_server.graphs import Graph, array_of, attributes, only_reader, operator, producer
from slimcast_server.packing.int8.weights import IntegerLayer
from slimcast_server.packing.quantiser.model import fit_grids
from slimcast_server.progress import silent
from slimcast_server.reporting import headlines, report
from tests.support import nvidia, reference
from tests.support.detectors import detector
from tests.support.graphs import Builder, classifier, run, smooth_noise
from tests.support.integers import fused

SAMPLES, UNSEEN = {"x": smooth_noise(96, 3, 16, 16)}, smooth_noise(64, 3, 16, 16, seed=1)


def residual(seed=0, uneven=1.0, opset=17, ending=None):
    """A stem, a pooling, an inverted block whose channels may be `uneven`, a skip and a head."""
    b, loudness = Builder(seed), np.geomspace(1, uneven, 64).reshape(-1, 1, 1, 1)

    def conv(x, name, *shape, times=1, **options):
        weights = times * b.rng.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape)
        return b.Conv(x, b.constant(weights, name=name), pads=[shape[2] // 2] * 4, **options)

    skip = b.MaxPool(b.Relu(conv("x", "stem", 48, 3, 3, 3)), kernel_shape=[2, 2], strides=[2, 2])
    h = b.Relu(conv(skip, "wide", 64, 48, 3, 3, times=loudness))
    h = b.Relu(conv(h, "depthwise", 64, 1, 3, 3, times=1 / loudness, group=64))
    h = b.Relu(b.Add(conv(h, "narrow", 48, 64, 3, 3), skip))
    h = b.Flatten(b.GlobalAveragePool(ending(b, h) if ending else h))
    b.Gemm(h, b.weight(10, 48, name="head"), b.constant(np.arange(10) / 9), transB=1, out="y")
    return b.model({"x": ["n", 3, 16, 16]}, {"y": ["n", 10]}, opset)


def float_ending(b, h):
    return b.ConvTranspose(b.Relu(b.Conv(h, b.weight(48, 48, 3, 3))), b.weight(48, 48, 1, 1))


@pytest.fixture
def int8(packed):
    def int8(model, form="cpu", **options):
        return packed(
            model, SAMPLES, **{"int8": form, "task": "other", "max_drift": 0.05, **options}
        )

    return int8


@pytest.mark.parametrize("opset", [11, 17])
def test_the_cpus_form_fuses_whole_and_one_budget_covers_it(int8, tmp_path, opset):
    outcome = int8(residual(opset=opset))
    onnx.checker.check_model(outcome.rebuilt, full_check=True)
    kinds = fused(outcome.rebuilt, tmp_path)
    assert (kinds["QLinearConv"], kinds["QLinearAdd"], kinds["QuantizeLinear"]) == (4, 1, 1)
    assert not kinds.keys() & {"Conv", "NhwcConv", "Relu", "Add"}
    assert outcome.error(x=UNSEEN) < 0.05 and outcome.result.drift.value > 0.02
    assert outcome.result.ratio > 4.5 and outcome.layers["wide"].precision == "int8"
    data = outcome.result.path.read_bytes()
    assert reference.decode(data) == (tmp_path / "rebuilt.onnx").read_bytes()
    assert int8(residual(opset=opset), name="again").result.path.read_bytes() == data


@pytest.mark.parametrize("fp16", [False, True])
def test_tensorrts_form_keeps_the_documented_rules(int8, fp16):
    outcome = int8(
        residual(ending=float_ending),
        "tensorrt",
        fp16=fp16,
    )
    onnx.checker.check_model(outcome.rebuilt, full_check=True)
    nodes = Graph(outcome.rebuilt).main
    for node in (node for node in nodes if node.op_type == "QuantizeLinear"):
        steps, zeros = map(array_of, node.inputs[1:])
        assert steps.dtype == np.float32 and (steps > 0).all()
        assert zeros.dtype == np.int8 and not zeros.any() and zeros.shape == steps.shape
        after = only_reader(node.outputs[0])
        assert after.op_type == "DequantizeLinear" and after.inputs[1:] == node.inputs[1:]
        if (weights := array_of(node.inputs[0])) is None:
            assert not steps.ndim and operator(producer(node)) != "Conv"
        else:
            assert weights.dtype == np.float32 and attributes(node)["axis"] == 0
            assert steps.shape == weights.shape[:1]
    for node in (node for node in nodes if node.op_type == "Conv"):
        assert operator(producer(node, 0)) == operator(producer(node, 1)) == "DequantizeLinear"
        assert array_of(node.inputs[2]).dtype == np.float32
    (add,) = (node for node in nodes if node.op_type == "Add")
    assert [value.producer().op_type for value in add.inputs] == ["Conv", "DequantizeLinear"]
    rest = {layer.precision for layer in outcome.layers.values() if layer.shape == (48, 48, 1, 1)}
    assert rest == {"fp16" if fp16 else "fp32"} and outcome.error(x=UNSEEN) < 0.05


@pytest.fixture(scope="module")
def with_fp16(packed_once):
    options = {"int8": "tensorrt", "fp16": True, "task": "other", "max_drift": 0.05}
    return packed_once(residual(ending=float_ending), SAMPLES, **options).result.path


def test_tensorrt_8_is_allowed_both_precisions(with_fp16, tmp_path, monkeypatch):
    (release := tmp_path / "release").mkdir()
    shutil.copy(with_fp16, release / "package.slim")
    packing.unpack(release / "package.slim", release / "model.onnx")
    machine = nvidia.pretend_gpu(monkeypatch, tmp_path / "machine", tensorrt="8.5.2")
    try:
        Model(release, runtime="tensorrt", cache=tmp_path / "cache").close()
    finally:
        nvidia.forget()
    assert {"INT8", "FP16"} <= set(machine.builds[0]["flags"])


@pytest.mark.parametrize("form", ["cpu", "tensorrt"])
def test_uneven_channels_are_evened_out(int8, form):
    outcome = int8(residual(uneven=1 / 60), form)
    assert outcome.layers["depthwise"].precision == outcome.layers["wide"].precision == "int8"
    assert outcome.error(x=UNSEEN) < 0.05


def test_a_small_kernel_gets_the_step_that_suits_it(monkeypatch):
    """The inputs all move together, so only the sum of a kernel's errors counts."""
    b = Builder()
    b.Conv("x", b.weight(64, 32, 3, 3, name="w"), out="y")
    model = b.model({"x": ["n", 32, 6, 6]}, {"y": None})
    x = smooth_noise(96, 1, 1, 1) + 0.05 * smooth_noise(96, 32, 6, 6)
    (quantiser,) = fit_grids(model, (), (), [{"x": each[None]} for each in x], None, silent).new
    chosen = IntegerLayer(quantiser, 1).error({})
    monkeypatch.setattr("slimcast_server.packing.int8.weights.STEPS_TRIED", 1)
    assert chosen < 0.7 * IntegerLayer(quantiser, 1).error({})


def test_a_layer_that_int8_would_ruin_stays_in_floats(int8):
    def touchy(b, h):
        """Its input rides on a large offset, which it takes away again."""
        weights = b.rng.normal(0, 0.15, (48, 48, 1, 1))
        bias = b.constant(-900 * weights.sum((1, 2, 3)))
        return b.Conv(b.Add(h, b.constant(900)), b.constant(weights, name="touchy"), bias)

    outcome = int8(residual(ending=touchy))
    assert (outcome.layers["touchy"].precision, outcome.layers["wide"].precision) == (
        "fp32",
        "int8",
    )
    assert outcome.error(x=UNSEEN) < 0.05


def test_where_int8_gains_nothing_the_floats_stay_and_pack_says_so(int8, caplog):
    assert int8(residual(), max_drift=0.0005).result.int8 is None
    assert "budget allows too little INT8" in caplog.text
    b = Builder()
    b.Tanh(b.Conv(b.Tanh(b.Conv("x", b.weight(8, 3, 1, 3))), b.weight(8, 8, 1, 1)), out="y")
    outcome = int8(b.model({"x": ["n", 3, 16, 16]}, {"y": None}))
    assert "would not make this model faster" in caplog.text
    assert outcome.result.int8 is None and packing.inspect(outcome.result.path).format_version == 1


@pytest.mark.parametrize("form", ["cpu", "tensorrt"])
def test_a_detectors_decoding_is_never_quantised(form):
    model = graphs.fold(detector())
    shapes = graphs.activation_shapes(model, {"x": smooth_noise(1, 3, 64, 64)})
    operations = graphs.find_operations(model, graphs.find_layers(model), shapes, form)
    assert [each.node.op_type for each in operations] == ["Conv"] * 6


def test_matrix_products_give_floats(packed, tmp_path):
    b = Builder()
    h = b.Add(b.MatMul("x", b.weight(256, 256, name="first")), b.constant(np.ones(256)))
    b.MatMul(b.Relu(h), b.weight(256, 256), out="y")
    model, x = b.model({"x": ["n", 4, 256]}, {"y": ["n", 4, 256]}), smooth_noise(128, 4, 256)
    outcome = packed(model, {"x": x[:96]}, int8="cpu", max_drift=0.05)
    assert "MatMul" not in fused(outcome.rebuilt, tmp_path) and outcome.error(x=x[96:]) < 0.05


@pytest.mark.parametrize("form", ["cpu", "tensorrt"])
def test_a_retrained_model_stays_int8_and_is_a_small_patch(int8, form):
    first, model = int8(residual(uneven=0.1), form, name="first"), residual(uneven=0.1)
    for tensor in model.graph.initializer:
        old = numpy_helper.to_array(tensor)
        noise = np.random.default_rng(0).normal(1, 0.004, old.shape).astype(np.float32)
        tensor.raw_data = (old * noise).tobytes()
    second = int8(model, None, base=first.result.path).result
    assert (
        second.int8_layers == first.result.int8_layers and second.patch_bytes < 0.2 * second.bytes
    )
    assert int8(model, "off", base=first.result.path).result.int8 is None


def test_the_self_test_passes_other_rounding_and_fails_wrong_weights(int8):
    outcome = int8(residual())
    with Package(outcome.result.path) as package:
        test = package.description.self_test
    feed = selftest.inputs(test)
    unfused, plain, unsigned = (onnxruntime.SessionOptions() for _ in range(3))
    unfused.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    unsigned.add_session_config_entry("session.x64quantprecision", "1")  # as 0.2 devices do
    for options in (unfused, plain, unsigned):
        session = onnxruntime.InferenceSession(outcome.rebuilt.SerializeToString(), options)
        selftest.check(test, {"y": session.run(None, feed)[0]})
    wide = next(tensor for tensor in outcome.rebuilt.graph.initializer if tensor.name == "wide")
    wide.raw_data = np.roll(numpy_helper.to_array(wide), 1, 1).tobytes()
    with pytest.raises(SelfTestError):
        selftest.check(test, {"y": run(outcome.rebuilt, feed)[0]})


def test_the_report_gives_the_measured_speed_and_claims_none_for_tensorrt(
    int8, tmp_path, quick_reports
):
    for form, words in (("cpu", "layers in INT8"), ("tensorrt", "give --bench")):
        files = tmp_path / "model.onnx", int8(residual(), form).result.path, tmp_path / "r.html"
        assert words in headlines(report(*files, data=tmp_path / "samples.npz"))[2].detail
        assert "<td>INT8</td>" in files[2].read_text()


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"lossless": True}, "INT8 is lossy"), ({"fp16": True}, "gains nothing from FP16")],
)
def test_options_that_contradict_it(packed, options, cause):
    with pytest.raises(packing.UsageError, match=cause):
        packed(classifier(), int8="cpu", **options)


class Feeds(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = ({"x": x[None]} for x in SAMPLES["x"][:16])

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize(
    ("options", "least"),
    [
        ({"extra_options": {"AddQDQPairToWeight": True}, "per_channel": True}, 3.5),
        (
            {
                "extra_options": {"AddQDQPairToWeight": True},
                "weight_type": quantization.QuantType.QUInt8,
            },
            3.5,
        ),
        ({"per_channel": True}, 1.05),
        ({"quant_format": quantization.QuantFormat.QOperator}, 1.05),
    ],
)
def test_a_model_that_arrives_quantised_keeps_its_outputs(packed, tmp_path, options, least):
    onnx.save(residual(), tmp_path / "floats.onnx")
    unsigned = {"activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(
        tmp_path / "floats.onnx", tmp_path / "q.onnx", Feeds(), **unsigned, **options
    )
    outcome = packed(model := onnx.load(tmp_path / "q.onnx"), SAMPLES, task="other")
    both = model, outcome.rebuilt
    np.testing.assert_array_equal(*(run(each, {"x": UNSEEN}) for each in both))
    assert outcome.result.ratio > least and outcome.result.drift.value == 0
    assert (
        outcome.layers[max(outcome.layers, key=lambda name: outcome.layers[name].bytes)].precision
        == "int8"
    )
    with pytest.raises(packing.OptionError, match="computes in FP32"):
        packed(model, SAMPLES, task="other", int8="cpu")


def test_shared_zero_points_and_listed_integers(packed):
    b, h = Builder(), "x"
    grid, zero = (b.constant(0.05), b.constant(128, "uint8")), b.constant(0, "int8")
    for name, inputs in (("first", 3), ("second", 32)):
        integers = b.rng.integers(-20, 20, 32 * inputs * 9)
        b.tensors.append(onnx.helper.make_tensor(name, 3, (32, inputs, 3, 3), integers))
        h = b.DequantizeLinear(b.QuantizeLinear(h, *grid), *grid)
        h = b.Conv(h, b.DequantizeLinear(name, b.constant(0.005), zero))
    b.DequantizeLinear(b.QuantizeLinear(h, *grid), *grid, out="y")
    outcome = packed(b.model({"x": ["n", 3, 16, 16]}, {"y": None}), SAMPLES)
    assert outcome.result.int8_layers == tuple(outcome.layers) == ("first", "second")
    assert outcome.result.drift.value == 0


def test_a_mask_of_infinities_stays_in_floats(int8):
    def masked(b, h):
        mask = b.constant(np.where(np.eye(8), -np.inf, 0))
        return b.Conv(b.Relu(b.Add(h, b.Identity(b.Neg(b.Neg(mask))))), b.weight(48, 48, 1, 1))

    assert int8(residual(ending=masked)).error(x=UNSEEN) < 0.05
