"""Choosing how to round a model's layers, for a drift, for a size, or for a small patch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property

import onnx

from slimcast_codec.quantised import Quantised
from slimcast_server.packing.allocation import Allocation, allocate
from slimcast_server.packing.assembly import Rounding, with_rounding
from slimcast_server.packing.judge import Judge
from slimcast_server.packing.layers import Layer
from slimcast_server.packing.progress import Progress
from slimcast_server.packing.rebasing import Anchored, anchor
from slimcast_server.packing.samples import Feeds
from slimcast_server.packing.search import Search, Trial

# New grids aim this many standard errors under the budget, so that new samples meet it too. A
# patch may use that margin up: most of its drift is the old rounding, which it cannot undo cheaply.
MARGIN = 1.0
# How far an integer may be from its value, in steps, before it moves.
SLACKS = (3.0, 1.4, 1.1, 0.9, 0.8)
# No rounding on the old grids helps a model that retraining has made more sensitive. Then these
# shares of the weights get half the step, which costs a third of what new grids would.
REFINED_SHARES = (0.02, 0.04, 0.07, 0.1, 0.13, 0.16, 0.2, 0.26, 0.34, 0.45)
REFINED_SLACK = 0.6
LAST_SLACKS = (0.7, 0.6, 0.5)  # these move many integers, but cost less than new grids


@dataclass
class Planner:
    model: onnx.ModelProto  # folded; calibration runs on it
    shipped: onnx.ModelProto  # the same, or its FP16 form
    layers: list[Layer]
    calibration: Feeds
    judge: Judge
    progress: Progress
    old_grids: Mapping[Layer, Quantised]
    _patches: Iterator[Rounding] | None = None  # those not yet tried

    def for_drift(self, budget: float) -> Trial:
        """The coarsest rounding within `budget`. With none, the weights stay as they are."""
        measure = self.judge.measure
        budgets = 1.0 if measure.name == "custom" else budget / measure.default_budget
        trial = Search(slope=2 / measure.power, tolerance=0.08, resolution=0.02).run(
            lambda level: self._judged(level, self._allocation.at(level), MARGIN),
            budget,
            self._allocation.level_for(budgets**measure.power),
            self._allocation.level_range(),
            self.progress,
        )
        return trial if trial.value <= budget else self._judged(trial.level, {}, MARGIN)

    def for_size(self, most: int, size_of: Callable[[Rounding], int], start: float | None) -> Trial:
        def attempt(level: float) -> Trial:
            rounding = self._allocation.at(level)
            return Trial(level, rounding, size_of(rounding))

        # Doubling the step saves about a bit a weight, and less as the bits run out.
        bits = 8 * most / max(sum(layer.weights.size for layer in self.layers), 1)
        return Search(slope=-1.44 / (bits + 0.7), tolerance=0.004, resolution=1e-4).run(
            attempt,
            most,
            start or self._allocation.level_for(1.0),
            self._allocation.level_range(),
            self.progress,
        )

    def for_patch(self, budget: float, headroom: float) -> Trial | None:
        """The fewest changes to the previous release that meet `budget`, if any few do.

        A further call, with a lower budget, goes on from where this one stopped.
        """
        if not self._anchored:
            return None
        if self._patches is None:
            self._patches = self._ever_larger_patches(budget * headroom)
        for rounding in self.progress(self._patches, "Searching"):
            if (trial := self._judged(1.0, rounding, margin=0)).value <= budget:
                return trial
        return None

    def _ever_larger_patches(self, new_budget: float) -> Iterator[Rounding]:
        complete = len(self._anchored) == len(self.layers)
        rounding = {} if complete else dict(self.for_drift(new_budget).rounding)
        for slack in SLACKS:
            rounding = rounding | {layer: old.round(slack) for layer, old in self._anchored.items()}
            yield rounding
        ranked = self._worst_first(rounding)
        before: list[Layer] = []
        refined = cache(lambda layer: self._anchored[layer].round(REFINED_SLACK, split=2))
        for share in REFINED_SHARES:
            if (chosen := _first_that_fit(ranked, share)) != before:
                yield rounding | {layer: refined(layer) for layer in chosen}
            before = chosen
        for slack in LAST_SLACKS:
            yield rounding | {
                layer: refined(layer) if layer in before else old.round(slack)
                for layer, old in self._anchored.items()
            }

    @cached_property
    def _allocation(self) -> Allocation:
        return allocate(self.model, self.layers, self.calibration, self.judge, self.progress)

    @cached_property
    def _anchored(self) -> dict[Layer, Anchored]:
        measure = self.judge.probe_measure
        return anchor(self.model, self.old_grids, self.calibration, measure, self.progress)

    def _judged(self, level: float, rounding: Rounding, margin: float) -> Trial:
        drift = self.judge.bound(with_rounding(self.shipped, rounding), margin)
        return Trial(level, rounding, drift)

    def _worst_first(self, rounding: Rounding) -> list[Layer]:
        """The layers on old grids, by the drift that they add for their size."""
        harm = {
            q.layer: s * q.error(rounding[q.layer].quantised) / q.values.size
            for q, s in self._allocation.sensitivities.items()
            if q.layer in self._anchored
        }
        return sorted(harm, key=harm.__getitem__, reverse=True)


def _first_that_fit(layers: list[Layer], share: float) -> list[Layer]:
    room, chosen = share * sum(layer.weights.size for layer in layers), []
    for layer in layers:
        if layer.weights.size <= room:
            chosen.append(layer)
            room -= layer.weights.size
    return chosen
