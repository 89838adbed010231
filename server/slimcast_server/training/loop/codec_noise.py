"""Training for the codec: under the noise of its steps, which are as coarse as a size demands.

As in DiffQ (Défossez and others, 2022), rounding is imitated by noise, and the steps are learned.
There is no weight on the bits to choose. One level scales all steps so that the bits always fit,
so whatever saves bits lowers the noise everywhere, and the loss itself puts the price on them.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from slimcast_server.errors import TargetError
from slimcast_server.training.bases import dense_copy
from slimcast_server.training.loop.losses import Loss
from slimcast_server.training.loop.step import ModelLoss
from slimcast_server.training.models import Convolution, parameter_count

STEPS = "log_steps"  # a layer's parameter while it trains: one for each row, column and tap
PACE = 5.0  # the steps learn this many times faster than the weights
# What a package takes beside its integers: its graph and description, then biases and factors.
FIXED_BYTES, LAYER_BYTES, ROW_BYTES, COLUMN_BYTES = 1000, 80, 2.0, 0.7
LEAST_BITS = 0.1  # a weight, on average
NEWTON_TURNS = 12
TINY = 1e-12


def bits_for(model: nn.Module, ratio: float) -> float:
    """Return what is left for the integers, in a package `ratio` times smaller than the weights."""
    tensors = [getattr(model.get_submodule(name), kind) for name, kind in _coded(model)]
    rest = FIXED_BYTES + sum(
        LAYER_BYTES + ROW_BYTES * len(t) + COLUMN_BYTES * t.shape[1] for t in tensors
    )
    whole, least = (
        4 * parameter_count(dense_copy(model)),
        LEAST_BITS * sum(map(torch.numel, tensors)),
    )
    if (bits := 8 * (whole / ratio - rest)) < least:
        most = whole / (rest + least / 8)
        raise TargetError(f"At --ratio {ratio:g} no bits are left; ask for well under {most:.0f}.")
    return bits


@contextmanager
def for_the_codec(model: nn.Module, loss: Loss, ratio: float | None) -> Iterator[Loss]:
    """Yield the loss under noise. The model has its steps as parameters only inside the block."""
    if ratio is None:
        yield loss
        return
    layers = [(model.get_submodule(name), kind) for name, kind in _coded(model)]
    noisy = _UnderNoise(loss, bits_for(model, ratio))
    for layer, kind in layers:
        weights = getattr(layer, kind)
        layer.register_parameter(
            STEPS, nn.Parameter(weights.new_ones(sum(_as_grid(weights).shape)))
        )
    try:
        yield noisy
    finally:
        for layer, _ in layers:
            delattr(layer, STEPS)


class _UnderNoise(nn.Module):
    def __init__(self, loss: Loss, bits: float) -> None:
        super().__init__()
        self.loss, self._bits = loss, bits

    def forward(self, model: nn.Module, batch: Any) -> Tensor:
        weights, steps, variances, counts = {}, [], [], []
        for name, kind in _coded(model):
            layer = model.get_submodule(name)
            weights[".".join(filter(None, ("model", name, kind)))] = tensor = getattr(layer, kind)
            steps.append(_steps(grid := _as_grid(tensor), getattr(layer, STEPS)))
            variances.append(_variances(grid / steps[-1]))
            counts.append(torch.full_like(variances[-1], grid[..., 0].numel()))
        level = _level(torch.cat(variances), torch.cat(counts), self._bits).exp()
        noisy = {
            name: tensor + (level * step * (torch.rand_like(step) - 0.5)).view(tensor.shape)
            for (name, tensor), step in zip(weights.items(), steps, strict=True)
        }
        result: Tensor = functional_call(ModelLoss(model, self.loss), noisy, (batch,))
        return result


def _coded(model: nn.Module) -> Sequence[tuple[str, str]]:
    """List each layer that the codec rounds, with the name of the parameter that it rounds."""
    layers = ((n, m) for n, m in model.named_modules() if isinstance(m, Convolution | nn.Linear))
    own = ((name, dict(layer.named_parameters(recurse=False))) for name, layer in layers)
    return [(name, kind) for name, has in own for kind in ("coefficients", "weight") if kind in has]


def _as_grid(weights: Tensor) -> Tensor:
    """Return (rows, columns, taps or bases)."""
    return weights.reshape(*weights.shape[:2], -1)


def _steps(grid: Tensor, learned: Tensor) -> Tensor:
    """A step is a share of its filter's size, since batch norm may have left that at any scale."""
    rows, columns, taps = torch.split(PACE * (learned - 1), list(grid.shape))
    size = (grid.square().mean((1, 2), keepdim=True) + TINY**2).sqrt()
    return size * (rows[:, None, None] + columns[:, None] + taps).exp()


def _variances(integers: Tensor) -> Tensor:
    """Return each tap's variance, as its mean size foretells it, so that zeros are rewarded.

    The codec also gains from rows and columns of unlike sizes. That is left out, since the steps
    would learn to fool an estimate of it.
    """
    return math.pi / 2 * integers.abs().mean((0, 1)).square() + TINY


def _level(variances: Tensor, counts: Tensor, bits: float) -> Tensor:
    """Return the logarithm of the factor on all steps at which the integers take these bits.

    Newton's method finds it, and one more turn gives it its gradient.
    """
    logs, shares = (12 * variances).log(), counts / counts.sum()
    wanted = 2 * math.log(2) * bits / counts.sum()

    def turn(logs: Tensor, level: Tensor) -> Tensor:
        excess = (shares * nn.functional.softplus(logs - 2 * level)).sum() - wanted
        return level + excess / (2 * (shares * (logs.detach() - 2 * level).sigmoid()).sum())

    level = ((shares * logs.detach()).sum() - wanted) / 2  # too fine: from there each turn is safe
    for _ in range(NEWTON_TURNS):
        level = turn(logs.detach(), level)
    return turn(logs, level)
