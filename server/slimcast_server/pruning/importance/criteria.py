"""Scores that are read off the filters alone."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from slimcast_server.pruning.analysis.channels import Channels
from slimcast_server.pruning.analysis.layers import outputs_first
from slimcast_server.pruning.widths import Scores


def weight_sums(model: nn.Module, channels: Channels) -> Scores:
    return _by_unit(channels, _by_filter(model, channels, lambda filters: filters.abs().sum(1)))


def penalised_distances(model: nn.Module, channels: Channels, nu: float) -> Scores:
    """Each filter's summed distance to the rest of its layer (FPGM), scaled from 0 to 1.

    A layer is weak if its distances spread less than the average layer's. It is scaled to `nu`.
    """
    distances = _by_filter(model, channels, lambda filters: torch.cdist(filters, filters).sum(1))
    usual = np.mean([each.std() for each in distances.values()])
    scaled = {
        name: (each - each.min()) / (np.ptp(each) or 1) * (nu if each.std() < usual else 1)
        for name, each in distances.items()
    }
    return _by_unit(channels, scaled)


@torch.no_grad()
def _by_filter(
    model: nn.Module, channels: Channels, score: Callable[[Tensor], Tensor]
) -> dict[str, Scores]:
    layers = {name: model.get_submodule(name) for g in channels.free for name in g.producers}
    filters = {name: outputs_first(m, torch.as_tensor(m.weight)) for name, m in layers.items()}
    return {name: score(f.flatten(1).double()).cpu().numpy() for name, f in filters.items()}


def _by_unit(channels: Channels, scores: dict[str, Scores]) -> Scores:
    """The mean over each unit's filters."""
    totals, counts = np.zeros((2, channels.units))
    for name, each in scores.items():
        units = channels.unit_of[channels.layers[name].outputs.strands]
        np.add.at(totals, units, each)
        np.add.at(counts, units, 1)
    return np.asarray(totals / np.maximum(counts, 1))
