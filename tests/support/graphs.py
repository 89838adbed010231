"""Small ONNX graphs written by hand, and measures of error that owe nothing to `pack`."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper


class Builder:
    """`b.Conv("x", b.weight(8, 3, 3, 3), pads=...)` adds a node and returns its output's name."""

    def __init__(self, seed=0):
        self.rng, self.nodes, self.tensors = np.random.default_rng(seed), [], []

    def __getattr__(self, op):
        def add(*inputs, out=None, **attributes):
            names = [out or f"t{len(self.nodes)}"] if not isinstance(out, list) else out
            self.nodes.append(helper.make_node(op, inputs, names, **attributes))
            return names[0]

        return add

    def constant(self, value, dtype="float32", name=None):
        name = name or f"c{len(self.tensors)}"
        self.tensors.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def weight(self, *shape, name=None, dtype="float32", gain=1.0):
        values = self.rng.normal(0, gain / np.sqrt(np.prod(shape[1:])), shape)
        return self.constant(values, dtype, name)

    def model(self, inputs, outputs, opset=17, ir_version=8):
        """Ports are `name: shape` for float32, or `name: (type, shape)`."""

        def ports(declared):
            pairs = {n: d if isinstance(d, tuple) else (TensorProto.FLOAT, d) for n, d in declared}
            return [helper.make_tensor_value_info(name, *pair) for name, pair in pairs.items()]

        graph = helper.make_graph(
            self.nodes, "graph", ports(inputs.items()), ports(outputs.items()), self.tensors
        )
        imports = [helper.make_opsetid("", opset)]
        return helper.make_model(graph, opset_imports=imports, ir_version=ir_version)


def classifier(seed=0, width=32, classes=10, batch="batch", gain=12, depth=1, named=True):
    """From "x", (batch, 3, 12, 12), to logits "y" that really depend on the input."""
    b = Builder(seed)
    h = b.Relu(b.Conv("x", b.weight(width, 3, 3, 3, name="stem"), strides=[2, 2]))
    for _ in range(depth - 1):
        h = b.Tanh(b.Conv(h, b.weight(width, width, 3, 3), pads=[1] * 4))
    h = b.Tanh(b.Conv(h, b.weight(width, width, 3, 3, name="body")))
    h = b.Flatten(b.GlobalAveragePool(h))
    b.Gemm(h, b.weight(classes, width, name="head", gain=gain), transB=1, out="y")
    model = b.model({"x": [batch, 3, 12, 12]}, {"y": [batch, classes]})
    if named:  # untrained, it would pass for an embedding
        names = json.dumps([f"class {number}" for number in range(classes)])
        onnx.helper.set_model_props(model, {"slimcast.class_names": names})
    return model


def smooth_noise(*shape, seed=0):
    """Neighbours are correlated, and each sample's channels have offsets, as in photos."""
    rng = np.random.default_rng(seed)
    noise = rng.normal(size=shape)
    for axis in range(2, len(shape)):
        noise = (noise + np.roll(noise, 1, axis)) / np.sqrt(2)
    return (noise + rng.normal(size=shape[:2] + (1,) * (len(shape) - 2))).astype(np.float32)


def run(model, feed):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


@dataclass
class Outcome:
    original: onnx.ModelProto
    rebuilt: onnx.ModelProto
    result: Any
    layers: dict

    def error(self, output=0, **feed):
        before, after = (run(m, feed)[output].astype(float) for m in (self.original, self.rebuilt))
        return np.sqrt(np.mean((before - after) ** 2)) / before.std()

    def kl(self, **feed):
        logits = (run(model, feed)[0].astype(float) for model in (self.original, self.rebuilt))
        p, q = (z - np.logaddexp.reduce(z, axis=1, keepdims=True) for z in logits)
        return (np.exp(p) * (p - q)).sum(1).mean()

    def compressed(self, name):
        return not self.layers[name].exact and self.layers[name].bits_per_weight < 14
