"""The gradients of operators that pick values by their indices, or sample them between places."""

from __future__ import annotations

from collections.abc import Callable
from itertools import product

import numpy as np

from slimcast_server.graphs.gradients.call import Array, NodeCall


def gather(call: NodeCall, g: Array) -> Array:
    return _returned(call, g, lambda x: x.take(call.inputs[1], call.settings.get("axis", 0)))


def gather_elements(call: NodeCall, g: Array) -> Array:
    return _along(call, g, call.inputs[1], call.settings.get("axis", 0))


def top_k(call: NodeCall, g: Array) -> Array:
    return _along(call, g, call.outputs[1], call.settings.get("axis", -1))


def gather_nd(call: NodeCall, g: Array) -> Array:
    indices, shared = call.inputs[1], call.settings.get("batch_dims", 0)
    batches = np.indices(indices.shape[:-1], sparse=True)[:shared]
    return _returned(call, g, lambda x: x[(*batches, *np.moveaxis(indices, -1, 0))])


def scatter_nd(call: NodeCall, g: Array, index: int) -> Array:
    """A reduction other than a sum is taken for one."""
    places = tuple(np.moveaxis(call.inputs[1], -1, 0))
    if index:
        return np.asarray(g[places])
    kept = np.array(g)
    if call.settings.get("reduction", "none") == "none":
        kept[places] = 0
    return kept


def sliced(call: NodeCall, g: Array) -> Array:
    given = [call.settings.get(name, ()) for name in ("starts", "ends", "axes", "steps")]
    given[: len(call.inputs) - 1] = call.inputs[1:]  # since opset 10 they are inputs
    starts, ends, axes, steps = given
    part, where = np.zeros_like(call.x), [slice(None)] * call.x.ndim
    for place, (start, end) in enumerate(zip(starts, ends, strict=True)):
        step = steps[place] if len(steps) else 1
        where[axes[place] if len(axes) else place] = slice(start, end, step)
    part[tuple(where)] = g
    return part


def grid_sample(call: NodeCall, g: Array, index: int) -> Array:
    """Every mode is taken for linear, and a reflection for the border's values."""
    images, channels, *sides = call.x.shape
    sizes, aligned = np.array(sides[::-1]), call.settings.get("align_corners", 0)  # x comes first
    scales = ((sizes - aligned) / 2).astype(np.float32)
    places = call.inputs[1].reshape(images, -1, len(sizes)) * scales + (sizes - 1) / 2
    if call.settings.get("padding_mode", "zeros") != "zeros":
        scales = scales * ((places > 0) & (places < sizes - 1))
        places = places.clip(0, sizes - 1)
    below = np.floor(places)  # (images, points, axes), as are `corner` and `shares`
    x, g = (each.reshape(images * channels, -1) for each in (call.x, g))
    rows = np.arange(len(x)).reshape(images, channels, 1) * x.shape[1]
    g, found = g.reshape(images, channels, -1), np.zeros(places.shape if index else x.size)
    for steps in product((0, 1), repeat=len(sizes)):
        corner = below + steps
        inside, shares = ((corner >= 0) & (corner < sizes)).all(-1), 1 - np.abs(places - corner)
        flat = corner.clip(0, sizes - 1).astype(np.intp) @ np.cumprod([1, *sizes[:-1]])
        sources = rows + flat[:, None]
        if not index:
            spent = g * (inside * shares.prod(-1))[:, None]
            found += np.bincount(sources.ravel(), spent.ravel(), x.size)
            continue
        pull = inside * (g * x.take(sources)).sum(1)
        for axis, step in enumerate(steps):
            found[..., axis] += (2 * step - 1) * pull * np.delete(shares, axis, -1).prod(-1)
    return (found * scales if index else found).astype(np.float32).reshape(call.inputs[index].shape)


def _along(call: NodeCall, g: Array, indices: Array, axis: int) -> Array:
    places: list[Array] = list(np.indices(indices.shape, sparse=True))
    places[axis] = indices
    return _returned(call, g, lambda x: x[tuple(places)])


def _returned(call: NodeCall, g: Array, pick: Callable[[Array], Array]) -> Array:
    """Pick the values' numbers as the node picked the values, and add each gradient up there."""
    sources = pick(np.arange(call.x.size).reshape(call.x.shape))
    sums = np.bincount(np.ravel(sources), g.ravel(), call.x.size)
    return sums.astype(np.float32).reshape(call.x.shape)
