"""Scores, and the widths that are chosen from them."""

import re

import numpy as np
import pytest
import torch
from torch import nn

from slimcast_server.pruning import (
    Budget,
    BudgetError,
    PruningError,
    analyse,
    masked,
    resized,
    score_channels,
)
from slimcast_server.pruning.importance import scoring
from slimcast_server.pruning.importance.criteria import penalised_distances
from slimcast_server.pruning.importance.utilisation import utilisation
from slimcast_server.pruning.methods.adjustment import Space
from slimcast_server.pruning.methods.curl import cuttable, plan
from slimcast_server.pruning.widths import knobs_for
from slimcast_server.training import BUILT_IN, output_error
from slimcast_server.training.loop.losses import class_divergence
from slimcast_server.training.models.shapes import widths
from tests.server.pruning.networks import Between, UNet, block, lively, residual

IMAGES = torch.randn(12, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def kl(outputs, original):
    return class_divergence(outputs, original, 1.0)


def grouped():
    return Between(lambda parts, x: parts["g"](x), 12, g=block(8, 12, groups=2))


@pytest.mark.parametrize(
    ("build", "divergence", "rows"),
    [(residual, None, 60), (residual, None, 5), (grouped, None, 36), (UNet, output_error, 36)],
)
def test_exact_scores_are_those_of_a_whole_pass_for_each_unit(build, divergence, rows, monkeypatch):
    monkeypatch.setitem(scoring.PASS_VALUES, "cpu", rows * IMAGES[0].numel())
    model = lively(build())
    channels = analyse(model, IMAGES)
    scores = score_channels(model, channels, channels.free, IMAGES, divergence, "exact")

    units = np.concatenate([group.units[1::3] for group in channels.free])
    with torch.no_grad():
        alone = [masked(model, channels, channels.without(unit))(IMAGES) for unit in units]
        expected = [(divergence or kl)(outputs, model(IMAGES)).item() for outputs in alone]
    assert max(expected) > 1e-4
    np.testing.assert_allclose(scores[units], expected, rtol=1e-2, atol=2e-7)


@pytest.mark.parametrize(("build", "divergence"), [(residual, None), (UNet, output_error)])
def test_the_gradient_estimate_is_near_the_exact_score(build, divergence):
    model, images = lively(build()), torch.randn(128, 3, 8, 8)
    channels = analyse(model, images)
    exact, estimate = (
        score_channels(model, channels, channels.free, images, divergence, way)
        for way in ("exact", "gradient")
    )
    felt = exact > 1e-3 * exact.max()
    assert np.corrcoef(np.log(exact[felt]), np.log(estimate[felt]))[0, 1] > 0.9
    assert 0.7 < np.median(estimate[felt] / exact[felt]) < 1.4


def test_outputs_that_are_not_class_scores_need_a_divergence():
    channels = analyse(model := UNet(), IMAGES)
    with pytest.raises(PruningError, match="give a divergence"):
        score_channels(model, channels, channels.free, IMAGES)


@pytest.mark.parametrize("name", ["resnet20", "resnet18", "mobilenet-v1"])
def test_a_budget_is_met_with_round_widths_above_the_floor(name):
    model, rng = BUILT_IN[name](10), np.random.default_rng(0)
    channels, before = analyse(model, torch.zeros(1, 3, 32, 32)), widths(model)
    for share in (*rng.uniform(0.25, 1, 4), 1):
        copies = plan(channels, cuttable(channels), rng.random(channels.units), Budget(share))
        assert channels.cost_of(copies).macs / channels.cost.macs == pytest.approx(share, rel=0.02)
        smaller = resized(model, channels, copies)
        for layer, width in widths(smaller).items():
            assert width >= 0.3 * before[layer]
            assert layer == "head" or width % (8 if width >= 16 else 4 if width >= 8 else 2) == 0
        assert smaller.head.in_features == model.head.in_features


def test_the_lowest_scores_are_the_ones_cut():
    channels = analyse(residual(), IMAGES)
    scores = np.random.default_rng(0).random(channels.units)
    copies = plan(channels, cuttable(channels), scores, Budget(0.5))
    for group in channels.free:
        kept = np.isin(group.units, channels.unit_of[copies > 0])
        assert scores[group.units[kept]].min() > scores[group.units[~kept]].max(initial=0)


@pytest.mark.parametrize("share", [0.01, 0.2])
def test_a_refusal_names_a_budget_that_can_be_met(share):
    channels = analyse(Between(lambda _, x: x), IMAGES)
    scores = np.ones(channels.units)
    with pytest.raises(BudgetError, match="nearest possible") as refusal:
        plan(channels, cuttable(channels), scores, Budget(share))
    nearest = float(re.search(r"possible is ([\d.]+),", str(refusal.value))[1])
    copies = plan(channels, cuttable(channels), scores, Budget(nearest))
    assert channels.cost_of(copies).macs / channels.cost.macs == pytest.approx(nearest, rel=0.02)


def test_a_weak_layer_is_scaled_by_nu_and_a_central_filter_scores_lowest():
    model = nn.Sequential(*(nn.Conv2d(3, 3, 1, bias=False) for _ in range(3)))
    filters = torch.tensor([0.0, 1, 5]).view(3, 1, 1, 1).expand(3, 3, 1, 1)
    model[0].weight.data, model[1].weight.data = filters.clone(), 10 * filters
    channels = analyse(model, IMAGES)
    scores = penalised_distances(model, channels, nu=0.5)
    weak, strong = (scores[group.units] for group in channels.free)
    np.testing.assert_allclose([weak, strong], [[0.125, 0, 0.5], [0.25, 0, 1]])


def test_a_branch_that_nothing_depends_on_is_the_least_used():
    model = Between(lambda p, x: x + 1e-4 * p["b"](p["a"](x)), a=block(8, 8), b=block(8, 8))
    channels = analyse(lively(model), IMAGES)
    knobs = knobs_for(channels, channels.free)
    batch = IMAGES, model(IMAGES).detach()

    def loss(model, batch):
        return output_error(model(batch[0]), batch[1])

    ratios = utilisation(model, knobs, [k.units for k in knobs.each], loss, [batch])
    assert knobs.each[ratios.argmin()].producers == ("parts.a.0",)


def test_adjustment_keeps_under_its_cap_on_parameters():
    model, example = BUILT_IN["resnet20"](10), torch.randn(2, 3, 32, 32)
    free, capped, hopeless = (Space.around(model, example, Budget(0.5), n) for n in (0, 80_000, 99))
    wanted = np.array([knob.units for knob in free.knobs.each])
    loose, tight = (space.knobs.cost(space.nearest(wanted)) for space in (free, capped))
    assert tight.parameters <= 80_000 < loose.parameters
    assert tight.macs == pytest.approx(free.knobs.channels.cost.macs / 2, rel=0.02)
    with pytest.raises(BudgetError, match="under 99 parameters"):
        hopeless.nearest(wanted)


def test_widths_too_coarse_for_a_budget_go_under_it():
    model = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Linear(32, 4))
    channels = analyse(model, torch.zeros(1, 4))
    copies = plan(channels, channels.free, np.ones(channels.units), Budget(0.6))
    assert channels.cost_of(copies).macs / channels.cost.macs == 0.5
