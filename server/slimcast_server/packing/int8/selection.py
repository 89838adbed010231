"""Giving a model as much INT8 as its budget allows and as makes it faster."""

from __future__ import annotations

import logging
import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import onnx

from slimcast_server.fidelity import Evaluator
from slimcast_server.graphs import (
    Floats,
    Layer,
    Operation,
    Partition,
    Tensors,
    activation_shapes,
    channel_gains,
    find_operations,
    ready_for_half_scales,
    scale_groups,
    to_half,
    to_int8,
)
from slimcast_server.packing.int8.ranges import Ranges, choose_ranges, measure_extremes
from slimcast_server.packing.int8.weights import Int8Shipped, IntegerLayer
from slimcast_server.packing.options import Precision
from slimcast_server.packing.quantiser.rounding import Quantiser
from slimcast_server.packing.search.allocation import Allocation
from slimcast_server.packing.search.goals import MARGIN
from slimcast_server.progress import Progress

log = logging.getLogger(__name__)

RANGE_BATCHES = 128
# The price of a default budget of loss, as a share of the floats' time, is one of these.
PRICES = np.geomspace(1e-3, 1e2, 129).tolist()
WORTHWHILE = 1.15  # times faster by the rule, whose own error is about a tenth
IN_FLOATS = "It stays in floats, and so does a release based on it unless that asks for INT8."


@dataclass(frozen=True)
class Int8Options:
    """All that the samples show about a model's INT8, before any of it is chosen."""

    partition: Partition
    quantisers: Mapping[Layer, Quantiser]
    gains: Mapping[str, Floats]
    ranges: Ranges
    losses: Mapping[str, float]  # of the tensors and of the weights
    drifts: dict[tuple[Operation, ...], float] = field(default_factory=lambda: {(): 0.0})  # so far
    choices: dict[float, tuple[Operation, ...]] = field(default_factory=dict)  # by price

    @staticmethod
    def of(
        model: onnx.ModelProto,
        precision: Precision,
        allocation: Allocation,
        feeds: Sequence[Tensors],
        judge: Evaluator,
        progress: Progress,
    ) -> Int8Options | None:
        """Return None if no layer can compute in integers."""
        form = precision.int8
        assert form
        quantisers = {each.layer: each for each in allocation.sensitivities if each.layer.nodes}
        feeds, shapes = feeds[:RANGE_BATCHES], activation_shapes(model, feeds[0])
        if not (operations := find_operations(model, quantisers, shapes, form)):
            return None
        groups = scale_groups(operations, form)
        names = [name for group in groups for name in group]
        extremes = measure_extremes(model, names, progress(feeds, "Finding INT8's limits"))
        peaks = {name: np.abs(ends).max(0) for name, ends in extremes.items()}
        gains = channel_gains(model, quantisers, shapes, peaks)
        ranges = choose_ranges(
            model, form, groups, extremes, gains, feeds, judge.task.guide, progress
        )
        losses = dict(ranges.losses)
        for quantiser in (quantisers[each.layer] for each in operations if each.layer):
            error = IntegerLayer(quantiser, 1).error(gains)
            losses[quantiser.layer.name] = allocation.sensitivities[quantiser] * error
        partition = Partition(model, form, operations, shapes, precision.fp16)
        return Int8Options(partition, quantisers, gains, ranges, losses)

    def fastest_within(
        self, budget: float, judge: Evaluator, progress: Progress
    ) -> list[Operation]:
        """Find the lowest price of error at which the measured drift is within the budget.

        The drift follows the estimated loss, and each trial shows by what factor. Where that
        misleads, the range of prices is halved instead.
        """
        measure, best = judge.task.measure, tuple[Operation, ...]()
        over, within = -1, len(PRICES)  # the places of prices that are known to be so
        allowed = (budget / measure.default_budget) ** measure.power
        while within - over > 1:
            progress.at("Choosing INT8's layers", 1 - (within - over) / (len(PRICES) + 1))
            place, fits = (over + within) // 2, partial(self._fits, allowed)
            if 0 < allowed < math.inf and (over < 0 or not best):
                place = bisect_left(PRICES, True, over + 1, min(within, len(PRICES) - 1), key=fits)
                if best and self._choice(PRICES[place]) == best:
                    break
            if (chosen := self._choice(PRICES[place])) not in self.drifts:
                self.drifts[chosen] = judge.drift(self.shipped(chosen).assemble({}).model, MARGIN)
            if (drift := self.drifts[chosen]) <= budget:
                best, within = chosen, place
            else:
                over = place
            allowed = self._loss(chosen) * (budget / drift) ** measure.power if drift else math.inf
        return list(best)

    def _choice(self, price: float) -> tuple[Operation, ...]:
        if price not in self.choices:
            self.choices[price] = tuple(self.partition.cheapest(self.losses, price))
        return self.choices[price]

    def _fits(self, loss: float, price: float) -> bool:
        return self._loss(self._choice(price)) <= loss

    def _loss(self, chosen: Sequence[Operation]) -> float:
        """Estimate the loss, in default budgets."""
        rounded = {name for each in chosen for name in each.rounds}
        rounded |= {each.layer.name for each in chosen if each.layer}
        return math.fsum(self.losses[name] for name in rounded)

    def speed_up(self, chosen: Sequence[Operation]) -> float:
        return self.partition.time(()) / self.partition.time(chosen)

    def shipped(self, chosen: Sequence[Operation]) -> Int8Shipped:
        scales, form = self.ranges.scales, self.partition.form
        graph, names = to_int8(self.partition.model, form, chosen, scales)
        layers = {
            layer: IntegerLayer(
                self.quantisers[layer], scales[layer.nodes[0].input_name].step, name
            )
            for layer, name in names.items()
        }
        ends = {
            layer: {layer.nodes[0].input_name, layer.nodes[0].output_name}
            for layer in self.quantisers
        }
        rescaled = frozenset(layer for layer in ends if ends[layer] & self.gains.keys())
        return Int8Shipped(graph, {}, form, layers, rescaled, self.gains)


def in_int8(
    options: Int8Options | None,
    precision: Precision,
    budget: float,
    judge: Evaluator,
    every_feed: Sequence[Tensors],
    progress: Progress,
) -> Int8Shipped | None:
    """Return the INT8 graph, with the rest in FP16 if that is asked for, or say why not."""
    if options is None:
        log.warning("None of the model's layers is of a kind that INT8 suits. %s", IN_FLOATS)
        return None
    if options.speed_up(options.partition.cheapest(options.losses, 0)) < WORTHWHILE:
        log.warning("INT8 would not make this model faster. %s", IN_FLOATS)
        return None
    chosen = options.fastest_within(budget, judge, progress)
    if options.speed_up(chosen) < WORTHWHILE:
        log.warning(
            "The budget allows too little INT8 to make this model faster; a larger --max-drift "
            "allows more. %s",
            IN_FLOATS,
        )
        return None
    shipped = options.shipped(chosen)
    log.info("INT8 for %d of %d layers.", len(shipped.layers), len(options.quantisers))
    if not precision.fp16:
        partition = options.partition
        in_half = replace(partition, fp16=True).time(())
        if partition.form == "tensorrt" and in_half < partition.time(chosen):
            log.warning("FP16 alone is likely to be faster than INT8 with FP32; add --fp16.")
        return shipped
    model = shipped.assemble({}).model
    if precision.half_scales:
        model = ready_for_half_scales(model)
    feeds = progress(every_feed, "Finding FP16's limits")
    results = {name for each in chosen for name in each.results}
    return shipped.in_half(to_half(model, feeds, results, precision.half_scales))
