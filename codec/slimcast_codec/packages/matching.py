"""Finding each tensor's forerunner in an earlier package, whatever an exporter has called it.

Exporters number their tensors, so a name may be gone, or may now belong to another layer.
Retrained weights still correlate with what they were, and with nothing else.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, Sequence

import numpy as np
from numpy.typing import NDArray

from slimcast_codec.packages.package import Package
from slimcast_codec.weights.blocks import Exact

SAMPLED = 2048  # values of a tensor, with which unrelated ones correlate by about 0.02
NEIGHBOURS = 128  # of one shape, on either side in order, so that the time stays linear
NAME_BONUS = 0.1  # the same name wins unless another tensor correlates by this much more


@dataclass(frozen=True)
class Fingerprint:
    name: str
    shape: tuple[int, ...]
    values: NDArray[np.float64]  # centred, and of length 1 or 0

    @staticmethod
    def of(name: str, shape: tuple[int, ...], values: NDArray[Any]) -> Fingerprint:
        """`values` begin with the tensor's first, in the order in which it is stored."""
        with np.errstate(all="ignore"):
            sample = np.nan_to_num(values.reshape(-1)[:SAMPLED].astype(float), posinf=0, neginf=0)
            sample -= sample.mean()
            return Fingerprint(name, shape, np.nan_to_num(sample / np.linalg.norm(sample)))


def fingerprints(package: Package) -> list[Fingerprint]:
    """One for each tensor. Int8 weights are taken as they were before their second rounding."""
    found = []
    for part, tensor in enumerate(package.manifest.tensors, 1):
        block = package.block(package.indices(part)[0])
        if isinstance(block, Exact):
            is_float = tensor.dtype.startswith("float") and tensor.width > 1
            values = block.data.view(f"<{'f' if is_float else 'i'}{tensor.width}")
        else:
            rows = -(-SAMPLED // (block.bases.shape[1] * len(block.column_factors)))
            values = replace(block.part(0, rows), units=None).weights()
        found.append(Fingerprint.of(tensor.name, tensor.shape, values))
    return found


def forerunners(new: Sequence[Fingerprint], old: Sequence[Fingerprint]) -> list[int | None]:
    """For each new tensor, the place of the most similar old one, if any has its shape."""
    alike: dict[object, list[int]] = defaultdict(list)
    for place, each in enumerate(old):
        alike[each.shape, len(each.values)].append(place)
    named = {(each.name, each.shape, len(each.values)): place for place, each in enumerate(old)}
    ranks: dict[object, int] = defaultdict(int)
    found = []
    for each in new:
        kind = each.shape, len(each.values)
        ranks[kind] += 1
        near = alike[kind][max(ranks[kind] - NEIGHBOURS, 0) : ranks[kind] + NEIGHBOURS]
        scores = {place: each.values @ old[place].values for place in near}
        if (namesake := named.get((each.name, *kind))) is not None:
            scores[namesake] = each.values @ old[namesake].values + NAME_BONUS
        found.append(max(scores, key=scores.__getitem__, default=None))
    return found
