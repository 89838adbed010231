"""Making up for too few scenes, with views of them that calibrate and that share the budget."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass, replace
from itertools import chain, cycle, islice

import numpy as np
import onnx

from slimcast_client.vision import feed_of
from slimcast_codec.packages.description import Description, Scenes
from slimcast_server.errors import SamplesError
from slimcast_server.fidelity import (
    Estimate,
    Evaluator,
    Fidelity,
    Original,
    Recording,
    Task,
    UserMeasure,
)
from slimcast_server.packing.splits import Quarters, SampleRoles, samples_needed, split
from slimcast_server.progress import Progress, silent
from slimcast_server.samples import Feeds, Origin, Sample, Spool, Views

log = logging.getLogger(__name__)

ENOUGH_SCENES = 32  # so that 8 check
# Photos of other scenes drifted 1.5 to 3.8 times as far as the collages of one scene did.
MOST_ALLOWANCE = 4.0
VIEWED_FRAMES = 8  # of a quarter. Each is decoded again, which in a video takes a seek


@dataclass(frozen=True)
class Widening:
    task: Task  # has the views' own scale, for a crowded scene's would hide their errors
    roles: SampleRoles
    allowance: float  # the views' loss counts this many times over


@dataclass(frozen=True)
class WidenedEvaluator(Evaluator):
    """Its drift is the samples' or, with the allowance, their views': whichever is the greater."""

    views: Evaluator
    allowance: float
    shows_figures: bool  # the task's own, which hold only for the samples' scenes

    def drift(
        self, model: onnx.ModelProto, margin: float = 0.0, progress: Progress = silent
    ) -> float:
        on_views = self._factor * self.views.drift(model, margin, progress)
        return max(super().drift(model, margin), on_views)

    def disturbance(self, model: onnx.ModelProto) -> float:
        return max(super().disturbance(model), self.allowance * self.views.disturbance(model))

    def fidelity(
        self,
        model: onnx.ModelProto,
        progress: Progress = silent,
        aliases: Mapping[str, str] | None = None,
    ) -> Fidelity:
        found = super().fidelity(model, silent, aliases)
        on_views = astuple(self.views.fidelity(model, progress, aliases).drift)
        scaled = Estimate(*(self._factor * each for each in on_views))
        drift = max(found.drift, scaled, key=lambda each: each.value)
        if self.shows_figures:
            return replace(found, drift=drift)
        samples = found.samples + self.views.original.feeds.samples
        return Fidelity(found.measure, samples, drift, ())

    @property
    def _factor(self) -> float:
        return float(self.allowance ** (1 / self.task.measure.power))


def count_scenes(original: Original, same_scenes: bool) -> Scenes:
    """Decide whether the samples must be widened. Only images can be, so tensors are refused."""
    feeds, needed = original.feeds, samples_needed(original.feeds)
    few = feeds.samples < needed or feeds.scenes < ENOUGH_SCENES
    found = Scenes(feeds.scenes, widened=few, same=same_scenes)
    if original.files and original.files.are_images:
        log.info("The samples show %s.", found)
        return found
    if feeds.samples < needed:
        hint = " If the model mixes the rows of a batch, save each sample in a file of its own."
        raise SamplesError(
            f"There are {feeds.samples} different samples, too few to measure the loss; "
            f"give at least {needed}, or use --lossless.{hint if feeds.samples == 1 else ''}"
        )
    if few and not same_scenes:
        raise SamplesError(
            f"The {feeds.samples} samples are so alike that they count as {found}, and a package "
            f"made from them could fail on any other input. Give at least {ENOUGH_SCENES} that "
            "differ, or the images that they were made from, or use --lossless. If devices get "
            "only inputs like these, add --same-scenes."
        )
    return Scenes(feeds.scenes, same=same_scenes)


def widen(
    original: Original,
    roles: SampleRoles,
    seen: Recording,
    scenes: Scenes,
    searching: bool,
    measure: UserMeasure | None,
) -> tuple[Original, Task, Description, Widening]:
    """Add views to the samples, and settle the task on both: one scene may show no spread."""
    views, seen_views = split(original, _views(original, roles.quarters, scenes), searching)
    original = replace(original, feeds=with_views(original.feeds, views.quarters.feeds))
    frames = replace(seen, feeds=replace(original.feeds, batches=seen.feeds.batches))
    judge, described = original.settle(frames[: len(views.check)] + seen_views, measure)
    settled = replace(original, described=described, spec=None, files=None)
    own = settled.settle(seen_views, measure)[0].task
    task = own if own.measure.name == judge.task.measure.name else judge.task
    return original, judge.task, described, Widening(task, views, _allowance(scenes))


def with_views(feeds: Feeds, views: Feeds) -> Feeds:
    """The views come first, since only the first batches show which channels matter."""
    return replace(views, batches=views.batches + feeds.batches)


def _allowance(scenes: Scenes) -> float:
    """The more scenes there are, the better their views stand for others."""
    if scenes.same:
        return 1.0
    shortage = 1 - math.log(scenes.count, ENOUGH_SCENES)
    return float(np.interp(shortage, [0, 1], [1, MOST_ALLOWANCE]))


def _views(original: Original, quarters: Quarters, scenes: Scenes) -> Quarters:
    """Draw each quarter's views from its own frames, into a spool that goes on from theirs."""
    feeds, count = quarters.feeds, samples_needed(quarters.feeds) // 4
    spool, origins = Spool(original.scratch), list[Origin]()
    drawn = chain(*(_drawn(original, quarters[q], q * count, count, scenes) for q in range(4)))
    for sample in original.progress(drawn, "Drawing views", 4 * count):
        spool.append(sample.feed)
        origins.append(sample.origin)
    starts = range(len(feeds.spool), len(feeds.spool) + len(spool), count)
    joined = replace(feeds, spool=feeds.spool + spool, origins=(*feeds.origins, *origins))
    return Quarters.of(joined, [range(start, start + count) for start in starts])


def _drawn(
    original: Original, quarter: Feeds, first: int, count: int, scenes: Scenes
) -> Iterator[Sample]:
    """Collages stand for other scenes, and plain views for other moments of the same ones."""
    files, how = original.files, original.described.preprocessing
    assert files and how
    origins = [quarter.origins[entry] for entry in chain(*quarter.batches)]
    one_of_each = {each.scene: each.name for each in origins}.values()
    names = [*dict.fromkeys([*one_of_each, *(each.name for each in origins)])][:VIEWED_FRAMES]
    views = Views(replace(files, names=tuple(names)), how)
    for number, name in enumerate(islice(cycle(names), count), first):
        image = (views.view if scenes.same else views.collage)(name, number)
        origin = Origin(f"view {number}", image.size, scene=number)
        yield Sample(origin, feed_of(image, how, original.described.inputs))
