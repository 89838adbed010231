"""Finding the level at which a size or a drift comes just under its target."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from slimcast_server.packing.assembly import Rounding

MAX_TRIALS = 16
LONGEST_MOVE = 2.0  # in the level's logarithm, while the target is not yet bracketed


@dataclass(frozen=True)
class LevelTrial:
    level: float
    rounding: Rounding
    value: float


@dataclass(frozen=True)
class Search:
    slope: float  # a guess at how the value's logarithm follows the level's
    tolerance: float  # stop this close under the target, as a share of it
    resolution: float  # or when levels this close, as a share, lie on both sides of it

    def run(
        self,
        attempt: Callable[[float], LevelTrial],
        target: float,
        start: float,
        levels: tuple[float, float],
    ) -> LevelTrial:
        """Return the trial nearest under `target` or, if all `levels` are over it, the last one."""
        aim = math.log(target * (1 - self.tolerance / 2))
        under: LevelTrial | None = None
        over = last = None  # (level, value), as logarithms
        level = start
        for _ in range(MAX_TRIALS):
            trial = attempt(level := min(max(level, levels[0]), levels[1]))
            point = (math.log(level), math.log(min(max(trial.value, 1e-30), 1e30)))
            if trial.value <= target:
                under = trial
            else:
                over = point
            if (1 - self.tolerance) * target <= trial.value <= target:
                break
            if under and over:
                ends = (math.log(under.level), math.log(max(under.value, 1e-30))), over
                if abs(ends[0][0] - ends[1][0]) < self.resolution:
                    break
                level = math.exp(_interpolate(*ends, aim))
                continue
            move = (aim - point[1]) / self._slope(last, point)
            if level == levels[move > 0]:
                break
            level, last = level * math.exp(min(max(move, -LONGEST_MOVE), LONGEST_MOVE)), point
        return under or trial

    def _slope(self, last: tuple[float, float] | None, point: tuple[float, float]) -> float:
        """Measure the slope, but keep it near the guess, since rounding makes values jitter."""
        if last is None or last[0] == point[0]:
            return self.slope
        measured = (point[1] - last[1]) / (point[0] - last[0])
        return self.slope * min(max(measured / self.slope, 0.2), 5)


def _interpolate(first: tuple[float, float], second: tuple[float, float], aim: float) -> float:
    """Guess where the aim lies, but keep off both ends, so that the bracket always narrows."""
    share = (aim - first[1]) / (second[1] - first[1])
    return first[0] + min(max(share, 0.1), 0.9) * (second[0] - first[0])
