"""The overlaps of rotated boxes, and their NMS."""

import numpy as np
import pytest

from slimcast_client.vision import Boxes, overlaps, quad_overlaps, quads_of, upright_around
from slimcast_client.vision.boxes import suppress
from slimcast_client.vision.rotated import gaussian_overlaps


def scattered(seed, count):
    rng = np.random.default_rng(seed)
    starts = rng.uniform(0, 30, (count, 2))
    corners = np.hstack([starts, starts + rng.uniform(4, 40, (count, 2))])
    return quads_of(corners, rng.uniform(-4, 4, count))


def area(points):
    x, y = np.reshape(points, (-1, 2)).T
    return abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2


def clipped(points, quad):
    """Sutherland and Hodgman's clipping of a polygon by a clockwise quad."""
    for start, (x, y) in zip(quad, np.roll(quad, -1, 0) - quad):
        sides = [(point, (point - start) @ (-y, x)) for point in points]
        points = []
        for (a, here), (b, there) in zip(sides, sides[1:] + sides[:1]):
            points += [a] if here >= 0 else []
            points += [a + (b - a) * here / (here - there)] if here * there < 0 else []
    return points


@pytest.mark.parametrize("order", [1, -1])
def test_overlaps_are_those_of_clipped_polygons(order):
    first = scattered(0, 15) * (1.7, 0.8)  # as in a stretched image
    second = scattered(1, 15) + np.random.default_rng(2).uniform(-1, 1, (15, 4, 2))
    shared = np.array([[area(clipped(b, a)) for b in second] for a in first])
    unions = np.add.outer(list(map(area, first)), list(map(area, second))) - shared
    assert 50 < np.count_nonzero(shared) < shared.size
    np.testing.assert_allclose(quad_overlaps(first, second[:, ::order]), shared / unions, atol=1e-9)


@pytest.mark.parametrize("angle", [0, 0.3, np.pi / 2])
def test_boxes_that_share_edges_or_have_no_area_overlap_as_upright_ones_do(angle):
    starts, sides = np.random.default_rng(0).integers(0, 4, (2, 60, 2))
    corners = np.hstack([starts, starts + sides]).astype(float)
    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    quads = quads_of(corners, np.zeros(60)) @ turn + 1000
    np.testing.assert_allclose(quad_overlaps(quads, quads), overlaps(corners, corners), atol=1e-6)


def test_probiou_is_one_less_the_hellinger_distance_of_the_boxes_gaussians():
    quads, points = scattered(4, 6), np.mgrid[-60:120, -60:120].reshape(2, -1).T
    roots = []
    for quad in quads:
        spread = np.cov(quad.T, bias=True) / 3  # of the whole box, from that of its corners
        offsets = points - quad.mean(0)
        density = np.exp(-(offsets @ np.linalg.inv(spread) * offsets).sum(1) / 2)
        roots.append(np.sqrt(density / density.sum()))
    hellinger = np.sqrt((1 - np.inner(roots, roots)).clip(0))
    np.testing.assert_allclose(gaussian_overlaps(quads, quads), 1 - hellinger, atol=1e-4)


@pytest.mark.parametrize(("count", "overlap"), [(0, 0.5), (400, 0.5), (400, 0.9)])
def test_a_rotated_box_goes_if_any_better_one_of_its_class_overlaps_it(count, overlap):
    quads, classes = scattered(3, count), np.arange(count) % 2
    clashes = (gaussian_overlaps(quads, quads) > overlap) & (classes[:, None] == classes)
    kept = [row for row in range(count) if not clashes[row, :row].any()]
    boxes = Boxes(upright_around(quads), np.ones(count), classes, np.empty((count, 0)), quads)
    assert suppress(boxes, overlap).tolist() == kept[:300]
