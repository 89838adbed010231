"""Average precision as COCO defines it (Lin et al., 2014), over ten overlaps from 0.5 to 0.95."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from slimcast_client.vision import UNMATCHED, Boxes, assign
from slimcast_server.fidelity.figures.overlaps import LEAST_OVERLAP, Overlaps
from slimcast_server.fidelity.measures.measure import Array
from slimcast_server.samples import TrueBoxes

OVERLAPS, RECALLS = np.linspace(LEAST_OVERLAP, 0.95, 10), np.linspace(0, 1, 101)
MOST_OF_A_CLASS, MOST_POSES = 100, 20  # in one image


@dataclass(frozen=True)
class Matches:
    """One image's boxes, best first, and whether each is right or wrong at each overlap."""

    scores: Array
    classes: Array
    right: Array  # (overlaps, boxes)
    wrong: Array  # a box on something that is ignored, such as a crowd, is neither
    wanted: Array  # the classes of the true boxes


def match(
    found: Boxes, truth: TrueBoxes, overlaps: Overlaps, most: int = MOST_OF_A_CLASS
) -> Matches:
    """Pair each class's `most` best boxes with the true objects, at each overlap."""
    first = np.tril(found.classes[:, None] == found.classes).sum(1) <= most
    found, ignored = found[first], overlaps.ignored
    values = overlaps.values[first] * (found.classes[:, None] == truth.classes)
    taken = assign(values, OVERLAPS, ignored, truth.crowds)
    right, wrong = np.isin(taken, np.flatnonzero(~ignored)), taken == UNMATCHED
    return Matches(found.scores, found.classes, right, wrong, truth.classes[~ignored])


def average_precisions(matches: Sequence[Matches], draws: Array) -> tuple[Array, Array]:
    """Return each class's count of true boxes, and its AP as (draws, classes), or NaN with none.

    `draws`, (draws, images), says how often each image counts.
    """
    size = 1 + max(int(each.wanted.max(initial=-1)) for each in matches)
    wanted = draws @ np.array([np.bincount(each.wanted, minlength=size) for each in matches])
    images = np.repeat(np.arange(len(matches)), [len(each.scores) for each in matches])
    scores, classes, right, wrong = (
        np.concatenate([getattr(each, field) for each in matches], -1)
        for field in ("scores", "classes", "right", "wrong")
    )
    order, found = np.argsort(-scores, kind="stable"), np.full(wanted.shape, np.nan)
    for index in np.flatnonzero(wanted.any(0)):
        boxes, total = order[classes[order] == index], wanted[:, index, None]
        counts = draws[:, images[boxes]]  # (draws, boxes)
        pairs = zip(right[:, boxes], wrong[:, boxes], strict=True)
        means = np.mean([_area(counts, r, w, total.clip(1)) for r, w in pairs], 0)
        found[:, index] = np.where(total[:, 0] > 0, means, np.nan)
    return wanted[0], found


def _area(counts: Array, right: Array, wrong: Array, wanted: Array) -> Array:
    """Return the mean, over the 101 recalls, of the best precision at that recall or more."""
    hits = counts[:, right].cumsum(1)  # only at a right box do recall and precision rise
    precisions = hits / (hits + (counts * wrong).cumsum(1)[:, right]).clip(1)
    best = np.maximum.accumulate(precisions[:, ::-1], 1)[:, ::-1]
    reached = np.searchsorted(RECALLS, hits / wanted, "right")
    return np.asarray((best * np.diff(reached, prepend=0)).sum(1) / len(RECALLS))
