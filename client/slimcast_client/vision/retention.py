"""How much of what the live release sees a new one still sees. It needs no labels.

A better model moves boxes, finds more objects, and drops some of the live one's doubtful answers,
so agreement would count against it. But it still finds what the live release was sure of.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterable, Tuple

import numpy as np

from slimcast_client.vision.boxes import Array, Boxes, overlaps
from slimcast_client.vision.matching import assign

SAME_OBJECT = 0.5  # the overlap at which two boxes of one class are of the same object
# A confident answer has this score. Models are calibrated differently, so the score moves until the
# share of the answers that reach it is within these bounds.
CONFIDENT, FEWEST_CONFIDENT, MOST_CONFIDENT = 0.6, 0.2, 0.5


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
            alike = overlaps(new.corners, live.corners) * (new.classes[:, None] == live.classes)
            found = np.isin(np.arange(len(live.scores)), assign(alike, np.array([SAME_OBJECT])))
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
