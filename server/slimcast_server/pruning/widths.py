"""The widths that a method may choose, and the plan that a choice of them makes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from slimcast_server.pruning.analysis.channels import Channels, Cost, Group
from slimcast_server.pruning.analysis.strands import Indices

Scores = NDArray[np.float64]  # for each unit; the lowest goes first


@dataclass(frozen=True, eq=False)
class Knob:
    """One width: a group's, or that of one producer whose sums are padded."""

    group: Group
    producers: tuple[str, ...]
    strands: Indices
    ranks: Indices  # of each strand's unit; a width of n keeps the first n

    @property
    def units(self) -> int:
        return len(self.group.units)

    def rungs(self, multiple: int, least: float, most: int | None = None) -> list[int]:
        """The numbers of units that it may have, from the most down. Its own is always one."""
        counts = range(most or self.units, 0, -1)
        allowed = (n for n in counts if n >= least and suits(n * self.group.stride, multiple))
        return sorted({self.units, *allowed}, reverse=True)


def suits(width: int, multiple: int) -> bool:
    """Whether it is a multiple. Under twice the multiple, half the multiple will do, and so on."""
    while multiple > 1 and width < 2 * multiple:
        multiple //= 2
    return width % multiple == 0


@dataclass(frozen=True)
class Knobs:
    channels: Channels
    each: tuple[Knob, ...]

    def copies(self, widths: Sequence[int]) -> Indices:
        """A knob grows at its last unit, so that the two sides of a padded sum stay aligned."""
        copies = np.ones_like(self.channels.unit_of)
        for knob, width in zip(self.each, widths, strict=True):
            grown = (knob.ranks == knob.units - 1) * max(0, width - knob.units)
            copies[knob.strands] = (knob.ranks < width) + grown
        for each in self.channels.sums:
            copies[each.total] = np.maximum(copies[each.first], copies[each.second])
        return copies

    def cost(self, widths: Sequence[int]) -> Cost:
        return self.channels.cost_of(self.copies(widths))

    def slopes(self, widths: Sequence[int]) -> NDArray[np.float64]:
        """What one unit of each knob costs there, as (MACs, parameters) by knob."""
        slopes = []
        for step in np.eye(len(widths), dtype=int):
            above, below = (self.cost((widths + way * step).tolist()) for way in (1, -1))
            slopes.append((above.macs - below.macs, above.parameters - below.parameters))
        spans: NDArray[np.float64] = np.array(slopes, float).reshape(-1, 2).T.clip(min=2)
        return spans / 2


def knobs_for(
    channels: Channels, groups: Iterable[Group], scores: Scores | None = None, padded: bool = False
) -> Knobs:
    """Without scores, the last units go first. `padded` unties the producers of residual sums."""
    knobs = []
    for group in groups:
        rank = np.full(channels.units, -1)
        best = group.units if scores is None else best_first(group, scores)
        rank[best] = np.arange(len(best))
        owners = {group.producers: np.flatnonzero(rank[channels.unit_of] >= 0)}
        if padded and group.summed:
            owners = {(name,): channels.layers[name].outputs.strands for name in group.producers}
        knobs += [Knob(group, names, s, rank[channels.unit_of[s]]) for names, s in owners.items()]
    return Knobs(channels, tuple(knobs))


def best_first(group: Group, scores: Scores) -> Indices:
    return group.units[np.argsort(-scores[group.units], kind="stable")]
