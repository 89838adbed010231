"""Rounding new weights on a previous release's grids, so that few integers change."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from slimcast_codec.packages.package import Package
from slimcast_codec.weights import trellis
from slimcast_codec.weights.entropy import Integers
from slimcast_codec.weights.quantised import Quantised
from slimcast_server.graphs import Floats, Layer
from slimcast_server.packing.calibration.moments import Moments
from slimcast_server.packing.quantiser.grids import old_quantiser
from slimcast_server.packing.quantiser.rate_distortion import LARGEST_WANTED
from slimcast_server.packing.quantiser.rounding import Quantiser, Rounded

# A grid no longer serves when more than this share of its integers is over a step from where it
# should be. A change of each then costs about what the layer costs anew.
MOST_MOVED = 0.3


@dataclass(frozen=True)
class Anchored:
    """A layer's new weights, on the grid that the previous release had for it."""

    quantiser: Quantiser
    old: Integers  # (groups, bases, inputs, outputs)
    parts: int  # of a step, that the old integers count in: 2 if they follow a trellis

    def round(self, slack: float, split: int = 1) -> Rounded:
        """Keep each old value that is within `slack` steps of the one wanted.

        Each old step is `split` new ones.
        """
        finer = max(split // self.parts, 1)
        step = self.parts * finer // split  # in new integers

        def choose(wanted: Floats, inputs: NDArray[np.intp]) -> Floats:
            old = self.old[:, :, inputs] * np.float32(finer)
            moves = (wanted - old) / step
            moved = old + step * np.rint(moves) * (np.abs(moves) > slack)
            return np.asarray(moved.clip(-LARGEST_WANTED, LARGEST_WANTED))

        return self.quantiser.round_by(step / finer, choose, step)


def read_grids(base: Package, layers: Sequence[Layer]) -> dict[Layer, Quantised]:
    """Return a package's form of each layer that has kept its name and shape."""
    tensors = {tensor.name: (part, tensor) for part, tensor in enumerate(base.manifest.tensors, 1)}
    grids = {}
    for layer in layers:
        part, tensor = tensors.get(layer.name, (0, None))
        if tensor and tensor.grid and (tensor.shape, tensor.grid.taps) == (layer.shape, layer.taps):
            blocks = map(base.block, base.indices(part))
            grids[layer] = Quantised.join([b for b in blocks if isinstance(b, Quantised)])
    return grids


def anchor(layer: Layer, old: Quantised, moments: Moments) -> Anchored | None:
    """Put the layer on its old grid, unless it has changed so much that this no longer serves."""
    quantiser, integers = old_quantiser(layer, old, moments)
    found = Anchored(quantiser, integers, 2 if trellis.find(old.matrix[: layer.block_rows]) else 1)
    moved = np.mean(found.round(1.0).quantised.coefficients != old.coefficients)
    return found if moved <= MOST_MOVED else None
