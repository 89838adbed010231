"""The loop's state after an epoch, as one safetensors file with JSON in its header."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
import safetensors.torch
from msgspec import Struct

from slimcast_codec.files import atomic_write
from slimcast_server.errors import gist
from slimcast_server.training.errors import RunError
from slimcast_server.training.loop.recipe import Recipe
from slimcast_server.training.models import Weights, storable

CHECKPOINT = "checkpoint.safetensors"
METRICS = "metrics.jsonl"


class Epoch(Struct, frozen=True):
    """One line of the metrics log."""

    epoch: int  # counted from 1
    loss: float
    score: float | None  # on validation data; higher is better
    learning_rate: float  # at the last step
    seconds: float


class LoopState(Struct, frozen=True):
    version: Literal[1]
    recipe: Recipe
    steps_per_epoch: int
    epochs: tuple[Epoch, ...]
    best_epoch: int
    scaler: dict[str, int | float]  # FP16's loss scaling
    start: tuple[float, ...]  # a sketch of the weights before the first epoch


@dataclass(frozen=True)
class Checkpoint:
    state: LoopState
    latest: Weights
    best: Weights
    optimiser: dict[int, Weights]  # by the parameter's position


def save_checkpoint(checkpoint: Checkpoint, folder: Path) -> None:
    groups = {"latest": checkpoint.latest, "best": checkpoint.best}
    groups |= {str(position): state for position, state in checkpoint.optimiser.items()}
    tensors = {
        f"{group}/{name}": storable(tensor)
        for group, members in groups.items()
        for name, tensor in members.items()
    }
    header = {"progress": msgspec.json.encode(checkpoint.state).decode()}
    write_metrics(checkpoint.state.epochs, folder)
    with atomic_write(folder / CHECKPOINT) as file:
        file.write(safetensors.torch.save(tensors, header))


def write_metrics(epochs: Sequence[Epoch], folder: Path) -> None:
    with atomic_write(folder / METRICS) as file:
        file.write(msgspec.json.Encoder().encode_lines(epochs))


def seconds_spent(run: Path) -> float:
    """Add up the epochs that the trainings in a run's folder have finished."""
    found = filter(None, (load_checkpoint(path.parent) for path in run.rglob(CHECKPOINT)))
    return sum(epoch.seconds for checkpoint in found for epoch in checkpoint.state.epochs)


def load_checkpoint(folder: Path) -> Checkpoint | None:
    path = folder / CHECKPOINT
    if not path.exists():
        return None
    groups: defaultdict[str, Weights] = defaultdict(dict)
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = (file.metadata() or {}).get("progress", "")
            state = msgspec.json.decode(header, type=LoopState)
            for key in file.offset_keys():
                group, _, name = key.partition("/")
                groups[group][name] = file.get_tensor(key)
    except (safetensors.SafetensorError, msgspec.DecodeError) as error:
        raise RunError(
            f"{path} cannot be resumed from ({gist(error)}); delete it to start again."
        ) from error
    optimiser = {int(group): state for group, state in groups.items() if group.isdecimal()}
    return Checkpoint(state, groups["latest"], groups["best"], optimiser)
