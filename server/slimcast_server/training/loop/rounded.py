"""Training for the codec: on weights that are rounded as coarsely as a size demands.

Gradients pass straight through the rounding, and the steps are learned, as in LSQ (Esser and
others, 2020). There is no weight on the bits to choose. One level scales all steps so that the bits
always fit. Whatever saves bits thus makes every step finer, and the loss itself puts their price.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from slimcast_codec import frames, scale_classes
from slimcast_server.graphs import TrainedGrid
from slimcast_server.training.loop.losses import Loss
from slimcast_server.training.loop.room import Coded, coded_layers
from slimcast_server.training.loop.step import ModelLoss

STEPS = "learned_steps"  # a submodule of the first layer while it trains, for checkpoints to hold
PACE = 5.0  # the steps learn this many times faster than the weights
FULLNESS = (0.98, 0.995)  # of the room: the bits are corrected only outside this range
CORRECT_EVERY, SETTLING_TURNS, NEWTON_TURNS = 25, 8, 12
MOST_BITS = 9.0  # a weight, on average: finer steps gain nothing
LARGEST_INTEGER = 4095
# An integer stays until its weight is this many steps away. At a half, weights would gather on the
# edges and flip at every update, and the last update's integers would be a matter of chance.
STICKING = 0.6
TINY = 1e-12


class RoundedLoss(nn.Module):
    """`loss`, of the model with its weights rounded to integers that take `room` bytes.

    The model holds its steps from now until `finish`.
    """

    def __init__(self, model: nn.Module, loss: Loss, room: float) -> None:
        super().__init__()
        self.loss, self._room, self._layers = loss, room, coded_layers(model)
        self._layers[0].layer.add_module(STEPS, _Steps(self._layers, 8 * room))
        for _ in range(SETTLING_TURNS):
            self._correct()

    def forward(self, model: nn.Module, batch: Any) -> Tensor:
        with torch.autocast(self._steps.bits.device.type, enabled=False):
            if self._steps.count() % CORRECT_EVERY == 0:
                self._correct()
            self._steps.keep(rounded := self._steps(self._layers))
            weights = {f"model.{each.layer.path}": each.weights for each in rounded}
        result: Tensor = functional_call(ModelLoss(model, self.loss), weights, (batch,))
        return result

    @torch.no_grad()
    def finish(self) -> tuple[TrainedGrid, ...]:
        """Round the model's own weights, take its steps away, and say what `pack` must know."""
        for _ in range(SETTLING_TURNS):
            if self._fullness() > 1:
                self._correct()
        rounded = self._steps(self._layers)
        for each in rounded:
            each.layer.tensor.copy_(each.weights)
        delattr(self._layers[0].layer, STEPS)
        return tuple(each.grid for each in rounded)

    @property
    def _steps(self) -> "_Steps":
        steps: _Steps = getattr(self._layers[0].layer, STEPS)
        return steps

    @torch.no_grad()
    def _correct(self) -> None:
        """The bits are an estimate that has a gradient. Hold it to what the codec really takes."""
        fullness = self._fullness()
        self._steps.allow(min(max(fullness, FULLNESS[0]), FULLNESS[1]) / fullness)

    def _fullness(self) -> float:
        return float(sum(each.size for each in self._steps(self._layers)) / self._room)


@dataclass(frozen=True)
class _Rounded:
    layer: Coded
    integers: Tensor  # (rows, columns, directions)
    directions: Tensor  # (directions, taps or bases), each as long as its step
    row_steps: Tensor  # (rows, 1, 1)

    @property
    def weights(self) -> Tensor:
        return self.layer.as_tensor(self.integers @ self.directions * self.row_steps)

    @property
    def size(self) -> int:
        matrix = self.integers.flatten(1).round().short().cpu().numpy()
        return len(frames.compress(scale_classes.encode(matrix)))

    @property
    def grid(self) -> TrainedGrid:
        peaks = self.integers.abs().amax((1, 2)).round().int()
        return TrainedGrid(self.layer.kernels(self.directions).tolist(), peaks.tolist())


class _Steps(nn.Module):
    """Each layer's step for each row, and for each principal direction of its taps."""

    bits: Tensor
    calls: Tensor

    def __init__(self, layers: Sequence[Coded], bits: float) -> None:
        super().__init__()
        sizes = [layer.grid.shape for layer in layers]
        self._most_bits = MOST_BITS * sum(map(math.prod, sizes))
        self.logs = nn.ParameterList(torch.ones(rows + taps) for rows, _, taps in sizes)
        self.requires_grad_(any(layer.tensor.requires_grad for layer in layers))
        self.register_buffer("bits", torch.tensor(float(min(bits, self._most_bits))))
        self.register_buffer("calls", torch.tensor(0))
        for index, layer in enumerate(layers):
            kernels = (layer.grid / _row_sizes(layer.grid)).detach().flatten(0, 1)
            self.register_buffer(f"turn{index}", torch.linalg.eigh(kernels.T @ kernels)[1])
            unset = torch.full(sizes[index], 2 * LARGEST_INTEGER, dtype=torch.int16)
            self.register_buffer(f"integers{index}", unset)
        self.to(layers[0].tensor.device)

    def count(self) -> int:
        return int(self.calls.add_(1))

    def allow(self, factor: float) -> None:
        self.bits.mul_(factor).clamp_(max=self._most_bits)

    @torch.no_grad()
    def keep(self, rounded: Sequence[_Rounded]) -> None:
        for index, each in enumerate(rounded):
            self.get_buffer(f"integers{index}").copy_(each.integers.round())

    def forward(self, layers: Sequence[Coded]) -> list[_Rounded]:
        values, rows, taps = [], [], []
        for index, (layer, logs) in enumerate(zip(layers, self.logs, strict=True)):
            grid, turn = layer.grid, self.get_buffer(f"turn{index}")
            by_row, by_tap = (PACE * (logs - 1)).exp().split([len(grid), len(turn)])
            # If all layers matter alike, each weight of a large one matters less.
            rows.append(by_row[:, None, None] * _row_sizes(grid) * grid.numel() ** 0.5)
            taps.append(by_tap[:, None] * turn.T)
            values.append(grid @ (turn / by_tap) / rows[-1])
        level = _level(values, self.bits)
        kept = (self.get_buffer(f"integers{index}") for index in range(len(layers)))
        parts = zip(layers, values, kept, taps, rows, strict=True)
        return [_Rounded(x, _integers(v / level, k), t, r * level) for x, v, k, t, r in parts]


def _row_sizes(grid: Tensor) -> Tensor:
    """A step is a share of its filter's size, since batch norm may have left that at any scale."""
    return (grid.square().mean((1, 2), keepdim=True) + TINY**2).sqrt()


def _integers(values: Tensor, before: Tensor) -> Tensor:
    nearest = values.round().clamp(-LARGEST_INTEGER, LARGEST_INTEGER)
    return values + (nearest.where((values - before).abs() > STICKING, before) - values).detach()


def _level(layers: Sequence[Tensor], bits: Tensor) -> Tensor:
    """Return the step at which these values take about `bits`.

    A tap's variance is foretold from its mean size, so that zeros are rewarded. The codec also
    gains from rows and columns of unlike sizes, but training would learn to fool such an estimate.
    Newton's method finds the step's logarithm, and one more turn gives it its gradient.
    """
    sizes = [values.abs().mean((0, 1)) for values in layers]
    counts = torch.cat([v.new_full(v.shape[2:], v.shape[0] * v.shape[1]) for v in layers])
    logs, shares = (6 * math.pi * torch.cat(sizes).square() + TINY**2).log(), counts / counts.sum()
    wanted = 2 * math.log(2) * bits / counts.sum()

    def turn(logs: Tensor, level: Tensor) -> Tensor:
        excess = (shares * nn.functional.softplus(logs - 2 * level)).sum() - wanted
        return level + excess / (2 * (shares * (logs.detach() - 2 * level).sigmoid()).sum())

    level = ((shares * logs.detach()).sum() - wanted) / 2  # too fine: from there each turn is safe
    for _ in range(NEWTON_TURNS):
        level = turn(logs.detach(), level)
    return turn(logs, level).exp()
