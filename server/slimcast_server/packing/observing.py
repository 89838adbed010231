"""Running the samples, to see what each layer takes in and how much its outputs matter."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from slimcast_server.packing.gradients import Backward
from slimcast_server.packing.layers import Floats, Layer
from slimcast_server.packing.measures import Measure
from slimcast_server.packing.runner import Runner, Tensors
from slimcast_server.packing.windows import sample_windows


@dataclass(frozen=True)
class Observation:
    """Of one layer on one batch."""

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
    """With a measure, the gradients are those of a random mix of the values that it reads."""
    uses = [(layer, node) for layer in layers for node in layer.nodes]
    if not uses:
        return
    backward = Backward(model, {n.output[0] for _, n in uses}, measure.reads if measure else ())
    run = Runner(model, [*(node.input[0] for _, node in uses), *backward.reads])
    rng = np.random.default_rng(0)
    for feed in feeds:
        tensors = run(feed)
        weights = measure.weights(tensors) if measure else {}
        signs = {name: rng.choice([-1, 1], tensors[name].shape) for name in weights}
        gradients = backward(tensors, {n: np.sqrt(weights[n]) * signs[n] for n in weights})
        for layer, node in uses:
            if (x := tensors[node.input[0]]).size:
                by_channel, by_window = _energies(layer, gradients.get(node.output[0]))
                seen = sample_windows(layer, node, x, windows, rng, by_window)
                yield Observation(layer, seen, by_channel)


def _energies(layer: Layer, gradient: Floats | None) -> tuple[Floats | None, Floats | None]:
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
