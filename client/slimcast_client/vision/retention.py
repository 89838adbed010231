"""How much of what the live release sees a new one still sees. It needs no labels.

A better model moves boxes, finds more objects, and drops some of the live one's doubtful answers,
so agreement would count against it. But it still finds what the live release was sure of.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Iterable, Sequence, Tuple

import numpy as np

from slimcast_client.vision.boxes import Array, Boxes
from slimcast_client.vision.matching import paired, same_class_overlaps

SAME_OBJECT = 0.5  # the overlap at which two boxes of one class are of the same object
# A confident answer has this score. Models are calibrated differently, so the score moves until the
# share of the answers that reach it is within these bounds.
CONFIDENT, FEWEST_CONFIDENT, MOST_CONFIDENT = 0.6, 0.2, 0.5
SMALLEST_REGION = 0.001  # of an image
REGION_BOUNDS = (5, 95)  # percentiles of its pixels' places, so that stray ones do not move its box


@dataclass(frozen=True)
class Retention:
    """The arrays have one entry for each of the live release's answers."""

    images: Array  # the number of the image that it is in
    classes: Array
    scores: Array
    found: Array  # whether the new release gives it too
    new_answers: int  # all that the new release gives

    @classmethod
    def of(cls, answers: Iterable[Tuple[Boxes, Boxes]]) -> Retention:
        """Compare the live and the new release's boxes, as a user is shown them, image by image."""
        rows, new_answers = [np.empty((0, 4))], 0
        for image, (live, new) in enumerate(answers):
            partners = paired(same_class_overlaps(new, live), SAME_OBJECT)
            found = np.isin(np.arange(len(live.scores)), partners)
            rows.append(np.stack([np.full(len(found), image), live.classes, live.scores, found], 1))
            new_answers += len(new.scores)
        images, classes, scores, founds = np.concatenate(rows).T
        return cls(images.astype(int), classes.astype(int), scores, founds > 0, new_answers)

    @property
    def confident(self) -> Array:
        if not len(self.scores):
            return self.found
        least, most = np.quantile(self.scores, (1 - MOST_CONFIDENT, 1 - FEWEST_CONFIDENT))
        return np.asarray(self.scores >= np.clip(CONFIDENT, least, most))

    @property
    def kept(self) -> float:
        """The share of the confident answers that are still found, or 1 if there are none."""
        return float(self.found[self.confident].mean()) if len(self.found) else 1.0


def boxes_of(rows: Sequence[Sequence[Any]]) -> Boxes:
    """Each row has the corners, the score and the class."""
    table: Array = np.array(rows, float).reshape(-1, 6)
    return Boxes(table[:, :4], table[:, 4], table[:, 5].astype(int), table[:, :0])


def regions_of(mask: Array) -> Boxes:
    """Make each class but the background, 0, one box. A larger region counts as a surer one."""
    shares, rows = np.bincount(mask.ravel().clip(0)) / mask.size, []
    for index in np.flatnonzero(shares[1:] >= SMALLEST_REGION) + 1:
        first, last = np.percentile(np.nonzero(mask == index)[::-1], REGION_BOUNDS, axis=1)
        rows.append((*first, *(last + 1), shares[index], index))
    return boxes_of(rows)


def renumbered(boxes: Boxes, own: Sequence[str], names: Sequence[str]) -> Boxes:
    """Number the classes as in `names`, if both sides have names. One that is not there gets -1."""
    if not (own and names) or own == names:
        return boxes
    places = {name: place for place, name in enumerate(names)}
    classes = [places.get(own[i], -1) if 0 <= i < len(own) else -1 for i in boxes.classes.tolist()]
    return replace(boxes, classes=np.array(classes, int))
