"""Every analysis must agree on what an operator does, and on what leads to what."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from slimcast_server import graphs
from slimcast_server.errors import ModelError
from slimcast_server.graphs import traits
from slimcast_server.graphs.walking import walk
from tests.support.graphs import Builder, run, smooth_noise

X = smooth_noise(1, 16)


def integers(b, *numbers):
    return b.constant(numbers, "int64")


# Each keeps the values of a (1, 16) tensor.
REARRANGEMENTS = {
    "Dropout": lambda b, x: b.Dropout(x),
    "Flatten": lambda b, x: b.Flatten(x),
    "Identity": lambda b, x: b.Identity(x),
    "Reshape": lambda b, x: b.Reshape(x, integers(b, -1, 16)),
    "Squeeze": lambda b, x: b.Squeeze(x),
    "Transpose": lambda b, x: b.Transpose(x),
    "Unsqueeze": lambda b, x: b.Unsqueeze(x, integers(b, 0)),
}


def model_of(b, output=None):
    b.nodes[-1].output[0] = "y"
    return b.model({"x": [1, 16]}, {"y": output})


def in_a_branch(b, op, *inputs):
    inner = helper.make_tensor_value_info("inner", TensorProto.FLOAT, None)
    branch = helper.make_graph([helper.make_node(op, inputs, ["inner"])], "branch", [], [inner])
    return b.If(b.constant(True, "bool"), then_branch=branch, else_branch=branch)


def test_a_walk_gives_each_once_and_the_nearest_first():
    steps = {"a": "bc", "b": "da", "c": "d", "d": "d"}
    assert "".join(walk("aa", steps.get)) == "abcd"


@pytest.mark.parametrize("op", sorted(traits.REARRANGING))
def test_a_softmax_is_measured_as_one_after_any_rearrangement(op):
    b = Builder()
    REARRANGEMENTS[op](b, b.Softmax(b.MatMul("x", b.weight(16, 16)), out="scores"))
    assert graphs.output_parts(model_of(b)) == [graphs.Part("scores", "softmax", -1)]


@pytest.mark.parametrize("op", sorted(traits.RESHAPING))
def test_logits_are_a_classifiers_in_any_shape(op):
    b = Builder()
    REARRANGEMENTS[op](b, b.MatMul("x", b.weight(16, 16)))
    assert graphs.ends_as_classifier(model_of(b))


def test_a_flattened_weight_is_stored_in_fp16():
    b = Builder()
    b.MatMul("x", b.Flatten(b.weight(16, 4, 4)))
    (weight,) = graphs.to_half(model_of(b), [{"x": X}]).graph.initializer
    assert weight.data_type == TensorProto.FLOAT16


def test_a_tiled_weight_is_a_layer():
    b = Builder()
    b.MatMul("x", b.Tile(b.weight(16, 16, name="w"), integers(b, 1, 2)))
    assert [layer.name for layer in graphs.find_layers(model_of(b))] == ["w"]


@pytest.mark.parametrize("op", ["Shape", "Size"])
def test_asking_for_a_weights_size_does_not_hide_it_from_calibration(op):
    b = Builder()
    size = b.Cast(getattr(b, op)(b.weight(16, 16, name="w")), to=TensorProto.FLOAT)
    b.Div(b.MatMul("x", "w"), b.ReduceMax(size))
    (layer,) = graphs.find_layers(model_of(b))
    assert layer.role.kind == "dense"


def test_a_table_of_indices_stays_exact_when_rows_are_gathered_from_it():
    b = Builder()
    rows = b.Gather(b.constant(np.eye(16), name="places"), integers(b, 3))
    b.GatherElements(b.MatMul("x", b.weight(16, 16, name="w")), b.Cast(rows, to=7), axis=1)
    assert graphs.integer_sources(model_of(b)) & {"places", "w"} == {"places"}


@pytest.mark.parametrize(
    "layer",
    [
        lambda b: b.Einsum("x", b.weight(16, 16), equation="bi,io->bo", out="scores"),
        lambda b: b.GRU(
            b.Unsqueeze("x", integers(b, 0)),
            *(b.weight(1, 48, 16) for _ in "wr"),
            hidden_size=16,
            out="scores",
        ),
    ],
)
def test_a_choice_after_any_layer_is_measured_by_its_scores(layer):
    b = Builder()
    b.Cast(b.ArgMax(layer(b), axis=-1), to=TensorProto.FLOAT)
    assert graphs.observed_tensors(model_of(b)) == ["scores"]


def test_what_a_branch_reads_leads_to_its_result():
    b = Builder()
    b.MatMul(in_a_branch(b, "Relu", b.MatMul("x", b.weight(16, 16))), b.weight(16, 16, name="w"))
    assert [layer.weight_name for layer in graphs.last_layers(model_of(b))] == ["w"]


def test_a_scaling_in_a_branch_is_not_folded_into_the_layer_before_it():
    b = Builder()
    in_a_branch(b, "Mul", b.Gemm("x", b.weight(16, 16)), b.constant(2))
    branch = b.nodes[-1].attribute[0].g
    branch.node[0].CopyFrom(helper.make_node("Neg", ["x"], ["inner"]))  # the else branch
    model = model_of(b)
    np.testing.assert_allclose(run(graphs.fold(model), {"x": X}), run(model, {"x": X}), atol=1e-6)


@pytest.mark.parametrize("places", [[1, 14], [[0, 1], [0, 14]]])
def test_a_sparse_constant(packed, places):
    b, parts = Builder(), (np.float32([3, 4]), np.int64(places))
    sparse = helper.make_sparse_tensor(*map(numpy_helper.from_array, parts), [1, 16])
    b.Add(b.MatMul("x", b.weight(16, 16)), b.Constant(sparse_value=sparse))
    model = model_of(b)
    assert run(graphs.fold(model), {"x": 0 * X})[0].tolist() == [[0, 3, *[0] * 12, 4, 0]]
    assert packed(model, lossless=True).rebuilt == model


def test_a_graph_that_makes_a_tensor_twice_is_refused_by_name():
    b = Builder()
    b.Relu("x", out="y"), b.Neg("x")
    with pytest.raises(ModelError, match="'y' is redeclared"):
        graphs.Graph(model_of(b))


def test_every_trait_names_real_operators():
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

    known = {schema.name for schema in (*onnx.defs.get_all_schemas(), *get_all_operator_schema())}
    tables = (table for name, table in vars(traits).items() if name.isupper())
    assert set().union(*tables) <= known
