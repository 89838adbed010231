"""A model that is calibrated once, and can then be rounded for any goal and precision."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import onnx
from msgspec import structs

from slimcast_codec.packages.description import Description, Scenes, SelfTest
from slimcast_codec.packages.package import Package
from slimcast_server.errors import SamplesError, TargetError
from slimcast_server.fidelity import Detector, Evaluator, Original, Recording, Task, UserMeasure
from slimcast_server.graphs import (
    drop_training_notes,
    find_layers,
    fold,
    guardable,
    is_quantised,
    parameters,
    read_notes,
    ready_for_int8,
    to_half,
)
from slimcast_server.packing.assembly import Shipped
from slimcast_server.packing.int8.arrived import quantised_weights
from slimcast_server.packing.int8.selection import Int8Options, in_int8
from slimcast_server.packing.options import FP32, Goal, Precision
from slimcast_server.packing.quantiser.model import Grids, fit_grids
from slimcast_server.packing.search.allocation import Allocation, allocate
from slimcast_server.packing.search.goals import (
    HEADROOM,
    INT8_SHARE,
    MARGIN,
    SIZE_TOLERANCE,
    Searcher,
)
from slimcast_server.packing.self_test.probes import shape_ranges
from slimcast_server.packing.splits import SampleRoles, divide, split, split_again
from slimcast_server.packing.verification import Verified, Verifier
from slimcast_server.packing.widening import (
    WidenedEvaluator,
    Widening,
    count_scenes,
    widen,
    with_views,
)
from slimcast_server.progress import Progress, silent
from slimcast_server.samples import Feeds

SHARED_HEADROOM = 0.9  # of the budget: FP16 may take half of what new grids leave unused
FEW_FLOATS = 0.1  # of a quantised model's weights: rounding so few is not worth other outputs


@dataclass
class Calibrated:
    """Take a graph from `in_precision`, and `round` it. Neither changes the calibration."""

    original: Original
    folded: onnx.ModelProto
    described: Description
    task: Task
    scenes: Scenes
    roles: SampleRoles
    widening: Widening | None  # if the scenes are too few
    bases: Sequence[Package]  # any of which a rounding may stay on
    grids: Grids
    stand_in: SelfTest | None = None  # for `Verifier`
    _allocation: Allocation | None = field(default=None, init=False)
    _next: Calibrated | None = field(default=None, init=False)
    _int8: dict[object, tuple[onnx.ModelProto, Int8Options | None]] = field(
        default_factory=dict, init=False
    )

    @property
    def calibration(self) -> Feeds:
        feeds = self.roles.calibration
        return with_views(feeds, self.widening.roles.calibration) if self.widening else feeds

    def judge(self, role: Literal["search", "check"]) -> Evaluator:
        samples = getattr(self.roles, role)
        if not self.widening:
            return Evaluator(self.task, samples)
        views = Evaluator(self.widening.task, getattr(self.widening.roles, role))
        return WidenedEvaluator(
            self.task, samples, views, self.widening.allowance, self.scenes.same
        )

    def allocation(self, progress: Progress = silent) -> Allocation:
        """Measure the layers' sensitivities, once. Trained grids may never need them."""
        if self._allocation is None:
            samples = self.roles.sensitivity
            if self.widening:  # a frame for each scene, or their objects would drown the views'
                frames = samples if self.scenes.same else samples[: -(-self.scenes.count // 4)]
                samples = self.widening.roles.sensitivity + frames
            judge = Evaluator(self.task, samples)
            self._allocation = allocate(self.folded, self.grids.new, judge, progress)
        return self._allocation

    def budget(self, goal: Goal) -> float:
        """A model's own budget is in nats, so it holds only where the drift is KL."""
        own = read_notes(self.original.model).max_drift if self.task.measure.name == "kl" else None
        return goal.max_drift or own or self.task.measure.default_budget

    def in_precision(
        self,
        precision: Precision,
        goal: Goal,
        progress: Progress = silent,
        lowered: onnx.ModelProto | None = None,
    ) -> Shipped:
        """Convert the folded graph, or that graph as it was `lowered` for a target.

        With a size to meet and no drift, INT8 may take all of the default budget.
        """
        model = lowered or self.folded
        every_feed = self.original.feeds  # FP16 must overflow on none of them
        feeds, judge = self.calibration, self.judge("search")
        if precision.int8:
            budget = self.budget(goal)
            if goal.max_drift or not goal.has_size:
                budget *= HEADROOM * INT8_SHARE ** (1 / self.task.measure.power)
            allocation = self.allocation(progress)
            if (key := (id(model), precision.int8, precision.fp16)) not in self._int8:
                options = Int8Options.of(model, precision, allocation, feeds, judge, progress)
                self._int8[key] = model, options  # the model is kept, so that its id stays its own
            if found := in_int8(self._int8[key][1], precision, budget, judge, every_feed, progress):
                return found
        if precision.fp16:
            model = to_half(model, progress(every_feed, "Finding FP16's limits"))
        return Shipped(model, quantised_weights(model, feeds[0]))

    def round(
        self,
        shipped: Shipped,
        goal: Goal,
        progress: Progress = silent,
        trellis: bool = True,
        base: Package | None = None,
        others: Sequence[Verified] = (),
    ) -> Verified:
        """Search for the goal, and measure the result on samples that steered nothing.

        A size is met, or else refused. A drift is only aimed at, so the caller must check it.
        The rounding of one of the `others` is taken, with no search, if it meets the goal here too.
        """
        steering, refused = self.judge("search"), self.roles.turn > 0
        allocation, verifier = partial(self.allocation, progress), self.verifier(shipped, progress)
        shared = next((v.rounding for v in others if v.shipped.int8 == shipped.int8), None)
        searcher = Searcher(
            shipped, self.grids, base, allocation, steering, progress, refused, trellis
        )
        if not (most := goal.most_bytes(self.described.original_bytes)):
            if shared:
                share = 1.0 if self.grids.old.get(base) or refused else SHARED_HEADROOM
                drift = steering.drift(shipped.assemble(shared).model, MARGIN)
                if drift <= share * self.budget(goal):
                    return verifier.verify(shared)
            return verifier.verify(searcher.within_drift(self.budget(goal)))
        if shared and (1 - SIZE_TOLERANCE) * most <= verifier.size_of(shared, True) <= most:
            return verifier.verify(shared)
        verified = verifier.verify(searcher.within_size(most, verifier.size_of))
        if verified.size > most:
            raise TargetError(
                f"The smallest package of this model has {verified.size} bytes, a ratio of "
                f"{self.described.original_bytes / verified.size:.1f}; ask for that or less."
            )
        return verified

    def verifier(self, shipped: Shipped, progress: Progress = silent) -> Verifier:
        feeds = self.original.feeds
        scenes = None if self.scenes == Scenes(feeds.samples) else self.scenes
        judge = self.judge("check")
        return Verifier(shipped, self.described, judge, feeds, progress, scenes, self.stand_in)

    def on_next_turn(self) -> Calibrated:
        """Calibrate again, so that the samples that checked now steer, and new ones check."""
        if self._next is None:
            views, roles = self.widening, split_again(self.original, self.roles)
            views = views and replace(views, roles=split_again(self.original, views.roles))
            self._next = replace(self, roles=roles, widening=views).fitted()
        return self._next

    def fitted(self) -> Calibrated:
        model, trained, progress = (
            self.folded,
            read_notes(self.original.model).grids,
            self.original.progress,
        )
        grids = fit_grids(model, self.bases, trained, self.calibration, self.task.focus, progress)
        return replace(self, grids=grids)


def calibrate(
    original: Original,
    goal: Goal,
    precision: Precision = FP32,
    bases: Sequence[Package] = (),
    measure: UserMeasure | None = None,
    same_scenes: bool = False,
    tested: Collection[str] = (),
) -> Calibrated:
    """Fold the model, divide its samples, settle its task, and fit each layer's grid.

    The result serves other goals and precisions too, with two limits: INT8 needs a calibration for
    INT8, and one for a size alone keeps too few samples apart to search well for a drift.
    `tested` names the samples that the run which made the model did not train on.
    """
    folded = guardable(fold(original.model))
    drop_training_notes(folded)  # no device needs them
    if precision.int8:
        folded = ready_for_int8(folded)
    searching = bool(not goal.has_size or bases or precision.int8)
    scenes = count_scenes(original, same_scenes)
    original, quarters = divide(original, scenes, tested)
    roles, seen = split(original, quarters, searching)
    if scenes.widened:
        original, task, described, widening = widen(
            original, roles, seen, scenes, searching, measure
        )
    else:
        judge, described = original.settle(seen, measure)
        task, widening = judge.task, None
    if same_scenes:
        _require_objects(task, seen)
    described = structs.replace(described, shape_ranges=shape_ranges(original.feeds))
    found = Calibrated(
        original, folded, described, task, scenes, roles, widening, bases, Grids((), {}, {})
    )
    return found if goal == Goal() and _has_few_floats(folded) else found.fitted()


def _require_objects(task: Task, seen: Recording) -> None:
    if isinstance(task, Detector) and not any(any(task.counts(each)) for each in seen.outputs):
        raise SamplesError(
            "The model finds nothing in these scenes, so a package for them alone could miss "
            "whatever comes into view; add footage with objects, or leave out --same-scenes."
        )


def _has_few_floats(model: onnx.ModelProto) -> bool:
    """Say whether the model arrived so fully quantised that its outputs should not change."""
    if not is_quantised(model):
        return False
    return sum(layer.weights.size for layer in find_layers(model)) < FEW_FLOATS * parameters(model)
