"""Each form that `pack` ships, built by a real TensorRT builder and judged by its plan."""

import io
from collections import defaultdict

import numpy as np
import onnx
import pytest

from slimcast_client.runtimes import ReleaseRejectedError
from slimcast_server import graphs, packing
from slimcast_server.fidelity import Spec, load_original
from slimcast_server.graphs import Graph, OnnxFile, array_of, emulate_half
from slimcast_server.packing import Goal, Precision
from slimcast_server.samples import find_samples
from tests.server.graphs import test_targets
from tests.server.packing.test_int8 import SAMPLES, UNSEEN, float_ending, residual
from tests.support.detectors import detector, with_nms
from tests.support.golden import GOLDEN
from tests.support.graphs import Builder, run, smooth_noise
from tests.support.nvidia.trials import built, needs_builder

pytestmark = needs_builder
BATCHES = {"x": ((1, 3, 16, 16), (4, 3, 16, 16))}
WIDTH, TOKENS = 128, 64
INT8, BOTH = Precision(int8="tensorrt"), Precision(True, "tensorrt")
HALF_SCALES = Precision(True, "tensorrt", half_scales=True)


def detr(gelu="Erf", softplus=False):
    """Patches, attention, an MLP, a choice of queries, sampling at their places, and two heads."""
    b = Builder()

    def ints(*values):
        return b.constant(values, "int64")

    def dense(x, name, inputs=WIDTH, outputs=WIDTH):
        weights = b.weight(inputs, outputs, name=name, gain=np.sqrt(outputs / inputs))
        return b.Add(b.MatMul(x, weights), b.constant(b.rng.normal(0, 0.1, outputs)))

    def norm(x):
        return b.LayerNormalization(x, b.constant(np.ones(WIDTH)), b.constant(np.zeros(WIDTH)))

    def heads(name, *perm):
        return b.Transpose(b.Reshape(dense(normed, name), ints(1, TOKENS, 2, -1)), perm=perm)

    maps = b.Conv("x", b.weight(WIDTH, 3, 2, 2, name="patches"), strides=[2, 2])
    rows = b.Transpose(b.Reshape(maps, ints(1, WIDTH, TOKENS)), perm=[0, 2, 1])
    normed = norm(rows)
    scores = b.MatMul(heads("q", 0, 2, 1, 3), heads("k", 0, 2, 3, 1))
    mixed = b.MatMul(b.Softmax(b.Mul(scores, b.constant(0.2))), heads("v", 0, 2, 1, 3))
    joined = b.Reshape(b.Transpose(mixed, perm=[0, 2, 1, 3]), ints(1, TOKENS, WIDTH))
    rows = b.Add(rows, dense(joined, "out"))

    h = dense(norm(rows), "up", outputs=8 * WIDTH)
    cubic = b.Add(h, b.Mul(b.Pow(h, b.constant(3)), b.constant(0.0447))) if gelu == "Tanh" else h
    gate = getattr(b, gelu)(b.Mul(cubic, b.constant(0.75)))
    h = b.Mul(b.Mul(h, b.constant(0.5)), b.Add(gate, b.constant(1)))
    rows = b.Add(rows, dense(b.Softplus(h) if softplus else h, "down", 8 * WIDTH))

    # By the image alone, so that rounding does not change the choice.
    pooled = b.AveragePool(b.Gather("x", ints(0), axis=1), kernel_shape=[2, 2], strides=[2, 2])
    b.TopK(b.Reshape(pooled, ints(TOKENS)), ints(8), out=["best", "places"])
    queries = b.Gather(norm(rows), "places", axis=1)
    grid = b.Unsqueeze(b.Tanh(dense(queries, "grid", outputs=2)), ints(2))
    sampled = b.Transpose(b.Squeeze(b.GridSample(maps, grid), ints(3)), perm=[0, 2, 1])
    b.Add(b.Mul(sampled, b.constant(0.1)), queries, out="y")
    return b.model({"x": [1, 3, 16, 16]}, {"y": [1, 8, WIDTH]})


def layer_types(model, trial):
    """The type that each layer's kernel reads its activations in, by the name of its weight."""
    kernels = [each for each in trial.kernels if each.kind != "kgen"]  # which only convert and move
    types = {}
    for node in Graph(model).main:
        if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
            weight = node.inputs[1]
            while weight.producer() and weight.producer().op_type.endswith("uantizeLinear"):
                weight = weight.producer().inputs[0]
            if weight.is_initializer():
                name = node.name or node.outputs[0].name
                found = {kind for each in kernels if name in each.nodes for kind in each.reads}
                types[weight.name] = "Int8" if "Int8" in found else "/".join(sorted(found))
    return types


def integer_layers(types):
    return {name for name, kind in types.items() if kind == "Int8"}


def shipper(model, folder):
    """Return what gives the model's graph and INT8 layers in any precision, with no codec."""
    np.save(folder / "x.npy", SAMPLES["x"][:64])
    goal, samples = Goal(max_drift=0.08), find_samples(folder / "x.npy")
    original = load_original(OnnxFile(model, 1), Spec(task="other"), samples, io.BytesIO())
    calibrated = packing.calibrate(original, goal, INT8)

    def ship(precision):
        shipped = calibrated.in_precision(precision, goal)
        return shipped.assemble({}).model, set(shipped.int8_layers)

    return ship


@pytest.fixture(scope="module")
def cnn(tmp_path_factory):
    return shipper(residual(ending=float_ending), tmp_path_factory.mktemp("cnn"))


@pytest.mark.parametrize(
    ("precision", "rest"),
    [
        (Precision(), "Float"),
        (Precision(fp16=True), "Half"),
        (INT8, "Float"),
        (BOTH, "Half"),
        (HALF_SCALES, "Half"),
    ],
    ids=["fp32", "fp16", "int8", "both", "half scales"],
)
def test_each_layer_of_a_dynamic_batch_gets_a_kernel_of_its_stated_type(cnn, precision, rest):
    model, integers = cnn(precision)
    types = layer_types(model, built(model, **BATCHES))
    assert bool(precision.int8) == ({"wide", "narrow"} <= integers)
    assert types == {name: "Int8" if name in integers else rest for name in types}
    scales = {t.data_type for t in model.graph.initializer if t.name.endswith(".steps")}
    assert scales <= {onnx.TensorProto.FLOAT16 if precision.half_scales else onnx.TensorProto.FLOAT}


def test_the_plan_shows_a_layer_that_is_int8_in_name_only(cnn):
    model, integers = cnn(INT8)
    graph = Graph(model)
    (layer,) = graph.values["wide"].consumers()[0].successors()[0].successors()
    layer.replace_input_with(0, graph.before(layer, "Tanh", layer.inputs[0], named="between"))
    types = layer_types(model := graph.result(), built(model, **BATCHES))
    assert integers - integer_layers(types) == {"wide"}


def test_the_cpus_form_is_refused_as_the_ranking_of_runtimes_assumes(cnn):
    with pytest.raises(ReleaseRejectedError, match=r"QuantizeLinear node.*zero point"):
        built(cnn(Precision(int8="cpu"))[0], **BATCHES)


def test_half_scales_are_normal_numbers_and_no_cast_parts_a_dq_from_its_layer(tmp_path):
    def faint(b, h):
        """One output's weights are too small for an FP16 step, and one result is too large."""
        weights = b.rng.normal(0, 0.05, (48, 48, 3, 3))
        weights[0] *= 1e-7
        h = b.Tanh(b.Conv(h, b.constant(weights, name="faint")))
        loud = b.Conv(h, b.weight(48, 48, 3, 3, name="loud", gain=1e5))
        return b.Mul(b.Abs(loud), b.constant(1e-5))

    model, integers = shipper(original := residual(ending=faint), tmp_path)(HALF_SCALES)
    onnx.checker.check_model(model, full_check=True)
    graph = Graph(model)
    steps = {name: array_of(graph.values[f"{name}.steps"]) for name in ("faint", "loud")}
    assert steps["faint"].dtype == np.float16 and steps["faint"].min() == np.finfo("f2").tiny
    assert steps["loud"].dtype == np.float32
    casts = [node for node in graph.main if node.op_type == "Cast"]
    assert "DequantizeLinear" not in {n.op_type for cast in casts for n in cast.predecessors()}
    assert integer_layers(layer_types(model, built(model, **BATCHES))) == integers
    (expected,) = run(original, {"x": UNSEEN})
    for form in (model, emulate_half(model)):
        assert np.std(run(form, {"x": UNSEEN})[0] - expected) < 0.08 * expected.std()


@pytest.mark.parametrize(("target", "precision"), [("jetpack5", BOTH), ("jetpack7", HALF_SCALES)])
def test_a_detr(tmp_path, target, precision):
    model, integers = shipper(graphs.lower(detr(), target).model, tmp_path)(precision)
    assert integer_layers(layer_types(model, built(model))) == integers == {"up", "down"}


def test_a_detector_that_ends_in_nms():
    model = graphs.to_half(with_nms(detector()), [{"x": smooth_noise(1, 3, 64, 64)}])
    trial = built(model)
    assert trial.untried == ("NonMaxSuppression",)
    assert set(layer_types(model, trial).values()) == {"Half"}


def test_every_rewrite_for_an_older_tensorrt():
    """They stand side by side in one graph, since each build takes a process."""
    cases = test_targets.REWRITTEN.values()
    lowered = (graphs.lower(test_targets.graph(*case), "jetpack5").model for case in cases)
    model, *others = (onnx.compose.add_prefix(each, f"{n}/") for n, each in enumerate(lowered))
    for each in others:
        model.graph.MergeFrom(each.graph)
    shapes = {port.name: ((1, 4, 5, 6), (2, 4, 5, 6)) for port in model.graph.input}
    nodes = {node for kernel in built(model, **shapes).kernels for node in kernel.nodes}
    assert len({node.split("/")[0] for node in nodes}) >= len(cases) - 1  # one only copies


def test_a_pruned_model_with_odd_widths_and_padded_sums():
    model = onnx.load(GOLDEN / "pruned-run" / "model.onnx")
    (port,) = graphs.input_ports(model)
    trial = built(model, **{port.name: ((1, *port.shape[1:]),) * 2})
    assert set(layer_types(model, trial).values()) == {"Float"}


def partition_of(model, form, fp16=False):
    model = graphs.fold(model)
    shapes = graphs.activation_shapes(model, {"x": UNSEEN[:1]})
    operations = graphs.find_operations(model, graphs.find_layers(model), shapes, form)
    return graphs.Partition(model, form, operations, shapes, fp16)


def fastest_layers(model, form, ruined=None):
    losses = defaultdict(float, {ruined: 1e3})
    return {each.layer.name for each in partition_of(model, form).cheapest(losses, 1) if each.layer}


@pytest.mark.parametrize("gelu", ["Erf", "Tanh"])
def test_int8_never_ends_at_a_gelu_in_tensorrt(gelu):
    assert "up" in fastest_layers(detr(gelu), "tensorrt")
    for model, ruined in ((detr(gelu), "down"), (detr(gelu, softplus=True), None)):
        assert "up" in fastest_layers(model, "cpu", ruined)
        assert "up" not in fastest_layers(model, "tensorrt", ruined)
    assert "down" in fastest_layers(detr(gelu), "tensorrt", ruined="up")


def test_attentions_projections_stay_in_floats_in_tensorrt():
    assert fastest_layers(detr(), "cpu") >= {"q", "k", "v", "out", "up", "down"}
    assert fastest_layers(detr(), "tensorrt") == {"up", "down"}


def test_int8_must_beat_fp16_where_that_is_the_alternative(tmp_path, caplog):
    b = Builder()
    h = b.Relu(b.Conv("x", b.weight(64, 3, 3, 3), pads=[1] * 4))
    b.Conv(h, b.weight(16, 64, 1, 1), out="y")
    ship = shipper(b.model({"x": ["n", 3, 16, 16]}, {"y": None}), tmp_path)
    assert ship(INT8)[1] and "add --fp16" in caplog.text
    assert not ship(BOTH)[1] and "would not make this model faster" in caplog.text
