"""For each operator, the gradient of one of its inputs from that of its output."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import onnx_ir as ir

from slimcast_server.graphs.gradients import picking
from slimcast_server.graphs.gradients.call import Array, NodeCall
from slimcast_server.graphs.gradients.convolutions import convolution, transposed_convolution
from slimcast_server.graphs.sliding import Sliding
from slimcast_server.graphs.traits import MOVING, RESHAPING, SOFTMAXES
from slimcast_server.graphs.walking import names

# Takes the output's gradient and an input's index. The result may still be broadcast.
Rule = Callable[[NodeCall, Array, int], Array]


def _of_first(rule: Callable[[NodeCall, Array], Array]) -> Rule:
    """Make the rule of an operator whose other inputs are as good as constant."""
    return lambda call, g, index: np.zeros_like(call.inputs[index]) if index else rule(call, g)


def _slope(slope: Callable[[NodeCall], Any]) -> Rule:
    return _of_first(lambda call, g: g * slope(call))


def _gelu(call: NodeCall) -> Array:
    """Take GELU's slope from the logistic curve that is nearest to the normal distribution's."""
    share = 0.5 + 0.5 * np.tanh(0.851 * call.x)
    return np.asarray(share * (1 + 1.702 * call.x * (1 - share)))


def _batch_norm(call: NodeCall) -> Array:
    x, scale, _, _, variance = call.inputs
    slope = scale / np.sqrt(variance + call.settings.get("epsilon", 1e-5))
    return np.asarray(slope.reshape(-1, *[1] * (x.ndim - 2)))


def _layer_norm(call: NodeCall, g: Array) -> Array:
    axes = tuple(range(call.settings.get("axis", -1) % g.ndim, g.ndim))
    return _normalised(call, call.x, g * call.inputs[1], axes)


def _group_norm(call: NodeCall, g: Array) -> Array:
    """Instance normalisation is this with a group for each channel."""
    scale, groups = call.inputs[1], call.settings.get("num_groups", g.shape[1])
    scaled = g.reshape(len(g), len(scale), -1) * scale[:, None]
    x, scaled = (each.reshape(len(g), groups, -1) for each in (call.x, scaled))
    return _normalised(call, x, scaled, (2,)).reshape(g.shape)


def _unit_length(call: NodeCall, g: Array) -> Array:
    axis, power = call.settings.get("axis", -1), call.settings.get("p", 2)
    along = (g * call.y).sum(axis, keepdims=True) * (call.y if power == 2 else np.sign(call.y))
    return np.asarray((g - along) / np.linalg.norm(call.x, power, axis, keepdims=True))


def _mish(call: NodeCall) -> Array:
    gate = np.tanh(np.logaddexp(0, call.x))
    return np.asarray(gate + call.x * (1 - gate**2) * (0.5 + 0.5 * np.tanh(call.x / 2)))


def _exponential_unit(call: NodeCall) -> Array:
    alpha, gamma = (1.6732632, 1.050701) if call.node.op_type == "Selu" else (1.0, 1.0)
    gamma = call.settings.get("gamma", gamma)
    return np.where(call.x > 0, np.float32(gamma), call.y + gamma * _alpha(call, alpha))


def _normalised(call: NodeCall, x: Array, g: Array, axes: tuple[int, ...]) -> Array:
    spread = np.sqrt(x.var(axes, keepdims=True) + call.settings.get("epsilon", 1e-5))
    unit, g = (x - x.mean(axes, keepdims=True)) / spread, g / spread
    return np.asarray(g - g.mean(axes, keepdims=True) - unit * (g * unit).mean(axes, keepdims=True))


def _softmax(call: NodeCall, g: Array) -> Array:
    axis = call.settings.get("axis", -1 if call.opset >= 13 else 1) % g.ndim
    axes = axis if call.opset >= 13 else tuple(range(axis, g.ndim))
    if call.node.op_type == "LogSoftmax":
        return np.asarray(g - np.exp(call.y) * g.sum(axes, keepdims=True))
    return np.asarray(call.y * (g - (g * call.y).sum(axes, keepdims=True)))


def _reduction(call: NodeCall, g: Array) -> Array:
    x, kind, y = call.x, call.node.op_type, call.y
    if g.ndim < x.ndim:
        axes = tuple(call.settings.get("axes", [a for axes in call.inputs[1:] for a in axes]))
        g, y = (np.expand_dims(each, axes or tuple(range(x.ndim))) for each in (g, y))
    if "Max" in kind or "Min" in kind:
        ties = (x == y).sum(tuple(np.flatnonzero(np.equal(y.shape, 1))), np.float32, keepdims=True)
        return np.asarray(g * (x == y) / ties)
    if kind == "ReduceL2":
        return np.asarray(g * x / y)
    return np.broadcast_to(g if kind == "ReduceSum" else g * (g.size / x.size), x.shape)


def _matrix_product(call: NodeCall, g: Array, index: int) -> Array:
    a, b = call.inputs
    a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    g = g.reshape(*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    if index == 0:
        return np.asarray(g @ b.swapaxes(-1, -2))
    part = a.swapaxes(-1, -2) @ g
    return np.asarray(part[..., 0] if call.inputs[1].ndim == 1 else part)


def _gemm(call: NodeCall, g: Array, index: int) -> Array:
    if index == 2:
        return np.asarray(g * call.settings.get("beta", 1.0))
    turned = [call.settings.get(name) for name in ("transA", "transB")]
    a, b = (x.T if turn else x for x, turn in zip(call.inputs, turned, strict=False))
    part = call.settings.get("alpha", 1.0) * (a.T @ g if index else g @ b.T)
    return np.asarray(part.T if turned[index] else part)


def _einsum(call: NodeCall, g: Array, index: int) -> Array:
    """Swap the input's subscripts with the output's. Ones stand for axes that only it has."""
    operands, arrow, result = call.settings["equation"].replace(" ", "").partition("->")
    if not arrow:
        once = sorted(letter for letter in operands if operands.count(letter) == 1)
        result = ("..." if "..." in operands else "") + "".join(filter(str.isalpha, once))
    arrays = [np.ones_like(x) if place == index else x for place, x in enumerate(call.inputs)]
    equation = f"{result},{operands}->{operands.split(',')[index]}"
    return np.asarray(np.einsum(equation, g, *arrays, optimize=True))


def _pooling(call: NodeCall, g: Array) -> Array:
    """An average at the border is taken to be over the whole kernel.

    Of equal maxima, which a pooling of a pooling has many of, only the first gets the gradient.
    """
    x, kernel = call.x, call.settings["kernel_shape"]
    part, unspent = np.zeros_like(x), np.array(g)
    for inputs, outputs in Sliding.of(call.settings, kernel, x.shape[2:], g.shape[2:]).overlaps():
        if call.node.op_type == "MaxPool":
            part[inputs] += (spent := unspent[outputs] * (x[inputs] == call.y[outputs]))
            unspent[outputs] -= spent
        else:
            part[inputs] += g[outputs] / math.prod(kernel)
    return part


def _resize(call: NodeCall, g: Array) -> Array:
    """Pass the gradient back as if each output were its nearest input."""
    for axis, (old, new) in enumerate(zip(call.x.shape, g.shape, strict=True)):
        if old != new:
            nearest, starts = np.unique(np.arange(new) * old // new, return_index=True)
            sums = np.zeros((*g.shape[:axis], old, *g.shape[axis + 1 :]), np.float32)
            sums[(slice(None),) * axis + (nearest,)] = np.add.reduceat(g, starts, axis)
            g = sums
    return g


def _concatenation(call: NodeCall, g: Array, index: int) -> Array:
    axis = call.settings["axis"]
    return np.split(g, np.cumsum([x.shape[axis] for x in call.inputs]), axis)[index]


def _split(call: NodeCall, g: Array) -> Array:
    axis, outputs = call.settings.get("axis", 0), len(call.outputs)
    sizes = call.settings.get("split", [size for given in call.inputs[1:] for size in given])
    sizes = sizes or [-(-call.x.shape[axis] // outputs)] * outputs
    start, part = sum(sizes[: call.place]), np.zeros_like(call.x)
    part.swapaxes(0, axis)[start : start + g.shape[axis]] = g.swapaxes(0, axis)
    return part


def _transposition(call: NodeCall, g: Array) -> Array:
    return g.transpose(np.argsort(call.settings["perm"])) if "perm" in call.settings else g.T


def _moved(call: NodeCall, g: Array) -> Array:
    """Run an operator that only moves values on their numbers, to see where each one went."""
    from onnx.reference import ReferenceEvaluator  # which is slow to import, and seldom needed

    first = 2.0**40  # beyond any padding value
    numbers = first + np.arange(call.x.size, dtype=np.float64).reshape(call.x.shape)
    given = zip(names(call.node.inputs), [numbers, *call.inputs[1:]], strict=True)
    evaluator: Any = ReferenceEvaluator(ir.to_proto(call.node), opsets={"": call.opset})
    moved = evaluator.run(None, {name: value for name, value in given if name})[call.place]
    kept = (first <= moved) & (moved < first + call.x.size)
    sums = np.bincount((moved[kept] - first).astype(np.intp), g[kept], call.x.size)
    return sums.astype(np.float32).reshape(call.x.shape)


_REDUCING = ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2")

RULES: dict[str, Rule] = {
    **dict.fromkeys((*MOVING, "Compress", "Pad"), _of_first(_moved)),  # some are quicker below
    **dict.fromkeys(("Add", "Sum"), lambda call, g, index: g),
    "Neg": lambda call, g, index: -g,
    "Sub": lambda call, g, index: -g if index else g,
    "Mul": lambda call, g, index: g * call.inputs[1 - index],
    "Div": lambda call, g, index: (-g * call.y if index else g) / call.inputs[1],
    "Where": lambda call, g, index: g * (call.x == (index == 1)),
    **dict.fromkeys(("Max", "Min", "Clip"), lambda call, g, i: g * (call.inputs[i] == call.y)),
    "Relu": _slope(lambda call: call.y > 0),
    "LeakyRelu": _slope(lambda call: np.where(call.x > 0, 1, np.float32(_alpha(call, 0.01)))),
    "PRelu": _slope(lambda call: np.where(call.x > 0, 1, call.inputs[1])),
    "Sigmoid": _slope(lambda call: call.y * (1 - call.y)),
    "HardSigmoid": _slope(lambda call: (abs(call.y - 0.5) < 0.5) * np.float32(_alpha(call, 0.2))),
    "HardSwish": _slope(lambda call: np.where(abs(call.x) < 3, call.x / 3 + 0.5, call.x > 0)),
    "Tanh": _slope(lambda call: 1 - np.square(call.y)),
    "Softplus": _slope(lambda call: 1 - np.exp(-call.y)),
    **dict.fromkeys(("Elu", "Selu"), _slope(_exponential_unit)),
    "Mish": _slope(_mish),
    "Abs": _slope(lambda call: np.sign(call.x)),
    "Log": _slope(lambda call: 1 / call.x),
    "Reciprocal": _slope(lambda call: -np.square(call.y)),
    "Gelu": _slope(_gelu),
    "Erf": _slope(lambda call: np.exp(-np.square(call.x)) * (2 / math.sqrt(math.pi))),
    "Exp": _slope(lambda call: call.y),
    "Sin": _slope(lambda call: np.cos(call.x)),
    "Cos": _slope(lambda call: -np.sin(call.x)),
    "Sqrt": _slope(lambda call: 0.5 / call.y),
    "Pow": _slope(lambda call: call.inputs[1] * call.x ** (call.inputs[1] - 1)),
    "BatchNormalization": _slope(_batch_norm),
    "LayerNormalization": _of_first(_layer_norm),
    **dict.fromkeys(("InstanceNormalization", "GroupNormalization"), _of_first(_group_norm)),
    "LpNormalization": _of_first(_unit_length),
    **dict.fromkeys(SOFTMAXES, _of_first(_softmax)),
    **dict.fromkeys((*_REDUCING, "GlobalAveragePool", "GlobalMaxPool"), _of_first(_reduction)),
    "MatMul": _matrix_product,
    "Gemm": _gemm,
    "Einsum": _einsum,
    "Conv": _of_first(convolution),
    "ConvTranspose": _of_first(transposed_convolution),
    **dict.fromkeys(("MaxPool", "AveragePool"), _of_first(_pooling)),
    **dict.fromkeys(("Resize", "Upsample"), _of_first(_resize)),
    "Concat": _concatenation,
    "Slice": _of_first(picking.sliced),
    "Gather": _of_first(picking.gather),
    "GatherElements": _of_first(picking.gather_elements),
    "GatherND": _of_first(picking.gather_nd),
    "TopK": _of_first(picking.top_k),
    "ScatterND": picking.scatter_nd,
    "GridSample": picking.grid_sample,
    "Split": _of_first(_split),
    "Transpose": _of_first(_transposition),
    **dict.fromkeys((*RESHAPING, "Cast"), _of_first(lambda call, g: g.reshape(call.x.shape))),
}


def values_read(node: ir.Node, varying: Collection[str]) -> list[str]:
    """Name the tensors whose values a node's rule reads. Of the rest it needs the shapes."""
    kind, inputs, outputs = node.op_type, names(node.inputs), names(node.outputs)
    if kind in ("Add", "Concat", "Neg", "Sub", "Sum"):
        return []
    if kind in ("Conv", "ConvTranspose", "Split", "Transpose", *RESHAPING):
        return inputs[1:]
    if kind in ("Gemm", "MatMul", "Mul"):
        return [inputs[1 - index] for index in (0, 1) if inputs[index] in varying]
    if kind == "Div" and inputs[1] not in varying:
        return inputs[1:]
    if kind in ("Exp", "Relu", "Sigmoid", "Tanh", *SOFTMAXES):
        return outputs
    return inputs if kind in ("Erf", "Gelu", "LayerNormalization") else inputs + outputs


def _alpha(call: NodeCall, default: float) -> float:
    return float(call.settings.get("alpha", default))
