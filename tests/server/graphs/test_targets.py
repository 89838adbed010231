"""Lowering a graph for a target: the same values, in what that target's runtime reads."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from slimcast_server.errors import ModelError
from slimcast_server.graphs import check_lowered, first_misread, lower, opset_of, to_half
from tests.support.graphs import run

X = np.random.default_rng(0).normal(size=(2, 4, 5, 6)).astype(np.float32)
WEIGHTS = {
    "gain": np.linspace(1, 2, 6, dtype=np.float32),
    "channels": np.linspace(1, 2, 4, dtype=np.float32),
    "integers": np.arange(-8, 8, dtype=np.int8).reshape(4, 4, 1, 1),
    "square": X[0, :2, :3].reshape(6, 6),
    "bias": np.arange(4, dtype=np.int32),
    "zeros": np.zeros(4, np.int8),
}
AXES = "axes = Constant<value = int64[2] {2, 3}>()"
QUANTISED = """step = Constant<value = float {0.05}>()
    zero = Constant<value = int8 {%d}>()
    q = QuantizeLinear(x, step, zero)
    d = DequantizeLinear(q, step, zero)
    w = DequantizeLinear<axis = 0>(integers, channels, zeros)
    b = DequantizeLinear<axis = 0>(bias, channels)
    y = Conv(d, w, b)"""


def graph(opset, nodes, shape="n, 4, 5, 6"):
    text = f'<ir_version: 10, opset_import: ["": {opset}]> g (float[{shape}] x) => (y) {{{nodes}}}'
    model = onnx.parser.parse_model(text)
    used = (name for name in WEIGHTS if name in nodes)
    model.graph.initializer.extend(numpy_helper.from_array(WEIGHTS[name], name) for name in used)
    model = onnx.shape_inference.infer_shapes(model)
    if not (output := model.graph.output[0].type.tensor_type).HasField("shape"):
        output.shape.dim.extend([onnx.TensorShapeProto.Dimension()] * 4)
    return model


def nodes_of(model, kind):
    return [node for node in model.graph.node if node.op_type == kind]


def attribute(model, kind, name):
    return onnx.helper.get_node_attr_value(nodes_of(model, kind)[0], name)


REWRITTEN = {
    "axes": (18, f"{AXES} m = ReduceMean(x, axes) p = ReduceMax(x, axes) y = Add(m, p)"),
    "computed axes": (18, f"{AXES} turned = Neg(axes) y = ReduceL2(x, turned)"),
    "no axes": (18, "y = ReduceMin<noop_with_empty_axes = 1>(x)"),
    "uneven parts": (18, "a, b, y = Split<axis = 2, num_outputs = 3>(x)"),
    "unknown parts": (18, "a, y = Split<axis = 2, num_outputs = 2>(x)", "n, 4, h, 6"),
    "layer norm": (17, "y = LayerNormalization(x, gain, gain)"),
    "layer norm of planes": (18, "y = LayerNormalization<axis = 2>(x, gain)"),
    "rms norm": (23, "y = RMSNormalization(x, gain)"),
    "group norm": (21, "y = GroupNormalization<num_groups = 2>(x, channels, channels)"),
    "activations": (20, 'a = Gelu(x) b = Gelu<approximate = "tanh">(a) y = Mish(b)'),
    "attention": (23, "y = Attention(x, x, x)"),
    "infinity": (17, "a = Relu(x) b = Log(a) c = IsInf(b) y = Where(c, x, b)"),
    "grid": (
        20,
        'g, a, b = Split<axis = 3, num_outputs = 3>(x) y = GridSample<mode = "linear">(x, g)',
    ),
    "branch": (
        18,
        f"""{AXES} yes = Constant<value = bool {{1}}>()
        y = If<then_branch = a () => (t) {{t = ReduceMean(x, axes)}},
               else_branch = b () => (e) {{e = ReduceMax(x, axes)}}>(yes)""",
    ),
    "quantised": (19, QUANTISED % 0),
}


@pytest.mark.parametrize("case", REWRITTEN)
def test_a_rewrite_is_valid_in_opset_17_and_gives_the_same_values(case):
    model = graph(*REWRITTEN[case])
    lowered = lower(model, "jetpack5")
    onnx.checker.check_model(lowered.model, full_check=True)
    assert (opset_of(lowered.model), lowered.model.ir_version) == (17, 8)
    assert not {"LayerNormalization", "IsInf", "CastLike"} & {
        n.op_type for n in lowered.model.graph.node
    }
    np.testing.assert_allclose(*(run(m, {"x": X})[0] for m in (lowered.model, model)), atol=1e-5)
    check_lowered(model, lowered, "jetpack5", [{"x": X}])
    assert first_misread(model, "jetpack5") and not first_misread(lowered.model, "jetpack5")


def test_what_tensorrt_8_would_misread_is_stated_as_it_reads_it():
    axes, grid = (lower(graph(*REWRITTEN[case]), "jetpack6").model for case in ("axes", "grid"))
    assert attribute(axes, "ReduceMean", "axes") == [2, 3] and not nodes_of(axes, "Constant")
    assert attribute(grid, "GridSample", "mode") == b"bilinear"


@pytest.mark.parametrize(("target", "weights"), [("jetpack6", "float32"), ("jetpack7", "int8")])
def test_a_quantised_model_gets_float_biases(target, weights):
    model = lower(graph(19, QUANTISED % 0), target).model
    stored = {t.name: numpy_helper.to_array(t).dtype for t in model.graph.initializer}
    assert stored["integers"] == weights and "bias" not in stored


def test_the_oldest_onnx_runtime_gets_unsigned_weights_for_integer_convolutions():
    model = graph(17, "q, step, zero = DynamicQuantizeLinear(x) y = ConvInteger(q, integers, zero)")
    lowered = lower(model, "cpu").model
    assert {t.data_type for t in lowered.graph.initializer} == {onnx.TensorProto.UINT8}
    x = np.abs(X)
    steps = np.rint(x * np.float32(255 / x.max()))
    expected = np.einsum("nchw,oc->nohw", steps, WEIGHTS["integers"][:, :, 0, 0])
    np.testing.assert_array_equal(run(lowered, {"x": x})[0], expected)


@pytest.mark.parametrize("between", ["Relu(c)", "Identity(c)", "Transpose<perm = [0, 2, 1, 3]>(c)"])
def test_a_layer_norm_that_is_spelled_out_loads_in_fp16(between):
    nodes = f"c = MatMul(x, square) b = {between} y = LayerNormalization(b, gain, gain)"
    half = to_half(lower(model := graph(17, nodes), "jetpack5").model, [{"x": X}])
    np.testing.assert_allclose(*(run(m, {"x": X})[0] for m in (half, model)), atol=0.02)


def test_a_newer_runtime_keeps_its_own_operators():
    model = graph(20, "a = Gelu(x) y = LayerNormalization(a, gain)")
    model.ir_version = 9
    assert lower(model, "jetpack7").model is model
    assert nodes_of(lower(model, "jetpack6").model, "LayerNormalization")


RESIZED = (
    's = Constant<value = float[4] {1, 1, 0.5, 0.5}>() [n] y = Resize<mode = "linear", %s>(x, , s)'
)


@pytest.mark.parametrize(
    ("target", "opset", "nodes", "cause"),
    [
        ("jetpack7", 17, "[n] y = Unique(x)", "lacks that operator"),
        ("jetpack7", 19, (QUANTISED % 3).replace("q =", "[n] q ="), "zero point is not 0.*:int8"),
        ("jetpack7", 17, "[n] y, s, z = DynamicQuantizeLinear(x)", ":int8"),
        ("jetpack7", 18, RESIZED % "antialias = 1", "no antialias of 1"),
        ("jetpack6", 18, RESIZED % "antialias = 1", "no antialias of 1"),
        ("cpu", 19, RESIZED % 'coordinate_transformation_mode = "half_pixel_symmetric"', "18"),
        ("jetpack6", 18, "a = Shape<end = 1>(x) [n] y = ReduceMax(x, a)", "not a constant"),
        ("jetpack5", 17, "k = Shape<end = 1>(x) [n] y, i = TopK(x, k)", "not a constant"),
        ("jetpack6", 20, "b = IsNaN(x) [n] y = ReduceMax(b)", "for bool"),
        ("jetpack6", 17, "u = Cast<to = 2>(x) [n] y = Transpose(u)", "uint8"),
        ("jetpack6", 17, "[n] y = MaxPool<kernel_shape = [2, 2], dilations = [2, 2]>(x)", "dilat"),
    ],
)
def test_a_refusal_names_the_target_the_node_and_the_cause(target, opset, nodes, cause):
    with pytest.raises(ModelError, match=f"For {target}, .* node 'n', .*{cause}"):
        lower(graph(opset, nodes), target)


def test_cuda_gets_opset_18_only_where_17_cannot_hold_the_graph():
    assert opset_of(lower(graph(20, "y = Relu(x)"), "cuda").model) == 17
    assert opset_of(lower(graph(20, RESIZED % "antialias = 1"), "cuda").model) == 18


def test_the_check_catches_a_reduction_that_has_lost_its_axes():
    model = graph(18, f"{AXES} [n] m = ReduceMean(x, axes) y = Sub(x, m)")
    lowered = lower(model, "jetpack6")
    nodes_of(lowered.model, "ReduceMean")[0].ClearField("attribute")
    del lowered.model.graph.value_info[:]
    with pytest.raises(ModelError, match="jetpack6, the ReduceMean node 'n' gives other values"):
        check_lowered(model, lowered, "jetpack6", [{"x": X}])
