"""Figures with their 95% intervals."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Z = 1.96
DRAWS = 200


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


def resamplings(count: int) -> NDArray[Any]:
    """Return how often each sample counts, (draws, samples). In the first, each counts once."""
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), DRAWS)
    return np.vstack([np.ones(count), draws])


def bootstrapped(values: NDArray[Any]) -> Estimate:
    """Estimate a figure from its value in each of the `resamplings`."""
    low, high = np.nanpercentile(values, [2.5, 97.5]).tolist()
    return Estimate(value := float(values[0]), min(low, value), max(high, value))


def class_means(values: NDArray[Any]) -> NDArray[Any]:
    """Average (draws, classes) over the classes that are not NaN. With none, nothing was lost."""
    known = ~np.isnan(values)
    return np.where(known.any(1), np.nansum(values, 1) / known.sum(1).clip(1), 1.0)
