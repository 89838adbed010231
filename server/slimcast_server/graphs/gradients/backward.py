"""The backward pass over an ONNX graph."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx.numpy_helper import to_array

from slimcast_server.graphs.choices import Choices
from slimcast_server.graphs.endings import softmax_exponential
from slimcast_server.graphs.gradients.call import NodeCall
from slimcast_server.graphs.gradients.rules import RULES, values_read
from slimcast_server.graphs.graph import Graph
from slimcast_server.graphs.layers import Floats
from slimcast_server.graphs.onnx_file import opset_of
from slimcast_server.graphs.runner import Tensors
from slimcast_server.graphs.serialising import edited
from slimcast_server.graphs.traits import REARRANGING, SOFTMAXES, STEADY, operator
from slimcast_server.graphs.walking import attributes, names, reads, skip_back, upstream


class Backward:
    """Goes from the tensors `ends` back to `starts`, but not through the `unknown` operators.

    The choices stay as the forward pass made them.
    """

    def __init__(self, model: onnx.ModelProto, starts: Collection[str], ends: Sequence[str]):
        self._starts, self._opset = starts, opset_of(model)
        graph = Graph(edited(model, _without_weights))  # as its nodes keep it all in memory
        held = Choices(graph).held
        varying = graph.downstream((graph.values[name] for name in starts), STEADY, held)
        last = varying.intersection(map(graph.values.get, ends))
        needed = upstream(last, varying)
        nodes = [node for node in reversed(graph.main) if not needed.isdisjoint(node.outputs)]
        blocks = [n for n in nodes if operator(n) not in RULES and needed.intersection(reads(n))]
        lost = upstream((value for n in blocks for value in reads(n) if value in needed), needed)
        self.unknown = {node.op_type for node in blocks}
        self._varying = set(names(needed - lost))
        self._nodes = [n for n in nodes if operator(n) in RULES and lost.isdisjoint(n.outputs)]
        # A measure weighs a softmax's logits, so that a class that the samples lack can count.
        self._skipped = {name for value in last - lost for name in _softmax_steps(value)}
        self._settings = [attributes(node) for node in self._nodes]
        self._memories: list[dict[Any, Any]] = [{} for _ in self._nodes]
        used = {name for n in self._nodes for name in names([*n.inputs, *n.outputs]) if name}
        arrays = {t.name: to_array(t) for t in model.graph.initializer if t.name in used}
        self._constants = _widened(arrays)
        # The FP32 matrices among them, which the forward pass may share.
        self.matrices = {n: a for n, a in arrays.items() if a.ndim == 2 and a.dtype == np.float32}
        # The forward pass must give the `reads`, and the `shapes` of the other tensors.
        computed = used - arrays.keys()
        read = {name for node in self._nodes for name in values_read(node, self._varying)}
        self.reads, self.shapes = [*ends, *sorted(computed & read)], sorted(computed - read)

    def __call__(self, tensors: Tensors, seeds: Tensors) -> dict[str, Floats]:
        """Return the gradients of the sum of `seeds` times their tensors."""
        tensors = self._constants | _widened(tensors)
        flowing = {
            n: seed.astype(np.float32, copy=False)
            for n, seed in seeds.items()
            if n in self._varying
        }
        for node, settings, memory in zip(self._nodes, self._settings, self._memories, strict=True):
            operands, results = names(node.inputs), names(node.outputs)
            skipped = results[0] in self._skipped
            rule = RULES["Identity" if skipped else node.op_type]
            sources = operands[:1] if skipped else operands
            inputs, outputs = (
                [tensors[name] if name else np.zeros(0) for name in each]
                for each in (operands, results)
            )
            for place, name in ((i, name) for i, name in enumerate(results) if name in flowing):
                gradient = flowing[name] if name in self._starts else flowing.pop(name)
                call = NodeCall(node, settings, self._opset, inputs, outputs, place, memory)
                for index, (source, x) in enumerate(zip(sources, inputs, strict=False)):
                    if source in self._varying and x.dtype.kind == "f" and gradient.size:
                        part = _summed_to(x.shape, rule(call, gradient, index))
                        flowing[source] = flowing[source] + part if source in flowing else part
        return {name: flowing[name] for name in self._starts if name in flowing}


def _without_weights(tensor: onnx.TensorProto) -> None:
    if len(tensor.dims) > 1 and tensor.data_type == tensor.FLOAT:
        tensor.ClearField("raw_data")


def _widened(tensors: Tensors) -> dict[str, NDArray[Any]]:
    return {n: t.astype(np.float32) if t.dtype == np.float16 else t for n, t in tensors.items()}


def _softmax_steps(value: ir.Value) -> list[str]:
    """If a softmax makes this value, but for its shape and type, name the softmax's results."""
    node = skip_back(value.producer(), REARRANGING | {"Cast"})
    if node and (exponential := softmax_exponential(node)):
        return names([*node.outputs, *exponential.outputs])
    return names(node.outputs) if node and operator(node) in SOFTMAXES else []


def _summed_to(shape: tuple[int, ...], gradient: Floats) -> Floats:
    """Undo broadcasting."""
    if gradient.shape == shape:
        return gradient
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    spread = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return np.asarray(gradient.sum(spread), np.float32).reshape(shape)
