"""Choosing widths that meet a budget of multiply-accumulates."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

from slimcast_server.pruning.analysis.channels import Channels, Group
from slimcast_server.pruning.analysis.strands import Indices
from slimcast_server.pruning.errors import BudgetError
from slimcast_server.pruning.widths import Knobs, Scores, best_first, knobs_for

TOLERANCE = 0.02  # of the MACs asked for
MOST_TRIED = 5000  # choices of widths, when the cheapest steps miss the budget

Widths = tuple[int, ...]


@dataclass(frozen=True)
class Budget:
    """How far to prune: the fraction of the MACs to keep, and the multiple for layer widths."""

    macs: float  # the fraction to keep
    multiple: int = 8  # what widths are rounded to

    def __post_init__(self) -> None:
        if not (0 < self.macs <= 1 and self.multiple >= 1):
            raise BudgetError(
                "--macs is the fraction of the MACs to keep, above 0 and at most 1, and "
                "--multiple must be 1 or more."
            )

    def is_used(self, macs: float) -> bool:
        """Say whether this share of the MACs is not far under the budget."""
        return macs >= (1 - TOLERANCE) * self.macs


def cut_lowest(
    channels: Channels, groups: Sequence[Group], scores: Scores, budget: Budget, floor: float = 0.0
) -> Indices:
    """The plan that cuts the lowest scores of all `groups`, and leaves each its `floor` share."""
    knobs = knobs_for(channels, groups, scores)
    ladders = [knob.rungs(budget.multiple, floor * knob.units) for knob in knobs.each]
    ranked = [scores[best_first(group, scores)] for group in groups]
    widths = descend(knobs, ladders, lambda k, low, high: ranked[k][low:high].mean(), budget)
    return knobs.copies(widths)


def descend(
    knobs: Knobs,
    ladders: Sequence[Sequence[int]],
    price: Callable[[int, int, int], float],
    budget: Budget,
) -> list[int]:
    """From the top of each knob's ladder, take the cheapest steps down until the budget is met.

    `price(knob, low, high)` is what it harms to go from `high` units to `low`.
    """

    @cache
    def excess(widths: Widths) -> float:
        return knobs.cost(widths).macs / (budget.macs * knobs.channels.cost.macs) - 1

    steps = (
        [(price(knob, low, high), knob, low, high) for high, low in pairwise(ladder)]
        for knob, ladder in enumerate(ladders)
    )
    widths = tuple(ladder[0] for ladder in ladders)
    for _, knob, low, high in heapq.merge(*steps):
        if excess(widths) <= 0:
            break
        if widths[knob] == high and excess(_with(widths, knob, low)) >= -TOLERANCE:
            widths = _with(widths, knob, low)
    least = tuple(ladder[-1] for ladder in ladders)
    if excess(least) > TOLERANCE:
        raise BudgetError(_refusal(knobs.channels, budget, excess(least)))
    return list(_nearby(widths, ladders, excess, least))


def _nearby(
    start: Widths,
    ladders: Sequence[Sequence[int]],
    excess: Callable[[Widths], float],
    least: Widths,
) -> Widths:
    """Where the steps are coarse, trade some for others: the fewer, the better.

    If no choice is within the tolerance, return the largest that is under the budget.
    """
    queue, seen = [(0.0, 0, start)], {start}
    while queue and len(seen) < MOST_TRIED:
        _, moves, widths = heapq.heappop(queue)
        if abs(excess(widths)) <= TOLERANCE:
            return widths
        for knob, ladder in enumerate(ladders):
            rung = ladder.index(widths[knob])
            for width in ladder[max(rung - 1, 0) : rung + 2]:
                if (moved := _with(widths, knob, width)) not in seen:
                    seen.add(moved)
                    heapq.heappush(
                        queue, (abs(excess(moved)) + moves * TOLERANCE, moves + 1, moved)
                    )
    return max((least, *(widths for widths in seen if excess(widths) < 0)), key=excess)


def _with(widths: Widths, knob: int, width: int) -> Widths:
    return (*widths[:knob], width, *widths[knob + 1 :])


def _refusal(channels: Channels, budget: Budget, over: float) -> str:
    whole = next(iter(channels.left_whole.values()), None)
    cause = f" with the channels at {whole} left whole" if whole else ""
    return (
        f"No widths keep as little as {budget.macs:g} of the MACs{cause}; the nearest possible is "
        f"{budget.macs * (1 + over):.3g}, so ask for that."
    )
