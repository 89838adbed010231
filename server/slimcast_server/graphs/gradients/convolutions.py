"""A convolution's gradient is another convolution, which ONNX Runtime runs faster than numpy."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx import helper

from slimcast_server.graphs.gradients.call import Array, NodeCall
from slimcast_server.graphs.runner import run_alone
from slimcast_server.graphs.sliding import Sizes, Sliding


@dataclass(frozen=True)
class _Adjoint:
    """The operator that takes a node's gradient back, with the node's own strides and groups."""

    op: str
    pads: tuple[int, ...]
    output_padding: tuple[int, ...] = ()
    mirrored: bool = False


def convolution(call: NodeCall, g: Array) -> Array:
    return _apply(_of_convolution, call, g)


def transposed_convolution(call: NodeCall, g: Array) -> Array:
    return _apply(_of_transposed, call, g)[tuple(map(slice, call.x.shape))]


def _of_convolution(call: NodeCall) -> _Adjoint:
    sliding = Sliding.of(call.settings, call.inputs[1].shape[2:], call.x.shape[2:])
    over = _overhang(sliding)
    pads = np.tile(sliding.reach - 1, 2) - np.concatenate([sliding.before, over])
    if (sliding.strides == 1).all() and (pads >= 0).all():  # the faster operator will do
        return _Adjoint("Conv", tuple(pads), mirrored=True)
    return _Adjoint("ConvTranspose", (*sliding.before, *over.clip(0)), tuple((-over).clip(0)))


def _of_transposed(call: NodeCall) -> _Adjoint:
    shapes = (each.shape[2:] for each in (call.inputs[1], call.y, call.x))
    sliding = Sliding.of(call.settings, *shapes)
    return _Adjoint("Conv", (*sliding.before, *_overhang(sliding).clip(0)))


def _overhang(sliding: Sliding) -> Sizes:
    """How far the last window reaches past the input's end. Strides can make it fall short."""
    return (sliding.grid - 1) * sliding.strides + sliding.reach - sliding.before - sliding.sizes


def _apply(adjoint_of: Callable[[NodeCall], _Adjoint], call: NodeCall, g: Array) -> Array:
    """A session serves all inputs that have the same pads, for as long as the weights stay."""
    if (shape := call.x.shape) not in call.memory:
        call.memory[shape] = adjoint_of(call)
    adjoint, weights = call.memory[shape], call.inputs[1]
    known, run = call.memory.get(adjoint, (None, None))
    if known is not weights and not np.array_equal(known, weights):
        call.memory[adjoint] = weights, (run := _session(adjoint, call))
    return np.asarray(run(g))


def _session(adjoint: _Adjoint, call: NodeCall) -> Callable[[Array], Array]:
    settings = {name: call.settings.get(name) for name in ("strides", "dilations", "group")}
    settings |= {"pads": adjoint.pads, "output_padding": adjoint.output_padding or None}
    weights = call.inputs[1]
    if adjoint.mirrored:
        groups = settings["group"] or 1
        outputs, inputs, *kernel = weights.shape
        swapped = weights.reshape(groups, outputs // groups, inputs, -1).swapaxes(1, 2)
        weights = swapped[..., ::-1].reshape(-1, outputs // groups, *kernel)
    node = helper.make_node(adjoint.op, ["g", "w"], ["x"], **settings)
    return run_alone(node, {"w": weights}, weights.ndim, opset=13)
