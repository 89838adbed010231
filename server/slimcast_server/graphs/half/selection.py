"""Which nodes compute in FP16."""

from collections.abc import Iterator, Mapping, Set

import numpy as np
import onnx_ir as ir

from slimcast_server.graphs.traits import FLOAT_LINEAR, MOVING, REARRANGING, operator, operators
from slimcast_server.graphs.walking import array_of, producer, walk

# Eight times below FP16's largest value, for inputs louder than any sample.
LARGEST = float(np.finfo(np.float16).max) / 8
# A tensor that lies wholly below this, such as a norm's epsilon, would lose its digits or vanish.
SMALLEST = float(np.finfo(np.float16).tiny)

# What FP16 is for.
HEAVY = FLOAT_LINEAR | {"Einsum"}
# These follow their inputs, which spares casts and keeps arithmetic on sizes out of FP16. All else
# stays FP32: long sums, powers, exponentials, sorting, recurrences, control flow and the unknown.
# So do Softmax and the normalisations that sum over their input: a GPU may keep those sums in FP16,
# where they overflow although no tensor does.
LIGHT = (MOVING - {"Dropout"}) | operators(
    """Abs Add AveragePool BatchNormalization Clip Concat Div Elu Erf GatherElements GatherND Gelu
    GlobalAveragePool GlobalMaxPool HardSigmoid HardSwish LeakyRelu Max MaxPool Min Mul Neg PRelu
    Pad ReduceMax ReduceMean Relu Resize Selu Sigmoid Sub Sum Tanh Where"""
)
_STATISTICS = operators("GlobalAveragePool ReduceMax ReduceMean ReduceSum")
# What may lie between a normalisation's sum and the step that scales its input by that.
_ON_STATISTICS = _STATISTICS | REARRANGING | operators("Add Clip Div Max Mul Pow Reciprocal Sqrt")
_Q_AND_DQ = operators("DequantizeLinear QuantizeLinear")


def operands(node: ir.Node, peaks: Mapping[str | None, float]) -> dict[int, ir.Value]:
    """Return the inputs whose type changes with the node's, by position."""
    inputs = node.inputs[:1] if node.op_type == "Resize" else node.inputs  # scales are always FP32
    return {i: value for i, value in enumerate(inputs) if value is not None and value.name in peaks}


def select(
    graph: ir.Graph, peaks: Mapping[str | None, float], kept: Set[str], half_scales: bool
) -> set[ir.Node]:
    """Choose the nodes that compute in FP16. `peaks` has every FP32 tensor of the main graph."""
    chosen, floats = set[ir.Node](), {step for node in graph for step in _normalisation(node)}
    floats.update(node for node in graph if node.outputs[0].name in kept)
    for group in _quantised_groups(graph):
        is_half = half_scales and all(_is_able(node, peaks) for node in group)
        (chosen if is_half else floats).update(group)
    able = [node for node in graph if _is_able(node, peaks) and node not in floats]
    for node in able:
        if node.op_type in HEAVY or _embeds(node) or not chosen.isdisjoint(node.predecessors()):
            chosen.add(node)
    # A weight that reaches FP16 layers through Identity or Transpose is FP16 all the way.
    for node in reversed(able):
        if all(_is_constant(v) and only_read_as_half(v, chosen, peaks) for v in node.outputs):
            chosen.add(node)
    return chosen


def only_read_as_half(
    value: ir.Value, chosen: Set[ir.Node], peaks: Mapping[str | None, float]
) -> bool:
    return not value.is_graph_output() and all(
        reader in chosen and position in operands(reader, peaks)
        for reader, position in value.uses()
    )


def _quantised_groups(graph: ir.Graph) -> Iterator[list[ir.Node]]:
    """Yield the sets of Qs, DQs and readers of DQs that must share a type, for TensorRT to fuse."""

    def bound(node: ir.Node) -> Iterator[ir.Node]:
        yield from (each for each in node.predecessors() if operator(each) in _Q_AND_DQ)
        if operator(node) in _Q_AND_DQ:
            yield from node.successors()

    seen = set[ir.Node]()
    for node in graph:
        if operator(node) in _Q_AND_DQ and node not in seen:
            seen.update(group := list(walk([node], bound)))
            yield group


def _is_able(node: ir.Node, peaks: Mapping[str | None, float]) -> bool:
    outputs = [value for value in node.outputs if value.name in peaks]
    if operator(node) not in _Q_AND_DQ:
        if operator(node) not in HEAVY and operator(node) not in LIGHT:
            return False
        if not outputs or (len(outputs) > 1 and node.op_type != "Split"):  # statistics are FP32
            return False
    sizes = (peaks[value.name] for value in (*outputs, *operands(node, peaks).values()))
    return all(size == 0 or SMALLEST <= size <= LARGEST for size in sizes)


def _normalisation(total: ir.Node) -> list[ir.Node | None]:
    """If this is the sum in a normalisation or a softmax that is spelled out, list its steps."""
    if operator(total) not in _STATISTICS or (raised := producer(total)) is None:
        return []
    is_square = operator(raised) == "Mul" and len(set(raised.inputs)) == 1
    if not is_square and operator(raised) not in ("Exp", "Pow"):
        return []

    def later(node: ir.Node) -> list[ir.Node]:
        meets_the_input = sum(not _is_constant(value) for value in node.inputs if value) > 1
        readers = () if meets_the_input else node.successors()
        return [each for each in readers if operator(each) in _ON_STATISTICS]

    centred, centre = producer(raised), producer(producer(raised), 1)
    is_centred = operator(centred) == "Sub" and operator(centre) in _STATISTICS
    return [*([centre, centred] if is_centred else []), raised, *walk([total], later)]


def _embeds(node: ir.Node) -> bool:
    table = array_of(node.inputs[0]) if node.op_type == "Gather" else None
    return table is not None and table.ndim == 2


def _is_constant(value: ir.Value | None) -> bool:
    if value is None or (node := value.producer()) is None:
        return value is not None and value.is_initializer()
    return node.op_type == "Constant" or (
        operator(node) in REARRANGING and _is_constant(node.inputs[0])
    )
