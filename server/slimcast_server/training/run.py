"""A run of `train` or `prune`: all that they share, for a torch model and an ONNX file alike."""

import hashlib
import logging
import math
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import IO

import numpy as np
import onnx
from msgspec import structs
from torch import nn
from torch.optim.swa_utils import update_bn

from slimcast_client.system import local_path
from slimcast_codec.files import atomic_write
from slimcast_codec.packages.description import Change, Scenes
from slimcast_server.errors import TargetError
from slimcast_server.fidelity import Evaluator, Fidelity, Gate, record
from slimcast_server.graphs import (
    Notes,
    Tensors,
    TrainedGrid,
    count_macs,
    timed_in_turns,
    write_notes,
)
from slimcast_server.progress import Progress, silent
from slimcast_server.samples import FEWEST_SCENES, MAX_SAMPLES, load_samples
from slimcast_server.training import run_folder
from slimcast_server.training.bases import basis_layers, dense_copy
from slimcast_server.training.data import Splits, load_splits
from slimcast_server.training.errors import DataError
from slimcast_server.training.hardware import World, joined_world
from slimcast_server.training.loop import History, RoundedLoss, fit, seconds_spent, write_metrics
from slimcast_server.training.models import parameter_count, widths
from slimcast_server.training.run_folder import Card, Result
from slimcast_server.training.settings import Settings
from slimcast_server.training.sizing import Sizing, require_better, sample_count
from slimcast_server.training.sources import OnnxSource, Places, Source, Stage, TorchSource

log = logging.getLogger(__name__)

FLOAT_SHARE = 0.4  # of a run for a size that must first recover from new bases or a new head
NORM_BATCHES = 100
TEST_PIXELS = 100_000_000  # the test images wait on disk, where these take 1.2 GB
TIMING_SECONDS = 1.0
# For the time that is left, in forward passes of one image: to train on one, to pack, and to fill
# whatever time a deadline gives.
STEP_PASSES, PACK_PASSES, ENDLESS = 4, 3000, 10**9
JUDGING, PACKING, ROUNDING = "Running the original", "Packing the original", "Rounding the weights"
FLOATS = "Training in floats"
SLACK_SECONDS = 6.0  # for starting Python, and writing the result


@dataclass
class Run:
    """`begin`, then train copies of the source's module, and `finish` with the last of them."""

    source: Source
    settings: Settings
    card: Card
    folder: Path
    world: World
    scratch: IO[bytes]
    progress: Progress
    deadline: float | None  # for the end of the training, by `time.monotonic`

    def __post_init__(self) -> None:
        self._judge: Evaluator | None = None  # in the leader, if there is an original
        self._sizing: Sizing | None = None
        self._untrained: Change | None = None  # what the size costs with no training
        self._grids: tuple[TrainedGrid, ...] = ()

    @property
    def stages(self) -> Path:
        return self.folder / run_folder.STAGES

    @property
    def seconds_left(self) -> float:
        return math.inf if self.deadline is None else self.deadline - time.monotonic()

    @property
    def float_share(self) -> float:
        recovers = self.settings.bases is not None or self.source.original is None
        return FLOAT_SHARE if self.settings.ratio and recovers else 0.0

    def plan(self, *training: tuple[str, float]) -> None:
        """Name the stages of the training, each with its share, for the time that is left."""
        train, test = (
            len(each.names) for each in (self.source.splits.train, self.source.splits.test)
        )
        whole = STEP_PASSES * self.card.recipe.epochs * train if self.deadline is None else ENDLESS
        packs = [(name, PACK_PASSES) for name in (PACKING, ROUNDING) if self.settings.ratio]
        stages = [(name, share * whole) for name, share in training]
        self.progress.plan(
            (JUDGING, test),
            *packs[:1],
            *stages[:-1],
            *packs[1:],
            stages[-1],
            ("Checking", test),
            deadline=self.deadline,
        )

    def begin(self, rehearsal: nn.Module, makes_original: bool = False) -> None:
        """Start or resume, once all that could fail at the end has passed on a like module."""
        if self.settings.max_drop is not None and not (self.source.original or makes_original):
            raise TargetError(
                "--max-drop needs a trained model that knows the classes; leave it out."
            )
        reserved = self.world.from_leader(lambda: self._begin(rehearsal))
        if self.deadline is not None:
            self.deadline -= reserved

    def take_for_original(self, module: nn.Module) -> None:
        """Judge the result against this module, which has just learnt the classes."""
        self.source.original = original = self.source.export(module)
        self._judge = self._evaluator(original) if self.world.leads else None

    def fit(
        self, module: nn.Module, name: str, stage: Stage, progress: Progress, last: bool = False
    ) -> History:
        """The `last` stage logs into the run's own folder, unless it was begun among the stages."""
        folder = self.stages / name
        return fit(
            module,
            stage.loader,
            stage.recipe,
            loss=stage.loss,
            score=stage.score,
            folder=self.folder if last and not folder.exists() else folder,
            deadline=self.deadline and time.monotonic() + stage.share * self.seconds_left,
            progress=progress,
        )

    def recover(self, module: nn.Module, places: Places | None = None) -> History:
        """Train for all the epochs or the time that is left, as the rate falls to nothing."""
        stage = self.source.stage(module, 0, 1, places or {})
        return self.fit(module, "recovery", stage, self.progress, last=True)

    def shrink(self, module: nn.Module) -> History:
        """Round the weights for the ratio and train on, once new bases or a new head recovered."""
        source, start = self.source, self.float_share
        if start:
            self.fit(
                module, "floats", source.stage(module, 0, start, {}), self.progress.part(FLOATS)
            )
        stage = source.stage(module, start, 1, {})
        if source.original is None:
            self.take_for_original(module)
        part = self.progress.part(ROUNDING)
        rounding = self.world.from_leader(
            lambda: self._sized().start(module, self._export(module), part)
        )
        updates = stage.recipe.epochs * len(stage.loader)
        loss = RoundedLoss(module, stage.loss, *rounding, updates, self.deadline)
        recipe = structs.replace(stage.recipe, learning_rate=source.usual_rate)
        stage = replace(stage, recipe=recipe, loss=loss, score=None)
        history = self.fit(module, "rounded", stage, self.progress, last=True)
        self._grids = loss.finish()
        # Batch norm's running figures are of earlier integers.
        update_bn(islice(stage.loader, NORM_BATCHES), module, self.world.device)
        return history

    def finish(self, module: nn.Module, history: History, step: str) -> Result:
        """Judge the very file that is written. `step` names what was done to the original."""
        return self.world.from_leader(lambda: self._finish(module, history, step))

    def _begin(self, rehearsal: nn.Module) -> float:
        """Return the seconds that are not left for training."""
        exported, started = self._export(rehearsal), time.monotonic()
        if self.source.original:
            self._judge = self._evaluator(self.source.original, self.progress)
        judging = 2 * (time.monotonic() - started)  # the result is judged in less than this
        if self.settings.ratio and (judge := self._judge):
            self._untrained = self._sized().untrained_cost(
                self._export(self.source.module),
                lambda model: self._changes("packing", judge.fidelity(model))[0],
                self.progress.part(PACKING),
            )
        elif self.settings.ratio:
            self._sized().start(rehearsal, exported)
        run_folder.begin_run(self.card, self.folder)
        return judging + TIMING_SECONDS + SLACK_SECONDS + seconds_spent(self.folder)

    def _evaluator(self, original: onnx.ModelProto, progress: Progress = silent) -> Evaluator:
        how, files = self.card.preprocessing, self.source.splits.test
        most = max(TEST_PIXELS // (how.height * how.width), MAX_SAMPLES)
        feeds = load_samples(files, original, how, self.scratch, silent, most)
        answers = record(original, feeds, self.scratch, progress)
        return Evaluator(self.source.task_on(answers), answers)

    def _sized(self) -> Sizing:
        if self._sizing is None:
            assert self.settings.ratio
            how, batch = self.card.preprocessing, self._judge.original.batch if self._judge else 1
            samples = self.source.samples(sample_count(how, batch)).numpy().astype(how.dtype)
            self._sizing = Sizing(
                self.settings.ratio, samples, self.scratch, self.source.original_bytes
            )
        return self._sizing

    def _export(self, module: nn.Module) -> onnx.ModelProto:
        write_notes(model := self.source.export(module), self._notes(module))
        return model

    def _notes(self, module: nn.Module, *changes: Change) -> Notes:
        """A model that is pruned again keeps its first widths."""
        noted, weight_of = self.source.notes, self.source.weight_of
        first = {weight_of(name): width for name, width in widths(self.source.module).items()}
        first |= {name: was for name, (was, _) in noted.widths.items()}
        both = {weight_of(n): (first[weight_of(n)], now) for n, now in widths(module).items()}
        return structs.replace(
            noted,
            widths=both if any(was != now for was, now in both.values()) else {},
            grids=self._grids,
            bases={weight_of(n): layer.choice.count for n, layer in basis_layers(module).items()},
            changes=(*noted.changes, *changes),
        )

    def _finish(self, module: nn.Module, history: History, step: str) -> Result:
        model, original, changes = self.source.export(module), self.source.original, []
        judge = self._judge or self._evaluator(model)
        found = judge.fidelity(model, self.progress)
        if original:
            changes = self._changes(step, found)
            self._require_within(found, changes[0])
            if step == "pruning":
                changes[0] = _with_savings(changes[0], original, model, judge.original.feeds[0])
        write_notes(model, notes := self._notes(module, *changes))
        write_metrics(history.epochs, self.folder)
        card = self.source.save(module, notes, self.card, self.folder)
        with atomic_write(self.folder / run_folder.ONNX) as file:
            file.write(model.SerializeToString())
        result = _result(module, history, found, changes, self.source.splits)
        run_folder.finish_run(structs.replace(card, changes=notes.changes), result, self.folder)
        return result

    def _changes(self, step: str, found: Fidelity) -> list[Change]:
        """Return what the step cost the task's own figure, and then each of a detector's shapes."""
        splits = self.source.splits
        scenes = Scenes(splits.scenes or 0, same=True) if splits.shares_scenes else None
        return [
            Change(step=step, figure=figure, drop=drop, samples=found.samples, scenes=scenes)
            for figure, drop in found.drops()
        ]

    def _require_within(self, found: Fidelity, change: Change) -> None:
        """Fail before anything is written. The checkpoints stay, so a second try trains no more."""
        if self.settings.max_drop is None:
            require_better(change, self._untrained)
        if not (gate := Gate.of(found, self.settings.max_drop)).passed:
            raise TargetError(
                f"No model was written: on {found.samples} held-out images, {gate}. Ask for less, "
                "or train for longer and on more images, in a new folder. To accept the loss, "
                f"repeat the command with --max-drop {min(gate.largest_drop // 1 + 1, 100):g}."
            )


@contextmanager
def open_run(
    model: Path | str,
    data: Path | str,
    folder: Path | str,
    settings: Settings,
    *pruning: object,
    progress: Progress = silent,
) -> Iterator[Run]:
    """Hold the folder, split the images and load the model. `pruning` is what `prune` adds."""
    started, folder, onnx_file = time.monotonic(), local_path(folder), run_folder.onnx_source(model)
    labels = local_path(settings.labels) if settings.labels else None
    with joined_world() as world, ExitStack() as held:
        progress = progress if world.leads else silent
        world.from_leader(lambda: held.enter_context(run_folder.claimed_folder(folder)))
        hold_out = world.from_leader(lambda: run_folder.hold_out_for(model, folder))
        rule = hold_out or ("moments" if settings.same_scenes else "scenes")
        splits = world.leader_first(
            lambda: load_splits(data, labels, rule, progress, not onnx_file)
        )
        scratch = held.enter_context(tempfile.TemporaryFile())
        source: Source = (
            OnnxSource(onnx_file, splits, settings, world, scratch)
            if onnx_file
            else TorchSource(
                model, splits, settings, world, settings.shrinks or bool(pruning), progress
            )
        )
        train, test = source.splits.train.names, source.splits.test.names
        log.info("There are %d images to train on, and %d to test.", len(train), len(test))
        _say_scenes(splits, must_hold_out=bool(source.original) and not settings.same_scenes)
        chosen = settings.bases, settings.ratio, settings.shift, settings.flip, source.minutes
        facts = source.card.fingerprint, source.notes.task, train, chosen, world.size, pruning
        fingerprint = hashlib.sha256(ascii(facts).encode()).hexdigest()
        card = structs.replace(source.card, fingerprint=fingerprint, hold_out=splits.hold_out)
        deadline = source.minutes and started + 60 * source.minutes
        yield Run(source, settings, card, folder, world, scratch, progress, deadline)


def _say_scenes(splits: Splits, must_hold_out: bool) -> None:
    """A model that already knows its task forgets other scenes, and no test here would show it."""
    if splits.scenes is None:
        return
    found = Scenes(splits.scenes)
    if not splits.shares_scenes:
        log.info("They show %s.", found)
    elif must_hold_out:
        raise DataError(
            f"The images show {found}, and none is held out, so the result could fail on other "
            f"scenes without the test showing it. Give at least {FEWEST_SCENES} scenes, or other "
            "scenes in val/, or use `pack`, which needs only one. If devices see only these "
            "scenes, or MODEL was trained with --same-scenes, add --same-scenes."
        )
    else:
        log.info(
            "The images show %s. None is held out, so the figures say nothing about other scenes.",
            found,
        )


def _with_savings(
    change: Change, original: onnx.ModelProto, model: onnx.ModelProto, example: Tensors
) -> Change:
    before, after = timed_in_turns((original, model), [example] * 2, TIMING_SECONDS)
    share = count_macs(model, example) / count_macs(original, example)
    return structs.replace(change, macs=share, times_faster=float(np.median(before / after)))


def _result(
    module: nn.Module, history: History, found: Fidelity, changes: list[Change], splits: Splits
) -> Result:
    change = changes[0] if changes else None
    top1 = found.accuracy[0] if found.accuracy else None
    return Result(
        parameters=parameter_count(module),
        dense_parameters=parameter_count(dense_copy(module)),
        basis_layers=len(basis_layers(module)),
        epochs=len(history.epochs),
        best_epoch=history.best_epoch,
        test_images=found.samples,
        top1=top1.rebuilt.value if top1 else None,
        original_top1=top1.original.value if top1 and change else None,
        agreement=found.agreement.value if found.agreement and change else None,
        change=change,
        shape_changes=tuple(changes[1:]),
        scenes=splits.scenes,
        same_scenes=splits.shares_scenes,
    )
