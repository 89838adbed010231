"""Dividing the samples by use, so that the reported drift is from ones that steered nothing."""

from __future__ import annotations

from dataclasses import dataclass, replace

from slimcast_server.errors import SamplesError
from slimcast_server.fidelity import Original, Recording
from slimcast_server.samples import Feeds

MIN_SAMPLES = 64  # 16 to search on and 16 to check on: fewer say little about a mean
MIN_BATCHES = 8  # the same, for a model with a large fixed batch
SENSITIVITY_SAMPLES = 16  # an error of a third in a sensitivity costs only 0.005 bit a weight
CHECKING_QUARTERS = (0, 2, 3)  # in turn: each but the search's
SETTLING_BATCHES = 64  # that show the task


@dataclass(frozen=True)
class SampleRoles:
    calibration: Feeds  # fits the grids
    search: Recording  # chooses the step
    check: Recording  # gives the figures that are reported
    turn: int = 0  # how many checks have refused a package, and now steer

    @property
    def sensitivity(self) -> Recording:
        """These do not calibrate, for on such samples a layer's rounding looks too good."""
        return self.search[: -(-SENSITIVITY_SAMPLES // self.search.batch)]


def split(original: Original, searching: bool) -> tuple[SampleRoles, Recording]:
    """Check on the first quarter, and steer by the second. Unless `searching`, more calibrate.

    Also return the outputs that may show the task. Samples that only calibrate need none.
    """
    _require_enough(feeds := original.feeds)
    quarter = len(feeds) // 4
    steering = quarter if searching else 0
    recorded = original.record(feeds[: quarter + max(steering, SETTLING_BATCHES)])
    check, unchecked = recorded[:quarter], recorded[quarter:]
    roles = SampleRoles(feeds[2 * quarter :], unchecked[:quarter], check)
    if not searching:
        roles = replace(roles, calibration=feeds[quarter + len(roles.sensitivity) :])
    return roles, unchecked


def split_again(original: Original, refused: SampleRoles) -> SampleRoles:
    """Check on the next quarter, and steer by all before it.

    The quarter that refused holds what the search had missed, so it comes first, and is kept out of
    the calibration, where its errors would look too small.
    """
    feeds, quarter = original.feeds, len(original.feeds) // 4
    old, new = (quarter * CHECKING_QUARTERS[turn] for turn in (refused.turn, refused.turn + 1))
    batches = feeds.batches
    rest = batches[:old] + batches[old + quarter : new] + batches[new + quarter :]
    search, check = refused.check + refused.search, original.record(feeds[new : new + quarter])
    return SampleRoles(replace(feeds, batches=rest), search, check, refused.turn + 1)


def _require_enough(feeds: Feeds) -> None:
    needed = max(MIN_SAMPLES, MIN_BATCHES * len(feeds.batches[0]))
    if feeds.samples < needed:
        hint = " If the model mixes the rows of a batch, save each sample in a file of its own."
        raise SamplesError(
            f"There are {feeds.samples} different samples, too few to measure the loss; "
            f"give at least {needed}, or use --lossless.{hint if feeds.samples == 1 else ''}"
        )
