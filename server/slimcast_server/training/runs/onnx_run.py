"""A run from an ONNX file and unlabelled frames: all that `prune` and `train` share of it."""

import hashlib
import logging
import math
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from msgspec import structs
from torch import Tensor, nn

from slimcast_client.paths import local_path
from slimcast_codec.description import Change
from slimcast_codec.files import atomic_write
from slimcast_server.fidelity import Fidelity
from slimcast_server.graphs import (
    Notes,
    TrainedGrid,
    macs,
    read_notes,
    read_onnx,
    timed_in_turns,
    write_notes,
)
from slimcast_server.progress import silent
from slimcast_server.samples import find_samples
from slimcast_server.training.bases import basis_layers, convert, dense_copy
from slimcast_server.training.data import Frames, hold_out
from slimcast_server.training.hardware import World, joined_world
from slimcast_server.training.imported import Imported, Program, export_model, import_model
from slimcast_server.training.loop import (
    Distillation,
    History,
    Loss,
    Recipe,
    RoundedLoss,
    TaskLoss,
    fit,
    seconds_spent,
    write_metrics,
)
from slimcast_server.training.models import parameter_count, widths
from slimcast_server.training.runs import run_folder
from slimcast_server.training.runs.finishing import require_within
from slimcast_server.training.runs.onnx_task import Original, count_objects, settle_original
from slimcast_server.training.runs.run_folder import Card, Result
from slimcast_server.training.runs.settings import Settings
from slimcast_server.training.runs.sizing import (
    FLOAT_SHARE,
    Sizing,
    sample_count,
)

log = logging.getLogger(__name__)

MINUTES = 30.0
CHECKPOINT_MINUTES = 3.0
ENDLESS = 10**9  # steps, for an epoch that the clock ends
# By device: the most pixels and images in a batch. With no batch norm, many small steps do best.
BATCHES = {"cpu": (400_000, 64), "cuda": (1 << 22, 128)}
RATE = 0.0012  # times the root of the batch's size
MEASURED_PIXELS, FEWEST_MEASURED, MOST_MEASURED = 5_000_000, 16, 512
FEATURES = 8  # layers whose inputs are matched to the original's
TIMING_SECONDS = 1.0
SLACK_SECONDS = 6.0  # for starting Python, and writing the result

Places = Mapping[str, Tensor]  # by layer: where its input's channels were before any cut


@dataclass
class OnnxRun:
    """`begin`, then `train` and `recover` copies of the `trunk`, and `finish` with the last."""

    world: World
    folder: Path
    settings: Settings
    original: Original
    imported: Imported
    frames: Frames
    card: Card
    deadline: float | None  # for the end of the training

    def __post_init__(self) -> None:
        self.trunk: Program = self.imported.trunk
        self.loss = TaskLoss(self.imported.tail, self.original.task.guide)
        self._teacher = dense_copy(self.trunk).requires_grad_(False)
        self._untrained: Change | None = None
        self._grids: tuple[TrainedGrid, ...] = ()

    @property
    def stages(self) -> Path:
        return self.folder / run_folder.STAGES

    @property
    def measured_frames(self) -> int:
        """How many it takes to score channels, or to fit layers by least squares."""
        pixels = self.card.preprocessing.height * self.card.preprocessing.width
        return int(np.clip(MEASURED_PIXELS // pixels, FEWEST_MEASURED, MOST_MEASURED))

    @property
    def seconds_left(self) -> float:
        return math.inf if self.deadline is None else self.deadline - time.monotonic()

    def begin(self, rehearsal: nn.Module) -> None:
        """Start or resume, once a trunk like the result is found to go back into the graph."""
        export_model(self.imported, rehearsal, self.original.examples[:1])
        if self.settings.ratio:
            self._untrained = self.world.from_leader(self._untrained_cost)
        self.world.from_leader(lambda: run_folder.begin_run(self.card, self.folder))
        if self.deadline is not None:
            self.deadline -= self.world.from_leader(lambda: seconds_spent(self.stages))

    def train(self, trunk: nn.Module, stage: int, share: float, places: Places) -> None:
        """Train at the full rate, for a `share` of the epochs or of the time that is left."""
        recipe = structs.replace(self.card.recipe, epochs=1, milestones=(1.0,), warm_up=0.1)
        recipe = structs.replace(recipe, seed=recipe.seed + stage)
        if steps := self._steps(share * self.card.recipe.epochs):
            self._fit(
                trunk, f"cut-{stage}", recipe, steps, share, self._distillation(trunk, places)
            )

    def recover(self, trunk: nn.Module, places: Places | None = None) -> History:
        """Train for all the epochs or the time that is left, as the rate falls to nothing."""
        loss = self._distillation(trunk, places or {})
        return self._fit(trunk, "recovery", self.card.recipe, self._steps(1), 1.0, loss)

    def shrink(self, trunk: nn.Module) -> History:
        """Round the weights for the ratio and train on, once any new bases have recovered."""
        share, loss = FLOAT_SHARE * (self.settings.bases is not None), self._distillation(trunk, {})
        if share:
            self._fit(trunk, "floats", self.card.recipe, self._steps(share), share, loss)
        start = self.world.from_leader(lambda: self._sizing().start(trunk, self._exported(trunk)))
        rate = self.settings.recipe_for(trained=True, folded=True).learning_rate
        recipe, steps = (
            structs.replace(self.card.recipe, learning_rate=rate),
            self._steps(1 - share),
        )
        rounded = RoundedLoss(trunk, loss, *start, recipe.epochs * steps, self.deadline)
        history = self._fit(trunk, "rounded", recipe, steps, 1.0, rounded)
        self._grids = rounded.finish()
        return history

    def finish(self, trunk: nn.Module, history: History, step: str) -> Result:
        """Measure the very file that is written, on the frames that were held out."""
        return self.world.from_leader(lambda: self._finish(trunk, history, step))

    def _untrained_cost(self) -> Change:
        return self._sizing().untrained_cost(
            self._exported(self.trunk),
            lambda model: _change("packing", self.original.judge.fidelity(model)),
        )

    def _sizing(self) -> Sizing:
        assert self.settings.ratio
        count = sample_count(self.card.preprocessing, self.original.judge.original.batch)
        samples = self.frames.batch(count, 0).numpy().astype(self.card.preprocessing.dtype)
        return Sizing(self.settings.ratio, samples)

    def _exported(self, trunk: nn.Module) -> onnx.ModelProto:
        model = export_model(self.imported, trunk, self.original.examples[:1])
        write_notes(model, self._notes(trunk))
        return model

    def _steps(self, passes: float) -> int:
        if self.settings.epochs is None:
            return ENDLESS
        return math.ceil(passes * len(self.frames.names) / self.card.batch_size)

    def _distillation(self, trunk: nn.Module, places: Places) -> Loss:
        layers = list(places) or list(widths(trunk))
        picks = np.linspace(0, len(layers) - 1, FEATURES + 1).round().astype(int)[1:]
        matched = {layers[pick]: places.get(layers[pick]) for pick in picks}
        return Distillation(self._teacher, self.loss, layers=matched, balanced=True)

    def _fit(
        self, trunk: nn.Module, stage: str, recipe: Recipe, steps: int, share: float, loss: Loss
    ) -> History:
        loader = self.frames.loader(steps, -(-self.card.batch_size // self.world.size))
        deadline = None if self.deadline is None else time.monotonic() + share * self.seconds_left
        return fit(trunk, loader, recipe, loss=loss, folder=self.stages / stage, deadline=deadline)

    def _finish(self, trunk: nn.Module, history: History, step: str) -> Result:
        self.frames.report()
        original, example = self.original, self.original.examples[0]
        model = export_model(self.imported, trunk, original.examples[:2])
        found = original.judge.fidelity(model)
        both = original.model, model
        before, after = timed_in_turns(both, [example] * 2, TIMING_SECONDS)
        change = structs.replace(
            _change(step, found),
            macs=macs(model, example) / macs(original.model, example),
            times_faster=float(np.median(before / after)),
        )
        result = _result(trunk, history, found, change)
        require_within(result, self.settings.max_drop, self._untrained)
        write_notes(model, notes := self._notes(trunk, change))
        write_metrics(history.epochs, self.folder)
        with atomic_write(self.folder / run_folder.ONNX) as file:
            file.write(model.SerializeToString())
        run_folder.finish_run(
            structs.replace(self.card, changes=notes.changes), result, self.folder
        )
        return result

    def _notes(self, trunk: nn.Module, *changes: Change) -> Notes:
        """Say all that `pack`, or another run, would otherwise have to be told."""
        described, label = self.original.described, self.trunk.label_of
        before, noted = widths(self.trunk), read_notes(self.original.model)
        first = {name: old for name, (old, _) in described.widths.items()}
        cut = {label(n): (first.get(label(n), before[n]), now) for n, now in widths(trunk).items()}
        return Notes(
            preprocessing=described.preprocessing,
            class_names=described.class_names * (described.class_names != noted.class_names),
            widths=cut if any(old != new for old, new in cut.values()) else {},
            grids=self._grids,
            bases={label(name): layer.choice.count for name, layer in basis_layers(trunk).items()},
            kept_classes=described.kept_classes,
            changes=(*described.changes, *changes),
            task=described.task,
            head=described.head.kind if described.head else None,
        )


@contextmanager
def open_onnx_run(
    model: Path, data: Path | str, folder: Path, settings: Settings, *more: object
) -> Iterator[OnnxRun]:
    """Hold the folder, settle the task and import the model. `more` are the caller's settings."""
    started = time.monotonic()
    settings.require_suited(onnx=True)
    with joined_world() as world, ExitStack() as held:
        world.from_leader(lambda: held.enter_context(run_folder.claimed_folder(folder)))
        source, (training, held_out) = read_onnx(model), hold_out(find_samples(local_path(data)))
        log.info("Frames: %d to train on, %d to test.", len(training.names), len(held_out.names))
        scratch, settling = held.enter_context(tempfile.TemporaryFile()), time.monotonic()
        original = settle_original(source, (training, held_out), settings, scratch, silent)
        judging = time.monotonic() - settling  # the result is judged in less than this
        imported = import_model(original.model, original.task.guide.reads, original.examples[:3])
        _restore_bases(imported.trunk, read_notes(source.model).bases)

        how, recipe = (
            original.described.preprocessing,
            settings.recipe_for(trained=True, folded=True),
        )
        assert how is not None
        minutes = settings.minutes or (MINUTES if settings.epochs is None else None)
        if minutes and settings.epochs is None:
            recipe = structs.replace(recipe, epochs=math.ceil(minutes / CHECKPOINT_MINUTES))
        pixels, most = BATCHES[world.device.type]
        usual = int(np.clip(pixels // (how.height * how.width), 2, most)) * world.size
        batch_size = settings.batch_size or usual
        if not settings.learning_rate and not settings.recipe:
            recipe = structs.replace(recipe, learning_rate=RATE * math.sqrt(min(batch_size, most)))
        digest = hashlib.sha256(source.model.SerializeToString())
        others = original.described.kept_classes, minutes, settings.bases, settings.flip, world.size
        more = (*more, *filter(None, [settings.ratio]))
        digest.update(ascii((training.names, original.described.task, *others, *more)).encode())
        card = Card(
            version=run_folder.VERSION,
            source=run_folder.FROM_ONNX,
            classes=original.described.class_names,
            preprocessing=how,
            bases={},
            recipe=recipe,
            batch_size=batch_size,
            fingerprint=digest.hexdigest(),
        )
        deadline = minutes and started + 60 * minutes - judging - TIMING_SECONDS - SLACK_SECONDS
        frames = Frames(training, how, settings.flip, count_objects(original, training, minutes))
        yield OnnxRun(world, folder, settings, original, imported, frames, card, deadline)


def _restore_bases(trunk: Program, counts: Mapping[str, int]) -> None:
    """Put layers that were trained on bases back on them, as the file has plain kernels."""
    names = (name for name, layer in trunk.named_modules() if isinstance(layer, nn.Conv2d))
    if plan := {n: counts[trunk.label_of(n)] for n in names if trunk.label_of(n) in counts}:
        convert(trunk, plan)


def _change(step: str, found: Fidelity) -> Change:
    figure, drop = found.drop()
    return Change(step=step, figure=figure, drop=drop, samples=found.samples)


def _result(trunk: nn.Module, history: History, found: Fidelity, change: Change) -> Result:
    top1 = found.accuracy[0] if found.accuracy else None
    return Result(
        parameters=parameter_count(trunk),
        dense_parameters=parameter_count(dense_copy(trunk)),
        basis_layers=len(basis_layers(trunk)),
        epochs=len(history.epochs),
        best_epoch=history.best_epoch,
        test_images=found.samples,
        top1=top1.rebuilt.value if top1 else None,
        original_top1=top1.original.value if top1 else None,
        agreement=found.agreement.value if found.agreement else None,
        change=change,
    )
