"""Training for the codec: from `pack`'s own rounding, on integers that keep to a size.

Gradients pass straight through the rounding, to a value behind each integer. The outputs' steps
and the bases are learned too, as in LSQ (Esser and others, 2020).
"""

import copy
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from slimcast_codec.weights import frames, scale_classes
from slimcast_server.graphs import TrainedGrid
from slimcast_server.training.bases import BasisConv2d, make_dense
from slimcast_server.training.loop.losses import Distillation, Loss
from slimcast_server.training.loop.recipe import FINE_TUNING
from slimcast_server.training.loop.starts import Start, is_transposed, weight_of
from slimcast_server.training.loop.step import ModelLoss

GRIDS = "learned_grids"  # a submodule of the first layer while it trains, for checkpoints to hold
# An integer stays until its value is this many steps away. At a half, it would flip to and fro.
STICKING = 0.6
# At the usual rate, an update moves a value by this over the root of the run's updates. Chance
# then takes few values past `STICKING`, however short or long the run. At 0.7, YOLOv8n is ruined.
REACH = 0.3
TIMED_FROM, TIMED_TO = 4, 16  # these updates show how many a run has time for
# At each update, the price of a bit rises by this many steps times the share of bytes in excess.
PRICE_GAIN = 0.05
# The codec's own coder counts the bytes so often. In between, a unit of mass stands for so many.
COUNT_EVERY, MASS_BYTES = 25, 0.25
LAST_RISES, LAST_TURNS = (0.001, 0.005), 2000  # the least and the most, until the integers fit
# The price can undo all of a value's growth, but take only this much off the integer that it began
# with. With more, a sparse layer's ones would all fall to zero at once.
MOST_PULL = 0.25
LARGEST_INTEGER = 2**14 - 1
# Rounded weights cannot follow the original's inner features closely, so those count for less.
FEATURE_WEIGHT = 0.5


class RoundedLoss(nn.Module):
    """`loss`, of the model with integers for weights, which may take `spare` more bytes.

    The run has `updates`, or as many as fit before a `deadline`. The model holds its grids from
    now until `finish`.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        starts: Sequence[Start],
        spare: int,
        updates: int,
        deadline: float | None = None,
    ) -> None:
        super().__init__()
        if isinstance(loss, Distillation):
            loss = copy.copy(loss)
            loss.feature_weight = FEATURE_WEIGHT
        self.loss, self._updates, self._deadline, self._timed = loss, updates, deadline, 0.0
        self._layers = [model.get_submodule(start.name) for start in starts]
        grids = _Grids(list(map(_Grid, starts, self._layers)), spare, updates)
        self._paths = {layer: _paths(model, weight_of(layer)) for layer in self._layers}
        grids.requires_grad_(any(each.requires_grad for each in model.parameters()))
        self._layers[0].add_module(GRIDS, grids.to(next(model.parameters()).device))

    def forward(self, model: nn.Module, batch: Any) -> Tensor:
        grids = self._grids
        with torch.autocast(grids.price.device.type, enabled=False):
            self._keep_pace(calls := int(grids.calls.add_(1)))
            grids.set_price(count=calls % COUNT_EVERY == 1)
            weights: dict[str, Tensor] = {}
            for layer, grid in zip(self._layers, grids.each, strict=True):
                rounded = _laid_out(grid(grids.pace, grids.price), layer)
                weights |= dict.fromkeys(self._paths[layer], rounded)
        # torch's own tying fails on a module that is registered twice.
        result: Tensor = functional_call(
            ModelLoss(model, self.loss), weights, (batch,), tie_weights=False
        )
        return result

    @torch.no_grad()
    def finish(self) -> tuple[TrainedGrid, ...]:
        """Round the model's own weights, take its grids away, and say what `pack` must know."""
        grids, found = self._grids, []
        for _ in range(LAST_TURNS):
            if (excess := grids.excess()) <= 0:
                break
            grids.price.add_(np.clip(excess, *LAST_RISES))
            for grid in grids.each:
                grid(grids.pace, grids.price)
        for layer, grid in zip(self._layers, grids.each, strict=True):
            weight_of(layer).copy_(_laid_out(grid.weights(grid.integers), layer))
            bases, peaks = grid.directions, grid.integers.abs().amax((1, 2)).int()
            if isinstance(layer, BasisConv2d):
                bases = bases @ layer.bases.flatten(1)
            found.append(TrainedGrid(bases.tolist(), grid.inputs.tolist(), peaks.tolist()))
        delattr(self._layers[0], GRIDS)
        return tuple(found)

    @property
    def _grids(self) -> "_Grids":
        grids: _Grids = getattr(self._layers[0], GRIDS)
        return grids

    def _keep_pace(self, calls: int) -> None:
        now = time.monotonic()
        if calls == TIMED_FROM:
            self._timed = now
        if calls == TIMED_TO and self._timed and self._deadline is not None:
            left = (self._deadline - now) / (now - self._timed) * (TIMED_TO - TIMED_FROM)
            self._grids.pace.fill_(_pace(min(self._updates, calls + max(left, 0))))


class _Grid(nn.Module):
    """One layer. Its parameters start as vectors of ones, which any optimiser moves alike."""

    first: Tensor  # (outputs, inputs, bases): the integers that it began with
    integers: Tensor
    bases: Tensor  # (bases, the layer's taps or own bases)
    outputs: Tensor
    inputs: Tensor
    dearness: Tensor  # (bases,): a step away from zero costs more bits among small integers

    def __init__(self, start: Start, layer: nn.Module) -> None:
        super().__init__()
        form = start.form
        integers, bases = (torch.tensor(each).float() for each in (form.coefficients, form.bases))
        if bases.shape[1] == 1:  # too small for bases in a package
            make_dense(layer)
        if isinstance(layer, BasisConv2d):
            bases = bases @ torch.linalg.pinv(layer.bases.detach().cpu().flatten(1))
        if start.bias_shift is not None:
            bias = layer.get_parameter("bias").data
            bias += torch.tensor(start.bias_shift).to(bias)
        self.register_buffer("first", integers.contiguous())
        self.register_buffer("integers", self.first.clone())
        self.register_buffer("bases", bases)
        self.register_buffer("outputs", torch.tensor(form.row_factors).float())
        self.register_buffer("inputs", torch.tensor(form.column_factors))
        self.register_buffer("dearness", 1 / (integers.abs().mean((0, 1)) + 0.5))
        self.moves = nn.Parameter(torch.ones(integers.numel()))
        self.gains = nn.Parameter(torch.ones(len(integers)))
        self.mixes = nn.Parameter(torch.ones(len(bases) ** 2))

    @property
    def directions(self) -> Tensor:
        return self.bases + (self.mixes - 1).view(len(self.bases), -1) @ self.bases

    @property
    def size(self) -> int:
        matrix = self.integers.flatten(1).short().cpu().numpy()
        return len(frames.compress(scale_classes.encode(matrix)))

    def forward(self, pace: Tensor, price: Tensor) -> Tensor:
        """Round anew, once the `price` has moved each value toward zero, and return the weights."""
        values = self.first + pace.clone() * (self.moves - 1).view_as(self.first)
        with torch.no_grad():
            shift = price * self.dearness
            within = values.clamp(self.first.clamp(max=0), self.first.clamp(min=0))
            least = within.abs() - shift.clamp(max=MOST_PULL)
            sizes = (values.abs() - shift).maximum(least).clamp(0, LARGEST_INTEGER)
            wanted = sizes.copysign(values)
            moved = (wanted - self.integers).abs() > STICKING
            self.integers.copy_(wanted.round().where(moved, self.integers))
        return self.weights(self.integers + (values - values.detach()))

    def weights(self, integers: Tensor) -> Tensor:
        steps = (self.outputs * (self.gains - 1).exp())[:, None] * self.inputs
        return integers @ self.directions * steps[:, :, None]


class _Grids(nn.Module):
    calls: Tensor
    pace: Tensor  # the steps that a value moves for each unit of its parameter
    price: Tensor  # of a bit, in steps
    room: Tensor  # in bytes
    rest: Tensor  # of the bytes at the last count, beyond what the mass stood for

    def __init__(self, each: Sequence[_Grid], spare: int, updates: int) -> None:
        super().__init__()
        self.each, self.layers = tuple(each), nn.ModuleList(each)
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("pace", torch.tensor(_pace(updates)))
        self.register_buffer("price", torch.tensor(0.0))
        self.register_buffer("rest", torch.tensor(0.0))
        self.register_buffer("room", torch.tensor(sum(grid.size for grid in each) + spare))

    def set_price(self, count: bool) -> None:
        masses = [(grid.integers.abs() * grid.dearness).sum() for grid in self.each]
        guess = MASS_BYTES * torch.stack(masses).sum()
        if count:
            self.rest.copy_((1 + self.excess()) * self.room - guess)
        self.price.add_(PRICE_GAIN * ((guess + self.rest) / self.room - 1)).clamp_(min=0)

    def excess(self) -> float:
        """Return the share by which the integers are over their room, in the codec's own coder."""
        return sum(grid.size for grid in self.each) / int(self.room) - 1


def _pace(updates: float) -> float:
    return REACH / math.sqrt(max(updates, 1)) / FINE_TUNING.learning_rate


def _paths(model: nn.Module, weight: Tensor) -> list[str]:
    """Name the weight within `ModelLoss`, once for each module that holds it."""
    return [
        path
        for name, module in model.named_modules(prefix="model")
        for path, parameter in module.named_parameters(name, recurse=False)
        if parameter is weight
    ]


def _laid_out(weights: Tensor, layer: nn.Module) -> Tensor:
    return weights.transpose(0, int(is_transposed(layer))).reshape(weight_of(layer).shape)
