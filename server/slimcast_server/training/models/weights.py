"""A model's weights as a safetensors file. No pickle is ever opened."""

import math
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from slimcast_codec.files import atomic_write
from slimcast_server.errors import ModelError, gist

Weights = dict[str, Tensor]

SKETCH_FREQUENCIES, SKETCH_TOLERANCE = (1, 2, 3, 4), 1e-3


def weights_of(model: nn.Module) -> Weights:
    return {name: storable(tensor) for name, tensor in model.state_dict().items()}


def sketch(model: nn.Module) -> tuple[float, ...]:
    """Numbers that tell one model from another. Unlike a hash, they survive a change of machine,
    which rounds fitted bases differently and may turn their signs."""
    sizes = torch.cat([p.detach().cpu().flatten().double().abs() for p in model.parameters()])
    sizes, places = nn.functional.normalize(sizes, dim=0), torch.arange(len(sizes)).double()
    return tuple(float(sizes @ (n * places).cos()) for n in SKETCH_FREQUENCIES)


def same_model(first: Sequence[float], second: Sequence[float]) -> bool:
    return math.dist(first, second) <= SKETCH_TOLERANCE


def storable(tensor: Tensor) -> Tensor:
    """A copy on the CPU, in the plain layout that safetensors needs, sharing no memory."""
    return tensor.detach().cpu().contiguous().clone()


def write_weights(model: nn.Module, path: Path) -> None:
    with atomic_write(path) as file:
        file.write(safetensors.torch.save(weights_of(model)))


def read_weights(path: Path) -> Weights:
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise ModelError(
            f"{path} is not a safetensors file, and pickles such as .pt are never opened; "
            "save the weights with safetensors.torch.save_file(model.state_dict(), ...)."
        ) from error


def apply_weights(model: nn.Module, weights: Weights, path: Path) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise ModelError(
            f"{path} does not fit the model ({gist(error)}); give the weights of this very model."
        ) from error
