"""Pairing found objects with true ones, by COCO's rule (Lin et al., 2014)."""

from __future__ import annotations

from typing import Optional

import numpy as np

from slimcast_client.vision.boxes import Array, Boxes, overlaps

UNMATCHED = -1


def same_class_overlaps(first: Boxes, second: Boxes) -> Array:
    """Return the intersection over the union of each pair of one class, and 0 for other pairs."""
    same = first.classes[:, None] == second.classes
    return np.asarray(overlaps(first.corners, second.corners) * same)


def paired(overlaps: Array, least: float) -> Array:
    """Return each found object's true one, or `UNMATCHED`, at one threshold. See `assign`."""
    return np.asarray(assign(overlaps, np.array([least]))[0])


def assign(
    overlaps: Array,
    thresholds: Array,
    ignored: Optional[Array] = None,
    crowds: Optional[Array] = None,
) -> Array:
    """Give each found object, from the best down, the free true one that it overlaps most.

    `overlaps` is (found, true), with 0 between different classes. An object takes one that is
    `ignored` only if no other will do, and one of the `crowds` stays free. Return the true object's
    index or `UNMATCHED`, as (thresholds, found).
    """
    found, true = overlaps.shape
    ignored, crowds = (np.zeros(true, bool) if each is None else each for each in (ignored, crowds))
    assigned = np.full((len(thresholds), found), UNMATCHED)
    free = np.ones((len(thresholds), true), bool)
    for row in np.flatnonzero(overlaps.max(1, initial=0) >= thresholds.min()):
        fitting = free & (overlaps[row] >= thresholds[:, None])  # (thresholds, true)
        offers = fitting * np.where(ignored, overlaps[row], overlaps[row] + 1)
        matched = fitting.any(1)
        taken = true - 1 - offers[matched, ::-1].argmax(1)  # of equals the last, as in COCO
        assigned[matched, row], free[matched, taken] = taken, crowds[taken]
    return assigned
