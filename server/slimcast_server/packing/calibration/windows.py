"""What a layer multiplies its weights with: the windows of its input."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from slimcast_server.graphs import Floats, Layer, Sliding, attributes


def sample_windows(
    layer: Layer,
    node: onnx.NodeProto,
    x: NDArray[Any],
    count: int,
    rng: np.random.Generator,
    chances: Floats | None = None,
) -> Floats:
    """Draw up to `count` random windows, as (taps, windows, groups * inputs).

    A transposed convolution spreads one input value over all its taps, so it gives one tap.
    """
    settings, choose = attributes(node), partial(_choose, count, rng, chances)
    if layer.role.kind == "conv":
        windows = _convolution(x, layer.shape[2:], settings, choose)
        if layer.taps == 1:
            windows = windows.transpose(1, 2, 0).reshape(1, windows.shape[1], -1)
        return windows
    if layer.role.kind == "transposed" or settings.get("transA"):
        x = np.moveaxis(x, 0 if settings.get("transA") else 1, -1)
    rows = x.reshape(-1, x.shape[-1])
    return rows[None, choose(len(rows))].astype(np.float32)


def _convolution(
    x: NDArray[Any],
    kernel: tuple[int, ...],
    settings: dict[str, Any],
    choose: Callable[[int], NDArray[np.intp]],
) -> Floats:
    sliding = Sliding.of(settings, kernel, x.shape[2:])
    grid = (len(x), *sliding.grid)
    sample, *corner = np.unravel_index(choose(math.prod(grid)), grid)
    # (axes, taps, windows): where each tap of each window lies
    places = sliding.offsets[:, :, None] + (np.array(corner) * sliding.strides[:, None])[:, None, :]
    inside = ((places >= 0) & (places < sliding.sizes[:, None, None])).all(0)
    windows = np.moveaxis(x, 1, -1)[(sample, *np.where(inside, places, 0))].astype(np.float32)
    windows[~inside] = 0
    return np.asarray(windows)


def _choose(
    count: int, rng: np.random.Generator, chances: Floats | None, available: int
) -> NDArray[np.intp]:
    """Draw one from each equal share of the chances, which repeats and misses as few as can be."""
    count = min(count, available)
    ends = np.cumsum(np.ones(available) if chances is None else chances, dtype=np.float64)
    shares = (np.arange(count) + rng.random(count)) / count
    return np.asarray(np.searchsorted(ends, shares * ends[-1]))
