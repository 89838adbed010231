"""One update of a model's weights from one batch, as fast as the hardware allows."""

import logging
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from slimcast_server.training.hardware import World, fastest_precision
from slimcast_server.training.loop.losses import Loss
from slimcast_server.training.loop.recipe import Recipe
from slimcast_server.training.models import weights_of

log = logging.getLogger(__name__)


class Step:
    """Moves the model to the world's device, and the loss too if it is a module.

    The loss is tried once on `example`, a batch, to learn whether the model runs channels-last.
    """

    def __init__(
        self, model: nn.Module, loss: Loss, recipe: Recipe, world: World, example: Any
    ) -> None:
        self.model, self.recipe, self.world = model, recipe, world
        if not any(parameter.requires_grad for parameter in model.parameters()):
            log.info("The whole model is frozen, as for inference, so it is unfrozen.")
            model.requires_grad_(True)
        self._parts = nn.ModuleList(m for m in (model, loss) if isinstance(m, nn.Module))
        self._parts.to(world.device)
        self._loss: nn.Module = ModelLoss(model, loss)
        self.precision = torch.float32
        if recipe.mixed_precision:
            self.precision = fastest_precision(world.device)
        self._choose_layout(example)
        if world.size > 1:
            self._loss = DistributedDataParallel(self._loss, find_unused_parameters=True)
        self.optimiser = recipe.optimiser_for(model, self.precision)
        self.scaler = torch.GradScaler(world.device.type, enabled=self.precision == torch.float16)

    def __call__(self, batch: Any, rate: float) -> Tensor:
        for group in self.optimiser.param_groups:
            group["lr"] = rate
        loss = self._forward(batch)
        self.optimiser.zero_grad()
        torch.autograd.backward(self.scaler.scale(loss))
        self.scaler.step(self.optimiser)
        self.scaler.update()
        return loss.detach()

    def _forward(self, batch: Any) -> Tensor:
        mixed = self.precision != torch.float32
        with torch.autocast(self.world.device.type, self.precision, enabled=mixed):
            loss: Tensor = self._loss(tree_map_only(Tensor, self._placed, batch))
        return loss

    def _placed(self, tensor: Tensor) -> Tensor:
        layout = self._layout if tensor.ndim == 4 else torch.preserve_format
        return tensor.to(self.world.device, non_blocking=True, memory_format=layout)

    def _choose_layout(self, example: Any) -> None:
        """Channels-last is faster, but the common `x.view(len(x), -1)` fails on it."""
        weights = weights_of(self.model.train())
        self._use(torch.channels_last)
        try:
            self._forward(example)
        except RuntimeError as error:
            if "view size is not compatible" not in str(error):
                raise
            log.info("The model calls view(), so it trains without channels-last.")
            self._use(torch.contiguous_format)
        self.model.load_state_dict(weights)  # batch norm has counted the example

    def _use(self, layout: torch.memory_format) -> None:
        self._layout = layout
        for parameter in self._parts.parameters():
            if parameter.ndim == 4:
                parameter.data = parameter.data.to(memory_format=layout)


class ModelLoss(nn.Module):
    """What DistributedDataParallel wraps, so that a loss always gets the model itself."""

    def __init__(self, model: nn.Module, loss: Loss) -> None:
        super().__init__()
        self.model = model
        self.loss_of = partial(loss, model)  # not a submodule, so a teacher is not synchronised

    def forward(self, batch: Any) -> Tensor:
        return self.loss_of(batch)
