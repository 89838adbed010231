"""Everything about `train` that has a default."""

from dataclasses import dataclass, field
from pathlib import Path

from msgspec import structs

from slimcast_server.training.bases import Plan
from slimcast_server.training.loop import FINE_TUNING, Recipe
from slimcast_server.training.runs.loading import Input


@dataclass(frozen=True, kw_only=True)
class Settings:
    bases: Plan | None = None  # None leaves the layers as they are
    weights: Path | None = None  # a safetensors file
    from_scratch: bool = False  # do not fetch timm's or torchvision's weights
    input: Input = field(default_factory=Input)
    batch_size: int = 128  # over all processes
    shift: float = 1 / 16  # the furthest that a training image moves, as a share of its side
    flip: bool = True
    recipe: Recipe | None = None  # None picks one by whether the model is trained
    # Changes to that recipe:
    epochs: int | None = None
    learning_rate: float | None = None
    mixed_precision: bool | None = None
    seed: int | None = None

    def recipe_for(self, *, trained: bool) -> Recipe:
        names = ("epochs", "learning_rate", "mixed_precision", "seed")
        changes = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        return structs.replace(self.recipe or (FINE_TUNING if trained else Recipe()), **changes)
