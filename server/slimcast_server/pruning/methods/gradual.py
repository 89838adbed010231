"""CURL for an ONNX model: several smaller cuts, each refitted and trained before the next."""

import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from slimcast_server.pruning.analysis.channels import Channels, analyse
from slimcast_server.pruning.analysis.strands import Indices
from slimcast_server.pruning.budget import Budget
from slimcast_server.pruning.errors import BudgetError
from slimcast_server.pruning.importance.redundancy import in_turn
from slimcast_server.pruning.importance.scoring import Scoring, score_channels
from slimcast_server.pruning.methods.curl import plan
from slimcast_server.pruning.refitting import InputMoments, input_moments, refitted
from slimcast_server.pruning.surgery import cut, kept_places, resized
from slimcast_server.pruning.trainer import Pruned, remembered
from slimcast_server.pruning.widths import Scores, knobs_for
from slimcast_server.training import Run
from slimcast_server.training.models import groups_of
from slimcast_server.training.sources import OnnxSource, TaskLoss

log = logging.getLogger(__name__)

MOST_CUTS = 8
# A cut costs as much as training on the images that it is fitted to, so a run of few epochs on few
# images has fewer cuts. It still has so many, as each shows the next what has become important.
FEWEST_CUTS = 3
CUTTING_SHARE = 1 / 3  # of the training comes between the cuts
SCORING_SHARE = 0.15  # of the time, at most, goes to choosing them
# On a CPU, fetching a weight and writing a value each take about as long as this many MACs.
WEIGHT_MACS, VALUE_MACS = 12, 40


def gradual(
    run: Run, source: OnnxSource, channels: Channels, budget: Budget, scoring: Scoring
) -> Pruned:
    """Prune a copy of the source's trunk, whose `channels` these are."""
    trunk = source.module.to(run.world.device)
    now, places, number, cuts = channels, dict[str, Tensor](), 0, _most_cuts(run, source)
    cutting = run.progress.part("Cutting")
    while number < cuts:
        number, started = number + 1, time.monotonic()
        seed = run.card.recipe.seed + number
        moments = input_moments(trunk, now, source.samples(source.fitting_samples, seed))
        # On the images that they are fitted to, a wide layer's inputs all seem to be redundant.
        proxy = source.samples(source.fitting_samples, seed + MOST_CUTS)
        torch.manual_seed(seed)
        scores = remembered(
            run.stages / f"scores-{number}.npz",
            trunk,
            partial(channel_scores, trunk, now, proxy, source.loss, scoring, moments),
        )
        if number == 1:
            affordable = SCORING_SHARE * run.seconds_left / (time.monotonic() - started)
            count = np.clip([affordable], 1, cuts)
            cuts = int(remembered(run.stages / "cuts.npz", trunk, count.copy)[0])
            cutting.plan(*[("Training", 1)] * (cuts - 1))
        rest = Budget(min(budget.macs * channels.cost.macs / now.cost.macs, 1), budget.multiple)
        copies, is_last = _next_cut(trunk, now, proxy, scores, rest, cuts - number + 1)
        trunk = cut(refitted(trunk, now, copies, moments), now, copies, proxy)
        places = {  # a grouped convolution drops out once cuts have made it depthwise
            name: _still_read(trunk, now, name, copies, places.get(name))
            for name, layer in now.layers.items()
            if layer.inputs
        }
        now = analyse(trunk, proxy)
        log.info(
            "Cut %d of %d: %.1f%% of the MACs.",
            number,
            cuts,
            100 * now.cost.macs / channels.cost.macs,
        )
        if is_last:
            break
        stage = source.between_cuts(trunk, number, CUTTING_SHARE / (cuts - 1), places)
        run.fit(trunk, f"cut-{number}", stage, cutting.part("Training"))
    history = run.recover(trunk, places)
    return Pruned(trunk, channels.cost, now.cost, channels.left_whole, history)


def channel_scores(
    trunk: nn.Module,
    channels: Channels,
    proxy: Tensor,
    loss: TaskLoss,
    scoring: Scoring,
    moments: Mapping[str, InputMoments],
) -> Scores:
    """Return each unit's harm, less where a cut saves more time than its MACs alone."""
    groups, exact = channels.free, scoring == "exact"
    scores = score_channels(
        trunk, channels, groups, proxy, loss, scoring if exact else "gradient", moments
    )
    scores = scores if exact else in_turn(channels, groups, scores, moments)
    values = np.zeros(channels.units)
    for name, places in channels.places.items():
        side = channels.layers[name].outputs
        np.add.at(values, channels.unit_of[side.strands], places * side.spans)
    slopes = knobs_for(channels, groups).slopes([len(group.units) for group in groups])
    for group, macs, weights in zip(groups, *slopes, strict=True):
        scores[group.units] *= macs / (
            macs + WEIGHT_MACS * weights + VALUE_MACS * values[group.units]
        )
    return scores


def check_reach(channels: Channels, budget: Budget) -> float:
    """Return the share of the MACs that a budget leaves, or refuse it, before any scoring."""
    copies = plan(channels, channels.free, np.ones(channels.units), budget)
    return channels.cost_of(copies).macs / channels.cost.macs


def _most_cuts(run: Run, source: OnnxSource) -> int:
    if source.minutes:
        return MOST_CUTS
    trained_on = run.card.recipe.epochs * len(source.splits.train.names)
    return min(max(trained_on // source.fitting_samples, FEWEST_CUTS), MOST_CUTS)


def _next_cut(
    trunk: nn.Module, channels: Channels, example: Tensor, scores: Scores, rest: Budget, cuts: int
) -> tuple[Indices, bool]:
    """Return the first of so many `cuts`, and whether it must be the last.

    Early cuts are the largest. Where widths are coarse, one may leave no way on to the budget.
    """
    with suppress(BudgetError):
        if cuts > 1:
            step = Budget(rest.macs ** (1.5 / (cuts + 0.5)), rest.multiple)
            copies = plan(channels, channels.free, scores, step)
            after = analyse(resized(trunk, channels, copies), example)
            then = Budget(rest.macs * channels.cost.macs / after.cost.macs, rest.multiple)
            if step.is_used(after.cost.macs / channels.cost.macs) and then.is_used(
                check_reach(after, then)
            ):
                return copies, False
    return plan(channels, channels.free, scores, rest), True


def _still_read(
    trunk: nn.Module, channels: Channels, name: str, copies: Indices, before: Tensor | None
) -> Tensor:
    """Return the places that a layer's input channels had in the original."""
    side, groups = channels.layers[name].inputs, groups_of(trunk.get_submodule(name))
    assert side is not None
    kept = torch.cat([kept_places(side, copies) + group * side.width for group in range(groups)])
    return kept if before is None else before[kept]
