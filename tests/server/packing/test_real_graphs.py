"""ONNX as people really have it."""

import numpy as np
import onnx
import onnxruntime
import pytest
import zstandard
from onnx import TensorProto, helper, numpy_helper

from slimcast_server import packing
from slimcast_server.graphs import Notes, write_notes
from slimcast_server.graphs.folding import fold
from slimcast_server.graphs.serialising import serialised
from tests.support.graphs import Builder, classifier, run, smooth_noise

IMAGES = {"x": ["n", 8, 12, 12]}
X = smooth_noise(20, 8, 12, 12, seed=1)


def batch_norm(b, x, channels, gamma=None):
    gamma = b.rng.uniform(0.1, 3, channels) if gamma is None else gamma
    moments = (gamma, b.rng.normal(size=channels), b.rng.normal(size=channels), np.ones(channels))
    return b.BatchNormalization(x, *map(b.constant, moments))


def tensor(model, name):
    return next(numpy_helper.to_array(t) for t in model.graph.initializer if t.name == name)


def in_constant_nodes(model):
    nodes = [helper.make_node("Constant", [], [t.name], value=t) for t in model.graph.initializer]
    nodes += model.graph.node
    graph = helper.make_graph(nodes, "graph", model.graph.input, model.graph.output)
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=8)


def test_batch_norm_and_other_scalings_fold_away():
    b = Builder()
    h = b.Conv("x", b.weight(8, 8, 3, 3))
    h = b.Add(h, b.Reshape(b.weight(8), b.constant([1, -1, 1, 1], "int64")))
    h = b.Mul(b.constant(0.5), batch_norm(b, h, 8))
    h = batch_norm(b, b.ConvTranspose(h, b.weight(8, 3, 2, 2), group=2), 6)
    h = b.Add(h, b.weight(11))  # along the width, so not a bias
    h = b.Flatten(b.GlobalAveragePool(h))
    b.Identity(batch_norm(b, b.Gemm(h, b.Transpose(b.weight(5, 6))), 5), out="y")
    model = in_constant_nodes(b.model(IMAGES, {"y": ["n", 5]}))
    folded = fold(model)
    onnx.checker.check_model(folded, full_check=True)
    left = "Conv ConvTranspose Add GlobalAveragePool Flatten Gemm Identity"
    assert " ".join(node.op_type for node in folded.graph.node) == left
    np.testing.assert_allclose(run(folded, {"x": X})[0], run(model, {"x": X})[0], atol=1e-4)


def test_a_tensor_that_is_also_read_before_its_batch_norm(packed):
    b = Builder()
    b.Relu(batch_norm(b, b.Conv("x", b.weight(16, 8, 3, 3), out="early"), 16), out="late")
    outcome = packed(b.model(IMAGES, {"early": None, "late": None}))
    assert max(outcome.error(0, x=X), outcome.error(1, x=X)) < 0.025


def test_near_zero_filters_with_an_ordinary_bias(packed):
    b = Builder()
    gamma = np.array([1e-38, 1e-25, 1e-12, 0] * 3 + [1] * 12)
    h = b.Relu(batch_norm(b, b.Conv("x", b.weight(24, 8, 3, 3, name="w")), 24, gamma))
    b.Conv(h, b.weight(16, 24, 3, 3), out="y")
    outcome = packed(b.model(IMAGES, {"y": None}))
    assert outcome.error(x=X) < 0.025
    assert not tensor(outcome.rebuilt, "w")[:12].any()


def test_shared_weights_and_biases_and_clashing_names(packed):
    b = Builder()
    shared, bias = b.weight(8, 8, 3, 3, name="shared"), b.weight(8, name="own.bias")
    h = b.Relu(batch_norm(b, b.Conv("x", shared, bias), 8))
    h = b.Relu(batch_norm(b, b.Conv(h, shared, b.Identity(bias)), 8))
    b.Identity(batch_norm(b, b.Conv(h, b.weight(8, 8, 3, 3, name="own"), bias), 8), out="y")
    outcome = packed(b.model(IMAGES, {"y": ["n", 8, 6, 6]}))
    onnx.checker.check_model(outcome.rebuilt, full_check=True)
    assert outcome.compressed("shared") and outcome.compressed("own")
    assert outcome.error(x=X) < 0.025


def test_a_weight_that_arrives_through_identity_or_a_cast(packed):
    b = Builder()
    h = b.Conv("x", b.Identity(b.Identity(b.weight(16, 8, 3, 3, name="passed"))))
    b.Conv(h, b.Cast(b.weight(16, 16, 3, 3, name="cast", dtype="float16"), to=1), out="y")
    outcome = packed(b.model(IMAGES, {"y": None}))
    assert outcome.compressed("passed") and outcome.compressed("cast")
    assert outcome.error(x=X) < 0.025


def test_weights_in_constant_nodes(packed):
    outcome = packed(in_constant_nodes(classifier()))
    assert outcome.compressed("body")
    assert outcome.kl(x=smooth_noise(200, 3, 12, 12, seed=1)) < 0.03


def test_what_is_not_understood_or_not_exercised_stays_exact(packed):
    b = Builder()

    def branch(weights):
        node = helper.make_node("Conv", ["h", weights], [f"{weights}_out"])
        result = helper.make_tensor_value_info(node.output[0], TensorProto.FLOAT, None)
        return helper.make_graph([node], weights, [], [result])

    h = b.Conv(
        b.Mul("x", b.weight(8, 12, 12, name="mask")), b.weight(8, 8, 3, 3, name="w"), out="h"
    )
    always = b.Greater(b.ReduceMax(h, keepdims=0), b.constant(-1e9))
    then, otherwise = (branch(b.weight(8, 8, 3, 3, name=name)) for name in ("taken", "untaken"))
    chosen = b.If(always, then_branch=then, else_branch=otherwise)
    muted = b.Mul(b.Relu(b.Conv(h, b.weight(8, 8, 3, 3, name="muted"))), b.constant(0))
    b.Add(chosen, muted, out="y")
    outcome = packed(b.model(IMAGES, {"y": None}))
    assert outcome.compressed("w") and outcome.compressed("taken") and outcome.error(x=X) < 0.025
    for name in ("mask", "untaken", "muted"):
        assert tensor(outcome.rebuilt, name).tobytes() == tensor(outcome.original, name).tobytes()


def test_an_fp16_graph(packed):
    b = Builder()
    h = b.Relu(b.Conv("x", b.weight(16, 8, 3, 3, dtype="float16", name="w")))
    b.Conv(h, b.weight(16, 16, 3, 3, dtype="float16"), out="y")
    model = b.model({"x": (TensorProto.FLOAT16, IMAGES["x"])}, {"y": (TensorProto.FLOAT16, None)})
    outcome = packed(model)
    assert outcome.layers["w"].dtype == "float16" and outcome.result.ratio > 1.3
    assert outcome.error(x=X.astype(np.float16)) < 0.025


def test_an_already_quantised_graph(packed):
    b = Builder()
    integers = b.constant(b.rng.integers(-127, 127, (16, 8, 3, 3)), "int8", "q")
    h = b.Conv("x", b.DequantizeLinear(integers, b.constant(0.002)))
    h = b.DequantizeLinear(b.QuantizeLinear(h, b.constant(0.02)), b.constant(0.02))
    b.Conv(h, b.weight(16, 16, 3, 3, name="w"), out="y")
    outcome = packed(b.model(IMAGES, {"y": None}))
    assert outcome.compressed("w") and outcome.error(x=X) < 0.025
    np.testing.assert_array_equal(tensor(outcome.rebuilt, "q"), tensor(outcome.original, "q"))


@pytest.mark.parametrize("batch", [1, 4, "batch", "?", -1, None])
def test_names_axes_metadata_and_versions_survive(packed, batch):
    model = classifier(batch=batch)
    model.ir_version, model.opset_import[0].version, model.doc_string = 7, 13, "notes"
    helper.set_model_props(model, {"author": "ünïcode"})
    rebuilt = packed(model).rebuilt
    assert (rebuilt.graph.input, rebuilt.graph.output) == (model.graph.input, model.graph.output)
    for field in ("ir_version", "opset_import", "metadata_props", "doc_string"):
        assert getattr(rebuilt, field) == getattr(model, field)


def test_an_old_graph_that_lists_its_weights_as_inputs(packed):
    model = classifier()
    model.ir_version, model.opset_import[0].version = 3, 11
    for t in model.graph.initializer:
        model.graph.input.append(helper.make_tensor_value_info(t.name, t.data_type, t.dims))
    outcome = packed(model)
    onnx.checker.check_model(outcome.rebuilt)
    assert outcome.compressed("body")
    assert [port.name for port in packing.inspect(outcome.result.path).inputs] == ["x"]


@pytest.mark.parametrize(
    ("side", "layers", "weights"),
    [
        (200, 2, lambda rng, shape: np.round(rng.normal(size=shape) * 10) * 0.004137),
        (200, 2, lambda rng, shape: np.round(rng.normal(size=shape) * 9) * rng.random((200, 1))),
        (64, 6, lambda _, shape: np.random.default_rng(0).normal(size=shape) / 8),
    ],
    ids=["8 bits", "8 bits, a scale for each row", "repeated"],
)
def test_lossless_is_no_larger_than_plain_zstd(packed, side, layers, weights):
    b, x = Builder(), "x"
    for _ in range(layers):
        x = b.MatMul(x, b.constant(weights(b.rng, (side, side))))
    b.Identity(x, out="y")
    data = (model := b.model({"x": [1, side]}, {"y": [1, side]})).SerializeToString()
    outcome = packed(model, lossless=True)
    assert outcome.rebuilt.SerializeToString() == data
    assert outcome.result.bytes < len(zstandard.compress(data)) + 1000


def test_lossless_gives_back_every_byte(packed):
    model = classifier()
    head = next(t for t in model.graph.initializer if t.name == "head")
    head.float_data.extend(numpy_helper.to_array(head).ravel())
    head.ClearField("raw_data")
    odd = np.array([np.nan, -0.0, np.inf, 1e-45] * 100, np.float32)
    model.graph.initializer.append(numpy_helper.from_array(odd, "unused"))
    outcome = packed(model, lossless=True)
    assert outcome.rebuilt.SerializeToString() == model.SerializeToString()
    assert outcome.result.drift is None and outcome.result.ratio > 1.1
    assert outcome.layers["head"].exact


@pytest.mark.parametrize("later", [b"", b"\xf8\x3f\x07"])  # a field that no ONNX has yet
@pytest.mark.parametrize("inside", [False, True])
def test_a_model_in_pieces_has_protobufs_own_bytes(later, inside):
    model = classifier()
    (model.graph if inside else model).MergeFromString(later)
    assert b"".join(data for data, _ in serialised(model)) == model.SerializeToString()


def test_only_calibration_asks_for_a_gpu_and_does_without_one_that_fails(packed, monkeypatch):
    asked, real = [], onnxruntime.InferenceSession

    def session(path, options, providers):
        if providers != ["CPUExecutionProvider"]:
            asked.append({value.name for value in onnx.load(path).graph.output})
            raise RuntimeError("out of memory")
        return real(path, options, providers)

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    assert packed(classifier()).compressed("body")
    assert asked and all(outputs > {"y"} for outputs in asked)


def test_lossless_takes_an_operator_that_only_the_device_has(packed, caplog):
    b = Builder()
    b.Plugin("x", b.weight(40, 40), out="y", domain="vendor")
    model = b.model({"x": [1, 40]}, {"y": [1, 40]})
    model.opset_import.append(helper.make_opsetid("vendor", 1))
    assert packed(model, lossless=True).rebuilt == model
    assert "check only that it runs" in caplog.text


def test_external_data(tmp_path):
    source, package = tmp_path / "model.onnx", tmp_path / "model.slim"
    onnx.save(classifier(), source, save_as_external_data=True, location="weights.bin")
    result = packing.pack(source, package, lossless=True)
    assert (
        result.original_bytes == source.stat().st_size + (tmp_path / "weights.bin").stat().st_size
    )
    (tmp_path / "weights.bin").unlink()
    assert onnx.load(packing.unpack(package, tmp_path / "back.onnx").path) == classifier()
    with pytest.raises(packing.ModelError, match=r"weights\.bin"):
        packing.pack(source, package, lossless=True)


def test_external_data_cannot_name_a_file_outside_the_folder(tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "private").write_bytes(bytes(4 * 320))
    model = classifier()
    head = model.graph.initializer[2]
    onnx.external_data_helper.set_external_data(head, "../private")
    head.ClearField("raw_data")
    (tmp_path / "models/m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(packing.ModelError, match="external data"):
        packing.pack(tmp_path / "models/m.onnx", tmp_path / "m.slim", lossless=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_both_of_torchs_exporters(packed, tmp_path, dynamo):
    import torch
    from torch import nn

    torch.manual_seed(0)
    network = nn.Sequential(
        *(nn.Conv2d(8, 32, 3, bias=False), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Conv2d(32, 32, 3, bias=False), nn.BatchNorm2d(32), nn.AdaptiveAvgPool2d(1)),
        *(nn.Flatten(), nn.Linear(32, 40)),
    ).eval()
    dynamic = {"dynamic_shapes": [{0: "n"}]} if dynamo else {"dynamic_axes": {"x": {0: "n"}}}
    path = tmp_path / "exported.onnx"
    torch.onnx.export(
        network, (torch.tensor(X),), path, input_names=["x"], dynamo=dynamo, **dynamic
    )
    outcome = packed(onnx.load(path))
    assert outcome.result.task == "other"  # untrained, nothing shows that these are class scores
    assert len(outcome.layers) == 3 and all(map(outcome.compressed, outcome.layers))
    assert outcome.error(x=X[:7]) < 0.025


def test_a_model_with_a_map_for_an_output_packs_losslessly(packed):
    b = Builder()
    b.Softmax(b.MatMul("x", b.weight(16, 4)), out="y")
    model = b.model({"x": ["n", 16]}, {"y": ["n", 4]})
    zipped = helper.make_node(
        "ZipMap", ["y"], ["z"], domain="ai.onnx.ml", classlabels_int64s=range(4)
    )
    scores = helper.make_map_type_proto(
        TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    )
    model.graph.node.append(zipped)
    model.graph.output.append(helper.make_value_info("z", helper.make_sequence_type_proto(scores)))
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    assert packed(model, lossless=True).rebuilt.graph.output == model.graph.output


def test_a_weight_that_lends_its_type_stays_in_floats_under_int8(packed):
    b = Builder()
    weight = b.weight(64, 512, name="lender")
    b.MatMul(b.Relu(b.MatMul(b.CastLike("x", weight), weight)), b.weight(512, 128), out="y")
    model, samples = b.model({"x": ["n", 64]}, {"y": ["n", 128]}), b.rng.normal(size=(64, 64))
    outcome = packed(model, {"x": samples}, int8="cpu", max_drift=0.2)
    assert "lender" not in outcome.result.int8_layers


def test_a_size_holds_int8_to_the_models_own_budget(packed):
    strict = classifier(width=96)
    write_notes(strict, Notes(max_drift=1e-9))
    assert packed(classifier(width=96), int8="cpu", ratio=3).result.int8_layers
    assert not packed(strict, name="strict", int8="cpu", ratio=3).result.int8_layers
