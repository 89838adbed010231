"""Running the samples, to see what each layer takes in and how much its outputs matter."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from slimcast_server.fidelity import Measure
from slimcast_server.graphs import Floats, Layer, Tensors
from slimcast_server.packing.calibration.tracing import Trace
from slimcast_server.packing.calibration.windows import sample_windows

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Observation:
    """What one batch showed about one layer."""

    layer: Layer
    windows: Floats  # (taps, windows, groups * inputs), the more often where they matter more
    importances: Floats | None  # each output channel's squared gradient, if that is known


def observe(
    model: onnx.ModelProto,
    layers: Sequence[Layer],
    feeds: Iterable[Tensors],
    windows: int,
    measure: Measure | None = None,
) -> Iterator[Observation]:
    """Run each batch, and sample each layer's input.

    With a measure, the gradients are those of a random mix of the values that it reads.
    """
    uses = [(layer, node) for layer in layers for node in layer.nodes]
    if not uses:
        return
    rng = np.random.default_rng(0)
    nodes = [node for _, node in uses]
    trace = Trace(model, [n.output[0] for n in nodes], [n.input[0] for n in nodes], measure)
    if unknown := ", ".join(sorted(trace.unknown)):
        log.info("No gradients pass %s, so the package will be a little larger.", unknown)
    for feed in feeds:
        tensors, gradients = trace(feed, rng)
        for layer, node in uses:
            if (x := tensors[node.input[0]]).size:
                by_channel, by_window = _energies(layer, gradients.get(node.output[0]))
                seen = sample_windows(layer, node, x, windows, rng, by_window)
                yield Observation(layer, seen, by_channel)


def _energies(layer: Layer, gradient: Floats | None) -> tuple[Floats | None, Floats | None]:
    """Sum the squared gradient for each output channel, and for each window."""
    if gradient is None:
        return None, None
    if layer.role.kind == "dense":
        gradient = gradient.reshape(-1, gradient.shape[-1])
    with np.errstate(over="ignore"):
        squares = np.square(gradient).reshape(*gradient.shape[:2], -1)
        by_channel, by_window = squares.sum((0, 2)), squares.sum(1).ravel()
        if not 0 < by_channel.sum() < np.inf:
            return None, None
    # A transposed convolution has more outputs than windows.
    return by_channel, None if layer.role.kind == "transposed" else by_window
