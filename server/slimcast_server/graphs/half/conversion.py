"""Rewriting a graph so that the chosen nodes, and their weights, are FP16."""

import logging
from collections.abc import Iterable, Mapping, Set

import numpy as np
import onnx
import onnx_ir as ir

from slimcast_server.errors import OptionError
from slimcast_server.graphs.graph import Graph
from slimcast_server.graphs.half.peaks import measure_peaks
from slimcast_server.graphs.half.selection import HEAVY, only_read_as_half, operands, select
from slimcast_server.graphs.onnx_file import is_quantised
from slimcast_server.graphs.runner import Tensors
from slimcast_server.graphs.traits import SHAPE_ONLY

log = logging.getLogger(__name__)

HALF, FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT
_READ_ANY_TYPE = SHAPE_ONLY | {"Cast"}


def to_half(
    model: onnx.ModelProto,
    feeds: Iterable[Tensors],
    in_integers: Set[str] = frozenset(),
    half_scales: bool = False,
) -> onnx.ModelProto:
    """Return a copy that computes in FP16 wherever the `feeds` show that to be safe.

    Inputs and outputs keep their types, and weights their names. Every change of type is an
    explicit Cast, as a strongly typed TensorRT network needs. Subgraphs are left as they are,
    since their activations cannot be observed.

    A cast would part a Q or a DQ from the node that TensorRT fuses it with. So a quantised graph
    is converted only if `in_integers` names those nodes' results, and they stay as they are.
    With `half_scales`, which need opset 19, they become FP16 together with their Qs and DQs.
    """
    if is_quantised(model) and not in_integers:
        raise OptionError("The model already quantises its activations; leave out --fp16.")
    peaks, graph = measure_peaks(model, feeds), Graph(model)
    chosen = select(graph.main, peaks, frozenset() if half_scales else in_integers, half_scales)
    heavy = {n for n in graph.main if n.op_type in HEAVY and n.outputs[0].name not in in_integers}
    log.info("FP16 for %d of %d convolutions and products.", len(heavy & chosen), len(heavy))
    halves = {
        value
        for value in graph.values.values()
        if value.name in peaks and only_read_as_half(value, chosen, peaks) and _convert(value)
    }
    _add_casts(graph, chosen, peaks, halves)
    return graph.result()


def _convert(value: ir.Value) -> bool:
    """Convert `value` if it is a weight, and say whether it was."""
    node, tensor = value.producer(), value.const_value
    if node is not None and node.op_type == "Constant":
        tensor = node.attributes.get_tensor("value")
    if tensor is None or not value.uses():
        return False
    half = ir.tensor(tensor.numpy().astype(np.float16))
    if node is None:
        value.const_value = half
    else:
        node.attributes.add(ir.AttrTensor("value", half))
    value.type = ir.TensorType(HALF)
    return True


def _add_casts(
    graph: Graph, chosen: Set[ir.Node], peaks: Mapping[str | None, float], halves: set[ir.Value]
) -> None:
    """Cast each tensor, once, for the nodes that want its other type.

    Every FP16 type is declared, since inference loses track after an operator that it lacks.
    """
    twins: dict[ir.Value, ir.Value] = {}
    for node in list(graph.main):
        wanted_half = operands(node, peaks) if node in chosen else {}
        for position, value in enumerate(node.inputs):
            wants = position in wanted_half
            if value is None or wants == (value in halves) or node.op_type in _READ_ANY_TYPE:
                continue
            if value not in twins:
                suffix, to = ("_fp16", HALF) if wants else ("_fp32", FLOAT)
                twins[value] = graph.before(
                    node, "Cast", value, named=f"{value.name}{suffix}", to=to
                )
                twins[value].type = ir.TensorType(to) if wants else None
                if not wants and _centres(node):
                    # ONNX Runtime would fuse the cast into a LayerNormalization of mixed types,
                    # which it then refuses. A reshape that changes nothing keeps them apart.
                    shape = graph.before(node, "Shape", value, named=f"{value.name}_shape")
                    parts = twins[value], shape
                    twins[value] = graph.before(node, "Reshape", *parts, named=f"{value.name}_kept")
            node.replace_input_with(position, twins[value])
        for value in node.outputs if node in chosen else ():
            if value.name not in peaks:
                continue
            if value.is_graph_output() or any(n.graph is not graph.main for n in value.consumers()):
                twins[graph.follow(value, "Cast", "_fp16", to=FLOAT).outputs[0]] = value
            value.type = ir.TensorType(HALF)
            halves.add(value)


def _centres(node: ir.Node) -> bool:
    return node.op_type == "ReduceMean" and any(n.op_type == "Sub" for n in node.successors())
