"""CURL (Luo and Wu, CVPR 2020): cut the channels that the outputs miss least, then recover."""

import copy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from slimcast_server.pruning.analysis.channels import Channels, Group, analyse
from slimcast_server.pruning.analysis.strands import OUTPUT, Indices
from slimcast_server.pruning.budget import Budget, cut_lowest
from slimcast_server.pruning.importance.scoring import Scoring, score_channels
from slimcast_server.pruning.methods.recovery import LONG_RECOVERY, MixupDistillation
from slimcast_server.pruning.surgery import cut
from slimcast_server.pruning.trainer import Pruned, Trainer
from slimcast_server.pruning.widths import Scores, knobs_for
from slimcast_server.training.loop import Criterion

FLOOR = 0.3  # of each group's channels are kept


def curl(
    model: nn.Module,
    proxy: Tensor,
    budget: Budget,
    trainer: Trainer,
    *,
    divergence: Criterion | None = None,
    scoring: Scoring = "auto",
) -> Pruned:
    """Prune a copy of a trained model. `proxy` is a batch of about 256 of its inputs.

    Unless the trainer has a loss, the copy learns the original's outputs by `divergence`, and
    needs no labels.
    """
    channels = analyse(model, proxy)
    groups = cuttable(channels)
    check_budget(channels, budget)
    torch.manual_seed(trainer.recipe.seed)
    scores = trainer.remembered(
        "scores",
        model,
        lambda: score_channels(
            model, channels, groups, proxy, divergence, scoring, progress=trainer.progress
        ),
    )
    copies = plan(channels, groups, scores, budget)
    smaller = cut(model, channels, copies, proxy)
    mixing = trainer.recipe.epochs >= LONG_RECOVERY
    loss = trainer.loss or MixupDistillation(copy.deepcopy(model), divergence, mixing=mixing)
    history = replace(trainer, loss=loss).fit(smaller, "recovery")
    return Pruned(smaller, channels.cost, channels.cost_of(copies), channels.left_whole, history)


def check_budget(channels: Channels, budget: Budget) -> None:
    """Refuse one that is out of reach, before the scores are measured."""
    plan(channels, cuttable(channels), np.ones(channels.units), budget)


def cuttable(channels: Channels) -> list[Group]:
    """All but the features that the head reads, unless they are all there is."""
    heads = {n for group in channels.groups if group.pinned_by == OUTPUT for n in group.producers}
    return [group for group in channels.free if heads.isdisjoint(group.consumers)] or channels.free


def plan(channels: Channels, groups: list[Group], scores: Scores, budget: Budget) -> Indices:
    """One cut over all groups, in the order of harm for each MAC saved."""
    macs, _ = knobs_for(channels, groups).slopes([len(group.units) for group in groups])
    prices = scores.copy()
    for group, saved in zip(groups, macs, strict=True):
        prices[group.units] /= saved
    return cut_lowest(channels, groups, prices, budget, FLOOR)
