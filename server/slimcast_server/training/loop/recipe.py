"""How to optimise: the optimiser and the course of its learning rate."""

from typing import Literal, get_args

import torch
from msgspec import Struct
from torch import nn

from slimcast_server.training.bases import basis_layers
from slimcast_server.training.errors import TrainingError
from slimcast_server.training.loop.filterwise import Filterwise

Optimiser = Literal["sgd", "nesterov", "adamw", "filterwise"]
MOMENTUM = 0.9


class Recipe(Struct, frozen=True):
    """The optimiser and the learning rate's schedule. The defaults suit training from scratch.

    The rate rises over the first `warm_up` fraction of the steps, and then decays linearly to zero.
    Given `milestones`, which are also fractions of the steps, it drops to a tenth at each instead.
    """

    epochs: int = 30
    optimiser: Optimiser = "nesterov"
    learning_rate: float = 0.2
    weight_decay: float = 5e-4
    warm_up: float = 0.2
    milestones: tuple[float, ...] = ()
    mixed_precision: bool = True  # where the hardware makes it faster
    seed: int = 0

    def __post_init__(self) -> None:
        if self.optimiser not in get_args(Optimiser):
            raise TrainingError(f"The optimiser is one of {', '.join(get_args(Optimiser))}.")

    def rate(self, step: float, steps: int) -> float:
        progress = (step + 0.5) / steps
        if progress < self.warm_up:
            return self.learning_rate * progress / self.warm_up
        if self.milestones:
            return self.learning_rate * 0.1 ** sum(progress >= at for at in self.milestones)
        return self.learning_rate * (1 - progress) / (1 - self.warm_up)

    def optimiser_for(
        self, model: nn.Module, precision: torch.dtype = torch.float32
    ) -> torch.optim.Optimizer:
        """Weights and coefficients decay. Biases, norms' scales and learned bases do not."""
        if self.optimiser == "filterwise":
            return Filterwise(model, self.learning_rate, precision)
        bases = {id(layer.bases) for layer in basis_layers(model).values()}
        decaying: list[nn.Parameter] = []
        others: list[nn.Parameter] = []
        for parameter in model.parameters():
            decays = parameter.ndim > 1 and id(parameter) not in bases
            (decaying if decays else others).append(parameter)
        groups = [
            {"params": decaying, "weight_decay": self.weight_decay},
            {"params": others, "weight_decay": 0.0},
        ]
        if self.optimiser == "adamw":
            return torch.optim.AdamW(groups, self.learning_rate)
        nesterov = self.optimiser == "nesterov"
        return torch.optim.SGD(groups, self.learning_rate, MOMENTUM, nesterov=nesterov)


# Jeong, Cho and Lee's, at a batch size of 256.
PAPER = Recipe(350, "sgd", learning_rate=0.1, warm_up=0.0, milestones=(150 / 350, 250 / 350))
# Adam, because its steps do not depend on the scale that earlier training left the weights at.
FINE_TUNING = Recipe(10, "adamw", learning_rate=2e-3, weight_decay=0.05, warm_up=0.05)
# For an ONNX file, whose batch norms are gone. The rate is a share of each filter's length.
FOLDED = Recipe(optimiser="filterwise", learning_rate=0.002, weight_decay=0.0, warm_up=0.05)
