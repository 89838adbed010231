"""How a method trains, in stages that each resume after a kill."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs
from torch import nn
from torch.utils.data import DataLoader

from slimcast_codec.files import atomic_write
from slimcast_server.progress import Progress, silent
from slimcast_server.pruning.analysis.channels import Cost
from slimcast_server.pruning.widths import Scores
from slimcast_server.training import RunError, joined_world
from slimcast_server.training.loop import FINE_TUNING, History, Loss, Recipe, classification, fit
from slimcast_server.training.models import same_model, sketch

# What the user is told of each stage but the recovery, by its folder's name.
STAGES = {
    "dense": "Learning the classes",
    "soft": "Zeroing filters",
    "round": "Trying widths",
    "refinement": "Refining the labels",
}


@dataclass(frozen=True)
class Trainer:
    """The arguments of `training.fit`. Each method has a default for the loss."""

    loader: DataLoader[Any]
    recipe: Recipe = FINE_TUNING
    loss: Loss | None = None
    score: Callable[[nn.Module], float] | None = None
    folder: Path | str | None = None
    from_scratch: bool = False  # then the recipe is too rough for a second training
    progress: Progress = silent

    def fit(self, model: nn.Module, stage: str, epochs: int | None = None, **more: Any) -> History:
        recipe = self.recipe if epochs is None else structs.replace(self.recipe, epochs=epochs)
        folder = Path(self.folder, stage) if self.folder else None
        options: dict[str, Any] = {"loss": self.loss or classification, "score": self.score}
        progress = self.progress.part(STAGES.get(stage.partition("-")[0], "Training"))
        return fit(model, self.loader, recipe, folder=folder, progress=progress, **options | more)

    def fine_tuning(self) -> "Trainer":
        """For a model that this trainer has trained already."""
        if not self.from_scratch:
            return self
        kept = {name: getattr(self.recipe, name) for name in ("epochs", "mixed_precision", "seed")}
        return replace(self, recipe=structs.replace(FINE_TUNING, **kept), from_scratch=False)

    def remembered(self, stage: str, model: nn.Module, measure: Callable[[], Scores]) -> Scores:
        return remembered(
            Path(self.folder, f"{stage}.npz") if self.folder else None, model, measure
        )


def remembered(path: Path | None, model: nn.Module, measure: Callable[[], Scores]) -> Scores:
    """Measured once, so that every process and every resumed run makes the same choice."""

    def recall() -> Scores | None:
        if not path or not path.exists():
            return None
        with np.load(path) as saved:
            if not same_model(saved["model"], sketch(model)):
                raise RunError(
                    "The channel scores in the folder are another model's; use a new folder."
                )
            return np.asarray(saved["scores"])

    def keep(measured: Scores) -> Scores:
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as file:
                np.savez(file, scores=measured, model=sketch(model))
        return measured

    with joined_world() as world:
        if (known := world.from_leader(recall)) is not None:
            return known
        measured = measure()
        return world.from_leader(lambda: keep(measured))


@dataclass(frozen=True)
class Pruned:
    model: nn.Module
    before: Cost
    after: Cost
    left_whole: dict[str, str]  # by layer, the operation that was not understood
    history: History  # of the last training
    padded_sums: bool = False
