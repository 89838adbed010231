"""The largest magnitude that each FP32 tensor of a graph reaches on the samples."""

from collections.abc import Iterable

import numpy as np
import onnx

from slimcast_server.errors import SamplesError
from slimcast_server.graphs.graph import Graph
from slimcast_server.graphs.runner import Runner, Tensors


def measure_peaks(model: onnx.ModelProto, feeds: Iterable[Tensors]) -> dict[str | None, float]:
    """Measure the inputs, weights and activations of the main graph. NaN peaks at NaN."""
    graph, gauges = Graph(model), {}
    # Each tensor is reduced to one number as soon as it is made, so that none is held in memory.
    for name in _fp32_tensors(model):
        magnitude = graph.node("Abs", graph.values[name], named=f"{name}_abs")
        peak = graph.node("ReduceMax", magnitude.outputs[0], named=f"{name}_peak", keepdims=0)
        producer = graph.values[name].producer()
        (graph.main[0].prepend if producer is None else producer.append)([magnitude, peak])
        gauges[name] = str(peak.outputs[0].name)
    run = Runner(graph.result(), list(gauges.values()), optimise=False)
    found = [list(run(feed).values()) for feed in feeds]
    if not found:
        raise SamplesError("FP16 needs samples, to see which layers would overflow; pass --data.")
    return dict(zip(gauges, np.max(found, 0).tolist(), strict=True))


def _fp32_tensors(model: onnx.ModelProto) -> list[str]:
    """Ask ONNX Runtime, which unlike onnx also knows the types after its own operators."""
    made = [name for node in model.graph.node for name in node.output if name]
    types = Runner(model, made, optimise=False).types()
    weights = [t.name for t in model.graph.initializer if t.data_type == onnx.TensorProto.FLOAT]
    return list(dict.fromkeys([*weights, *(n for n in types if types[n] == "tensor(float)")]))
