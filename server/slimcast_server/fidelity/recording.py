"""The original model's outputs on the samples, which are computed once and kept on disk."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import IO

import numpy as np
import onnx

from slimcast_server.errors import ModelError
from slimcast_server.fidelity.measures.decided import lowest
from slimcast_server.fidelity.measures.measure import Array
from slimcast_server.graphs import (
    Choice,
    Part,
    Runner,
    Tensors,
    emulate_half,
    find_choices,
    hold_choices,
    output_parts,
    output_ports,
)
from slimcast_server.progress import Progress
from slimcast_server.samples import Feeds, Origin, Spool


class NotFiniteError(ModelError):
    """The original model gives NaN or plus infinity."""


@dataclass(frozen=True)
class Recording:
    model: onnx.ModelProto
    feeds: Feeds
    outputs: Spool  # for each batch, the model's outputs, their parts, and its choices
    parts: Sequence[Part]  # those of floats
    choices: Sequence[Choice]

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

    def replayed(
        self,
        model: onnx.ModelProto,
        names: Sequence[str],
        held: bool,
        aliases: Mapping[str, str] | None = None,
    ) -> Iterator[Tensors]:
        """Yield another model's tensors on each batch, with the original's choices if `held`.

        `aliases` are that model's own names for the original's tensors.
        """
        own = {**(aliases or {})}
        choices = self._counterparts(model) if held else {}
        for theirs, ours in choices.items():
            own |= zip(_tensors(theirs), _tensors(ours), strict=True)
        model = hold_choices(emulate_half(model), list(choices.values()))
        run = Runner(model, [own.get(name, name) for name in names])
        for batch, feed in enumerate(self.feeds):
            original = self.outputs[batch] if choices else {}
            given = {**feed, **{each.indices: original[each.indices] for each in choices}}
            tensors = run({own.get(name, name): array for name, array in given.items()})
            yield floored({name: tensors[own.get(name, name)] for name in names})

    def _counterparts(self, model: onnx.ModelProto) -> dict[Choice, Choice]:
        """Pair the original's choices with the model's, by name or else by their order."""
        made = {name for node in model.graph.node for name in node.output}
        if all(made.issuperset(_tensors(choice)) for choice in self.choices):
            return {choice: choice for choice in self.choices}
        ours = find_choices(model)
        if [len(each.scores) for each in ours] != [len(each.scores) for each in self.choices]:
            raise ModelError(
                "The two models differ in their TopK, ArgMax or NMS steps, so their outputs cannot "
                "be lined up; export both alike."
            )
        return dict(zip(self.choices, ours, strict=True))


def _tensors(choice: Choice) -> tuple[str, ...]:
    return choice.indices, *choice.scores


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
    choices = find_choices(model)
    chosen = (name for choice in choices for name in _tensors(choice))
    run = Runner(emulate_half(model), [*numeric, *(part.name for part in parts), *chosen])
    for feed in progress(feeds, "Running the original"):
        require_finite(tensors := floored(run(feed)))
        outputs.append(tensors)
    floats = [part for part in parts if tensors[part.name].dtype.kind == "f"]
    return Recording(model, feeds, outputs, floats, choices)
