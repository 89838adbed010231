"""The graph that devices get: in FP32, FP16 or INT8, as the options or else the base say."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx

from slimcast_codec.packages.description import Description, Int8Form
from slimcast_server.errors import UsageError
from slimcast_server.fidelity import Evaluator
from slimcast_server.graphs import (
    Tensors,
    computes_in_half,
    drop_training_notes,
    find_layers,
    fold,
    guardable,
    is_quantised,
    parameters,
    ready_for_int8,
    to_half,
)
from slimcast_server.packing.assembly import Shipped
from slimcast_server.packing.int8.arrived import quantised_weights
from slimcast_server.packing.int8.selection import Int8Options, in_int8
from slimcast_server.packing.options import Goal, Options
from slimcast_server.packing.search.allocation import Allocation
from slimcast_server.packing.search.goals import HEADROOM
from slimcast_server.progress import Progress

# Of a budget for both, INT8 may take this share of the loss. Twice the loss buys the codec only
# half a bit a weight, so it is the one that gives way.
INT8_SHARE = 0.8
FEW_FLOATS = 0.1  # of a quantised model's weights: rounding so few is not worth other outputs


@dataclass(frozen=True)
class Precisions:
    folded: onnx.ModelProto  # in which the layers are calibrated and weighed
    fp16: bool
    int8: Int8Form | None
    goal: Goal
    every_feed: Sequence[Tensors]  # FP16 must overflow on none of them, held out or not

    @staticmethod
    def of(
        model: onnx.ModelProto, options: Options, base: Description | None, feeds: Sequence[Tensors]
    ) -> Precisions:
        folded = guardable(fold(model))
        drop_training_notes(folded)  # no device needs them
        plain = base is not None and not (computes_in_half(folded) or is_quantised(folded))
        int8 = options.int8 or (base.int8 if plain and base else None) or "off"
        inherited = plain and base is not None and base.precision == "fp16" and int8 != "cpu"
        fp16 = inherited if options.fp16 is None else options.fp16
        if int8 == "off":
            return Precisions(folded, fp16, None, options.goal, feeds)
        if int8 == "cpu" and fp16:
            raise UsageError(
                "INT8 for a CPU, by option or from the base, gains nothing from FP16; leave out "
                "--fp16, or give --int8 tensorrt or --int8 off."
            )
        return Precisions(ready_for_int8(folded), fp16, int8, options.goal, feeds)

    @property
    def keeps_floats(self) -> bool:
        """Say whether the model arrived so fully quantised that its outputs should not change."""
        if self.goal != Goal() or not is_quantised(self.folded):
            return False
        floats = sum(layer.weights.size for layer in find_layers(self.folded))
        return floats < FEW_FLOATS * parameters(self.folded)

    def shipped(
        self,
        budget: float,
        weigh: Callable[[], Allocation],
        feeds: Sequence[Tensors],
        judge: Evaluator,
        progress: Progress,
    ) -> Shipped:
        """With a size to meet and no drift, INT8 may take all of the default `budget`."""
        model, goal = self.folded, self.goal
        if self.int8:
            if goal.max_drift or not (goal.ratio or goal.size):
                budget *= HEADROOM * INT8_SHARE ** (1 / judge.task.measure.power)
            options = Int8Options.of(model, self.int8, weigh(), feeds, judge, progress)
            if found := in_int8(
                options, budget, judge, self.every_feed if self.fp16 else None, progress
            ):
                return found
        if self.fp16:
            model = to_half(model, progress(self.every_feed, "Finding FP16's limits"))
        return Shipped(model, quantised_weights(model, feeds[0]))
