"""The original model's outputs on the samples, which are computed once and kept on disk."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import IO

import numpy as np
import onnx

from slimcast_server.errors import ModelError
from slimcast_server.fidelity.measures.decided import lowest
from slimcast_server.fidelity.measures.measure import Array
from slimcast_server.graphs import Part, Runner, Tensors, emulate_half, output_parts, output_ports
from slimcast_server.progress import Progress
from slimcast_server.samples import Feeds, Origin, Spool


class NotFiniteError(ModelError):
    """The original model gives NaN or plus infinity."""


@dataclass(frozen=True)
class Recording:
    model: onnx.ModelProto
    feeds: Feeds
    outputs: Spool  # for each batch, the model's outputs and their parts
    parts: Sequence[Part]  # those of floats

    def __len__(self) -> int:
        return len(self.feeds)

    def __getitem__(self, batches: slice) -> Recording:
        return replace(self, feeds=self.feeds[batches], outputs=self.outputs[batches])

    def __add__(self, other: Recording) -> Recording:
        feeds = replace(self.feeds, batches=self.feeds.batches + other.feeds.batches)
        return replace(self, feeds=feeds, outputs=self.outputs + other.outputs)

    @property
    def batch(self) -> int:
        return len(self.feeds.batches[0])

    @property
    def origins(self) -> list[Origin]:
        return [each for batch in range(len(self)) for each in self.feeds.origins_of(batch)]


def floored(tensors: Tensors) -> dict[str, Array]:
    """Replace minus infinity, so that a place that two models both mask has no error."""
    masked = (n for n, a in tensors.items() if a.dtype.kind == "f" and a.min(initial=0) < lowest(a))
    return {**tensors, **{n: np.maximum(tensors[n], lowest(tensors[n])) for n in masked}}


def require_finite(outputs: Tensors) -> None:
    if not all(np.isfinite(array).all() for array in outputs.values()):
        raise NotFiniteError(
            "The original model gives NaN or infinity on a sample, so no loss can be "
            "measured; check the preprocessing, or use --lossless."
        )


def record(
    model: onnx.ModelProto,
    feeds: Feeds,
    file: IO[bytes],
    progress: Progress,
    parts: Sequence[Part] | None = None,
) -> Recording:
    """Run the original, and keep its outputs in `file`, with their `parts` or else the graph's."""
    parts, outputs = output_parts(model) if parts is None else parts, Spool(file)
    numeric = [port.name for port in output_ports(model) if port.dtype != "other"]
    run = Runner(emulate_half(model), [*numeric, *(part.name for part in parts)])
    for feed in progress(feeds, "Running the original"):
        require_finite(tensors := floored(run(feed)))
        outputs.append(tensors)
    floats = [part for part in parts if tensors[part.name].dtype.kind == "f"]
    return Recording(model, feeds, outputs, floats)
