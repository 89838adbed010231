import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, numpy_helper

from slimcast_server.errors import OptionError, SamplesError
from slimcast_server.graphs.half.conversion import to_half
from slimcast_server.graphs.half.emulation import emulate_half

RNG = np.random.default_rng(0)
X = RNG.normal(size=(3, 4)).astype(np.float32)
W = RNG.normal(size=(4, 4))


def model_of(body, signature="(float[N,4] x) => (float[N,4] y)", ir=8, opset=17, **weights):
    header = f'<ir_version: {ir}, opset_import: ["": {opset}, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} g {signature} {{ {body} }}")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(values, np.float32), name)
        for name, values in weights.items()
    )
    return model


def run(model, **feed):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, feed)[0]


def converted(model, **feed):
    """Convert, and check that the result is strongly typed and answers as the original does."""
    before = model.SerializeToString()
    half = to_half(model, iter([feed]))
    assert model.SerializeToString() == before
    onnx.checker.check_model(half, full_check=True)
    assert list(half.graph.output) == list(model.graph.output)
    expected = run(model, **feed)
    for variant in (half, emulate_half(half)):
        np.testing.assert_allclose(run(variant, **feed), expected, atol=0.02 * abs(expected).max())
    return half


def half_weights(model):
    return {t.name for t in model.graph.initializer if t.data_type == TensorProto.FLOAT16}


def test_the_interface_survives_and_the_inside_is_fp16():
    model = model_of("a = MatMul(x, w) b = Relu(a) y = MatMul(b, v)", w=W, v=W.T)
    model.metadata_props.add(key="author", value="someone")
    half = converted(model, x=X)
    assert half_weights(half) == {"w", "v"}
    assert [n.op_type for n in half.graph.node] == ["Cast", "MatMul", "Relu", "MatMul", "Cast"]
    assert list(half.graph.input) == list(model.graph.input)
    assert (half.ir_version, half.opset_import) == (8, model.opset_import)
    assert half.metadata_props == model.metadata_props


def test_a_layer_that_overflows_on_one_sample_in_many_stays_fp32():
    body = "a = MatMul(x, w) b = MatMul(a, up) c = MatMul(b, down) y = Softmax(c)"
    model = model_of(body, w=W, up=300 * W, down=W / 300)
    quiet, loud = {"x": X / 10}, {"x": 200 * X}
    unwarned = to_half(model, [quiet])
    assert np.isnan(run(emulate_half(unwarned), **loud)).any()
    warned = to_half(model, [quiet] * 5 + [loud] + [quiet] * 5)
    assert half_weights(warned) == {"w"}
    assert np.isfinite(run(emulate_half(warned), **loud)).all()


@pytest.mark.parametrize("scale", [1e5, 1e-7])
def test_weights_outside_the_range_stay_fp32(scale):
    model = model_of("a = MatMul(x, w) y = MatMul(a, v)", w=W * scale, v=W)
    assert "w" not in half_weights(converted(model, x=X / scale))


def test_a_norms_epsilon_does_not_vanish():
    body = "a = MatMul(x, w) b = Abs(a) c = Add(b, epsilon) d = Log(c) y = MatMul(d, w)"
    half = converted(model_of(body, w=W, epsilon=1e-12), x=X)
    assert np.isfinite(run(emulate_half(half), x=0 * X)).all()


def test_weights_in_constant_nodes_and_behind_identity():
    body = """
        c = Constant<value = float[4] {1, 2, 3, 4}>()
        alias = Identity(w) turned = Transpose(alias) y = Gemm(x, turned, c)
    """
    half = converted(model_of(body, w=W), x=X)
    assert half_weights(half) == {"w"}
    assert half.graph.node[0].attribute[0].t.data_type == TensorProto.FLOAT16


def test_a_weight_shared_with_an_fp32_layer_keeps_its_digits():
    body = "a = MatMul(x, w) big = Mul(x, k) b = MatMul(big, w) c = Div(b, k) y = Add(a, c)"
    assert half_weights(converted(model_of(body, w=W, k=1e6), x=X)) == set()


def test_subgraphs_still_see_the_fp32_tensors_that_they_capture():
    body = """
        a = MatMul(x, w)
        y = If(flag) <
            then_branch = t () => (float[N,4] a_fp16) { a_fp16 = MatMul(a, v) },
            else_branch = e () => (float[N,4] r) { r = Neg(a) }>
    """
    model = model_of(body, "(float[N,4] x, bool flag) => (float[N,4] y)", w=W, v=W)
    assert half_weights(converted(model, x=X, flag=np.array(True))) == {"w"}


def test_embeddings_with_integer_inputs():
    signature = "(int64[N] ids) => (float[N,4] y)"
    model = model_of("e = Gather(table, ids) y = MatMul(e, w)", signature, table=W, w=W)
    assert half_weights(converted(model, ids=np.array([0, 3]))) == {"table", "w"}


def test_sizes_are_never_computed_in_fp16():
    body = """
        a = Conv(x, w) size = Shape(a) real = Cast<to = 1>(size) scaled = Mul(real, one)
        sizes = Cast<to = 7>(scaled) b = Resize(a, , , sizes) y = Resize(b, , one)
    """
    signature = "(float[1,1,1,W] x) => (float[1,1,1,W] y)"
    model = model_of(body, signature, w=np.ones((1, 1, 1, 1)), one=np.ones(4))
    x = RNG.normal(size=(1, 1, 1, 4099)).astype(np.float32)  # FP16 would make it 4100
    assert half_weights(converted(model, x=x)) == {"w"}


def test_old_exports_that_list_weights_as_inputs():
    signature = "(float[N,4] x, float[4,4] w) => (float[N,4] y)"
    half = converted(model_of("y = MatMul(x, w)", signature, ir=3, opset=8, w=W), x=X)
    assert (half_weights(half), half.ir_version) == ({"w"}, 3)


def test_rounding_goes_on_after_an_operator_that_onnx_does_not_know():
    model = model_of("a = com.microsoft.Gelu(x) y = MatMul(a, w)", w=100 * W)
    assert np.isinf(run(emulate_half(converted(model, x=X)), x=1000 * X)).any()


def test_an_fp16_graph_is_left_alone_and_a_quantised_one_is_refused():
    half = converted(model_of("y = MatMul(x, w)", w=W), x=X)
    assert to_half(half, [{"x": X}]) == half
    body = "q = QuantizeLinear(x, step) d = DequantizeLinear(q, step) y = MatMul(d, w)"
    quantised = model_of(body, w=W, step=0.1)
    with pytest.raises(OptionError, match="--fp16"):
        to_half(quantised, [{"x": X}])


VARIANCE = "v = ReduceMean<axes = [-1]>(s) e = Add(v, epsilon) r = Sqrt(e)"
CENTRED = "m = ReduceMean<axes = [-1]>(a) d = Sub(a, m)"
NORMALISATIONS = {
    "instance": "n = InstanceNormalization(a, scale, shift)",
    "layer": "n = LayerNormalization(a, gain)",
    "softmax": "n = Softmax(a)",
    "torch's layer": f"{CENTRED} s = Pow(d, two) {VARIANCE} u = Div(d, r) n = Mul(u, gain)",
    "JAX's layer": f"{CENTRED} s = Mul(d, d) {VARIANCE} i = Reciprocal(r) n = Mul(d, i)",
    "RMS": f"s = Pow(a, two) {VARIANCE} i = Div(two, r) u = Mul(a, i) n = Mul(gain, u)",
    "JAX's softmax": """m = ReduceMax<axes = [-1]>(a) d = Sub(a, m) e = Exp(d)
        last = Constant<value = int64[1] {-1}>() t = ReduceSum(e, last) n = Div(e, t)""",
}


@pytest.mark.parametrize("kind", NORMALISATIONS)
def test_normalisations_stay_in_fp32_between_fp16_layers(kind):
    body = f"a = MatMul(x, w) {NORMALISATIONS[kind]} b = MatMul(n, w) y = Add(b, a)"
    constants = {"scale": X[:, 0], "shift": X[:, 1], "gain": X[0], "two": 2, "epsilon": 1e-3}
    model = model_of(body, "(float[1,3,4] x) => (float[1,3,4] y)", w=W, **constants)
    half = onnx.shape_inference.infer_shapes(converted(model, x=X[None])).graph
    halves = {
        v.name for v in half.value_info if v.type.tensor_type.elem_type == TensorProto.FLOAT16
    }
    in_half = [n.op_type for n in half.node if n.output[0] in halves and n.op_type != "Cast"]
    assert in_half == ["MatMul", "MatMul", "Add"]


def test_no_samples():
    with pytest.raises(SamplesError, match="needs samples"):
        to_half(model_of("y = MatMul(x, w)", w=W), [])


def test_an_fp32_model_needs_no_emulation():
    model = model_of("y = MatMul(x, w)", w=W)
    assert emulate_half(model) is model


@pytest.mark.parametrize("shape", ["N", "4"])
@pytest.mark.parametrize("in_subgraph", [False, True])
def test_emulation_rounds_and_overflows_exactly_as_fp16_does(shape, in_subgraph):
    steps = "a = Mul(h, h) b = Add(a, h) c = Sub(b, a)"
    if in_subgraph:
        steps = f"""
            flag = Constant<value = bool {{1}}>()
            r = If(flag) <then_branch = t () => (float16[{shape}] c) {{ {steps} }},
                          else_branch = e () => (float16[{shape}] d) {{ d = Neg(h) }}>
        """
    body = f"h = Cast<to = 10>(x) {steps} y = Cast<to = 1>({'r' if in_subgraph else 'c'})"
    model = model_of(body, f"(float[{shape}] x) => (float[{shape}] y)")
    x = np.array([0.1, 77.7, 300, 1e-6], np.float32)
    h = x.astype(np.float16)
    with np.errstate(all="ignore"):
        expected = (h * h + h) - h * h
    assert np.isnan(expected[2]) and expected[1] != h[1]
    np.testing.assert_array_equal(run(emulate_half(model), x=x), expected)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.data())
def test_any_wiring_stays_strongly_typed_and_finite(data):
    names, lines, weights = ["x"], [], {}
    for index in range(data.draw(st.integers(1, 7))):
        a, b = (data.draw(st.sampled_from(names)) for _ in range(2))
        weights[f"w{index}"] = W * 10.0 ** data.draw(st.integers(-5, 4))
        w = data.draw(st.sampled_from(sorted(weights)))
        calls = [f"MatMul({a}, {w})", f"Add({a}, {b})", f"Relu({a})", f"Sin({a})"]
        names.append(f"t{index}")
        lines.append(f"t{index} = {data.draw(st.sampled_from(calls))}")
    model = model_of(" ".join(lines) + f" y = Sum({', '.join(names)})", **weights)
    half = to_half(model, [{"x": X}])
    onnx.checker.check_model(half, full_check=True)
    assert np.isfinite(run(emulate_half(half), x=X)).all()
