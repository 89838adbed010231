"""What a sample looks like, in few enough numbers to tell near copies and views of one scene."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from slimcast_server.graphs import Tensors

Array = NDArray[Any]

CELLS = 96  # along each side of a thumbnail. One is 20 by 11 pixels of 1080p.
EDGE_CELLS, SKETCH_CELLS = 64, 16
SKETCH_VALUES = SKETCH_CELLS**2 + 3
TENSOR_VALUES, FEWEST_VALUES = 4096, 16  # that stand for an input; fewer agree by chance
WIDEST_VIEW = 4  # times its height. What is wider is a line of text.
# In levels of 255. No cell of a near copy differs by more than a third of the picture's contrast,
# within these bounds; cells that differ by less than STEADY are unchanged.
COPY_LEVELS, STEADY = (3, 12), 5
# Near copies differ by at most this share of their values' standard deviation, and twice this share
# of their median deviation.
NOISE = 0.15
# The share of two pictures whose edges line up. It is at most 0.07 for different photos of COCO or
# ImageNet, about 0.3 for one camera with a third of its view covered, and up to 0.36 for different
# numbers in one font, which is why pictures on a plain ground need more.
SAME_VIEW, SAME_VIEW_IF_PLAIN = 0.12, 0.45
FURTHEST_SHIFT = EDGE_CELLS // 4
# A bare wall has no edges, but this share of it stays unchanged. The commonest colour, which may be
# paper or black bars, counts only in a video.
UNCHANGED, UNCHANGED_IN_VIDEO = 0.3, 0.6


@dataclass(frozen=True, eq=False)
class Look:
    values: tuple[Array, ...]  # a picture's thumbnail, (CELLS, CELLS, 3), or some of each input's
    sketch: Array  # (SKETCH_VALUES,), near to those of similar samples
    is_view: bool = False  # whether it could be a camera's, by its size and shape
    in_video: bool = False

    @classmethod
    def of_image(cls, image: Image.Image, in_video: bool = False) -> Look:
        small = image.resize((CELLS, CELLS), Image.Resampling.BOX, reducing_gap=2).convert("RGB")
        outline = _edges(small, SKETCH_CELLS, floor=1).ravel()
        colour = np.asarray(small.reduce(CELLS), np.float32).ravel() / 32
        is_view = min(image.size) >= max(EDGE_CELLS, max(image.size) / WIDEST_VIEW)
        return cls((np.asarray(small),), np.append(outline, colour), is_view, in_video)

    @classmethod
    def of_tensors(cls, feed: Tensors) -> Look:
        if image := next(filter(None, map(_as_image, feed.values())), None):
            return cls.of_image(image)
        values = tuple(_some(array, TENSOR_VALUES).astype(float) for array in feed.values())
        sketch = np.resize(_some(np.concatenate(values), SKETCH_VALUES), SKETCH_VALUES)
        return cls(values, np.arcsinh(sketch).astype(np.float32))

    def is_copy(self, other: Look) -> bool:
        """Say whether two pictures differ by noise alone. One small object that moved is more."""
        if self._change(other).max() > self._copy_levels:
            return False
        return self.is_view or self.in_video or self._is_near(other)

    def difference(self, other: Look) -> float:
        """How much two pictures differ where they do, so that small objects count."""
        return float(np.sqrt(np.square(self._change(other), dtype=np.float32).mean()))

    def likeness(self, other: Look) -> float:
        """Return 1 or more for two samples of one view, whatever the light or passes through it."""
        if self._is_near(other):
            return np.inf
        likeness, filmed = 0.0, self.in_video and other.in_video
        if filmed:
            likeness = self._unchanged(other).mean() / UNCHANGED_IN_VIDEO
        if self.is_view and other.is_view:
            unchanged = self._unchanged(other) & ~self._ground & ~other._ground
            plain = not filmed and (self._is_plain or other._is_plain)
            aligned = self._alignment(other) / (SAME_VIEW_IF_PLAIN if plain else SAME_VIEW)
            likeness = max(likeness, aligned, unchanged.mean() / UNCHANGED)
        return likeness

    def _is_near(self, other: Look) -> bool:
        """Text and digits have a median deviation of about nothing, so are never near by this."""
        if [each.shape for each in self.values] != [each.shape for each in other.values]:
            return False
        return max(each.size for each in self.values) >= FEWEST_VALUES and all(
            np.square(np.subtract(mine, theirs, dtype=float)).sum() <= noise**2 * mine.size
            for mine, theirs, noise in zip(self.values, other.values, self._noise, strict=True)
        )

    def _change(self, other: Look) -> Array:
        """Each cell's greatest change in any colour."""
        mine, theirs = self.values[0], other.values[0]
        return _greatest(np.maximum(mine, theirs) - np.minimum(mine, theirs))

    def _unchanged(self, other: Look) -> Array:
        """The cells that differ only as the whole does, when a camera changes its exposure."""
        change = self.values[0].astype(np.int16) - other.values[0]
        usual = np.sort(change[::8, ::8].reshape(-1, 3), axis=0)[(CELLS // 8) ** 2 // 2]
        return _greatest(abs(change - usual)) < STEADY

    def _alignment(self, other: Look) -> float:
        """Find the peak of the phase correlation of the edges, which lets a camera shake."""
        by_shift = np.fft.irfft2(self._phases * other._phases.conj())
        shifts = np.arange(-FURTHEST_SHIFT, FURTHEST_SHIFT + 1)
        return float(by_shift[shifts][:, shifts].max())

    @cached_property
    def _phases(self) -> Array:
        """Scaled by how much of the picture has edges, so that blank parts prove nothing."""
        image = Image.fromarray(self.values[0])
        edges = _edges(image, EDGE_CELLS, floor=0.1 + self._contrast / 100)
        spectrum = np.fft.rfft2(edges)
        return np.asarray(spectrum * (edges.std() / (abs(spectrum) + 1e-6)), np.complex64)

    @cached_property
    def _contrast(self) -> float:
        return float(self.values[0][::3, ::3].std())

    @property
    def _copy_levels(self) -> float:
        return min(max(self._contrast / 3, COPY_LEVELS[0]), COPY_LEVELS[1])

    @cached_property
    def _noise(self) -> list[float]:
        return [NOISE * _deviation(_some(each, SKETCH_VALUES)) for each in self.values]

    @cached_property
    def _ground(self) -> Array:
        """The cells that have the commonest brightness."""
        brightness = _greatest(self.values[0]).astype(np.int16)
        return np.asarray(abs(brightness - np.bincount(brightness.ravel()).argmax()) < STEADY)

    @cached_property
    def _is_plain(self) -> bool:
        """Whether the ground surrounds it, as paper does text. Black bars are half of a border."""
        return bool(np.mean([self._ground[[0, -1]], self._ground.T[[0, -1]]]) > 0.6)


def _edges(image: Image.Image, cells: int, floor: float) -> Array:
    """Return the detail, as strong in shade as in sunlight. That below `floor` levels is noise."""
    grey = np.asarray(image.convert("F").resize((cells, cells), Image.Resampling.BILINEAR))
    detail = grey - _blurred(grey)
    return np.asarray(detail / np.sqrt(_blurred(detail**2) + floor**2))


def _blurred(grey: Array) -> Array:
    for _ in range(2):
        padded = np.concatenate([grey[:1], grey, grey[-1:]])
        grey = (padded[:-2] + padded[1:-1] + padded[2:]).T / 3
    return grey


def _deviation(values: Array) -> float:
    if not values.size:
        return 0
    return float(min(values.std(), 2 * np.median(abs(values - np.median(values)))))


def _greatest(colours: Array) -> Array:
    """As `colours.max(2)`, which takes thirty times as long."""
    return np.asarray(np.maximum(np.maximum(colours[..., 0], colours[..., 1]), colours[..., 2]))


def _some(array: Array, count: int) -> Array:
    """Take up to `count` values, by a stride that is in step with no row or channel."""
    flat, prime = array.ravel(), 1_000_003
    return flat if flat.size <= count else flat[np.arange(count) * prime % flat.size]


def _as_image(array: Array) -> Image.Image | None:
    """Take a tensor for a picture if it has three channels, first or last, and a camera's size."""
    pixels = array.squeeze()
    if pixels.ndim != 3 or 3 not in pixels.shape[::2] or sorted(pixels.shape)[1] < EDGE_CELLS:
        return None
    pixels = (pixels if pixels.shape[2] == 3 else pixels.transpose(1, 2, 0)).astype(np.float32)
    darkest, span = pixels.min(), np.ptp(pixels) or 1
    return Image.fromarray(((pixels - darkest) * (255 / span)).astype(np.uint8))
