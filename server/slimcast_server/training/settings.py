"""Everything about `train` and `prune` that has a default."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from slimcast_codec.packages.description import TaskName
from slimcast_server.errors import UsageError
from slimcast_server.fidelity import Spec
from slimcast_server.samples import ImageOptions
from slimcast_server.training.bases import Plan
from slimcast_server.training.loop import Recipe

MOST_MINUTES = 30 * 24 * 60


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options that `train` and `prune` share. Each can also be passed to them as a keyword."""

    bases: Plan | None = None  # None leaves the layers as they are
    ratio: float | None = None  # trains for a package this many times smaller than the model
    weights: str | Path | None = None  # a safetensors file
    from_scratch: bool = False  # do not fetch timm's or torchvision's weights
    labels: str | Path | None = None  # these two are as for `pack`
    preprocess: ImageOptions | str | None = None
    # Whether a trained torch model learns labels that are not its classes. If the run makes it
    # smaller, this must be said, as folders may only group the frames.
    new_classes: bool | None = None
    batch_size: int | None = None  # over all processes: 128, or for an ONNX file, by its input
    shift: float = 1 / 16  # the furthest that a training image moves, as a share of its side
    flip: bool = True
    same_scenes: bool = False  # devices see only the data's scenes, so none need be held out
    recipe: Recipe | None = None  # None picks one by whether the model is trained
    max_drop: float | None = None  # of the task's figure, in points, in place of the default limit
    # For an ONNX file alone. The last three are as for `pack`.
    minutes: float | None = None  # for the whole run; 30 unless there are `epochs`
    classes: Sequence[str | int] = ()  # if any, the only ones to keep
    task: TaskName | None = None
    head: str | Path | None = None
    class_names: str | Path | Sequence[str] | None = None
    # Changes to the recipe:
    epochs: int | None = None
    learning_rate: float | None = None
    mixed_precision: bool | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        if self.ratio is not None and not 1 < self.ratio < math.inf:
            raise UsageError("--ratio must be a number above 1.")
        if self.minutes is not None and not 0 < self.minutes <= MOST_MINUTES:
            raise UsageError(f"--minutes must be above 0, and at most {MOST_MINUTES}.")
        if self.max_drop is not None and not 0 <= self.max_drop <= 100:
            raise UsageError("--max-drop is in points, from 0 to 100.")

    @property
    def shrinks(self) -> bool:
        """Whether `train` is to make the model smaller, which a trained one then recovers from."""
        return self.bases is not None or self.ratio is not None

    @property
    def spec(self) -> Spec:
        return Spec.of_options(self.task, self.head, self.preprocess, self.class_names)

    def refuse(self, owner: str, *names: str) -> None:
        """Refuse these settings, which only another kind of model takes."""
        for name in names:
            if getattr(self, name):
                raise UsageError(f"--{name.replace('_', '-')} is for {owner}.")

    def recipe_from(self, usual: Recipe) -> Recipe:
        names = ("epochs", "learning_rate", "mixed_precision", "seed")
        changes = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        return structs.replace(self.recipe or usual, **changes)
