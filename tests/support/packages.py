"""Small real packages, made with the codec alone so that the device's tests need no server."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from slimcast_codec.packages import selftest
from slimcast_codec.packages.description import (
    Description,
    Port,
    Preprocessing,
    Probe,
    SelfTest,
    ShapeRange,
    Sketch,
)
from slimcast_codec.packages.package import Hole, encode_package
from slimcast_codec.weights.quantised import Quantised

SIDE = 16
DYNAMIC_SIDE = 8


def random_quantised(rng, rows, columns, taps=1, bases=1, spread=3.0):
    """Weights of about unit gain."""
    scale = 1 / (spread * 60 * np.sqrt(columns * taps * bases))
    return Quantised(
        (rng.integers(20, 100, (bases, taps)) * rng.choice([-1, 1], (bases, taps))).astype("i2"),
        (scale * rng.uniform(1, 2, rows)).astype(np.float32),
        rng.uniform(0.5, 1.5, columns).astype(np.float32),
        np.rint(rng.normal(0, spread, (rows, columns, bases))).astype(np.int16),
    )


def tiny_package(path, seed=0, *, width=8, tweak=0, classes=10, scale=1, **options):
    """A classifier from "image", (batch, 3, 16, 16), to "logits", (batch, classes).

    The package has about `2 * width**2` bytes, plus 2 kB. Packages of one seed that differ in
    `tweak` differ in a few coefficients, so their patch is small. `scale` multiplies the largest
    layer's integers. See `package_of` for options.
    """
    rng = np.random.default_rng(seed)
    quantised = {
        "stem": random_quantised(rng, width, 3, 9, 9),
        "body": random_quantised(rng, width, width, 9, 4),
        "head": random_quantised(rng, classes, width),
    }
    if tweak:
        for layer in quantised.values():
            layer.coefficients.flat[np.random.default_rng(tweak).integers(0, 24, 6)] += 2
    if scale != 1:  # about the same weights, on a grid of another step
        ties = np.random.default_rng(seed).uniform(-0.1, 0.1, quantised["body"].coefficients.shape)
        quantised["body"].coefficients[:] = np.rint(scale * quantised["body"].coefficients + ties)
        quantised["body"].row_factors[:] /= scale
    shapes = {"stem": (width, 3, 3, 3), "body": (width, width, 3, 3), "head": (classes, width)}
    weights = {name: layer.weights().reshape(shapes[name]) for name, layer in quantised.items()}
    weights["bias"] = rng.normal(0, 0.1, classes).astype(np.float32)
    graph = helper.make_graph(
        [
            helper.make_node("Conv", ["image", "stem"], ["a"], strides=[2, 2]),
            helper.make_node("Relu", ["a"], ["b"]),
            helper.make_node("Conv", ["b", "body"], ["c"], strides=[2, 2]),
            helper.make_node("GlobalMaxPool", ["c"], ["d"]),
            helper.make_node("Flatten", ["d"], ["e"]),
            helper.make_node("Gemm", ["e", "head", "bias"], ["logits"], transB=1),
        ],
        "tiny",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 3, SIDE, SIDE])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", classes])],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    described = {
        "task": "classifier",
        "scores": "logits",
        "preprocessing": Preprocessing(SIDE, SIDE),
        **options,
    }
    return package_of(model, path, quantised=quantised, **described)


def package_of(model, path, *, quantised=None, failing_self_test=False, **described):
    """Package any small model. `described` sets fields of `Description`, such as `class_names`."""
    data = model.SerializeToString()
    holes, end = [], 0
    for tensor in model.graph.initializer:
        if tensor.raw_data:
            array, size = numpy_helper.to_array(tensor), len(tensor.raw_data)
            offset = data.index(tensor.raw_data, end)
            end = offset + size
            form = (quantised or {}).get(tensor.name)
            holes.append(
                Hole(tensor.name, array.dtype.name, array.shape, offset, size, array.itemsize, form)
            )
    inputs = tuple(map(_port, model.graph.input))
    probes = tuple(Probe(port.name, port.dtype, _concrete(port.shape), 0, 1) for port in inputs)
    fields = {
        "inputs": inputs,
        "outputs": tuple(map(_port, model.graph.output)),
        "ir_version": model.ir_version,
        "opset": model.opset_import[0].version,
        "original_bytes": len(data),
        "shape_ranges": tuple(ShapeRange(p.name, p.shape, p.shape) for p in probes),
        **described,
    }
    if "self_test" not in fields:
        fields["self_test"] = _self_test(data, probes, 1.0 if failing_self_test else 0.0)
    with path.open("wb") as out:
        out.writelines(encode_package([(data, holes)], Description(**fields)))
    return path


def _self_test(data, probes, error):
    session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
    outputs = session.run(None, selftest.inputs(SelfTest(0, probes, ())))
    sketches = []
    for port, output in zip(session.get_outputs(), outputs):
        summary = selftest.summarise(output, 16, ordered=True)
        tolerance = 0.01 * float(np.linalg.norm(summary))
        values = summary + error * (1 + 10 * tolerance)
        sketches.append(Sketch(port.name, True, tuple(values.tolist()), tolerance))
    return SelfTest(0, probes, tuple(sketches))


def _port(value):
    tensor = value.type.tensor_type
    shape = tuple(dim.dim_value or dim.dim_param or None for dim in tensor.shape.dim)
    return Port(value.name, helper.tensor_dtype_to_np_dtype(tensor.elem_type).name, shape)


def _concrete(shape):
    return tuple(
        side if isinstance(side, int) else DYNAMIC_SIDE if axis else 1
        for axis, side in enumerate(shape)
    )
