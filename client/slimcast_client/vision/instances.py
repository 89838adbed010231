"""An object's mask, mixed from a detector's prototypes. The server judges with this code too."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Optional

import numpy as np
from numpy.typing import NDArray

from slimcast_client.runtimes.errors import InferenceError

if TYPE_CHECKING:
    from slimcast_client.vision.boxes import Boxes
    from slimcast_client.vision.preprocessing import Placement

Array = NDArray[Any]
Pixels = NDArray[np.bool_]  # (height, width)

STEPS = 128  # to which the way from one cell to the next is rounded, so that it fits in 7 bits
SLACK = 1e-3  # pixels by which rounding may have pushed a box's side past a whole number
LEVEL = 1e-12  # stands in for a slope of 0, as a divisor


@dataclass(frozen=True)
class _Span:
    """The pixels of a box along one axis, and where each lies among the prototypes' cells."""

    pixels: slice
    cells: slice  # at least two
    begin: float  # the first pixel's centre, in cells from that of the first of `cells`
    step: float  # a pixel's length, in cells

    @staticmethod
    def of(low: float, high: float, origin: float, step: float, count: int) -> _Span:
        """Take the pixels from `low` to `high`, as Ultralytics does, that the model has seen.

        Pixel 0 begins `origin` cells into the `count` that there are, and is `step` cells long.
        """
        first = math.ceil(max(low - SLACK, -origin / step - 0.5))
        stop = max(first, math.ceil(min(high - SLACK, (count - origin) / step - 0.5)))
        begin, end = (origin + (pixel + 0.5) * step - 0.5 for pixel in (first, stop))
        start = min(max(math.floor(begin), 0), count - 2)
        cells = slice(start, min(max(math.ceil(end), start + 1), count - 1) + 1)
        return _Span(slice(first, stop), cells, begin - start, step)

    def between(self) -> tuple[Array, Array]:
        """Return the cell before each pixel, and the share of the way on to the next, under 1."""
        places = np.arange(self.pixels.stop - self.pixels.start) * self.step + self.begin
        places = np.maximum(places, 0)
        cells = np.minimum(places.astype(np.intp), self.cells.stop - self.cells.start - 2)
        return cells, np.minimum(places - cells, 1 - 0.5 / STEPS).astype(np.float32)


@dataclass(frozen=True, eq=False)
class InstanceMask:
    """A mask kept as the few logits under its box. Its pixels are made only when asked for."""

    logits: Array  # (rows' cells, columns' cells)
    rows: _Span
    columns: _Span
    size: tuple[int, int]  # the image's width and height

    @property
    def window(self) -> tuple[slice, slice]:
        """The image's rows and columns outside which the mask is empty."""
        return self.rows.pixels, self.columns.pixels

    def patch(self, out: Optional[Pixels] = None) -> Pixels:
        """Return the pixels of the `window`: those where the bilinear logits are over 0.

        Down a column, the logit is linear from one cell to the next. So it is enough to find
        where it crosses 0, and the work on each pixel is then a sum of two bytes.
        """
        cells, shares = self.columns.between()
        widths = np.bincount(cells, minlength=self.logits.shape[1] - 1)
        lines = (self.logits[:, 1:] - self.logits[:, :-1]).repeat(widths, 1)
        lines *= shares
        lines += self.logits[:, :-1].repeat(widths, 1)
        falls = lines[:-1] - lines[1:]
        falls[falls == 0] = LEVEL
        crossings = (np.divide(lines[:-1], falls).clip(0, 1) * STEPS + 0.5).astype(np.uint8)
        # A byte's top bit says "outside". It flips when a pixel's steps reach the crossing.
        starts = (falls > 0) * np.uint8(128) - crossings
        cells, shares = self.rows.between()
        sums = starts.take(cells, 0)
        sums += (shares * STEPS).astype(np.uint8)[:, None]
        return np.asarray(np.less(sums, 128, out=out))

    def pixels(self) -> Pixels:
        mask = np.zeros(self.size[::-1], bool)
        self.patch(mask[self.window])
        return mask

    def rle(self) -> dict[str, Any]:
        """Return COCO's compressed run lengths, as `pycocotools.mask.encode` would, in text."""
        (width, height), (rows, columns) = self.size, self.window
        changes = np.diff(self.patch(), axis=0, prepend=False, append=False)
        y, x = np.divmod(np.flatnonzero(changes), changes.shape[1])
        # A run that ends at the foot of a column and goes on at the top of the next is one run.
        edges, times = np.unique((x + columns.start) * height + y + rows.start, return_counts=True)
        edges = edges[(times == 1) & (edges < width * height)]
        runs = np.diff(edges, prepend=0, append=width * height)
        return {"size": [height, width], "counts": _as_text(runs)}


def instance_masks(
    boxes: Boxes,
    prototypes: Array,
    seen: tuple[int, int],
    place: Placement,
    size: Optional[tuple[int, int]] = None,
) -> list[InstanceMask]:
    """Return the masks of boxes that are `in_image`, at the image's size or at another `size`.

    The `prototypes`, (maps, height, width), cover an input whose width and height are `seen`.
    """
    size, counts = size or place.image, prototypes.shape[:0:-1]
    cells = np.divide(counts, seen)  # in one of the input's pixels, across and down
    origins, steps = cells * (place.left, place.top), cells * (place.width, place.height) / size
    across, down = zip(origins.tolist(), steps.tolist(), counts)
    corners = boxes.corners * np.tile(np.divide(size, place.image), 2)
    masks = []
    for (x1, y1, x2, y2), mix in zip(corners.tolist(), boxes.extra.astype(np.float32)):
        rows, columns = _Span.of(y1, y2, *down), _Span.of(x1, x2, *across)
        logits = mix @ prototypes[:, rows.cells, columns.cells].swapaxes(0, 1)
        if not np.isfinite(logits).all():
            raise InferenceError("The model's masks are not numbers; check the input's range.")
        masks.append(InstanceMask(logits, rows, columns, size))
    return masks


def _as_text(runs: Array) -> str:
    """Write each run, less the one two before it, in signed groups of 5 bits, lowest first."""
    values = runs.astype(np.int64)
    values[3:] -= runs[1:-2]
    shifted = values[:, None] >> np.arange(0, 40, 5)
    more = (shifted < -16) | (shifted >= 16)
    used = np.hstack([np.ones((len(values), 1), bool), more[:, :-1]])
    letters: Array = (shifted & 31) + 32 * more + ord("0")
    return bytes(letters[used].astype(np.uint8)).decode()
