"""Where the kernel of a convolution or a pooling lies on its input."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Sizes = NDArray[np.intp]  # one for each spatial axis


@dataclass(frozen=True)
class Sliding:
    kernel: Sizes
    strides: Sizes
    dilations: Sizes
    before: Sizes  # the padding
    sizes: Sizes  # of the input
    grid: Sizes  # of the output

    @staticmethod
    def of(settings: Mapping[str, Any], *shapes: Sequence[int]) -> Sliding:
        """From a node's attributes, and the spatial shapes of its kernel, input and output."""
        kernel, sizes, *known = map(np.array, shapes)
        strides = np.array(settings.get("strides", [1] * len(kernel)))
        dilations = np.array(settings.get("dilations", [1] * len(kernel)))
        reach = (kernel - 1) * dilations + 1
        before, after = np.reshape(settings.get("pads", [0] * 2 * len(kernel)), (2, -1))
        if (mode := settings.get("auto_pad", "")).startswith("SAME"):
            total = np.maximum((-(-sizes // strides) - 1) * strides + reach - sizes, 0)
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
            after = total - before
        grid = known[0] if known else (sizes + before + after - reach) // strides + 1
        return Sliding(kernel, strides, dilations, before, sizes, grid)

    @property
    def reach(self) -> Sizes:
        return (self.kernel - 1) * self.dilations + 1

    @cached_property
    def offsets(self) -> Sizes:
        """(axes, taps): where each tap lies for the first output."""
        taps = np.indices(tuple(self.kernel)).reshape(len(self.kernel), -1)
        return np.asarray(taps * self.dilations[:, None] - self.before[:, None])

    def overlaps(self) -> Iterator[tuple[Any, Any]]:
        """For each tap, the inputs that it reads and the outputs that it reads them for."""
        for offset in self.offsets.T:
            first = np.maximum(-(offset // self.strides), 0)
            last = np.minimum((self.sizes - 1 - offset) // self.strides + 1, self.grid)
            counts, starts = np.maximum(last - first, 0), first * self.strides + offset
            inputs = map(slice, starts, starts + counts * self.strides, self.strides)
            yield (..., *inputs), (..., *map(slice, first, first + counts))
