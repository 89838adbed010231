"""Trying a graph in a real TensorRT builder, before any device has to."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

import numpy as np
import onnx
import onnx_ir as ir

from slimcast_client.runtimes import Kernel, plan_on_trial
from slimcast_codec.packages.description import Description
from slimcast_server.graphs.graph import Graph, hand_over
from slimcast_server.graphs.traits import operator
from slimcast_server.graphs.walking import nested


@dataclass(frozen=True)
class TrialBuild:
    builder: str  # its name and version
    kernels: tuple[Kernel, ...]
    untried: tuple[str, ...]  # the operators that only a device's TensorRT can build


def trial_build(model: onnx.ModelProto, description: Description) -> TrialBuild:
    """Build the model with TensorRT for RTX, for the input shapes that a device would build for.

    Raises `RuntimeUnavailableError` if that is not installed, `ReleaseRejectedError` with the
    nodes that it refuses, or `ResourcesError`.
    """
    graph, untried = Graph(model), set()
    for node in [inner for outer in graph.main for inner in nested(outer)]:
        # An error can name only a node that has a name, and our own rewrites give theirs none.
        node.name = node.name or node.outputs[0].name
        if _stand_in(graph, node):
            untried.add(node.op_type)
    plan = plan_on_trial(graph.result().SerializeToString(), description)
    return TrialBuild(plan.builder, plan.kernels, tuple(sorted(untried)))


def _stand_in(graph: Graph, node: ir.Node) -> bool:
    """Replace a node that TensorRT has and TensorRT for RTX lacks, and say whether it was one.

    What takes its place reads the same tensors, and has its type and a shape that it could have,
    so all the nodes before and after it are still built.
    """
    kind, (first, *others) = operator(node), node.inputs or [None]

    def put(op: str, *inputs: ir.Value | None, **attributes: object) -> ir.Value:
        return graph.before(node, op, *inputs, named=f"{node.name}/{op}", **attributes)

    def sizes(*numbers: int) -> ir.Value:
        return put("Constant", value=ir.tensor(np.array(numbers, np.int64)))

    def filled(shape: list[ir.Value], *sources: ir.Value | None) -> ir.Value:
        floats = (put("Cast", source, to=ir.DataType.FLOAT) for source in sources)
        totals = [put("ReduceSum", each, keepdims=0) for each in floats]
        total = put("Cast", reduce(lambda a, b: put("Add", a, b), totals), to=ir.DataType.INT64)
        return put("Expand", total, put("Concat", *shape, axis=0))

    if kind == "NonMaxSuppression":  # as if it kept one box
        result = filled([sizes(1, 3)], first, others[0])
    elif kind == "NonZero":  # as if no value were zero
        count = put("Reshape", put("Size", first), sizes(1))
        result = filled([put("Shape", put("Shape", first)), count], first)
    elif kind == "RoiAlign":  # as if each region gave its image's mean, scaled by its own
        regions, images = others
        means = put("Gather", put("GlobalAveragePool", first), images)
        sides = (node.attributes.get_int(f"output_{side}", 1) for side in ("height", "width"))
        scaled = put("Mul", means, put("ReduceMean", regions, keepdims=0))
        result = put("Expand", scaled, sizes(1, 1, *sides))
    elif kind == "ScatterElements" and node.attributes.get_string("reduction", "none") != "none":
        del node.attributes["reduction"]
        return True
    else:
        return False
    hand_over(node.outputs[0], result)
    assert node.graph is not None
    node.graph.remove(node, safe=True)
    return True
