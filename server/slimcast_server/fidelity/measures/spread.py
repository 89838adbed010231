"""The error of plain numbers, as a share of their own spread."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from slimcast_server.fidelity.measures.measure import Array, Errors

# Channels are of different fields, such as boxes and scores, across such a gap in their variances.
FIELD_GAP = 100.0
# A pattern that is the same in every sample, such as a grid of anchors, is not the model's work.
# So a channel's variance counts as at most this many times its variance between samples.
PATTERN_SHARE = 4.0
ROUNDING = 1e-10  # of a mean square: a smaller variance is float32's
DEAD = 1e-14  # of the loudest channel's variance: float32 would lose such a channel in their sum


@dataclass(frozen=True)
class Spread:
    """A tensor's variance in each channel. Each field of channels is judged by itself."""

    axis: int | None  # None treats the whole tensor as one channel
    variances: Errors
    fields: Errors  # (fields, channels): each channel's share in each field's mean

    @staticmethod
    def of(samples: Iterable[Array], axis: int | None = None, least: float = 0.0) -> Spread:
        """Measure samples of a tensor, along `axis` or else the one whose scales differ most."""
        sums = _SpreadSums()
        for sample in samples:
            sums.add(sample, np.True_)
        return _best([sums], axis, least)

    @staticmethod
    def decided(samples: Iterable[tuple[Array, Array, Array]], axis: int | None) -> Spread:
        """Measure only what the weights decide, from each sample, its baseline and those places.

        Where the weights add to something, such as an input, the spread is that of what they add.
        """
        whole, added = _SpreadSums(), _SpreadSums()
        for sample, baseline, places in samples:
            whole.add(sample, places)
            added.add(np.subtract(sample, baseline, dtype=np.float64), places)
        return _best([whole, added], axis, 0.0)

    def errors(self, original: Array, other: Array, gate: Array | float) -> Errors:
        with np.errstate(over="ignore", invalid="ignore"):
            squares = gate * np.square(np.subtract(original, other, dtype=np.float64))
            return np.asarray(self.fields @ (_channel_means(squares, self.axis) / self.variances))

    def weights(self, original: Array, gate: Array | float) -> Array:
        shape = [-1 if axis == self.axis else 1 for axis in range(original.ndim)]
        each = self.fields.sum(0) * len(self.variances) / (self.variances * max(original.size, 1))
        return np.asarray(gate * each.reshape(shape))


class _SpreadSums:
    """Running sums of a tensor, for each place along the axes whose sizes never change."""

    def __init__(self) -> None:
        self.shape: tuple[int, ...] = ()
        self._sums: list[Array] = []  # the count, the values and their squares
        self._alike = True
        self._size = 0  # of all the samples, with the places that do not count

    @property
    def is_begun(self) -> bool:
        return bool(self._sums)

    @property
    def steady(self) -> list[int]:
        return [axis for axis, size in enumerate(self.shape) if size > 1]

    def add(self, sample: Array, counted: Array | np.bool_) -> None:
        if not sample.size:
            return
        self._size += sample.size
        sample = np.where(counted, sample.astype(np.float64), 0)
        new = [np.ones_like(sample) * counted, sample, np.square(sample)]
        if self._sums and sample.shape != self.shape:
            self._alike = False
            if sample.ndim != len(self.shape):
                new, self._sums = ([a.reshape(-1) for a in each] for each in (new, self._sums))
            sizes = zip(new[0].shape, self._sums[0].shape, strict=True)
            varying = tuple(axis for axis, (a, b) in enumerate(sizes) if a != b)
            new, self._sums = (
                [a.sum(varying, keepdims=True) for a in s] for s in (new, self._sums)
            )
        self._sums = [a + b for a, b in zip(self._sums, new, strict=True)] if self._sums else new
        self.shape = self._sums[0].shape

    def moments(self, axis: int | None) -> Errors:
        """Return each channel's variance, mean square, and share of values that count."""
        count, total, squares = self._sums
        counts = _channel_means(count, axis)
        divisors = np.where(counts > 0, counts, 1)
        means, powers = (_channel_means(each, axis) / divisors for each in (total, squares))
        variances = powers - np.square(means)
        if self._alike and count.max() > 1:
            shared = _channel_means(np.square(total) / count.clip(1), axis) / divisors
            if (powers - shared > ROUNDING * powers).any():
                repeated = counts > _channel_means(count > 0, axis)  # else no pattern can show
                most = np.where(repeated, PATTERN_SHARE * (powers - shared), np.inf)
                variances = np.minimum(variances, most)
        return np.array([variances, powers, counts * count.size / self._size])


def _best(views: Sequence[_SpreadSums], axis: int | None, least: float) -> Spread:
    if not views[0].is_begun:
        return Spread(None, np.ones(1), np.ones((1, 1)))
    axes = [a for a in views[0].steady if axis is None or a == axis % len(views[0].shape)]
    found = [_along(views, each, least) for each in axes] or [_along(views, None, least)]
    return max(found, key=lambda each: np.log(each.variances).var())


def _along(views: Sequence[_SpreadSums], axis: int | None, least: float) -> Spread:
    """Give each channel the least of its variances in the `views`."""
    moments = np.array([view.moments(axis) for view in views])
    variances, powers, shares = np.choose(moments[:, 0].argmin(0), moments)
    moving = (variances > ROUNDING * powers) & (variances > DEAD * variances.max())
    if not moving.any():
        variances, moving = np.where(powers > 0, powers, 1.0), ~moving
    variances = np.where(moving, variances, np.median(variances[moving])) + least
    ordered = np.sort(variances)
    field = np.searchsorted(ordered[1:][ordered[1:] > FIELD_GAP * ordered[:-1]], variances, "right")
    members = field == np.arange(field.max() + 1)[:, None]
    fields = members / (members & moving).sum(1, keepdims=True).clip(1)
    # Errors are averaged over all places, of which only this share can have any.
    return Spread(axis, variances * (shares[moving].mean() or 1), fields)


def _channel_means(array: Array, axis: int | None) -> Errors:
    others = tuple(other for other in range(array.ndim) if other != axis)
    count = max(math.prod(array.shape[other] for other in others), 1)
    return np.asarray(np.reshape(array.sum(others), -1) / count)
