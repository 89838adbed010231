"""What a package is to achieve."""

from __future__ import annotations

import math
from dataclasses import dataclass

from slimcast_server.errors import UsageError


@dataclass(frozen=True)
class Goal:
    """At most one of these is set. With none, the measure's default drift is the budget."""

    max_drift: float | None = None
    ratio: float | None = None
    size: int | None = None
    lossless: bool = False

    def __post_init__(self) -> None:
        numbers = {"--max-drift": self.max_drift, "--ratio": self.ratio, "--size": self.size}
        given = {option: value for option, value in numbers.items() if value is not None}
        if len(given) + self.lossless > 1:
            raise UsageError("Give only one of --max-drift, --ratio, --size and --lossless.")
        for option, value in given.items():
            if not 0 < value < math.inf:
                raise UsageError(f"{option} must be a number above zero.")

    def most_bytes(self, original_bytes: int) -> int | None:
        return self.size if self.ratio is None else max(1, int(original_bytes / self.ratio))
