"""Everything about `train` that has a default."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from msgspec import structs

from slimcast_codec.description import HeadName, TaskName
from slimcast_server.errors import UsageError
from slimcast_server.fidelity import Told
from slimcast_server.samples import ImageOptions
from slimcast_server.training.bases import Plan
from slimcast_server.training.loop import FINE_TUNING, FOLDED, Recipe
from slimcast_server.training.runs.loading import Input

BATCH_SIZE = 128
MOST_MINUTES = 30 * 24 * 60


@dataclass(frozen=True, kw_only=True)
class Settings:
    bases: Plan | None = None  # None leaves the layers as they are
    ratio: float | None = None  # trains for a package this many times smaller than the result
    weights: Path | None = None  # a safetensors file
    from_scratch: bool = False  # do not fetch timm's or torchvision's weights
    input: Input = field(default_factory=Input)
    batch_size: int | None = None  # over all processes: 128, or for an ONNX file, by its input
    shift: float = 1 / 16  # the furthest that a training image moves, as a share of its side
    flip: bool = True
    recipe: Recipe | None = None  # None picks one by whether the model is trained
    max_drop: float | None = None  # the run fails if the task's figure falls by more points
    # For an ONNX file alone. The last four are as for `pack`.
    minutes: float | None = None  # for the whole run; 30 unless there are `epochs`
    classes: Sequence[str | int] = ()  # if any, the only ones to keep
    task: TaskName | None = None
    head: HeadName | None = None
    preprocess: ImageOptions | str | None = None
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
    def step(self) -> str:
        """What `train` does to the model, in the words of a `Change`."""
        return "training" if self.bases is None else "bases"

    @property
    def told(self) -> Told:
        changes = {k: v for k, v in structs.asdict(self.input).items() if v is not None}
        if "size" in changes:
            changes["size"] = (changes["size"],) * 2
        images = replace(ImageOptions.of(self.preprocess), **changes)
        return Told(self.task, self.head, images, self.class_names)

    @property
    def torch_batch(self) -> int:
        return self.batch_size or BATCH_SIZE

    def require_suited(self, *, onnx: bool) -> None:
        """Refuse what only the other kind of model takes."""
        own = ("minutes", "classes", "task", "head", "class_names")
        given = [
            name for name in (("weights", "from_scratch") if onnx else own) if getattr(self, name)
        ]
        if given:
            kind = "a torch model" if onnx else "an ONNX file, such as RUN/model.onnx"
            raise UsageError(f"--{given[0].replace('_', '-')} is for {kind}.")
        if not onnx and ImageOptions.of(self.preprocess) != ImageOptions():
            raise UsageError(
                "A torch model has its own preprocessing; change it with --size, --resize, "
                "--crop-fraction, --mean, --std and --channels."
            )

    def recipe_for(self, *, trained: bool, folded: bool = False) -> Recipe:
        names = ("epochs", "learning_rate", "mixed_precision", "seed")
        changes = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        usual = FOLDED if folded else FINE_TUNING if trained else Recipe()
        return structs.replace(self.recipe or usual, **changes)
