"""Soft pruning with a penalty on weak layers, after Fang, Shi, Zheng and Hu."""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from slimcast_server.pruning.analysis.channels import analyse
from slimcast_server.pruning.analysis.layers import filters_of
from slimcast_server.pruning.budget import Budget, cut_lowest
from slimcast_server.pruning.importance.criteria import penalised_distances
from slimcast_server.pruning.surgery import cut, cut_places
from slimcast_server.pruning.trainer import Pruned, Trainer

NU = 0.9
# Of the epochs. In a short run, zeroed filters grow back too fast for the last cut to be free.
SETTLING = 1 / 3


def weak_layer(
    model: nn.Module, example: Tensor, budget: Budget, trainer: Trainer, *, nu: float = NU
) -> Pruned:
    """Prune a copy of `model`, trained or not. `example` is a batch of its inputs.

    The lowest filters of the whole model are zeroed before each epoch, and may grow back. Then
    they are cut, and the smaller model is fine-tuned.
    """
    model, channels = copy.deepcopy(model), analyse(model, example)
    soft_epochs = int(trainer.recipe.epochs * (1 - SETTLING))

    def scores() -> np.ndarray:
        return penalised_distances(model, channels, nu)

    @torch.no_grad()
    def zero_lowest(epoch: int) -> None:
        if epoch < soft_epochs:
            copies = cut_lowest(channels, channels.free, scores(), budget)
            for layer in channels.layers.values():
                if layer.kind == "mixing":
                    filters_of(model.get_submodule(layer.name))[
                        cut_places(layer.outputs, copies)
                    ] = 0

    zero_lowest(0)
    trainer.fit(model, "soft", soft_epochs, after_epoch=zero_lowest, score=None)
    last_scores = trainer.remembered("scores", model, scores)
    copies = cut_lowest(channels, channels.free, last_scores, budget)
    smaller = cut(model, channels, copies, example)
    history = trainer.fine_tuning().fit(smaller, "recovery", trainer.recipe.epochs - soft_epochs)
    return Pruned(smaller, channels.cost, channels.cost_of(copies), channels.left_whole, history)
