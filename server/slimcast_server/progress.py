"""How long work tells its caller the time that is left, without printing."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from operator import length_hint
from time import monotonic
from typing import TypeVar

T = TypeVar("T")

SETTLED_SECONDS = 2.0  # after which a stage's own pace says more than the plan does


@dataclass(frozen=True)
class Status:
    stage: str
    share: float  # of the whole work's time, from 0 to 1
    seconds_left: float | None  # of the whole work; None until some of it has been timed


class Progress:
    """Tracks a job through its stages, and calls `show` with a `Status` after every step.

    The job's top-level function calls `plan`, and the functions that it calls only name their
    stages. A nested job that has its own plan is given a `part`.
    """

    def __init__(self, show: Callable[[Status], object] | None = None) -> None:
        self._show = show
        self._started, self._deadline = monotonic(), math.inf
        self._costs: dict[str, float] = {}
        self._ahead: list[tuple[str, float]] = []
        self._stage, self._stage_started = "", self._started
        self._first_share = 0.0  # above zero in a stage that was resumed
        self._cost = self._cost_before = 0.0  # of this stage, and of those that have run

    def plan(self, *stages: tuple[str, float], deadline: float | None = None) -> None:
        """Name the stages to come, in order, each with a guess at its time in any one unit.

        A stage may be left out or run again. The work ends by `deadline`, on `time.monotonic`.
        """
        if self._show:  # `silent` is shared
            self._ahead, self._costs = list(stages), dict(stages)
            self._deadline = math.inf if deadline is None else deadline

    def __call__(self, items: Iterable[T], stage: str, count: int | None = None) -> Iterator[T]:
        """Yield the items of a stage. Those with no length need their `count`."""
        count = count or length_hint(items)
        self._begin(stage, 0.0)
        for done, item in enumerate(items, 1):
            yield item
            self._report(min(done / count, 1.0) if count else 0.0)

    def at(self, stage: str, share: float) -> None:
        """Say how far a stage has come, if it is no single loop. It may begin above zero."""
        if stage == self._stage:
            self._report(share)
        else:
            self._begin(stage, share)

    def part(self, stage: str) -> Progress:
        """Return the progress of nested work, all of which is one stage of this work."""
        self._begin(stage, 0.0)
        return Progress(lambda status: self.at(stage, status.share))

    def _begin(self, stage: str, share: float) -> None:
        names = [name for name, _ in self._ahead]
        cost = self._costs.get(stage, 0.0)
        if stage in names:
            (_, cost), *self._ahead = self._ahead[names.index(stage) :]
        if not self._stage:  # imports and loading say nothing of the stages' pace
            self._started = monotonic()
        self._stage, self._stage_started, self._first_share = stage, monotonic(), share
        self._cost_before, self._cost = self._cost_before + self._cost, cost * (1 - share)
        self._report(share)

    def _report(self, share: float) -> None:
        if self._show:
            now = monotonic()
            left = min(self._seconds_left(share, now), max(self._deadline - now, 0.0))
            spent = now - self._started
            whole = spent / (spent + left) if spent else 0.0
            self._show(Status(self._stage, whole, left if left < math.inf else None))

    def _seconds_left(self, share: float, now: float) -> float:
        """Finish this stage at its own pace, and those ahead at the pace of all the work so far."""
        done, rest = share - self._first_share, 1 - share
        in_stage, before = now - self._stage_started, self._stage_started - self._started
        if done > 0 and (in_stage >= SETTLED_SECONDS or not self._cost_before):
            of_stage = in_stage * rest / done
        elif self._cost_before:
            of_stage = max(before * self._cost / self._cost_before - in_stage, 0.0) if rest else 0.0
        else:
            return math.inf
        ahead, begun = sum(cost for _, cost in self._ahead), self._cost_before + self._cost
        if not begun:
            return math.inf if ahead else of_stage
        return of_stage + ahead * (before + in_stage + of_stage) / begun


silent = Progress()
