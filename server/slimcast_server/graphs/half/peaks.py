"""The largest magnitude that each FP32 tensor of a graph reaches on the samples."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from slimcast_server.errors import SamplesError
from slimcast_server.graphs.graph import Graph
from slimcast_server.graphs.half.selection import LARGEST
from slimcast_server.graphs.runner import Runner, Tensors

# While every tensor stays `CLOSE` times under the limit, it is enough to run the first few samples,
# one in `EVERY` of the rest, and any whose size, peak or spread is `UNUSUAL` times beyond theirs.
CLOSE, EVERY, UNUSUAL = 8, 8, 1.5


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
    found, seen = list[list[Any]](), list[list[float]]()
    for number, feed in enumerate(feeds):
        traits = [each for array in feed.values() for each in _traits(array)]
        is_drawn = number < EVERY or number % EVERY == 0
        if is_drawn or _is_unusual(traits, seen) or _is_close(found):
            found.append(list(run(feed).values()))
            seen.append(traits)
    if not found:
        raise SamplesError("FP16 needs samples, to see which layers would overflow; pass --data.")
    return dict(zip(gauges, np.max(found, 0).tolist(), strict=True))


def _traits(array: NDArray[Any]) -> tuple[float, ...]:
    if array.dtype.kind not in "biuf" or not array.size:
        return array.size, 0, 0
    values = array.astype(np.float32, copy=False)
    return array.size, float(np.abs(values).max()), float(values.std())


def _is_unusual(traits: Sequence[float], seen: Sequence[Sequence[float]]) -> bool:
    return not np.all((np.min(seen, 0) / UNUSUAL <= traits) & (traits <= np.max(seen, 0) * UNUSUAL))


def _is_close(found: Sequence[Sequence[Any]]) -> bool:
    """Say whether a further sample could well take some tensor over the limit."""
    peaks = np.max(found, 0)
    return bool(((peaks > LARGEST / CLOSE) & (peaks <= LARGEST)).any())


def _fp32_tensors(model: onnx.ModelProto) -> list[str]:
    """Ask ONNX Runtime, which unlike onnx also knows the types after its own operators."""
    made = [name for node in model.graph.node for name in node.output if name]
    types = Runner(model, made, optimise=False).types()
    weights = [t.name for t in model.graph.initializer if t.data_type == onnx.TensorProto.FLOAT]
    return list(dict.fromkeys([*weights, *(n for n in types if types[n] == "tensor(float)")]))
