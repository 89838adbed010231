"""Every layer of a model, calibrated and ready to be rounded."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import TypeVar

import onnx

from slimcast_codec.packages.package import Package
from slimcast_codec.weights.quantised import Quantised
from slimcast_server.fidelity import Measure
from slimcast_server.graphs import Layer, Tensors, TrainedGrid, find_layers
from slimcast_server.packing.calibration.moments import input_moments, tap_covariances
from slimcast_server.packing.quantiser.anchoring import OldGrid, read_grids
from slimcast_server.packing.quantiser.bases import fit_bases
from slimcast_server.packing.quantiser.grids import new_quantiser
from slimcast_server.packing.quantiser.rounding import Quantiser, Rounded
from slimcast_server.packing.quantiser.trained import on_trained_grids
from slimcast_server.packing.resources.cores import on_every_core
from slimcast_server.packing.resources.paging import paged
from slimcast_server.progress import Progress

T = TypeVar("T")


@dataclass(frozen=True)
class Grids:
    """A layer that the samples do not reach has no new grid, and stays exact."""

    new: Sequence[Quantiser]
    trained: Mapping[Layer, Rounded]  # the layers that are on grids already
    old: Mapping[Package | None, Mapping[Layer, OldGrid]]  # of each base

    def are_same(self, base: Package | None, other: Package | None) -> bool:
        """Say whether a rounding that stays on one base's grids stays on the other's too."""
        return self.old.get(base, {}) == self.old.get(other, {})


def fit_grids(
    model: onnx.ModelProto,
    bases: Sequence[Package],
    trained: Sequence[TrainedGrid],
    feeds: Sequence[Tensors],
    measure: Measure,
    progress: Progress,
) -> Grids:
    """Fit each layer's bases and the scales of its steps to what the samples show."""
    layers = [replace(each, weights=paged(each.weights)) for each in find_layers(model)]
    taps = tap_covariances(model, layers, feeds)
    fitted = [(layer, fit_bases(layer, taps.get(layer.name))) for layer in layers]
    moments = input_moments(model, fitted, feeds, measure, progress)
    new = [(*each, found) for each in fitted if (found := next(moments))]
    made = on_every_core(lambda each: new_quantiser(*each), _handed_over(new))
    quantisers = list(progress(made, "Fitting the grids", len(new)))
    return Grids(quantisers, on_trained_grids(quantisers, trained), _old_grids(bases, layers))


def _old_grids(
    bases: Sequence[Package], layers: Sequence[Layer]
) -> dict[Package | None, dict[Layer, OldGrid]]:
    """Variants have most of their grids in common, and those become one object."""
    distinct = dict[bytes, OldGrid]()
    return {
        base: {
            layer: distinct.setdefault(_digest(old.form), old)
            for layer, old in read_grids(base, layers).items()
        }
        for base in bases
    }


def _digest(form: Quantised) -> bytes:
    arrays = form.bases, form.row_factors, form.column_factors, form.coefficients
    return sha256(b"".join(array.tobytes() for array in arrays)).digest()


def _handed_over(items: list[T]) -> Iterator[T]:
    """Empty the list from its front, so that each layer's moments are freed once they are used."""
    items.reverse()
    while items:
        yield items.pop()
