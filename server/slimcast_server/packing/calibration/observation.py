"""Running the samples, to see what each layer takes in and how much its outputs matter."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from slimcast_server.errors import ModelError
from slimcast_server.fidelity import Measure
from slimcast_server.graphs import Backward, Floats, Layer, Runner, Tensors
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
    trace = _Trace(model, [node for _, node in uses], measure)
    if unknown := ", ".join(sorted(trace.backward.unknown)):
        log.info("No gradients pass %s, so the package will be a little larger.", unknown)
    for feed in feeds:
        try:
            tensors, gradients = trace(feed, rng)
        except (ModelError, ArithmeticError, ValueError) as error:  # an operator's rarer forms
            if trace.measure is None:
                raise
            log.debug("The backward pass failed: %s", error)
            log.info("This graph gives no gradients, so the package will be a little larger.")
            trace = _Trace(model, [node for _, node in uses], None)
            tensors, gradients = trace(feed, rng)
        for layer, node in uses:
            if (x := tensors[node.input[0]]).size:
                by_channel, by_window = _energies(layer, gradients.get(node.output[0]))
                seen = sample_windows(layer, node, x, windows, rng, by_window)
                yield Observation(layer, seen, by_channel)


class _Trace:
    """Gives the inputs of some nodes, and the gradients of their outputs."""

    def __init__(
        self, model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], measure: Measure | None
    ) -> None:
        self.measure = measure
        starts, ends = {node.output[0] for node in nodes}, measure.reads if measure else ()
        self.backward = Backward(model, starts, ends)
        self._run = Runner(model, [*(node.input[0] for node in nodes), *self.backward.reads])

    def __call__(
        self, feed: Tensors, rng: np.random.Generator
    ) -> tuple[Tensors, dict[str, Floats]]:
        tensors = self._run(feed)
        weights = self.measure.weights(tensors) if self.measure else {}
        seeds = {
            name: np.sqrt(weight) * rng.choice([-1, 1], tensors[name].shape)
            for name, weight in weights.items()
        }
        with np.errstate(all="ignore"):
            return tensors, self.backward(tensors, seeds)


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
