"""Moving a sample's pixels, after which its boxes, keypoints and maps must move by just as much."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import numpy as np

from slimcast_codec.packages.description import Layout
from slimcast_server.fidelity.recording import Recording, floored
from slimcast_server.graphs import Runner, Tensors, emulate_half

STRIDE = 32  # of most networks' coarsest grid. A shift by whole cells hardly changes their answers

Shift = tuple[int, int] | Literal["mirror"]  # pixels to the right and down, or left for right


def step_along(side: int) -> int:
    """Choose how far to shift: well beyond a box's jitter, and with most of the image in view."""
    if side < 4 * STRIDE:
        return 1 << max(side.bit_length() - 3, 0)
    return STRIDE * max(side // (8 * STRIDE), 1)


def shifted(feed: Tensors, shift: Shift, layout: Layout) -> Tensors:
    """Move the images of a feed. What leaves at one edge comes back at the other."""
    axes = (3, 2) if layout == "nchw" else (2, 1)
    return {**feed} | {
        name: np.flip(a, axes[0]).copy() if shift == "mirror" else np.roll(a, shift, axes)
        for name, a in feed.items()
        if a.ndim == 4
    }


class Shifter:
    """Runs the original on shifted samples, each of them once, for the tensors in `names`."""

    def __init__(self, seen: Recording, names: Sequence[str], layout: Layout) -> None:
        self._seen, self._names, self._layout = seen, names, layout
        self._outputs: dict[tuple[int, Shift], Tensors] = {}

    def __call__(self, batch: int, shift: Shift) -> Tensors:
        if (batch, shift) not in self._outputs:
            feed = shifted(self._seen.feeds[batch], shift, self._layout)
            self._outputs[batch, shift] = floored(self._run(feed))
        return self._outputs[batch, shift]

    @cached_property
    def _run(self) -> Runner:
        return Runner(emulate_half(self._seen.model), self._names)
