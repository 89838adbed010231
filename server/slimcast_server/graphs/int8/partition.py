"""Which operations compute in integers: the fastest choice for a given price of error.

Time comes from a rule and never from a clock, so the same inputs give the same package.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import onnx

from slimcast_codec.packages.description import Int8Form
from slimcast_server.graphs.graph import Graph
from slimcast_server.graphs.int8.operations import Operation, Shapes
from slimcast_server.graphs.int8.transformers import transformer_ties
from slimcast_server.graphs.traits import KEEPING_SCALE

# Nanoseconds for a unit of work in floats and in integers. They were set from ONNX Runtime's
# profiles, and benchmarks/int8_rule.py checks them.
COSTS = {
    "product": (0.0095, 0.002),  # these four count multiply-accumulates
    "convolution": (0.009, 0.0022),
    "narrow": (0.009, 0.008),  # of a few input channels, as a first layer has
    "depthwise": (0.05, 0.04),
    "result": (0.05, 0.1),  # these count values: a layer's results, and then other nodes'
    "arithmetic": (0.09, 0.24),
    "function": (0.09, 0.3),
    "movement": (0.1, 0.15),
    "conversion": (0.0, 0.3),  # from one kind of number to the other
}
# TensorRT fuses these into the layers around them. Its costs are otherwise taken to be the CPU's.
FUSED_BY_TENSORRT = ("result", "arithmetic", "function", "movement")
FP16_TIME = 0.5  # of FP32's, as in the figures that are published for Orins
NARROW = 8
RESOLUTION = 1e9  # a cut is exact only in whole numbers

Work = Counter[tuple[str, bool]]  # by its kind, and whether it is in integers


@dataclass(frozen=True)
class Partition:
    model: onnx.ModelProto
    form: Int8Form
    operations: Sequence[Operation]
    shapes: Shapes
    fp16: bool = False  # the floats are FP16, so integers have less to gain

    def cheapest(self, losses: Mapping[str, float], price: float) -> list[Operation]:
        """Minimise the time, as a share of the floats', plus `price` times the losses.

        `losses` are those of rounding each tensor and each layer's weights. One is paid if any
        operation rounds that tensor, and a conversion if a tensor's operations are of both kinds.
        Such a sum is least at a minimum cut between the integers and the floats.
        """
        import networkx  # which is slow to import, and only INT8 needs

        network, whole = networkx.DiGraph(), self.time(())
        network.add_nodes_from(("integers", "floats"))

        def if_any(key: object, members: Collection[int], cost: float, integers: bool) -> None:
            last = (key, "floats") if integers else ("integers", key)
            network.add_edge(*last, capacity=math.ceil(cost * RESOLUTION))
            network.add_edges_from((each, key) if integers else (key, each) for each in members)

        rounding = defaultdict(list)
        for index, each in enumerate(self.operations):
            for integers in (False, True):
                time = self._time(Counter({(kind, integers): n for kind, n in self._work(each)}))
                if_any((index, integers), [index], time / whole, integers)
            for name in (*each.rounds, *([each.layer.name] if each.layer else ())):
                rounding[name].append(index)
        for name, members in rounding.items():
            if_any(("loss", name), members, price * losses[name], True)
        for name, (members, has_floats) in self._users.items():
            cost = COSTS["conversion"][True] * math.prod(self.shapes[name]) / whole
            for integers in (True,) if has_floats else (True, False):
                if_any(("conversion", name, integers), members, cost, integers)
        network.add_edges_from((*self._pooling_ties(), *self._transformer_ties))
        fastest = networkx.algorithms.flow.boykov_kolmogorov
        _, (side, _) = networkx.minimum_cut(network, "integers", "floats", flow_func=fastest)
        return [each for index, each in enumerate(self.operations) if index in side]

    def time(self, chosen: Collection[Operation]) -> float:
        return self._time(self.work(chosen))

    def work(self, chosen: Collection[Operation]) -> Work:
        """Count the model's work when the `chosen` operations compute in integers."""
        work, integers = Work(), set(chosen)
        for each in self.operations:
            work.update({(kind, each in integers): count for kind, count in self._work(each)})
        for name, (members, has_floats) in self._users.items():
            kinds = {self.operations[index] in integers for index in members}
            if True in kinds and (has_floats or False in kinds):
                work["conversion", True] += math.prod(self.shapes[name])
        counted = {name for each in self.operations for name in each.results}
        work["function", False] += sum(
            math.prod(s) for n, s in self.shapes.items() if n not in counted
        )
        return work

    @cached_property
    def _users(self) -> dict[str, tuple[list[int], bool]]:
        """For each tensor, the operations that make or read it, and whether floats always do."""
        values, users = Graph(self.model).values, defaultdict(list)
        for index, each in enumerate(self.operations):
            dense = each.layer and each.layer.role.kind == "dense"
            for name in (*each.inputs, *(() if dense else each.outputs)):
                users[name].append(index)
        return {
            name: (found, values[name].is_graph_output() or len(found) <= len(values[name].uses()))
            for name, found in users.items()
        }

    def _pooling_ties(self) -> Iterator[tuple[int, int | str]]:
        """Yield pairs in which the second must be in integers if the first is.

        ONNX Runtime moves a Q up through a MaxPool, which is then 30 times slower unless an
        integer layer has laid its input out.
        """
        makers = {name: i for i, each in enumerate(self.operations) for name in each.outputs}
        for index, each in enumerate(self.operations):
            if each.node.op_type == "MaxPool":
                yield index, makers.get(each.inputs[0], "floats")
                yield from (
                    (reader, index) for reader in self._users[each.outputs[0]][0] if reader != index
                )

    @cached_property
    def _transformer_ties(self) -> list[tuple[int, int | str]]:
        if self.form != "tensorrt":
            return []
        places = {each: index for index, each in enumerate(self.operations)}
        ties = transformer_ties(Graph(self.model), self.operations)
        return [(places[first], places[second] if second else "floats") for first, second in ties]

    def _work(self, operation: Operation) -> Iterator[tuple[str, int]]:
        results = sum(math.prod(self.shapes[name]) for name in operation.outputs)
        if layer := operation.layer:
            groups, outputs = layer.weights.shape[:2]
            macs = results * layer.weights.size // (groups * outputs)
            kind = "convolution" if math.prod(layer.shape[2:]) > 1 else "product"
            if layer.role.kind == "conv" and (inputs := layer.shape[1]) < NARROW:
                kind = "depthwise" if inputs == outputs == 1 else "narrow"
            yield from ((kind, macs), ("result", results))
        elif operation.node.op_type in ("Add", "Mul"):
            yield "arithmetic", results
        else:
            most = max(results, math.prod(self.shapes[operation.inputs[0]]))
            moves = operation.node.op_type in {*KEEPING_SCALE, "Concat"}
            yield "movement" if moves else "function", most

    def _time(self, work: Work) -> float:
        free = FUSED_BY_TENSORRT if self.form == "tensorrt" else ()
        floats = sum(COSTS[kind][False] * work[kind, False] for kind in COSTS)
        integers = sum(COSTS[kind][True] * work[kind, True] for kind in COSTS if kind not in free)
        return integers + floats * (FP16_TIME if self.fp16 else 1)
