"""Each tensor's INT8 scale: the one at which its rounding and its clipping cost the task least."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from numpy.typing import NDArray

from slimcast_codec.packages.description import Int8Form
from slimcast_server.fidelity import Measure
from slimcast_server.graphs import Floats, Runner, Scale, Tensors
from slimcast_server.packing.calibration.tracing import Trace
from slimcast_server.progress import Progress

BINS = 1024
SHARES = np.geomspace(1, 1 / 64, 49)  # of a tensor's extremes, at which its range may end
# Clipping errs in one direction, so its errors add up where those of rounding average out.
CLIPPING = 4.0
EDGE = 0.75  # values from this share of a bound up to it show how much a value there matters

Extremes = Mapping[str, Floats]  # (2, channels): the least and the greatest values
Vector = NDArray[np.float64]


@dataclass(frozen=True)
class Ranges:
    scales: Mapping[str, Scale]
    losses: Mapping[str, float]  # of rounding each tensor, in the measure's default budgets


def measure_extremes(
    model: onnx.ModelProto, names: Sequence[str], feeds: Iterable[Tensors]
) -> Extremes:
    """Find each channel's extremes, and zero. A tensor of changing width counts as one channel."""
    run, found = Runner(model, names, place="gpu if any"), dict[str, Floats]()
    for feed in feeds:
        for name, x in run(feed).items():
            others = tuple(axis for axis in range(x.ndim) if axis != 1)
            ends = np.stack([x.min(others, initial=0), x.max(others, initial=0)]).reshape(2, -1)
            both = [found.get(name, ends), np.nan_to_num(ends, posinf=0, neginf=0)]
            if both[0].shape != ends.shape:
                both = [np.array([[each.min()], [each.max()]]) for each in both]
            found[name] = np.stack([np.min(both, (0, 1)), np.max(both, (0, 1))])
    return found


def choose_ranges(
    model: onnx.ModelProto,
    form: Int8Form,
    groups: Sequence[Sequence[str]],
    extremes: Extremes,
    gains: Mapping[str, Floats],
    feeds: Sequence[Tensors],
    measure: Measure,
    progress: Progress,
) -> Ranges:
    """Give each group of tensors one scale, for its values after their channels' `gains`."""
    histograms: dict[str, _Histogram] = {}
    for group in groups:
        ends = np.hstack([extremes[name] * gains.get(name, 1) for name in group])
        histograms |= {name: _Histogram(float(ends.min()), float(ends.max())) for name in group}

    def tally(tensors: Tensors, gradients: dict[str, Floats], _: object) -> dict[str, Vector]:
        found = {}
        for name, histogram in histograms.items():
            values, gradient = tensors[name], gradients.get(name)
            if name in gains:
                gain = gains[name].reshape(-1, *[1] * (values.ndim - 2))
                values, gradient = values * gain, None if gradient is None else gradient / gain
            found[name] = histogram.tally(values, gradient)
        return found

    trace = Trace(lambda: model, list(histograms), list(histograms), measure)
    for tallies in progress(trace.over(feeds, tally), "Choosing INT8's ranges", len(feeds)):
        for name, histogram in histograms.items():
            histogram.add(tallies[name])
    scales, losses = dict[str, Scale](), dict[str, float]()
    for group in groups:
        lows, highs = histograms[group[0]].bounds(form)
        each = [histograms[name].losses(lows, highs) for name in group]
        best = np.unravel_index(np.sum(each, 0).argmin(), each[0].shape)
        low, high = (np.broadcast_to(b, each[0].shape).item(best) for b in (lows, highs))
        step = max(float(high - low) / 255, 1e-12)
        scales |= dict.fromkeys(group, Scale(step, round(-low / step) if form == "cpu" else 0))
        losses |= {
            name: float(loss[best]) / measure.default_budget**measure.power
            for name, loss in zip(group, each, strict=True)
            if histograms[name].has_gradients
        }
    usual = float(np.median(list(losses.values()) or [1 / len(scales)]))
    return Ranges(scales, dict.fromkeys(scales, usual) | losses)


class _Histogram:
    """How many of a tensor's values lie in each bin, and the sum of their squared gradients."""

    def __init__(self, low: float, high: float) -> None:
        self._low, self._high, self._width = low, high, max(high - low, 1e-12) / BINS
        self._counts, self._weights, self._batches = np.zeros(BINS), np.zeros(BINS), 0

    @property
    def has_gradients(self) -> bool:
        return bool(0 < self._weights.sum() < np.inf)

    def tally(self, values: Floats, gradient: Floats | None) -> Vector:
        """Return one batch's counts and weights. Zeros are left out: every scale has them."""
        counted = (values != 0) & np.isfinite(values)
        places = slice(None) if counted.all() else np.flatnonzero(counted)
        bins = values.ravel()[places] - np.float32(self._low)
        bins /= np.float32(self._width)
        bins = bins.clip(0, BINS - 1, out=bins).astype(np.intp)
        weights = np.zeros(BINS)
        if gradient is not None:
            weights += np.bincount(bins, np.square(gradient.ravel()[places], dtype=float), BINS)
        return np.stack([np.bincount(bins, minlength=BINS), weights])

    def add(self, tally: Vector) -> None:
        self._counts += tally[0]
        self._weights += tally[1]
        self._batches += 1

    def bounds(self, form: Int8Form) -> tuple[Vector, Vector]:
        """Return the lower and the upper bounds to try, which broadcast against each other."""
        if form == "cpu":
            return self._low * SHARES[:, None], self._high * SHARES
        largest = max(-self._low, self._high) * SHARES
        return -largest * 128 / 127, largest

    def losses(self, lows: Vector, highs: Vector) -> Vector:
        weights = (self._weights if self.has_gradients else self._counts) / self._batches
        centres = self._low + self._width * (np.arange(BINS) + 0.5)
        (below, under), (above, over) = (
            self._beyond(sign * bounds, sign * centres, weights)
            for sign, bounds in ((-1, lows), (1, highs))
        )
        rounding = (weights.sum() - below - above) * np.square((highs - lows) / 255) / 12
        return np.asarray(rounding + CLIPPING * (under + over))

    def _beyond(self, bounds: Vector, centres: Vector, weights: Vector) -> tuple[Vector, Vector]:
        """Return the weight of the values past each bound, and the loss from clipping them.

        Far into a sigmoid's tail a value has no gradient, but clipping takes it to where it has.
        So a clipped value counts at least as much as those at the bound.
        """
        excess = (centres - bounds[..., None]).clip(0)
        edge = (excess == 0) & (centres >= EDGE * bounds[..., None] - self._width)
        at_edge = (edge @ weights) / (edge @ self._counts).clip(1)
        least = at_edge[..., None] * self._counts
        return (excess > 0) @ weights, (np.maximum(weights, least) * np.square(excess)).sum(-1)
