"""The boxes that people labelled in one image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class TrueBoxes:
    corners: NDArray[np.float64]  # (boxes, 4), in the image's own pixels
    classes: NDArray[np.intp]
    crowds: NDArray[np.bool_]  # COCO's regions of many objects, in which no box counts

    @staticmethod
    def of(rows: Sequence[Sequence[float]]) -> TrueBoxes:
        """Take rows of four corners, a class and a crowd's flag. A class of -1 is left out."""
        table = np.array([row for row in rows if row[4] >= 0], np.float64).reshape(-1, 6)
        return TrueBoxes(table[:, :4], table[:, 4].astype(np.intp), table[:, 5] > 0)

    def only(self, classes: Sequence[int]) -> TrueBoxes:
        rows = np.isin(self.classes, classes)
        return TrueBoxes(self.corners[rows], self.classes[rows], self.crowds[rows])
