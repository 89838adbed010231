"""Choosing how to round a model's layers, for a drift, for a size, or for a small patch."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import geometric_mean

from slimcast_codec.packages.package import Package
from slimcast_codec.packages.patch import PATCH_PAYS
from slimcast_server.fidelity import Evaluator
from slimcast_server.graphs import is_quantised
from slimcast_server.packing.assembly import Rounding, Shipped
from slimcast_server.packing.quantiser.model import Grids
from slimcast_server.packing.search.allocation import Allocation
from slimcast_server.packing.search.level import LevelTrial, Search
from slimcast_server.packing.search.patches import Patcher, stored_bytes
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
# Of a budget for both, INT8 may take this share of the loss. Twice the loss buys the codec only
# half a bit a weight, so it is the one that gives way.
INT8_SHARE = 0.8
ROUNDS = 6
COMPLETION_BYTES = 2000  # room for the self-test and the drift, which a trial's package lacks
COEFFICIENT_SHARE = 0.97  # of a package, as a first guess
SIZE_TOLERANCE = 0.03
# With a size to meet, a release on old grids may drift this much more than one on new grids.
PATCH_DRIFT = 1.25
PATCH_SPARE_BYTES = 100  # for the biases and the self-test, whose sizes vary a little
PATCH_LOSS = 2.0  # times a fresh package's, as a first guess at what the budget allows

# Gives the size of a rounding's package: of the complete one if told to, which takes longer.
SizeOf = Callable[[Rounding, bool], int]


@dataclass(frozen=True)
class Searcher:
    """Trained grids may do without the `allocation`, which takes time to make."""

    shipped: Shipped
    grids: Grids
    base: Package | None
    allocation: Callable[[], Allocation]
    steering: Evaluator
    progress: Progress
    refused: bool  # whether held-out samples have refused a package, and now steer
    trellis: bool

    def within_drift(self, budget: float) -> Rounding:
        """Find the smallest patch within `budget` or, if none pays, the smallest package."""
        fresh = self._coarsest(budget)
        if self.grids.trained:
            trained = {**fresh, **self.grids.trained}
            smaller = not fresh or _bytes(trained) < _bytes(fresh)
            if smaller and self._drift(trained, MARGIN if self.refused else 0) <= budget:
                fresh = trained
        patcher = self._patcher(fresh)
        return (patcher and self._patch(patcher, budget, patcher.usual_room)) or fresh

    def within_size(self, most: int, size_of: SizeOf) -> Rounding:
        """Find the most faithful rounding of at most `most` bytes, or a patch nearly as good."""
        fresh = self._most_faithful(most, size_of)
        if self.base and (patcher := self._patcher(fresh)):
            drift, before = self._drift(fresh), self.base.description.drift
            if self.grids.trained and before and before.measure == self.steering.task.measure.name:
                drift = max(drift, before.value)  # on its own grids, a trained model has none
            room = patcher.fresh_bytes + most - size_of(fresh, True) - PATCH_SPARE_BYTES
            patch = drift and self._patch(patcher, PATCH_DRIFT * drift, room)
            if patch and size_of(patch, True) <= most:
                return patch
        return fresh

    def _most_faithful(self, most: int, size_of: SizeOf) -> Rounding:
        if trained := self.grids.trained:
            if len(trained) < len(self.grids.new):
                measured = self.allocation().sensitivities.items()
                others = Allocation({q: s for q, s in measured if q.layer not in trained})
                trained = self._filling(most, size_of, others, trained)
            if (size := size_of(trained, True)) <= most:
                return trained
            log.warning("As trained, the model takes %d bytes, so it is rounded again.", size)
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

    def _patcher(self, fresh: Rounding) -> Patcher | None:
        if not (old := self.grids.old.get(self.base)):
            return None
        allocation = self.allocation()
        if not any(q.layer in old and q.layer in fresh for q in allocation.sensitivities):
            return None
        return Patcher(old, fresh, allocation, self.progress)

    def _patch(self, patcher: Patcher, budget: float, room: float) -> Rounding | None:
        """Find the smallest patch within `budget`, if it beats a fresh package and its patch."""
        tried, power = list[LevelTrial](), self.steering.task.measure.power

        def attempt(loss: float) -> LevelTrial:
            if not (rounding := patcher.at(loss, room)):
                return LevelTrial(loss, {}, budget / 2 ** (1 / power))  # twice the loss may pay
            trial = LevelTrial(loss, rounding, self._drift(rounding))
            log.debug("A patch with a loss of %.3g drifts by %.3g.", loss, trial.value)
            tried[:] = [min([trial, *tried], key=lambda t: (max(t.value, budget), -t.level))]
            return trial

        search = Search(slope=1 / power, tolerance=0.18 / power, resolution=0.2)
        search.run(attempt, budget, PATCH_LOSS * patcher.fresh_loss, patcher.loss_range)
        if not tried:
            return None
        # A patch is worth a closer call, so it needs no margin until a check has refused one.
        best = tried[0].rounding
        if tried[0].value > budget and (self.refused or self._drift(best, 0) > budget):
            return None
        assert self.base
        # At worst, a patch repeats all that is not a layer's weights.
        rest = self.base.size - sum(each.bytes for each in {*self.grids.old[self.base].values()})
        rest = min(rest, round(patcher.fresh_bytes))
        most = min(PATCH_PAYS * (patcher.fresh_bytes + rest) - rest, patcher.fresh_patch_bytes)
        return best if patcher.patch_bytes(best) <= most else None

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
        finest, coarsest = allocation.level_range()
        if self.shipped.int8 and not self.refused:
            # Each rounding draws INT8's noise anew. Steps finer than these would only chase it, so
            # they may use the headroom instead.
            floor = allocation.level_for((1 - INT8_SHARE) * budgets**measure.power)
            trial = search.run(attempt, budget, start, (floor, coarsest))
            if trial.rounding and trial.value <= budget / HEADROOM:
                return trial.rounding
            start = 0.75 * floor
        trial = search.run(attempt, budget, start, (finest, coarsest))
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
        other_loss = is_quantised(self.shipped.graph)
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
    return sum(stored_bytes(layer, each.quantised) for layer, each in rounding.items())
