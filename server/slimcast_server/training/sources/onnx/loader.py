"""An ONNX file as a run's source. It learns from its own answers on altered frames."""

import hashlib
import math
from pathlib import Path
from typing import IO

import numpy as np
import onnx
from msgspec import structs
from torch import Tensor, nn

from slimcast_server.fidelity import Recording, Task
from slimcast_server.graphs import Notes, read_notes, read_onnx
from slimcast_server.training import run_folder
from slimcast_server.training.bases import convert, dense_copy
from slimcast_server.training.data import Frames, Splits
from slimcast_server.training.hardware import World
from slimcast_server.training.loop import FOLDED, Distillation, Recipe
from slimcast_server.training.models import widths
from slimcast_server.training.run_folder import Card
from slimcast_server.training.settings import Settings
from slimcast_server.training.sources.onnx.exporting import export_model
from slimcast_server.training.sources.onnx.original import (
    count_objects,
    held_out_task,
    import_guided,
    settle_original,
)
from slimcast_server.training.sources.onnx.task_loss import TaskLoss
from slimcast_server.training.sources.source import Places, Source, Stage

MINUTES = 30.0
CHECKPOINT_MINUTES = 3.0
ENDLESS = 10**9  # steps, for an epoch that the clock ends
# By device: the most pixels and images in a batch. With no batch norm, many small steps do best.
BATCHES = {"cpu": (400_000, 64), "cuda": (1 << 22, 128)}
RATE = 0.0012  # times the root of the batch's size
FITTING_PIXELS, FEWEST_FITTING, MOST_FITTING = 5_000_000, 16, 512
FEATURES = 8  # layers whose inputs are matched to the original's


class OnnxSource(Source):
    """Its module is the graph's trunk. `loss` compares two trunks' outputs by the task's loss."""

    trained = True

    def __init__(
        self, path: Path, splits: Splits, settings: Settings, world: World, scratch: IO[bytes]
    ) -> None:
        settings.refuse("a torch model", "weights", "from_scratch", "new_classes")
        file, self.splits, self._settings, self._world = read_onnx(path), splits, settings, world
        settled, task = settle_original(file, splits.train, settings, scratch)
        self._settled, self.original, self.original_bytes = settled, settled.model, file.size
        described, how = settled.described, settled.described.preprocessing
        assert how is not None
        self._imported, guide = import_guided(settled, task)
        self.module = self._trunk = self._imported.trunk
        self._restore_bases(noted := read_notes(file.model))
        self._teacher = dense_copy(self.module).requires_grad_(False)
        self.loss = TaskLoss(self._imported.tail, guide)

        self.notes = Notes(
            preprocessing=how,
            class_names=described.class_names if described.class_names != noted.class_names else (),
            widths=dict(described.widths),
            kept_classes=described.kept_classes,
            changes=described.changes,
            task=described.task,
            head=described.head.kind if described.head else None,
            head_columns=described.head,
        )
        pixels = how.height * how.width
        self.fitting_samples = int(np.clip(FITTING_PIXELS // pixels, FEWEST_FITTING, MOST_FITTING))
        self.minutes = settings.minutes or (MINUTES if settings.epochs is None else None)
        self.usual_rate = settings.recipe_from(FOLDED).learning_rate
        recipe, batch_size = self._recipe(pixels)
        self.card = Card(
            version=run_folder.VERSION,
            source=run_folder.FROM_ONNX,
            classes=described.class_names,
            preprocessing=how,
            recipe=recipe,
            batch_size=batch_size,
            fingerprint=hashlib.sha256(settled.model.SerializeToString()).hexdigest(),
        )
        objects = count_objects(settled, task, splits.train, self.minutes)
        self._frames = Frames(splits.train, how, settings.flip and splits.flip, objects)

    def samples(self, count: int, seed: int = 0) -> Tensor:
        return self._frames.batch(count, seed)

    def stage(self, module: nn.Module, start: float, end: float, places: Places) -> Stage:
        """Each of the run's epochs is cut to this share of a pass."""
        share = end - start
        return self._stage(module, self.card.recipe, share, share / (1 - start), places)

    def between_cuts(self, module: nn.Module, number: int, share: float, places: Places) -> Stage:
        """Plan one epoch at the full rate, for a `share` of the epochs or of the time left."""
        whole = self.card.recipe
        recipe = structs.replace(
            whole,
            epochs=min(whole.epochs, 1),
            milestones=(1.0,),
            warm_up=0.1,
            seed=whole.seed + number,
        )
        return self._stage(module, recipe, share * max(whole.epochs, 1), share, places)

    def export(self, module: nn.Module) -> onnx.ModelProto:
        return export_model(self._imported, module, self._settled.feeds[:2])

    def task_on(self, answers: Recording) -> Task:
        return held_out_task(self._settled, answers, self.splits.test)

    def save(self, module: nn.Module, notes: Notes, card: Card, folder: Path) -> Card:
        self._frames.report()
        return card

    def in_own_words(self, text: str) -> str:
        return self._trunk.in_own_words(text)

    def label_of(self, layer: str) -> str:
        return self._trunk.label_of(layer)

    weight_of = label_of

    def _recipe(self, pixels: int) -> tuple[Recipe, int]:
        """Return the recipe and the size of a batch, for images of so many pixels."""
        settings, (most_pixels, most) = self._settings, BATCHES[self._world.device.type]
        recipe = settings.recipe_from(FOLDED)
        if self.minutes and settings.epochs is None:
            recipe = structs.replace(recipe, epochs=math.ceil(self.minutes / CHECKPOINT_MINUTES))
        size = (
            settings.batch_size or int(np.clip(most_pixels // pixels, 2, most)) * self._world.size
        )
        if not settings.learning_rate and not settings.recipe:
            recipe = structs.replace(recipe, learning_rate=RATE * math.sqrt(min(size, most)))
        return recipe, size

    def _stage(
        self, module: nn.Module, recipe: Recipe, passes: float, share: float, places: Places
    ) -> Stage:
        batch_size, steps = self.card.batch_size, ENDLESS
        if self._settings.epochs is not None:
            steps = math.ceil(passes * len(self.splits.train.names) / batch_size)
        layers = list(places) or list(widths(module))
        picks = np.linspace(0, len(layers) - 1, FEATURES + 1).round().astype(int)[1:]
        matched = {layers[pick]: places.get(layers[pick]) for pick in picks}
        loss = Distillation(self._teacher, self.loss, layers=matched, balanced=True)
        loader = self._frames.loader(steps, math.ceil(batch_size / self._world.size))
        return Stage(loader, recipe, loss, share)

    def _restore_bases(self, notes: Notes) -> None:
        """Put layers that were trained on bases back on them, as the file has plain kernels."""
        names = (name for name, each in self.module.named_modules() if isinstance(each, nn.Conv2d))
        counts = {name: notes.bases.get(self.label_of(name)) for name in names}
        if plan := {name: count for name, count in counts.items() if count}:
            convert(self.module, plan)
