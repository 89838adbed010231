"""Evening out a tensor's channels, where one layer can scale them and the next can undo that.

A tensor has one scale in INT8, so a quiet channel beside a loud one would get few of its steps.
This is cross-layer equalisation (Nagel et al., 2019), in powers of two, which floats keep exact.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
import onnx

from slimcast_server.graphs.graph import Graph
from slimcast_server.graphs.int8.operations import Shapes
from slimcast_server.graphs.layers import Floats, Layer
from slimcast_server.graphs.traits import operator, operators
from slimcast_server.graphs.walking import names, reads

# Scaling a channel of these nodes' inputs scales that of their result alike.
_PASSING = operators("Add AveragePool GlobalAveragePool LeakyRelu MaxPool Relu")
MOST_DOUBLINGS = 6  # a channel that is quieter still is nearly dead, and may wake in the field


def channel_gains(
    model: onnx.ModelProto, layers: Iterable[Layer], shapes: Shapes, peaks: Mapping[str, Floats]
) -> dict[str, Floats]:
    """Return a gain for each channel of each tensor that can take one.

    `peaks` are the channels' largest magnitudes, in the tensors that may be rounded.
    """
    import networkx  # which is slow to import, and only INT8 needs

    graph, sets = Graph(model).main, networkx.utils.UnionFind(shapes)
    movable = {each.nodes[0].output_name: each for each in layers if _is_movable(each)}
    fixed = set(names([*graph.inputs, *graph.outputs]))
    mixed = set()  # tensors that a layer sums over, so that their gains cost its weights some steps
    for node in graph:
        ends = names([*node.inputs, *node.outputs])
        if layer := movable.get(names(node.outputs)[0]):
            mixed |= {ends[0]} if layer.shape[1] > 1 else set()
        elif operator(node) in _PASSING and len({shapes.get(n, (n, n))[1:2] for n in ends}) == 1:
            sets.union(*ends)
        else:
            fixed.update(names([*reads(node), *node.outputs]))
    gains: dict[str, Floats] = {}
    for group in sets.to_sets():
        if group.isdisjoint(fixed) and (known := [peaks[n] for n in sorted(group) if n in peaks]):
            shares = np.max([each / max(each.max(), 1e-30) for each in known], 0)
            doublings = -np.log2(shares.clip(2.0**-MOST_DOUBLINGS))
            doublings = np.rint(doublings / 2) if group & mixed else np.floor(doublings)
            gains |= dict.fromkeys(group if doublings.any() else (), np.exp2(doublings))
    return gains


def weight_units(layer: Layer, gains: Mapping[str, Floats]) -> tuple[Floats, Floats]:
    """Return what the rows and the columns of a layer's weights are divided by, for these gains."""
    node, (rows, columns) = layer.nodes[0], (np.ones(n, np.float32) for n in layer.shape[:2])
    rows /= gains.get(node.output_name, 1)
    if (before := gains.get(node.input_name)) is not None:
        if layer.role.groups > 1:
            rows *= before.repeat(len(rows) // len(before))
        else:
            columns *= before
    return rows, columns


def _is_movable(layer: Layer) -> bool:
    plain = len(layer.nodes) == 1 and layer.bias is not None and layer.role.kind == "conv"
    return plain and (layer.role.groups == 1 or layer.shape[1] == 1)
