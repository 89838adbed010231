"""Every layer of a model, calibrated and ready to be rounded."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import TypeVar

import numpy as np
import onnx

from slimcast_codec.packages.package import Package
from slimcast_codec.weights.quantised import Quantised
from slimcast_server.fidelity import Measure
from slimcast_server.graphs import Layer, Tensors, TrainedGrid, find_layers
from slimcast_server.packing.calibration.moments import input_moments, tap_covariances
from slimcast_server.packing.cores import on_every_core
from slimcast_server.packing.quantiser.anchoring import Anchored, anchor, read_grids
from slimcast_server.packing.quantiser.bases import fit_bases
from slimcast_server.packing.quantiser.grids import new_quantiser
from slimcast_server.packing.quantiser.rounding import Quantiser, Rounded
from slimcast_server.packing.quantiser.trained import on_trained_grids
from slimcast_server.progress import Progress

T = TypeVar("T")


@dataclass(frozen=True)
class Grids:
    """A layer that the samples do not reach has neither kind of grid, and stays exact."""

    new: Sequence[Quantiser]
    old: Mapping[Layer, Anchored]  # the base's, where they still serve
    trained: Mapping[Layer, Rounded]  # the layers that are on grids already
    of_bases: Mapping[Package | None, Mapping[Layer, Anchored]] = field(default_factory=dict)

    def on(self, base: Package | None) -> Grids:
        return replace(self, old=self.of_bases.get(base, {}))

    def are_same(self, base: Package | None, other: Package | None) -> bool:
        """Say whether a rounding that stays on one base's grids stays on the other's too."""
        return [*map(id, self.on(base).old.values())] == [*map(id, self.on(other).old.values())]


def fit_grids(
    model: onnx.ModelProto,
    bases: Sequence[Package],
    trained: Sequence[TrainedGrid],
    feeds: Sequence[Tensors],
    measure: Measure,
    progress: Progress,
) -> Grids:
    """Fit each layer's bases and the scales of its steps to what the samples show."""
    layers = find_layers(model)
    taps, read = tap_covariances(model, layers, feeds), [read_grids(b, layers) for b in bases]
    before = {_key(*each): each for grids in read for each in grids.items()}  # variants share many
    fitted = [(layer, fit_bases(layer, taps.get(layer.name))) for layer in layers]
    kept = [(layer, grid.bases.astype(np.float32)) for layer, grid in before.values()]
    moments = input_moments(model, fitted + kept, feeds, measure, progress)
    new = [(*each, found) for each in fitted if (found := next(moments))]
    old = [(*each, found) for each in before.values() if (found := next(moments))]
    made = on_every_core(lambda each: new_quantiser(*each), _handed_over(new))
    quantisers = list(progress(made, "Fitting the grids", len(new)))
    anchored = dict(on_every_core(lambda each: (_key(*each[:2]), anchor(*each)), _handed_over(old)))
    of_bases: dict[Package | None, Mapping[Layer, Anchored]] = {
        base: {each[0]: on for each in grids.items() if (on := anchored.get(_key(*each)))}
        for base, grids in zip(bases, read, strict=True)
    }
    return Grids(quantisers, {}, on_trained_grids(quantisers, trained), of_bases)


def _key(layer: Layer, grid: Quantised) -> tuple[Layer, bytes]:
    arrays = grid.bases, grid.row_factors, grid.column_factors, grid.coefficients
    return layer, sha256(b"".join(array.tobytes() for array in arrays)).digest()


def _handed_over(items: list[T]) -> Iterator[T]:
    """Empty the list from its front, so that each layer's moments are freed once they are used."""
    items.reverse()
    while items:
        yield items.pop()
