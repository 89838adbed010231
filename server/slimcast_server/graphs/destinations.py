"""Where a constant ends up, through any subgraphs and whatever only moves its values."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import onnx

from slimcast_server.graphs.index import FLOAT_TYPES, Scope, attributes, operator, scoped

MIN_TABLE_WIDTH = 32  # a narrower table under Gather is more likely anchors than embeddings

# The inputs at which each operator multiplies by weights.
_WEIGHTS_AT = {
    **dict.fromkeys(("Conv", "ConvTranspose"), (1,)),
    **dict.fromkeys(("Gemm", "MatMul"), (0, 1)),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), (1, 2)),
}
_MOVING = frozenset(
    """
    Cast CastLike Expand Flatten Identity Reshape Slice Split Squeeze Transpose Unsqueeze
    """.split()  # noqa: SIM905
)
# A cast to any other type makes indices, counts or a mask, which no rounding may touch.
_REALS = (*FLOAT_TYPES, onnx.TensorProto.DOUBLE, onnx.TensorProto.BFLOAT16)


@dataclass(frozen=True)
class Destination:
    op: str  # "an output" for a graph's own
    place: int  # among the operator's inputs
    scope: Scope

    def takes_weights(self, width: int) -> bool:
        if self.op == "Gather":
            return self.place == 0 and width >= MIN_TABLE_WIDTH
        return self.op == "Einsum" or self.place in _WEIGHTS_AT.get(self.op, ())


class Destinations:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._ends: defaultdict[str, set[Destination]] = defaultdict(set)
        self._moves: defaultdict[str, set[str]] = defaultdict(set)
        for graph, scope in scoped(model.graph):
            for value in graph.output:
                self._ends[value.name].add(Destination("an output", 0, scope))
            for node in graph.node:
                op = operator(node) or f"{node.domain}.{node.op_type}"
                moving = op in _MOVING and (op != "Cast" or attributes(node)["to"] in _REALS)
                for place, name in enumerate(node.input):
                    if op == "Concat" or (moving and place == 0):
                        self._moves[name].update(node.output)
                    elif op not in ("Shape", "Size", "CastLike"):  # which read no values
                        self._ends[name].add(Destination(op, place, scope))

    def become_integers(self, name: str) -> bool:
        return any(end.op == "Cast" for end in self.of(name))

    def of(self, name: str) -> set[Destination]:
        reached, waiting = {name}, [name]
        while waiting:
            further = self._moves[waiting.pop()] - reached
            reached |= further
            waiting += further
        return {end for each in reached for end in self._ends[each]}
