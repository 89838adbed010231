"""The shapes and ranges of a model's inputs, from its samples or else from its declarations."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from itertools import product

import numpy as np

from slimcast_client.vision import second_inputs
from slimcast_codec.packages.description import Description, Port, Probe, ShapeRange
from slimcast_server.graphs import Tensors

# For axes of any size, when there are no samples. Convolutional networks want multiples of 32.
GUESSED_SIDES = (224, 64, 48, 32, 640, 3, 1)


def shape_ranges(feeds: Sequence[Tensors]) -> tuple[ShapeRange, ...]:
    shapes = [{name: array.shape for name, array in feed.items()} for feed in feeds]
    ranges = []
    for name in shapes[0]:
        axes = list(zip(*(shape[name] for shape in shapes), strict=False))
        ranges.append(ShapeRange(name, tuple(map(min, axes)), tuple(map(max, axes))))
    return tuple(ranges)


def candidate_probes(
    described: Description, feeds: Sequence[Tensors] | None
) -> Iterator[tuple[Probe, ...]]:
    """Yield synthetic inputs that the model may accept, the most telling first."""
    if feeds is not None:
        probes = tuple(_like_samples(port, feeds) for port in described.inputs)
        yield probes
        # Integers that must agree with each other, such as lengths, may do so at an extreme.
        for end in ("high", "low"):
            yield tuple(_pinned(probe, getattr(probe, end)) for probe in probes)
        return
    # An input's first axis is the batch, and so is any axis with that name. A later input's other
    # axes, such as a recurrent state's, may be the batch under no name.
    batch = {port.shape[0] for port in described.inputs if port.shape} - {None}
    for side, high, later in product(GUESSED_SIDES, (1, 0), (None, 1)[: len(described.inputs)]):
        yield tuple(
            _guessed(port, described, batch, later if index and later else side, high)
            for index, port in enumerate(described.inputs)
        )


def _like_samples(port: Port, feeds: Sequence[Tensors]) -> Probe:
    arrays = (feed[port.name] for feed in feeds[:32])
    lows, highs = zip(*((float(a.min()), float(a.max())) for a in arrays if a.size), strict=True)
    low, high = min(lows), max(highs)
    if np.dtype(port.dtype).kind == "f" and low != high:  # no sample's value enters the package
        low, high = float(f"{low:.2g}"), float(f"{high:.2g}")
    return Probe(port.name, port.dtype, feeds[0][port.name].shape, low, high)


def _pinned(probe: Probe, value: float) -> Probe:
    floats = np.dtype(probe.dtype).kind == "f"
    return probe if floats else Probe(probe.name, probe.dtype, probe.shape, value, value)


def _guessed(
    port: Port, described: Description, batch: Collection[object], side: int, high: int
) -> Probe:
    shape = tuple(
        size if isinstance(size, int) else side if axis and size not in batch else 1
        for axis, size in enumerate((None,) if port.shape is None else port.shape)
    )
    if how := described.preprocessing:
        filled = second_inputs(described.inputs, how).get(port.name)
        if filled is not None:
            filled = filled.repeat(port.fixed_batch or 1, 0) if filled.shape[0] == 1 else filled
            return _like_samples(port, [{port.name: filled}])
        shape = how.shape(shape[0])
        ends = [(pixel * how.scale - how.mean[0]) / how.std[0] for pixel in (0, 255)]
        return Probe(port.name, port.dtype, shape, min(ends), max(ends))
    if port.dtype.startswith("float"):
        return Probe(port.name, port.dtype, shape, -1, 1)
    return Probe(port.name, port.dtype, shape, 0, 255 if port.dtype == "uint8" and high else high)
