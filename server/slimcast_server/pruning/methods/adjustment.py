"""Network adjustment (Chen et al., CVPR 2020): move channels to where their MACs do most good."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from slimcast_server.pruning.analysis.channels import analyse
from slimcast_server.pruning.budget import Budget, descend
from slimcast_server.pruning.errors import BudgetError
from slimcast_server.pruning.importance.criteria import weight_sums
from slimcast_server.pruning.importance.utilisation import dropping, exits, mean_loss, utilisation
from slimcast_server.pruning.surgery import rehearse_cut, reordered, resized
from slimcast_server.pruning.trainer import Pruned, Trainer
from slimcast_server.pruning.widths import Knobs, Scores, best_first, knobs_for
from slimcast_server.training.loop import classification
from slimcast_server.training.models import with_padded_sums

log = logging.getLogger(__name__)

# The authors' settings.
ROUNDS = 10
MOST_MOVED = 6  # widths each way in the first round; fewer in later ones
RATE = 0.1  # of a width at the start
LEAST_CHANNELS = 4

SEARCH_SHARE = 1 / 3  # of the epochs
DROPOUT = 0.02
MOST_GROWTH = 2
TILTS = (0, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2)


def adjust(
    model: nn.Module,
    example: Tensor,
    budget: Budget,
    trainer: Trainer,
    held_out: Sequence[Any],
    *,
    rounds: int = ROUNDS,
    most_parameters: int | None = None,
) -> Pruned:
    """Search for widths, and train a copy of `model` at the best ones.

    `example` is a batch of inputs, and `held_out` a few batches that the trainer never sees.
    Every round starts from the model's own weights. By default it may not gain parameters.
    """
    torch.manual_seed(trainer.recipe.seed)
    space = Space.around(model, example, budget, most_parameters)
    knobs, loss = space.knobs, trainer.loss or classification
    steps = math.ceil(SEARCH_SHARE * trainer.recipe.epochs * len(trainer.loader) / rounds)
    epochs = math.ceil(steps / len(trainer.loader))
    wanted = start = np.array(space.nearest(np.array([knob.units for knob in knobs.each])), float)
    best, least_loss = None, math.inf
    for number in range(1, rounds + 1):
        widths = space.nearest(wanted)
        candidate = resized(space.model, knobs.channels, knobs.copies(widths))
        with dropping(candidate, dict.fromkeys(chain(*exits(knobs)), DROPOUT)):
            short = {"most_steps": math.ceil(steps / max(epochs, 1)), "score": None}
            trainer.fit(candidate, f"round-{number}", epochs, **short)

        def measure(model: nn.Module = candidate, widths: list[int] = widths) -> Scores:
            ratios = utilisation(model, knobs, widths, loss, held_out)
            return np.append(mean_loss(model, loss, held_out), ratios)

        held_out_loss, *ratios = trainer.remembered(f"round-{number}", candidate, measure)
        log.info("Round %d/%d: held-out loss %.4f.", number, rounds, held_out_loss)
        if best is None or held_out_loss < least_loss:
            best, least_loss = (candidate, widths), held_out_loss
        count = min(math.ceil(MOST_MOVED * (1 - (number - 1) / rounds)), len(widths) // 2)
        wanted = _moved(wanted, np.argsort(ratios), count, RATE * start)

    assert best is not None
    remaining = trainer.recipe.epochs - round(SEARCH_SHARE * trainer.recipe.epochs)
    history = trainer.fit(best[0], "recovery", remaining)
    channels, after = knobs.channels, knobs.cost(best[1])
    return Pruned(best[0], channels.cost, after, channels.left_whole, history, space.padded)


def _moved(widths: Scores, worst_first: np.ndarray, count: int, steps: Scores) -> Scores:
    ways = np.zeros(len(widths))
    ways[worst_first[:count]], ways[worst_first[::-1][:count]] = -1, 1
    return np.maximum(widths + ways * steps, 1.0)


@dataclass(frozen=True)
class Space:
    """The widths that the search may try."""

    model: nn.Module
    knobs: Knobs
    padded: bool
    budget: Budget
    most_parameters: int

    @staticmethod
    def around(
        model: nn.Module, example: Tensor, budget: Budget, most_parameters: int | None = None
    ) -> "Space":
        """The model's strongest channels are put first, since narrowing drops the last ones."""
        channels = analyse(model, example)
        sources, strengths = np.arange(channels.units), weight_sums(model, channels)
        summed = [group for group in channels.free if group.summed]
        for group in summed:
            sources[group.units] = best_first(group, strengths)
        model = reordered(model, channels, sources)
        rehearse_cut(model, channels, example)
        knobs = knobs_for(channels, channels.free, strengths[sources], padded=True)
        model = with_padded_sums(model) if summed else model
        return Space(
            model, knobs, bool(summed), budget, most_parameters or channels.cost.parameters
        )

    def nearest(self, wanted: Scores) -> list[int]:
        """`wanted`, scaled to the budget. Over the cap, widths rich in parameters give way."""
        macs, parameters = self.knobs.slopes(np.ceil(wanted).astype(int).tolist())
        fewest = math.inf
        for tilt in TILTS:
            widths = self._scaled(wanted * (macs / parameters) ** tilt)
            fewest = min(fewest, self.knobs.cost(widths).parameters)
            if fewest <= self.most_parameters:
                return widths
        raise BudgetError(
            f"No widths with {self.budget.macs:g} of the MACs were found under "
            f"{self.most_parameters:,} parameters; allow {fewest:,}, or keep fewer MACs."
        )

    def _scaled(self, wanted: Scores) -> list[int]:
        ladders = [
            k.rungs(self.budget.multiple, LEAST_CHANNELS / k.group.stride, MOST_GROWTH * k.units)
            for k in self.knobs.each
        ]
        return descend(
            self.knobs, ladders, lambda k, low, high: -(low + high) / wanted[k], self.budget
        )
