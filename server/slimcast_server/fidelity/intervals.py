"""Figures with their 95% intervals."""

import math
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

Z = 1.96


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


def share(hits: NDArray[Any]) -> Estimate:
    """Estimate the share of hits by Wilson's interval, which holds for few and near 100%."""
    count, value = len(hits), float(hits.mean())
    reach = Z * math.sqrt(value * (1 - value) * count + Z**2 / 4)
    low, high = ((value * count + Z**2 / 2 + way * reach) / (count + Z**2) for way in (-1, 1))
    return Estimate(value, max(low, 0.0), min(high, 1.0))


def change(before: NDArray[Any], after: NDArray[Any]) -> Estimate:
    """Estimate the change in a share of the same samples, by Agresti and Min's interval."""
    gained, lost = float((after & ~before).sum()), float((before & ~after).sum())
    count = len(before) + 2
    middle = (gained - lost) / count
    reach = Z * math.sqrt(gained + lost + 1 - (gained - lost) ** 2 / count) / count
    return Estimate((gained - lost) / len(before), middle - reach, middle + reach)
