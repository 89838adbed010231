"""Dividing the samples by use, so that the reported drift is from ones that steered nothing."""

from __future__ import annotations

from dataclasses import dataclass

from slimcast_server.errors import SamplesError
from slimcast_server.fidelity import Recording
from slimcast_server.samples import Feeds

MIN_SAMPLES = 64  # 16 to search on and 16 to check on: fewer say little about a mean
MIN_BATCHES = 8  # the same, for a model with a large fixed batch
WEIGHING_SAMPLES = 32  # an error of a third in a layer's sensitivity costs only 0.005 bit a weight
TURNS = 3  # each quarter but the search's can be the check once


@dataclass(frozen=True)
class Splits:
    calibration: Recording  # fits the grids
    # These weigh the layers. On its own calibration samples, a layer's rounding looks too good.
    weighing: Recording
    search: Recording  # chooses the step; it begins with those that weigh
    check: Recording  # gives the figures that are reported


def require_enough(feeds: Feeds) -> None:
    needed = max(MIN_SAMPLES, MIN_BATCHES * len(feeds.batches[0]))
    if feeds.samples < needed:
        hint = " If the model mixes the rows of a batch, save each sample in a file of its own."
        raise SamplesError(
            f"There are {feeds.samples} different samples, too few to measure the loss; "
            f"give at least {needed}, or use --lossless.{hint * (feeds.samples == 1)}"
        )


def split(samples: Recording, searching: bool, turn: int = 0) -> Splits:
    """Check on another quarter in each turn. Unless `searching` for a drift, more calibrate."""
    size = len(samples) // 4
    search = samples[size : 2 * size]
    weighing = search[: -(-WEIGHING_SAMPLES // samples.batch)]
    others, start = samples[:size] + samples[2 * size :], turn * size
    calibration = others[:start] + others[start + size :]
    if not searching:
        calibration = search[len(weighing) :] + calibration
    return Splits(calibration, weighing, search, others[start : start + size])
