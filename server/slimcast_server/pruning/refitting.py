"""What a layer's input channels say of each other, and so how it can do without some of them."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from slimcast_server.pruning.analysis.channels import Channels
from slimcast_server.pruning.analysis.layers import filters_of
from slimcast_server.pruning.analysis.strands import Indices
from slimcast_server.pruning.surgery import cut_places
from slimcast_server.training import evaluating, watching_inputs
from slimcast_server.training.models import groups_of

MOST_INPUTS = 4096  # a wider layer, as after a flatten, has too few samples to be refitted
MOST_ROWS = 1 << 14  # of places in one batch; neighbours say little more
BATCH_VALUES = 1 << 20
# Each variance is raised by this share, and by more where there are few rows for each input.
DAMPING, SCARCITY = 1e-3, 0.1


@dataclass(frozen=True)
class InputMoments:
    """Of one layer's inputs, for each of its groups."""

    mean: Tensor  # (groups, inputs); zero if the layer has no bias that could stand in for it
    covariance: Tensor  # (groups, inputs, inputs), about that mean
    precision: Tensor  # its inverse

    def residuals(self, rows: Tensor) -> Tensor:
        """Return what the other channels do not foretell of each, for `rows_of` an input."""
        return (rows - self.mean.to(rows)[:, None]) @ self._unmixing.to(rows)

    @cached_property
    def _unmixing(self) -> Tensor:
        return (self.precision / self.precision.diagonal(dim1=1, dim2=2)[:, None]).float()


def rows_of(inputs: Tensor, layer: nn.Module, axis: int) -> Tensor:
    """Lay a layer's input out as (groups, places, channels in a group)."""
    last, groups = inputs.movedim(axis, -1), groups_of(layer)
    return last.reshape(-1, groups, last.shape[-1] // groups).transpose(0, 1)


def input_moments(model: nn.Module, channels: Channels, images: Tensor) -> dict[str, InputMoments]:
    """Measure the inputs of each layer that reads a channel that could be cut."""
    sides = {name: channels.layers[name].inputs for g in channels.free for name in g.consumers}
    axes = {name: side.axis for name, side in sides.items() if side and side.width <= MOST_INPUTS}
    layers = {name: model.get_submodule(name) for name in axes}
    sums: dict[str, Tensor] = {}  # of the products of the inputs and a 1
    means: dict[str, list[Tensor]] = {name: [] for name in axes}  # (groups, images, inputs)

    def add(name: str, inputs: Tensor) -> None:
        rows = rows_of(inputs, layers[name], axes[name])
        means[name].append(torch.unflatten(rows, 1, (len(inputs), -1)).mean(2))
        rows = rows[:, :: rows.shape[1] // MOST_ROWS | 1]  # odd, so it falls on every column
        centre = rows.mean(1, keepdim=True)  # about which FP32 is precise enough
        centred, mean = rows - centre, nn.functional.pad(centre, (0, 1), value=1).double()
        products = nn.functional.pad(centred.mT @ centred, (0, 1, 0, 1))
        sums[name] = sums.get(name, 0) + products + rows.shape[1] * mean.mT @ mean

    device = next(model.parameters()).device
    with evaluating(model), watching_inputs(layers, add):
        for batch in torch.split(images, max(BATCH_VALUES // images[0].numel(), 1)):
            model(batch.to(device))
    return {
        name: _moments(total.cpu(), torch.cat(means[name], 1).cpu(), _takes_means(layers[name]))
        for name, total in sums.items()
    }


@torch.no_grad()
def refitted(
    model: nn.Module, channels: Channels, copies: Indices, moments: Mapping[str, InputMoments]
) -> nn.Module:
    """Return a copy whose layers read, for each lost channel, its least-squares estimate.

    The estimate is a mix of the kept channels and a constant, so it folds into weights and bias.
    """
    model = copy.deepcopy(model)
    for name, measured in moments.items():
        layer, side = model.get_submodule(name), channels.layers[name].inputs
        assert side is not None
        if not (lost := cut_places(side, copies)).any():
            continue
        among_kept = measured.covariance[:, ~lost]
        mix = torch.linalg.solve(
            among_kept[:, :, ~lost], among_kept[:, :, lost]
        )  # (groups, kept, lost)
        if _takes_means(layer):
            assert isinstance(layer.weight, Tensor) and isinstance(layer.bias, Tensor)
            rest = measured.mean[:, lost] - (measured.mean[:, None, ~lost] @ mix)[:, 0]
            weights = torch.unflatten(layer.weight[:, lost], 0, (len(mix), -1))
            layer.bias += torch.einsum("gol...,gl->go", weights, rest.to(weights)).flatten()
        filters = filters_of(layer)
        weights = torch.unflatten(filters[:, lost], 0, (len(mix), -1))
        filters[:, ~lost] += torch.einsum("gol...,gkl->gok...", weights, mix.to(weights)).flatten(
            0, 1
        )
    return model


def _takes_means(layer: nn.Module) -> bool:
    return getattr(layer, "bias", None) is not None and not getattr(layer, "transposed", False)


def _moments(sums: Tensor, image_means: Tensor, centred: bool) -> InputMoments:
    count, inputs = sums[0, -1, -1], sums.shape[1] - 1
    mean = sums[:, -1, :-1] / count * centred
    covariance = sums[:, :-1, :-1] / count - mean[:, :, None] * mean[:, None]
    variances = covariance.diagonal(dim1=1, dim2=2)
    # A channel that is the same all over an image, as a pooled one is, has one sample an image.
    whole = (image_means.var(1, correction=0) / (variances + 1e-30)).clip(max=1)
    scarcity = (whole * whole.sum(1, keepdim=True) / image_means.shape[1]).clip(min=inputs / count)
    variances += (DAMPING + SCARCITY * scarcity) * variances + 1e-8 * variances.mean() + 1e-30
    return InputMoments(mean, covariance, torch.linalg.inv(covariance))
