"""What a layer multiplies its weights with: the windows of its input."""

from __future__ import annotations

import math
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slimcast_server.graphs import Floats, Layer, LayerNode, Sliding, attributes

SHAPES = 64  # of inputs, for which the kernel's places are kept


class Windows:
    """Draws from the input of one of a layer's nodes."""

    def __init__(self, layer: Layer, use: LayerNode) -> None:
        self._layer, self._settings = layer, attributes(use.node)
        self._sliding = lru_cache(SHAPES)(partial(Sliding.of, self._settings, layer.shape[2:]))

    def sample(
        self,
        x: NDArray[Any],
        count: int,
        rng: np.random.Generator,
        probabilities: Floats | None = None,
    ) -> Floats:
        """Draw up to `count` random windows, as (taps, windows, groups * inputs).

        A transposed convolution spreads one input value over all its taps, so it gives one tap.
        """
        layer, turned = self._layer, self._settings.get("transA")
        if layer.role.kind == "conv":
            sliding = self._sliding(x.shape[2:])
            chosen = _choose(count, rng, probabilities, len(x) * math.prod(sliding.grid))
            windows = _under_kernel(x, sliding, chosen)
            if layer.taps == 1:
                windows = windows.transpose(1, 2, 0).reshape(1, len(chosen), -1)
            return windows
        if layer.role.kind == "transposed" or turned:
            x = np.moveaxis(x, 0 if turned else 1, -1)
        rows = x.reshape(-1, x.shape[-1])
        return rows[None, _choose(count, rng, probabilities, len(rows))].astype(
            np.float32, copy=False
        )


def _under_kernel(x: NDArray[Any], sliding: Sliding, chosen: NDArray[np.intp]) -> Floats:
    sample, *corner = np.unravel_index(chosen, (len(x), *sliding.grid))
    # (axes, taps, windows): where each tap of each window lies
    places = sliding.offsets[:, :, None] + (np.array(corner) * sliding.strides[:, None])[:, None, :]
    outside = ((places < 0) | (places >= sliding.sizes[:, None, None])).any(0)
    flat = np.ravel_multi_index(tuple(places), x.shape[2:], "clip")
    windows = x.reshape(*x.shape[:2], -1)[sample, :, flat].astype(np.float32, copy=False)
    windows[outside] = 0
    return np.asarray(windows)


def _choose(
    count: int, rng: np.random.Generator, probabilities: Floats | None, available: int
) -> NDArray[np.intp]:
    """Draw one from each equal share of the probability, to repeat and miss as few as can be."""
    count = min(count, available)
    shares = (np.arange(count) + rng.random(count)) / count
    if probabilities is None:
        return (shares * available).astype(np.intp).clip(max=available - 1)
    ends = np.cumsum(probabilities, dtype=np.float64)
    return np.asarray(np.searchsorted(ends, shares * ends[-1]))
