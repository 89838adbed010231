"""Intervals for samples that share scenes, and so say less than their number suggests."""

from collections.abc import Sequence
from dataclasses import fields, is_dataclass, replace
from math import inf, sqrt
from typing import Any

from slimcast_server.fidelity.figures.fidelity import Fidelity
from slimcast_server.fidelity.figures.intervals import Estimate

# What an estimate can be, by its field's name. Any other is a share.
RANGES = {"drift": (0.0, inf), "change": (-1.0, 1.0)}
LEAST_FACTOR = 1.1  # below it, a few of many photos happen to be alike


def by_scenes(fidelity: Fidelity, sizes: Sequence[int]) -> Fidelity:
    """Widen every interval as if a scene's samples all said the same. `sizes` counts them.

    That is Kish's design effect for clusters, at its largest.
    """
    if (factor := sqrt(sum(size**2 for size in sizes) / sum(sizes))) < LEAST_FACTOR:
        return fidelity
    widened: Fidelity = _widened(fidelity, factor, "")
    return replace(widened, scenes=len(sizes))


def _widened(found: Any, factor: float, name: str) -> Any:
    if isinstance(found, Estimate):
        (least, most), value = RANGES.get(name, (0.0, 1.0)), found.value
        low, high = (value + factor * (end - value) for end in (found.low, found.high))
        return Estimate(value, max(low, least), min(high, most))
    if isinstance(found, tuple):
        return tuple(_widened(each, factor, name) for each in found)
    if is_dataclass(found) and not isinstance(found, type):
        names = (field.name for field in fields(found))
        return replace(found, **{n: _widened(getattr(found, n), factor, n) for n in names})
    return found
