"""Dividing the samples by use, so that the reported drift is from ones that steered nothing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from slimcast_server.errors import SamplesError
from slimcast_server.fidelity import Recording
from slimcast_server.samples import Feeds

MIN_SAMPLES = 64  # 16 to search on and 16 to check on: fewer say little about a mean
MIN_BATCHES = 8  # the same, for a model with a large fixed batch
WEIGHING_SAMPLES = 16  # an error of a third in a layer's sensitivity costs only 0.005 bit a weight
TURNS = 3  # each quarter but the search's can be the check once
SETTLING_BATCHES = 64  # that show the task

Recorder = Callable[[Feeds], Recording]  # runs the original


@dataclass(frozen=True)
class SampleRoles:
    calibration: Feeds  # fits the grids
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


def record_held_out(feeds: Feeds, searching: bool, record: Recorder) -> Recording:
    """Run the original on the first turn's check, and on the samples that then steer.

    Those that only calibrate need no outputs.
    """
    size = len(feeds) // 4
    return record(feeds[: size + max(size * searching, SETTLING_BATCHES)])


def split(feeds: Feeds, held: Recording, searching: bool) -> SampleRoles:
    """Check on the first quarter, and steer by the second. Unless `searching`, more calibrate."""
    size = len(feeds) // 4
    search = held[size : 2 * size]
    weighing = _weighing(search)
    steering = len(search if searching else weighing)
    return SampleRoles(feeds[size + steering :], weighing, search, held[:size])


def split_again(feeds: Feeds, refused: SampleRoles, turn: int, record: Recorder) -> SampleRoles:
    """Check on the next quarter, and steer by all before it.

    The quarter that refused holds what the search had missed, so it comes first, and is kept out of
    the calibration, where its errors would look too small.
    """
    size = len(feeds) // 4
    starts = [0, 2 * size, 3 * size]  # of each turn's check
    first, second = starts[turn - 1 : turn + 1]
    batches = feeds.batches
    calibration = batches[:first] + batches[first + size : second] + batches[second + size :]
    search = refused.check + refused.search
    check = record(feeds[second : second + size])
    return SampleRoles(replace(feeds, batches=calibration), _weighing(search), search, check)


def _weighing(search: Recording) -> Recording:
    return search[: -(-WEIGHING_SAMPLES // search.batch)]
