"""An object's mask as labels store it, in outlines or in runs, and as pixels at any size."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Region:
    """The part of a mask that holds all of its pixels."""

    left: int
    top: int
    pixels: NDArray[np.bool_]  # (height, width)

    @cached_property
    def area(self) -> int:
        return int(np.count_nonzero(self.pixels))

    @property
    def corners(self) -> tuple[int, int, int, int]:
        height, width = self.pixels.shape
        return self.left, self.top, self.left + width, self.top + height

    def shared(self, other: Region) -> int:
        """Count the pixels that are in both."""
        return int(np.count_nonzero(self._within(other) & other._within(self)))

    def _within(self, other: Region) -> NDArray[np.bool_]:
        left, top, right, bottom = np.subtract(other.corners, (self.left, self.top) * 2).clip(0)
        inside = self.pixels[top:bottom, left:right]
        return inside if inside.size else np.zeros((0, 0), bool)


@dataclass(frozen=True)
class Outlines:
    polygons: Sequence[NDArray[np.float64]]  # each (points, 2), in shares of the image's sides

    def region(self, size: tuple[int, int]) -> Region:
        """Take the pixels whose centres lie in any of the polygons."""
        polygons = [each * size - 0.5 for each in self.polygons]  # a centre is now a whole number
        points = np.ceil(np.concatenate(polygons)).clip(0, size).astype(int)
        start, sides = points.min(0), np.ptp(points, axis=0)
        pixels = np.any([_filled(each - start, *sides) for each in polygons], 0)
        return Region(int(start[0]), int(start[1]), pixels)


@dataclass(frozen=True)
class Runs:
    """COCO's run-length encoding: down each column in turn, beginning outside the object."""

    ends: NDArray[np.int64]  # of each run
    width: int
    height: int

    def region(self, size: tuple[int, int]) -> Region:
        """Give each pixel the value of the stored pixel at its centre."""
        columns, rows = (
            (2 * np.arange(side) + 1) * stored // (2 * side)
            for side, stored in zip(size, (self.width, self.height), strict=True)
        )
        last = self.ends[1::2].max(initial=0) - 1
        left, right = np.searchsorted(
            columns, (self.ends[0] // self.height, last // self.height + 1)
        )
        places = columns[left:right, None] * self.height + rows
        return Region(int(left), 0, (np.searchsorted(self.ends, places, "right") % 2 == 1).T)


def _filled(polygon: NDArray[np.float64], width: int, height: int) -> NDArray[np.bool_]:
    """A point is inside if an odd count of edges cross its row to its left."""
    starts, stops = polygon, np.roll(polygon, -1, 0)
    rows = np.arange(height)[:, None]
    rows, edges = np.nonzero((starts[:, 1] <= rows) != (stops[:, 1] <= rows))
    (x, y), (across, down) = starts[edges].T, (stops - starts)[edges].T
    columns = np.ceil(x + (rows - y) * across / down).clip(0, width).astype(int)
    crossings = np.zeros((height, width + 1), bool)
    np.logical_xor.at(crossings, (rows, columns), True)
    return np.asarray(np.logical_xor.accumulate(crossings, 1)[:, :width])
