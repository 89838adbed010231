"""Models that arrive quantised, and the sums that x86 without VNNI makes of weights."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from tests.support.graphs import Builder

SHAPE = (2, 16, 3, 16)


def largest_pair(weights):
    """Of integers as (outputs, inputs, *kernel), which the kernels take with the inputs last."""
    rows = np.moveaxis(weights.astype(int), 1, -1).reshape(len(weights), -1)
    return max(abs(rows[:, k] + rows[:, k + 1]).max() for k in range(0, rows.shape[1] - 1, 2))


def quantised(op, *quirks, opset=13, largest=127):
    """Two layers side by side. Q and DQ nodes surround a Conv or a MatMul."""
    b, has = Builder(), quirks.__contains__
    zero = b.constant(0, "int8") if has("signed") else b.constant(128, "uint8")
    fine, coarse = (b.constant(1 / 127), zero), (b.constant(0.1), zero)
    shape, axis = ((16, 16, 1, 1), 0) if "Conv" in op else ((16, 16), 1)
    each = 16 if has("by channel") else ()
    step, results = b.constant(np.full(each, 0.01)), []
    for x in ("x", b.Neg("x")):
        if not (results and has("shared weights")):
            integers = b.rng.integers(-largest, largest + 1, shape)
            stored = b.constant(*((integers / 100,) if has("floats") else (integers, "int8")))
        if not (results and has("shared zero")):
            grid = (step,) if has("no zero") else (step, b.constant(np.zeros(each), "int8"))
        w = b.QuantizeLinear(stored, *grid, axis=axis) if has("floats") else stored
        if op == "MatMulInteger":
            names = [f"{x}.{part}" for part in ("integers", "step", "zero")]
            b.DynamicQuantizeLinear(x, out=names)
            sums = b.MatMulInteger(names[0], w, names[2], *grid[1:])
            results.append(b.Mul(b.Cast(sums, to=1), b.Mul(names[1], step)))
            continue
        x = b.QuantizeLinear(x, *fine)
        if op.startswith("QLinear"):
            y = getattr(b, op)(x, *fine, w, *grid, *coarse)
        else:
            w = stored if has("left in floats") else b.DequantizeLinear(w, *grid, axis=axis)
            w = b.Transpose(w) if has("transposed") else w
            y = b.QuantizeLinear(getattr(b, op)(b.DequantizeLinear(x, *fine), w), *coarse)
        results.append(b.DequantizeLinear(y, *coarse))
    b.Concat(*results, axis=1, out="y")
    model = b.model({"x": ["n", *SHAPE[1:]]}, {"y": None}, opset)
    if has("replaceable"):
        model.graph.input.extend(
            helper.make_tensor_value_info(t.name, t.data_type, t.dims)
            for t in b.tensors
            if len(t.dims) > 1
        )
    if has("in a branch"):
        _move_into_branch(model.graph)
    return model


def _move_into_branch(graph):
    graph.node[-1].output[0] = "inner"
    branch = helper.make_graph(
        graph.node, "branch", [], [helper.make_tensor_value_info("inner", 1, None)]
    )
    graph.initializer.append(numpy_helper.from_array(np.array(-1), "negative"))
    del graph.node[:]
    graph.node.extend(
        [
            helper.make_node("Size", ["x"], ["size"]),
            helper.make_node("Greater", ["size", "negative"], ["always"]),
            helper.make_node("If", ["always"], ["y"], then_branch=branch, else_branch=branch),
        ]
    )


def error_from_exact(model, x, y):
    """Against onnx's own evaluator, which computes in numpy, and needs a recent opset."""
    (copy := onnx.ModelProto()).CopyFrom(model)
    copy.opset_import[0].version = 21
    (exact,) = ReferenceEvaluator(copy).run(None, {"x": x})
    return np.linalg.norm(y - exact) / np.linalg.norm(exact)


def fused(model, folder):
    """Count the operators that ONNX Runtime really runs."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "fused.onnx"), 3
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return Counter(node.op_type for node in onnx.load(folder / "fused.onnx").graph.node)
