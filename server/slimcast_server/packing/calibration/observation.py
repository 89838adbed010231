"""Running the samples, to see what each layer takes in and how much its outputs matter."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from slimcast_server.fidelity import Measure, floored, require_finite
from slimcast_server.graphs import Floats, Layer, Tensors
from slimcast_server.packing.calibration.tracing import Trace
from slimcast_server.packing.calibration.windows import Windows

log = logging.getLogger(__name__)

# These show how much each channel matters. Later batches' gradients only show where to look.
GRADIENT_BATCHES = 32
# A classifier's gradient is spread over more than this share of a layer's windows, so the later
# batches can do without it. A detector's is on a few objects.
EVENLY_SPREAD = 0.25


@dataclass(frozen=True)
class Observation:
    """What one batch showed about one layer."""

    layer: Layer
    windows: Floats  # (taps, windows, groups * inputs), the more often where they matter more
    importances: Floats | None  # each output channel's squared gradient, if that is known
    spread: float  # the share of the windows that the gradient is on, in effect


def observe(
    model: onnx.ModelProto,
    windows: Mapping[Layer, int],
    feeds: Sequence[Tensors],
    measure: Measure | None = None,
) -> Iterator[list[Observation]]:
    """Run each batch, and sample so many `windows` of each layer's input.

    With a measure, the gradients are those of a random mix of the values that it reads.
    """
    results = measure.reads if measure else ()
    uses = [(layer, node, Windows(layer, node)) for layer in windows for node in layer.nodes]
    if not uses:
        return

    def sample(
        tensors: Tensors, gradients: dict[str, Floats], rng: np.random.Generator
    ) -> list[Observation]:
        require_finite(floored({name: tensors[name] for name in results}))
        found = []
        for layer, node, source in uses:
            if (x := tensors[node.input_name]).size:
                by_channel, by_window = _energies(layer, gradients.get(node.output_name))
                seen = source.sample(x, windows[layer], rng, by_window)
                found.append(Observation(layer, seen, by_channel, _spread(by_window)))
        return found

    starts, reads = (
        [n.output_name for _, n, _ in uses],
        [*results, *(n.input_name for _, n, _ in uses)],
    )
    trace, spreads = Trace(lambda: model, starts, reads, measure), []
    if unknown := ", ".join(sorted(trace.unknown)):
        log.info("No gradients pass %s, so the package will be a little larger.", unknown)
    for batch in trace.over(feeds[:GRADIENT_BATCHES], sample):
        spreads += [each.spread for each in batch]
        yield batch
    if later := feeds[GRADIENT_BATCHES:]:
        if measure and spreads and np.median(spreads) > EVENLY_SPREAD:
            del trace  # before the next takes its memory
            trace = Trace(lambda: model, starts, reads, None)
        yield from trace.over(later, sample, GRADIENT_BATCHES)


def _spread(energies: Floats | None) -> float:
    if energies is None:
        return 1.0
    shares = energies / energies.sum()
    return float(1 / (shares @ shares) / len(shares))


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
