"""The limits that a watched rollout is held to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

from slimcast_server.publishing.errors import PublishError

RETIRED_AFTER = timedelta(days=7)  # of silence before the release was published
SECONDED = 2  # devices that a verdict needs, since any one report may be false


@dataclass(frozen=True)
class Policy:
    """When `watch` widens a rollout, and when it withdraws it.

    `min_healthy` and `max_failed` are percentages of the devices in the current step.
    """

    steps: Sequence[float] = (10, 25, 50, 100)
    min_healthy: float = 90  # percent
    max_failed: float = 5  # percent
    min_devices: int = 1  # that must be healthy
    soak: float = 300  # seconds over which a device must keep reporting healthy
    max_slowdown: float = 1.5  # a factor, on the median time of a call
    min_answers: float = 25  # percent of the answers that a call used to give; 0 for no check
    max_errors: float = 2  # percentage points more of the calls
    min_calls: int = 20  # before a device's figures count
    ignore_figures: bool = False

    def __post_init__(self) -> None:
        steps = list(self.steps)
        if not steps or steps != sorted(set(steps)) or not all(0 < s <= 100 for s in steps):
            raise PublishError("The steps must be rising percentages, such as 10,50,100.")
        shares = 0 < self.min_healthy <= 100 and 0 <= self.max_failed < 100
        if not (
            shares and self.min_devices >= 1 and 0 <= self.soak <= RETIRED_AFTER.total_seconds()
        ):
            raise PublishError(
                "--min-healthy must be above 0 and at most 100, --max-failed from 0 to under "
                "100, --min-devices at least 1, and --soak from 0 seconds to 7 days."
            )
        shares = 0 <= self.min_answers < 100 and 0 <= self.max_errors <= 100
        if not (shares and self.max_slowdown > 1 and self.min_calls >= 1):
            raise PublishError(
                "--max-slowdown must be a factor above 1, --min-answers from 0 to under 100, "
                "--max-errors from 0 to 100, and --min-calls at least 1."
            )

    def step_after(self, percent: float) -> float | None:
        return next((step for step in self.steps if step > percent), None)
