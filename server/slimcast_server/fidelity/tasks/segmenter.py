"""Segmenters: a loss on the uncertain pixels, and the figures of pixels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from slimcast_client.vision import NO_CLASS, Mask, Placement, mask_in_image, masks_of, planes_of
from slimcast_codec.packages.description import Maps
from slimcast_server.fidelity.figures.fidelity import Fidelity
from slimcast_server.fidelity.figures.intervals import bootstrapped, resamplings
from slimcast_server.fidelity.measures.decided import Observed
from slimcast_server.fidelity.measures.logits import Logits
from slimcast_server.fidelity.measures.measure import Array, Errors, Measure, Odds
from slimcast_server.fidelity.tasks.task import ScoredTask, class_name
from slimcast_server.graphs import Tensors
from slimcast_server.samples import Legend, Origin, mask_legend, read_mask

DEFAULT_SEGMENTATION = 0.28
MEASURED_PIXELS = 128 * 128  # of a larger map, the loss reads every second pixel, or third, ...
SURE_LOGIT = 100.0
MOST_CLASSES = 256  # of an output that is already classes, and has no names


@dataclass(frozen=True)
class _MasksCompared:
    """Each table has, for each class, the pixels that both sides give it, the first, the second."""

    agreed: Array
    labelled: tuple[Array, Array] | None


@dataclass(frozen=True)
class Segmenter(ScoredTask):
    figure, suspects = "mIoU", "--preprocess"
    maps: Maps
    kept: Sequence[int] = ()  # if any, the pixels of other classes do not count

    @property
    def reads(self) -> Sequence[str]:
        return [self.maps.output, *self.measure.reads]

    @property
    def classes(self) -> int:
        if self.maps.values == "classes":
            return len(self.class_names) or MOST_CLASSES
        return max(self.maps.count, 2)

    @cached_property
    def legend(self) -> Legend:
        return mask_legend(list(self.truth.values()), self.class_names, self.classes)

    def compare(
        self, before: Tensors, after: Tensors, origins: Sequence[Origin]
    ) -> list[_MasksCompared]:
        compared, name = [], self.maps.output
        masks = masks_of(self.maps, before[name]), masks_of(self.maps, after[name])
        for origin, was, now in zip(origins, *masks, strict=False):
            labelled = None
            if self.how and origin.size:
                place = Placement.of(origin.size, self.how)
                was, now = (mask_in_image(mask, place, self.how) for mask in (was, now))
                if path := self.truth.get(origin.name):
                    truth = read_mask(path, origin.size, self.classes, self.legend)
                    known = np.isin(truth, self.kept) if self.kept else truth != NO_CLASS
                    labelled = (
                        self._table(truth[known], was[known]),
                        self._table(truth[known], now[known]),
                    )
            compared.append(_MasksCompared(self._table(was, now), labelled))
        return compared

    def in_words(self, compared: _MasksCompared) -> tuple[str, str]:
        both, first, _ = compared.agreed
        largest = np.argsort(-first[:-1], kind="stable")[: min(np.count_nonzero(first[:-1]), 3)]
        names = ", ".join(class_name(self.class_names, index) for index in largest.tolist())
        return names, f"{1 - both.sum() / first.sum():.1%} of the pixels changed"

    def by_class(self, tallies: Sequence[Array], draws: Array) -> tuple[Array, Array]:
        """A class's figure is its intersection over union, or NaN if the first side lacks it."""
        both, first, second = np.tensordot(draws, np.array(tallies), 1)[:, :, :-1].swapaxes(0, 1)
        return first[0], np.where(first > 0, both / (first + second - both).clip(1), np.nan)

    def summarise(self, fidelity: Fidelity, compared: Sequence[_MasksCompared]) -> Fidelity:
        pixels = resamplings(len(compared)) @ np.array([each.agreed.sum(1) for each in compared])
        same = bootstrapped(pixels[:, 0] / pixels[:, 1])
        return replace(super().summarise(fidelity, compared), same_pixels=same)

    def _table(self, first: Mask | Array, second: Mask) -> Array:
        """The last column is for the pixels that have no class."""
        size = self.classes + 1
        sides = first[first == second], first.ravel(), second.ravel()
        return np.array([np.bincount(side % size, minlength=size) for side in sides])


def segmentation(maps: Maps, seen: Observed) -> Measure:
    name, raw = maps.output, maps.values == "logits"
    softmax = maps.values == "softmax" or (raw and maps.count > 1)

    def some(output: Array) -> Array:
        planes = planes_of(maps, output)
        step = max(1, round(np.sqrt(planes[0, 0].size / MEASURED_PIXELS)))
        return np.ascontiguousarray(planes[:, :, ::step, ::step])

    # A pixel that the weights do not decide, such as padding, counts as sure of the first class.
    sure = np.zeros((maps.count, 1, 1), next(seen.of(name)).dtype)
    sure[0] = SURE_LOGIT if raw else 1
    logits = Logits("logits" if raw else "probabilities", 1 if softmax else None).fitted(
        (np.where(some(places).any(1, keepdims=True), some(output), sure), 1.0)
        for output, _, places in seen.decided(name)
    )

    def weights(original: Tensors) -> Tensors:
        found = np.empty(original[name].shape, np.float32)
        planes_of(maps, found)[:] = logits.weights(planes_of(maps, original[name]), 1.0)
        return {name: found}

    def errors(original: Tensors, other: Tensors) -> Errors:
        if not np.isfinite(other[name]).all():
            return np.array([np.inf])
        return logits.errors(some(original[name]), some(other[name]), 1.0)

    odds = {name: [Odds(logits.holds, (-1 if maps.layout == "nhwc" else -3) if softmax else None)]}
    return Measure("segmentation", errors, [name], DEFAULT_SEGMENTATION, 2, weights, odds)
