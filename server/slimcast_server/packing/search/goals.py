"""Choosing how to round a model's layers, for a drift, for a size, or for a small patch."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from statistics import geometric_mean

from slimcast_codec.packages.description import Drift
from slimcast_codec.weights import blocks
from slimcast_server.fidelity import Evaluator
from slimcast_server.graphs import computes_in_half, is_quantised
from slimcast_server.packing.assembly import Rounding, Shipped
from slimcast_server.packing.quantiser.model import Grids
from slimcast_server.packing.search.allocation import Allocation
from slimcast_server.packing.search.level import LevelTrial, Search
from slimcast_server.packing.search.patches import on_half_steps, on_old_steps
from slimcast_server.progress import Progress

log = logging.getLogger(__name__)

# The search aims this many standard errors under the budget, so that new samples meet it too.
MARGIN = 1.0
# New grids use this share of the budget, so that later releases can stay on them. Samples that
# have refused a package are harder than most, so a search that they steer has that room already.
HEADROOM = 0.8
# Over so many weights, the drift follows the layers' errors, and a trial shows by what factor.
# That holds only near the trial, so its loss must be within this factor of the one wanted.
MANY_WEIGHTS, FURTHEST_TRIAL, QUICK_TRIALS = 500_000, 2.0, 3
FORESEEN_SHARE = 0.96  # of the aim: where a search that measures ends, on average
ROUNDS = 6
COMPLETION_BYTES = 2000  # room for the self-test and the drift, which a trial's package lacks
COEFFICIENT_SHARE = 0.97  # of a package, as a first guess
SIZE_TOLERANCE = 0.03
# With a size to meet, a release on old grids may drift this much more than the one before.
PATCH_DRIFT = 1.25

# Gives the size of a rounding's package: of the complete one if told to, which takes longer.
SizeOf = Callable[[Rounding, bool], int]


@dataclass(frozen=True)
class Searcher:
    """A patch or trained grids may do without the `allocation`, which takes time to make."""

    shipped: Shipped
    grids: Grids
    allocation: Callable[[], Allocation]
    steering: Evaluator
    progress: Progress
    # A patch is worth a closer call, so it has no margin until held-out samples have refused one.
    refused: bool
    trellis: bool

    def within_drift(self, budget: float) -> Rounding:
        """Find the smallest patch within `budget` or, if there is none, the smallest package."""
        if patch := self._quick_patch(budget) or self._patch(budget):
            return patch
        found = self._coarsest(budget)
        if self.grids.trained:
            trained = {**found, **self.grids.trained}
            smaller = not found or _bytes(trained) < _bytes(found)
            if smaller and self._first_within(budget, [trained]):
                return trained
        self._leave_the_base("drift")
        return found

    def within_size(self, most: int, size_of: SizeOf, base: Drift | None) -> Rounding:
        """Find the most faithful rounding whose package has at most `most` bytes."""
        if base and base.measure == self.steering.task.measure.name:
            budget = base.value * PATCH_DRIFT
            patch = budget and (self._quick_patch(budget) or self._patch(budget))
            if patch and (1 - SIZE_TOLERANCE) * most <= size_of(patch, True) <= most:
                return patch
        if trained := self.grids.trained:
            if len(trained) < len(self.grids.new):
                measured = self.allocation().sensitivities.items()
                others = Allocation({q: s for q, s in measured if q.layer not in trained})
                trained = self._filling(most, size_of, others, trained)
            if (size := size_of(trained, True)) <= most:
                return trained
            log.warning("As trained, the model takes %d bytes, so it is rounded again.", size)
        self._leave_the_base("size")
        return self._filling(most, size_of, self.allocation(), {})

    def _filling(
        self, most: int, size_of: SizeOf, allocation: Allocation, fixed: Rounding
    ) -> Rounding:
        """Add to the `fixed` layers the finest rounding of the others that fits."""

        def attempt(level: float) -> LevelTrial:
            rounding = {**allocation.at(level, self.progress, self.trellis), **fixed}
            return LevelTrial(level, rounding, size_of(rounding, False))

        # The self-test and the drift take room too, and are known only once a package is complete.
        aim = most - min(COMPLETION_BYTES, round(most * SIZE_TOLERANCE / 3))
        level = allocation.level_for_bits(8 * (aim * COEFFICIENT_SHARE - _bytes(fixed)))
        for _ in range(ROUNDS):
            saved = allocation.likely_bits(level) - allocation.likely_bits(level * math.exp(0.1))
            search = Search(min(-saved / (8 * aim) / 0.1, -0.01), tolerance=0.008, resolution=1e-4)
            trial = search.run(attempt, aim, level, allocation.level_range())
            if (size := size_of(trial.rounding, True)) <= most or trial.value > aim:
                break
            level, aim = trial.level, most - (size - int(trial.value))
        return trial.rounding

    def _leave_the_base(self, goal: str) -> None:
        if self.grids.old:
            log.info("The base's grids cannot meet this %s, so devices will fetch all of it.", goal)

    def _quick_patch(self, budget: float) -> Rounding | None:
        if self.grids.old and len(self.grids.old) == len(self.grids.new):
            return self._first_within(budget, on_old_steps(self.grids.old, self.progress))
        return None

    def _patch(self, budget: float) -> Rounding | None:
        """Try the patches that need sensitivities: some new grids, or some half steps."""
        old, others = self.grids.old, {}
        if not old:
            return None
        patches = on_half_steps(old, self.allocation(), self.progress)
        if len(old) < len(self.grids.new):
            others = dict(self._coarsest(budget))
            patches = chain(on_old_steps(old, self.progress), patches)
        return self._first_within(budget, ({**others, **patch} for patch in patches))

    def _first_within(self, budget: float, roundings: Iterable[Rounding]) -> Rounding | None:
        margin = MARGIN if self.refused else 0.0
        return next((each for each in roundings if self._drift(each, margin) <= budget), None)

    def _coarsest(self, budget: float) -> Rounding:
        """Find the coarsest new grids within `budget`. With none, the weights stay as they are."""
        allocation = self.allocation()
        budget *= 1.0 if self.refused else HEADROOM

        def attempt(level: float) -> LevelTrial:
            rounding = allocation.at(level, self.progress, self.trellis)
            return LevelTrial(level, rounding, self._drift(rounding))

        measure = self.steering.task.measure
        budgets = 1.0 if measure.name == "custom" else budget / measure.default_budget
        start = allocation.level_for(budgets**measure.power)
        if self._is_foreseeable(allocation.weights(start)) and (
            level := self._foresee(budget, allocation, start)
        ):
            return allocation.at(level, self.progress, self.trellis)
        search = Search(slope=2 / measure.power, tolerance=0.08, resolution=0.02)
        trial = search.run(attempt, budget, start, allocation.level_range())
        if allocation.sensitivities and (trial.value > budget or not trial.rounding):
            log.warning(
                "Even the finest steps drift too far, so the weights are not rounded; give a "
                "larger --max-drift, or --ratio."
            )
        return trial.rounding if trial.value <= budget else {}

    def _is_foreseeable(self, weights: int) -> bool:
        """Say whether the drift follows the layers' errors, so that the last level needs no trial.

        The held-out samples still measure it. Once they have refused one, all are measured here.
        """
        graph = self.shipped.graph
        other_loss = is_quantised(graph) or computes_in_half(graph)
        own_measure = self.steering.task.measure.name == "custom"
        return weights >= MANY_WEIGHTS and not (self.refused or other_loss or own_measure)

    def _foresee(self, budget: float, allocation: Allocation, level: float) -> float | None:
        """Work out the level for `budget` from quick trials, as soon as one is near it."""
        power, scales = self.steering.task.measure.power, list[float]()
        wanted = (FORESEEN_SHARE * budget) ** power
        for _ in range(QUICK_TRIALS):
            loss = self._drift(allocation.at(level, self.progress, trellis=False)) ** power
            if not 0 < loss < math.inf:
                return None
            scales.append(loss / allocation.likely_loss(level, trellis=False))
            log.debug("Level %.3g has a loss of %.3g: a scale of %.3g.", level, loss, scales[-1])
            level = allocation.level_for(wanted / geometric_mean(scales[-2:]))
            if 1 / FURTHEST_TRIAL < loss / wanted < FURTHEST_TRIAL:
                return level
        return None

    def _drift(self, rounding: Rounding, margin: float = MARGIN) -> float:
        return self.steering.drift(self.shipped.assemble(rounding).model, margin, self.progress)


def _bytes(rounding: Rounding) -> int:
    return sum(len(blocks.encode(each.quantised)) for each in rounding.values())
