"""Sums of int8 weights, which saturate in ONNX Runtime on x86 without VNNI.

Only such a processor gives wrong outputs, so each test also pins what makes them right.
"""

import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from onnxruntime.quantization import quantize_dynamic

from slimcast_client.runtimes import ReleaseRejectedError, onnx_runtime
from slimcast_client.serving.model import Model
from slimcast_client.system.hardware import saturates_int8
from slimcast_codec.packages.package import Package
from slimcast_server import graphs, packing
from slimcast_server.graphs.overflow.guarding import as_written
from tests.support.golden import GOLDEN
from tests.support.graphs import Builder, run, smooth_noise
from tests.support.integers import SHAPE, error_from_exact, fused, largest_pair, quantised

X = np.random.default_rng(0).uniform(-1, 1, SHAPE).astype(np.float32)
ROUNDING = 0.005  # a few results round the other way, where overflow is off by 0.05 or more
OPTIONS = {"unsigned": "session.x64quantprecision", "unfused": "session.disable_quant_qdq"}


@pytest.fixture
def without_vnni(monkeypatch, tmp_path):
    """Load a package as such a device does. Return the model and the session's options."""
    monkeypatch.setattr(onnx_runtime, "saturates_int8", lambda: True)
    add, asked = onnxruntime.SessionOptions.add_session_config_entry, []

    def spy(options, key, value):
        asked.append(key)
        add(options, key, value)

    def load(package):
        (release := tmp_path / "release").mkdir(exist_ok=True)
        shutil.copy(package, release / "package.slim")
        packing.unpack(package, release / "model.onnx", force=True)
        asked.clear()
        return Model(release, runtime="cpu", cache=tmp_path / "cache"), set(asked)

    monkeypatch.setattr(onnxruntime.SessionOptions, "add_session_config_entry", spy)
    return load


def alike(change=0.0):
    """Neighbouring weights are alike, as in a real first layer, so most of their sums are large."""
    b, noise = Builder(), np.random.default_rng(1)

    def weight(name, *shape, axis=0):
        signs = b.rng.choice([-1, 1], [n if i == axis else 1 for i, n in enumerate(shape)])
        values = signs * b.rng.uniform(0.3, 1, shape) * shape[axis] / np.prod(shape)
        return b.constant(values * noise.normal(1, change, shape), name=name)

    h = b.Relu(b.Conv("x", weight("three inputs", 32, 3, 3, 3)))
    h = b.Relu(b.Conv(h, weight("plain", 64, 32, 3, 3)))
    h = b.Relu(b.Conv(h, weight("depthwise", 64, 1, 3, 3), group=64))
    h = b.Relu(b.Conv(h, weight("two each", 128, 1, 2, 2), group=64))
    h = b.Relu(b.Conv(h, weight("odd", 63, 128, 1, 1)))
    h = b.Relu(b.Conv(h, weight("grouped", 48, 21, 3, 3), group=3))
    h = b.Relu(b.Gemm(b.Flatten(h), weight("gemm", 255, 48 * 9), transB=1))
    b.MatMul(h, weight("matmul", 255, 256, axis=1), out="y")
    return b.model({"x": ["n", 3, 12, 12]}, {"y": ["n", 256]})


def integers_of(model, name):
    value = graphs.Graph(model).values[name]
    weights, reader = graphs.array_of(value), graphs.only_reader(value)
    weights = weights.T if name == "matmul" else weights
    if reader.op_type == "QuantizeLinear":
        return np.rint(
            weights / graphs.array_of(reader.inputs[1]).reshape(-1, *[1] * (weights.ndim - 1))
        )
    return weights


@pytest.mark.parametrize("form", ["cpu", "tensorrt"])
def test_what_pack_makes_cannot_overflow_nor_can_its_next_release(packed, without_vnni, form):
    options = {"task": "other", "max_drift": 0.2}
    first = packed(alike(), name="first", int8=form, **options)
    second = packed(alike(change=0.004), base=first.result.path, **options)
    assert second.result.patch_bytes < 0.5 * second.result.bytes
    for outcome in (first, second):
        assert set(outcome.result.int8_layers) == set(outcome.layers)
        pairs = {name: largest_pair(integers_of(outcome.rebuilt, name)) for name in outcome.layers}
        assert pairs.pop("depthwise") > 200  # which keeps all its bits
        assert all(120 < pair <= 128 for pair in pairs.values()), pairs
        loud = 100 * smooth_noise(8, 3, 12, 12)
        assert error_from_exact(outcome.rebuilt, loud, run(outcome.rebuilt, {"x": loud})[0]) < 0.02
        assert without_vnni(outcome.result.path)[1].isdisjoint(OPTIONS.values())


def test_nor_can_weights_on_trained_grids(packed, caplog):
    b, h, grids = Builder(), "x", []
    bases = np.stack([np.ones(9), np.linspace(-1, 1, 9)])
    for name, outputs, inputs in (("small", 16, 3), ("large", 256, 16)):
        integers = b.rng.integers(2, 8, (outputs, inputs, 2))
        weights = (integers @ bases).reshape(outputs, inputs, 3, 3) / (40 * inputs)
        h = b.Relu(b.Conv(h, b.constant(weights, name=name)))
        peaks = integers.max((1, 2)).tolist()
        grids.append(graphs.TrainedGrid(bases.tolist(), [1.0] * inputs, peaks))
    b.GlobalAveragePool(h, out="y")
    model = b.model({"x": ["n", 3, 12, 12]}, {"y": None})
    graphs.write_notes(model, graphs.Notes(grids=tuple(grids)))
    outcome = packed(model, int8="cpu", task="other", max_drift=0.2)
    assert "left their grids" not in caplog.text and len(outcome.result.int8_layers) == 2
    assert all(120 < largest_pair(integers_of(outcome.rebuilt, n)) <= 128 for n in outcome.layers)


@pytest.mark.parametrize("after", ["Identity", "Relu"])
def test_a_layer_left_in_floats_between_integers_is_not_quantised_by_the_runtime(tmp_path, after):
    b, h = Builder(), "x"
    for name in ("first", "floats", "last"):
        h = b.Conv(h, b.weight(16, 16, 1, 1, name=name), out="y" if name == "last" else None)
        h = getattr(b, after)(h) if name == "floats" else h
    model = b.model({"x": ["n", *SHAPE[1:]]}, {"y": None})
    shapes = graphs.activation_shapes(model, {"x": X})
    layers = [layer for layer in graphs.find_layers(model) if layer.name != "floats"]
    chosen = graphs.find_operations(model, layers, shapes, "cpu")
    model, _ = graphs.to_int8(model, "cpu", chosen, dict.fromkeys(shapes, graphs.Scale(0.02)))
    assert fused(model, tmp_path)["QLinearConv"] == 2 and graphs.guard_for(model).kind == "none"


@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((16, 4, 2, 2), 1),
        ((16, 3, 3, 3), 1),
        ((4, 3, 3, 1), 2),
        ((4, 1, 3, 3), 2),
        ((4, 1, 3, 3), 4),
    ],
)
@pytest.mark.skipif(not saturates_int8(), reason="needs an x86 processor without VNNI")
def test_the_pairs_are_those_that_this_processor_adds(shape, groups):
    """One sample for each two weights that are the only ones to meet a bright input."""
    b, size = Builder(), int(np.prod(shape[1:]))
    grid, ones = (b.constant(1), b.constant(0, "uint8")), b.constant(np.full(shape, 127), "int8")
    signed, coarse = (grid[0], b.constant(0, "int8")), (b.constant(255), grid[1])
    b.QLinearConv("x", *grid, ones, *signed, *coarse, group=groups, out="y")
    model = b.model({"x": (onnx.TensorProto.UINT8, None)}, {"y": (onnx.TensorProto.UINT8, None)})
    places = np.eye(size, dtype=np.uint8)[np.transpose(np.triu_indices(size, 1))].sum(1, np.uint8)
    places = places.reshape(-1, *shape[1:])
    sums = run(model, {"x": 255 * np.tile(places, (1, groups, 1, 1))})[0][:, 0].ravel()
    foretold = [graphs.pair_peaks(np.stack([p] * shape[0]), groups)[0] == 2 for p in places]
    assert list(sums < 254) == foretold


@pytest.mark.parametrize(("pair", "guard"), [((64, 64), "none"), ((-64, -65), "unsigned")])
def test_a_sum_of_128_is_the_largest_that_needs_no_guard(pair, guard):
    model = quantised("QLinearMatMul", largest=0)
    weights = next(tensor for tensor in model.graph.initializer if len(tensor.dims) == 2)
    values = numpy_helper.to_array(weights).copy()
    values[2:4, 0], values[1:3, 1], values[:2, 2] = pair, (127, 127), (0, 127)
    graphs.set_data(weights, values)
    assert graphs.guard_for(model).kind == guard


ARRIVALS = [  # the model, and its guard with and without --lossless
    (quantised("Conv"), "unsigned", "unsigned"),
    (quantised("Conv", largest=64), "none", "none"),
    (quantised("Conv", "signed", "floats", "by channel"), "unsigned", "unsigned"),
    (quantised("Conv", "signed", "floats", "shared zero"), "unfused", "unsigned"),
    (quantised("Conv", "no zero", "by channel"), "unfused", "unsigned"),
    (quantised("Conv", "replaceable"), "unfused", "unsigned"),
    (quantised("Conv", "floats", "left in floats"), "unfused", "none"),
    (quantised("MatMul", "transposed"), "unsigned", "unsigned"),
    (quantised("MatMul", "shared weights"), "unfused", "unfused"),
    (quantised("QLinearConv"), "unsigned", "unsigned"),
    (quantised("QLinearConv", "signed"), "none", "none"),
    (quantised("QLinearMatMul", opset=21), "refuse", "none"),
    (quantised("MatMulInteger"), "unsigned", "unsigned"),
    (quantised("MatMulInteger", "no zero"), "refuse", "unsigned"),
    (quantised("MatMulInteger", "shared zero"), "refuse", "unsigned"),
    (quantised("MatMulInteger", "in a branch"), "refuse", "none"),
]


@pytest.mark.parametrize(("model", "guard", "_"), ARRIVALS)
def test_a_lossless_package_keeps_its_bytes_and_is_guarded(
    packed, without_vnni, caplog, model, guard, _
):
    outcome = packed(model, lossless=True, task="other")
    assert outcome.rebuilt.SerializeToString() == model.SerializeToString()
    assert bool(outcome.result.int8_layers) == (guard != "none")  # all that a 0.2 device goes by
    assert ("will refuse it" in caplog.text) == (guard == "refuse")
    if guard == "refuse":
        with pytest.raises(ReleaseRejectedError, match="pack it without --lossless"):
            without_vnni(outcome.result.path)
    else:
        assert_exact(model, *without_vnni(outcome.result.path), guard)


@pytest.mark.parametrize(("model", "_", "guard"), ARRIVALS)
def test_by_default_every_device_runs_it_exactly(packed, without_vnni, model, _, guard):
    samples = {"x": smooth_noise(96, *SHAPE[1:]).clip(-1, 1)}
    outcome = packed(model, samples, task="other", max_drift=ROUNDING / 10)
    assert outcome.result.drift.value < ROUNDING
    assert_exact(model, *without_vnni(outcome.result.path), guard)


def assert_exact(model, loaded, options, guard):
    assert [kind for kind, key in OPTIONS.items() if key in options] == [guard][: guard != "none"]
    assert error_from_exact(model, X, loaded.run({"x": X})["y"]) < ROUNDING


@pytest.mark.parametrize(("model", "_", "__"), ARRIVALS)
def test_the_server_measures_with_exact_sums(model, _, __):
    unsigned = as_written(model, unsigned=True)
    assert graphs.guard_for(unsigned).kind == "none"
    for y in (run(unsigned, {"x": X})[0], graphs.Runner(model, ["y"])({"x": X})["y"]):
        assert error_from_exact(model, X, y) < ROUNDING


def test_both_weights_of_a_dynamically_quantised_lstm_are_guarded(tmp_path):
    b = Builder()
    weights = (b.constant(b.rng.uniform(-0.3, 0.3, (1, 64, 16)), name=name) for name in "wr")
    b.LSTM("x", *weights, hidden_size=16, out="y")
    floats, feed = b.model({"x": [3, 2, 16]}, {"y": [3, 1, 2, 16]}), {"x": X[:, 0].swapaxes(0, 1)}
    quantize_dynamic(floats, tmp_path / "q.onnx")
    guard = graphs.guard_for(model := onnx.load(tmp_path / "q.onnx"))
    assert (guard.kind, guard.weights) == ("unsigned", ("w_quantized", "r_quantized"))
    y = graphs.Runner(model, ["y"])(feed)["y"]
    np.testing.assert_allclose(y, run(floats, feed)[0], atol=0.01)


def test_a_package_of_version_0_2_can_overflow_so_it_is_still_guarded(without_vnni, tmp_path):
    loaded, options = without_vnni(GOLDEN / "int8-cpu.slim")
    model = onnx.load(tmp_path / "release" / "model.onnx")
    assert graphs.guard_for(model).kind == "unsigned" and OPTIONS["unsigned"] in options
    with Package(GOLDEN / "int8-cpu.slim") as package:
        x = 3 * smooth_noise(4, *package.description.self_test.probes[0].shape[1:])
    assert error_from_exact(model, x, loaded.run({"x": x})["y"]) < ROUNDING
