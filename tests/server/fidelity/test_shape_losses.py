"""What masks, keypoints and angles add to a detector's loss."""

import numpy as np
import pytest
from msgspec import structs

from slimcast_server.fidelity.measures.detection import Reader, detection
from tests.server.fidelity.shapes import CLASSES, INPUT, KINDS, head_of, outputs_of

REST = np.s_[..., 4 + CLASSES :]


def measured(kind):
    (original,) = outputs_of(kind, 1)
    return original, detection(Reader(head_of(kind), INPUT, 1), [original])


def loss(measure, original, name, where, change):
    other = {**original, name: original[name].copy()}
    other[name][where] += change
    return measure.errors(original, other).sum()


@pytest.mark.parametrize(("kind", "name"), [*((kind, "y") for kind in KINDS), ("mask", "maps")])
def test_the_weights_foretell_the_loss_of_small_errors(kind, name):
    (original, measure), rng = measured(kind), np.random.default_rng(0)
    where = REST if name == "y" else ...
    weights = measure.weights(original)[name][where]
    # Each value's error is as large as its weight allows, so that none can be wrong unseen.
    errors = np.where(weights > 0, (1e-6 / weights.clip(1e-4)) ** 0.5, 0)
    signs = rng.choice([-1, 1], (100, *weights.shape))
    found = np.mean([loss(measure, original, name, where, errors * each) for each in signs])
    assert found == pytest.approx((weights * errors**2).sum(), rel=0.15) and found > 1e-6


def test_only_the_mask_that_a_user_sees_counts():
    original, measure = measured("mask")
    above_every_box, inside = np.s_[:, :, :4], np.s_[:, :, 4:]
    assert loss(measure, original, "maps", above_every_box, 5) == 0
    assert loss(measure, original, "maps", inside, 5) > 10 * measure.default_budget
    other = {"y": original["y"].copy(), "maps": -original["maps"]}
    other["y"][REST] *= -1  # the same masks, from other numbers
    assert measure.errors(original, other).sum() == pytest.approx(0, abs=1e-9)


def test_half_a_turn_is_the_same_box():
    original, measure = measured("rotated")
    assert loss(measure, original, "y", REST, np.pi) == pytest.approx(0, abs=1e-9)
    assert loss(measure, original, "y", REST, 0.3) > 10 * measure.default_budget


def test_keypoints_cost_the_same_in_pixels_and_in_shares():
    units = np.r_[[1] * (4 + CLASSES), [*INPUT, 1] * 17]
    both = [outputs_of("keypoint", 1, noise)[0] for noise in (0, 0.3)]
    in_shares = [{"y": each["y"] / units} for each in both]
    head = structs.replace(head_of("keypoint"), normalised_keypoints=True)
    found = detection(Reader(head, INPUT, 1), in_shares[:1]).errors(*in_shares)
    assert found == pytest.approx(measured("keypoint")[1].errors(*both), rel=1e-3) and found > 0
