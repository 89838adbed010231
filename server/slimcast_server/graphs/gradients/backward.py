"""The backward pass over an ONNX graph."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from slimcast_server.graphs.endings import softmax_exponential
from slimcast_server.graphs.gradients.call import NodeCall
from slimcast_server.graphs.gradients.rules import RESHAPING, RULES
from slimcast_server.graphs.index import Graph, attributes, operator, reads
from slimcast_server.graphs.layers import Floats
from slimcast_server.graphs.onnx_file import opset_of
from slimcast_server.graphs.runner import Tensors

# A small change of their inputs leaves their outputs alone.
_STEADY = {
    "Shape",
    "Size",
    "Equal",
    "Greater",
    "GreaterOrEqual",
    "Less",
    "LessOrEqual",
    "IsInf",
    "IsNaN",
}


class Backward:
    """Goes from the tensors `ends` back to `starts`, but not through the `unknown` operators."""

    def __init__(self, model: onnx.ModelProto, starts: Collection[str], ends: Sequence[str]):
        self._starts, self._opset = starts, opset_of(model)
        self._nodes, self._varying, self.unknown = _between(model.graph.node, starts, ends)
        graph = Graph(model)
        # A measure weighs a softmax's logits, so that a class that the samples lack can count.
        self._skipped = _last_softmaxes(graph, self._nodes, ends)
        self._settings = [attributes(node) for node in self._nodes]
        self._memories: list[dict[Any, Any]] = [{} for _ in self._nodes]
        used = {name for node in self._nodes for name in (*node.input, *node.output) if name}
        self._constants = _widened({n: a for n in used if (a := graph.array(n)) is not None})
        self.reads = [*ends, *sorted(used - self._constants.keys())]  # of the forward pass

    def __call__(self, tensors: Tensors, seeds: Tensors) -> dict[str, Floats]:
        """Return the gradients of the sum of `seeds` times their tensors."""
        tensors = self._constants | _widened(tensors)
        flowing = {
            n: seed.astype(np.float32, copy=False)
            for n, seed in seeds.items()
            if n in self._varying
        }
        for node, settings, memory in zip(self._nodes, self._settings, self._memories, strict=True):
            skipped = node.output[0] in self._skipped
            rule = RULES["Identity" if skipped else node.op_type]
            sources = node.input[:1] if skipped else node.input
            inputs = [tensors[name] if name else np.zeros(0) for name in node.input]
            for name in (name for name in node.output if name in flowing):
                gradient = flowing[name] if name in self._starts else flowing.pop(name)
                call = NodeCall(node, settings, self._opset, inputs, name, tensors[name], memory)
                for index, (source, x) in enumerate(zip(sources, inputs, strict=False)):
                    if source in self._varying and x.dtype.kind == "f" and gradient.size:
                        part = _summed_to(x.shape, rule(call, gradient, index))
                        flowing[source] = flowing[source] + part if source in flowing else part
        return {name: flowing[name] for name in self._starts if name in flowing}


def _widened(tensors: Tensors) -> dict[str, NDArray[Any]]:
    return {n: t.astype(np.float32) if t.dtype == np.float16 else t for n, t in tensors.items()}


def _between(
    nodes: Sequence[onnx.NodeProto], starts: Collection[str], ends: Sequence[str]
) -> tuple[list[onnx.NodeProto], set[str], set[str]]:
    """Return the nodes to go back through, last first, the tensors whose gradients they give, and
    the operators on the way that have no rule.
    """
    varying = set(starts)
    for node in nodes:
        if operator(node) not in _STEADY and varying.intersection(reads(node)):
            varying.update(node.output)
    path, needed, lost, unknown = [], varying.intersection(ends), set[str](), set()
    for node in reversed(nodes):
        if needed.intersection(node.output):
            sources = varying.intersection(reads(node))
            needed |= sources
            if operator(node) not in RULES or lost.intersection(node.output):
                lost |= sources
                unknown |= {node.op_type} if sources and operator(node) not in RULES else set()
            else:
                path.append(node)
    return path, needed - lost, unknown


def _last_softmaxes(graph: Graph, path: Sequence[onnx.NodeProto], ends: Sequence[str]) -> set[str]:
    """Name the outputs of the softmaxes that are `ends`, but for their shape."""
    last, reached = set(), set(ends)
    for node in path:
        if node.output[0] in reached and node.op_type in ("Softmax", "LogSoftmax"):
            last.add(node.output[0])
        elif node.output[0] in reached and (exponential := softmax_exponential(graph, node)):
            last |= {node.output[0], exponential.output[0]}
        elif node.output[0] in reached and node.op_type in (*RESHAPING, "Transpose"):
            reached.add(node.input[0])
    return last


def _summed_to(shape: tuple[int, ...], gradient: Floats) -> Floats:
    """Undo broadcasting."""
    if gradient.shape == shape:
        return gradient
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    spread = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return np.asarray(gradient.sum(spread), np.float32).reshape(shape)
