"""Rotated boxes, each a quad: its four corners in turn, as (4, 2)."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def quads_of(corners: Array, angles: Array) -> Array:
    """Turn upright boxes, (boxes, 4), about their centres, by radians from x towards y.

    A quad begins at what was the box's top left corner, and goes on to its top right.
    """
    centres = (corners[:, None, :2] + corners[:, None, 2:]) / 2
    upright = corners[:, [[0, 1], [2, 1], [2, 3], [0, 3]]] - centres
    x, y = upright[..., 0], upright[..., 1]
    cos, sin = np.cos(angles)[:, None], np.sin(angles)[:, None]
    return np.asarray(centres + np.stack([x * cos - y * sin, x * sin + y * cos], 2))


def upright_around(quads: Array) -> Array:
    """Return x1, y1, x2 and y2 of the least upright box around each quad."""
    return np.concatenate([quads.min(1), quads.max(1)], 1)


def quad_areas(quads: Array) -> Array:
    return np.asarray(np.abs(_cross(quads[:, 2] - quads[:, 0], quads[:, 3] - quads[:, 1])) / 2)


def quad_overlaps(first: Array, second: Array, among: Array | bool = True) -> Array:
    """Return the exact intersection over the union of each pair, as (first, second).

    The `first` are parallelograms, as a model's boxes are, and the `second` any quadrilaterals.
    Pairs that are not `among` those wanted are left at 0, which saves their time.
    """
    first, second = first.astype(float), second.astype(float)
    a, b = upright_around(first).T[:, :, None], upright_around(second).T[:, None]
    first_areas, second_areas = quad_areas(first), quad_areas(second)
    near = ((a[:2] < b[2:]) & (b[:2] < a[2:])).all(0) & (first_areas > 0)[:, None] & among
    rows, columns = np.nonzero(near)
    shared = first_areas[rows] * _share_covered(first[rows], second[columns])
    overlaps = np.zeros(near.shape)
    overlaps[rows, columns] = shared / (first_areas[rows] + second_areas[columns] - shared)
    return overlaps


def gaussian_overlaps(first: Array, second: Array) -> Array:
    """Return the ProbIoU (Llerena et al., 2021) of each pair of boxes, as (first, second).

    It is 1 less the Hellinger distance between Gaussians with the boxes' means and covariances.
    Ultralytics trains and suppresses rotated boxes by it, so its NMS thresholds are in these terms.
    """
    a, b = _gaussians(first)[:, :, None], _gaussians(second)[:, None]
    (x, y), (xx, yy, xy) = a[:2] - b[:2], (a[2:5] + b[2:5]) / 2
    determinants = np.maximum(xx * yy - xy * xy, 1e-12)
    distances = np.maximum(yy * x * x + xx * y * y - 2 * xy * x * y, 0) / determinants
    alike = np.exp(-distances / 8) * np.sqrt(a[5] * b[5]) / np.sqrt(determinants)
    return np.asarray(1 - np.sqrt(np.maximum(1 - alike, 0)))


def _gaussians(boxes: Array) -> Array:
    """Return the mean (x, y), the covariance (xx, yy, xy) and its determinant's root, as rows."""
    corners = boxes.astype(float)
    sides = corners[:, [1, 3]] - corners[:, :1]
    covariances = (sides[..., [0, 1, 0]] * sides[..., [0, 1, 1]]).sum(1) / 12
    return np.vstack([corners.mean(1).T, covariances.T, quad_areas(corners) / 12])


def _share_covered(boxes: Array, polygons: Array) -> Array:
    """Return the share of each parallelogram that its polygon covers.

    In axes that make the parallelogram the unit square, that is the sum, over the polygon's
    edges, of the signed area of the square below each. Edges that coincide need no special case.
    """
    across, down = boxes[:, 1:2] - boxes[:, :1], boxes[:, 3:] - boxes[:, :1]
    points, unit = polygons - boxes[:, :1], _cross(across, down)
    x, y = _cross(points, down) / unit, _cross(across, points) / unit
    next_x, next_y = np.roll(x, -1, 1), np.roll(y, -1, 1)
    start, stop = x.clip(0, 1), next_x.clip(0, 1)
    slopes = (next_y - y) / np.where(start == stop, 1, next_x - x)
    heights = _mean_clipped(y + (start - x) * slopes, y + (stop - x) * slopes)
    return np.asarray(np.abs(((stop - start) * heights).sum(1)))


def _mean_clipped(start: Array, stop: Array) -> Array:
    """Return the mean of a value that goes evenly from `start` to `stop`, if held from 0 to 1."""
    low, high = np.minimum(start, stop), np.maximum(start, stop)
    bottom, top = low.clip(0, 1), high.clip(0, 1)
    integral = (top - bottom) * (top + bottom) / 2 + (high.clip(1) - low.clip(1))
    return np.asarray(np.divide(integral, high - low, out=bottom, where=high > low))


def _cross(a: Array, b: Array) -> Array:
    return np.asarray(a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0])
