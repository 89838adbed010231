"""The one training loop."""

import logging
import math
import random
import time
from collections.abc import Callable, Sized
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from slimcast_client.system import local_path
from slimcast_server.progress import Progress, silent
from slimcast_server.training.errors import RunError, TrainingError
from slimcast_server.training.hardware import World, joined_world
from slimcast_server.training.loop.checkpoint import (
    Checkpoint,
    Epoch,
    LoopState,
    load_checkpoint,
    save_checkpoint,
)
from slimcast_server.training.loop.losses import Loss, classification
from slimcast_server.training.loop.recipe import Recipe
from slimcast_server.training.loop.step import Step
from slimcast_server.training.models import Weights, same_model, sketch, weights_of
from slimcast_server.training.observation import evaluating

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class History:
    epochs: tuple[Epoch, ...]
    best_epoch: int  # whose weights the model holds; 0 if there were no epochs


def fit(
    model: nn.Module,
    loader: DataLoader[Any],
    recipe: Recipe,
    *,
    loss: Loss = classification,
    score: Callable[[nn.Module], float] | None = None,
    folder: Path | str | None = None,
    after_epoch: Callable[[int], None] | None = None,
    most_steps: int | None = None,
    deadline: float | None = None,
    progress: Progress = silent,
) -> History:
    """Train `model` in place, and leave it on the training device with its best weights.

    `loss(model, batch)` runs the model and returns what to minimise. `score(model)` rates an epoch
    on validation data, higher being better; without it, the last epoch is the best.
    `after_epoch(number)` may change the weights before they are scored and saved.

    `most_steps` limits the steps in each epoch. A `deadline`, by `time.monotonic`, divides the time
    among the epochs, and the learning rate still goes through its whole schedule.

    Given a `folder`, every epoch saves a checkpoint and a metrics log there, and repeating the call
    resumes from that checkpoint.
    """
    with joined_world() as world:
        _check_loader(loader, world)
        steps = min(len(loader), most_steps or len(loader))
        step = Step(model, loss, recipe, world, example=next(iter(loader)))
        saved = world.from_leader(lambda: load_checkpoint(local_path(folder)) if folder else None)
        history, best = History((), 0), weights_of(model)
        start = sketch(model)
        if saved:
            history, best = _resume(saved, step, steps, start), saved.best

        for number in range(len(history.epochs) + 1, recipe.epochs + 1):
            started = time.monotonic()
            seconds = (
                None if deadline is None else (deadline - started) / (recipe.epochs - number + 1)
            )
            mean_loss = _train_epoch(number, step, loader, steps, seconds, progress)
            if after_epoch:
                after_epoch(number)
            with evaluating(model):
                rating = world.from_leader(lambda: float(score(model)) if score else None)
            rate = recipe.rate(number * steps - 1, recipe.epochs * steps)
            epoch = Epoch(number, mean_loss, rating, rate, round(time.monotonic() - started, 1))
            history = _extend(history, epoch)
            if history.best_epoch == number:
                best = weights_of(model)
            if world.leads:
                if folder:
                    _save(local_path(folder), step, steps, start, history, best)
                _report(epoch, recipe)

        model.load_state_dict(world.from_leader(lambda: best))
        model.eval()
        return history


def _check_loader(loader: DataLoader[Any], world: World) -> None:
    if not isinstance(loader.dataset, Sized) and isinstance(loader.dataset, IterableDataset):
        raise TrainingError("The schedule needs an epoch's length; give the data set a __len__.")
    if len(loader) == 0:
        raise TrainingError("The loader gives no batches; give it data or a smaller batch size.")
    shares_out = isinstance(loader.dataset, IterableDataset) or _sampler(loader)
    if world.size > 1 and not shares_out:
        raise TrainingError(
            "Every process would train on all of the data; give the loader a DistributedSampler."
        )


def _sampler(loader: DataLoader[Any]) -> DistributedSampler[Any] | None:
    batches = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    sampler = getattr(batches, "sampler", batches)
    return sampler if isinstance(sampler, DistributedSampler) else None


def _train_epoch(
    number: int,
    step: Step,
    loader: DataLoader[Any],
    steps: int,
    seconds: float | None,
    progress: Progress,
) -> float:
    recipe, world = step.recipe, step.world
    _seed_epoch(number, recipe.seed, world.rank, loader)
    step.model.train()
    total = torch.zeros((), device=world.device)
    started, done, place = time.monotonic(), 0, 0.0  # the place is in steps, or in their time
    first, last = (number - 1) * steps, recipe.epochs * steps
    for done, batch in enumerate(islice(loader, steps), 1):
        progress.at("Training", (first + place) / last)
        total += step(batch, recipe.rate(first + place, last))
        place = done
        if seconds is not None:
            # Each process has its own clock, and all must keep one rate and stop at one step.
            used = total.new_tensor((time.monotonic() - started) / max(seconds, 1e-9))
            place = max(done, steps * world.sum(used).item() / world.size)
        if place > steps - 1:
            break
    mean_loss = world.sum(total).item() / world.size / done
    if not math.isfinite(mean_loss):
        raise TrainingError(
            f"The loss became {mean_loss} in epoch {number}; train again at a lower learning rate."
        )
    return mean_loss


def _seed_epoch(number: int, seed: int, rank: int, loader: DataLoader[Any]) -> None:
    """Seed afresh, so that a resumed run draws what an unbroken one would have."""
    seed = int(np.random.SeedSequence([seed, number, rank]).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    if loader.generator:
        loader.generator.manual_seed(seed)
    if sampler := _sampler(loader):
        sampler.set_epoch(number)


def _extend(history: History, epoch: Epoch) -> History:
    """A tie goes to the later epoch, which has trained for longer."""
    best = history.epochs[history.best_epoch - 1].score if history.epochs else None
    worse = False
    if best is not None and epoch.score is not None:
        worse = epoch.score < best or math.isnan(epoch.score)
    return History((*history.epochs, epoch), history.best_epoch if worse else epoch.epoch)


def _report(epoch: Epoch, recipe: Recipe) -> None:
    score = "" if epoch.score is None else f", validation score {epoch.score:.4f}"
    line = "Epoch %d/%d: loss %.4f%s, %.0f s"
    log.info(line, epoch.epoch, recipe.epochs, epoch.loss, score, epoch.seconds)


def _save(
    folder: Path, step: Step, steps: int, start: tuple[float, ...], history: History, best: Weights
) -> None:
    scaler = step.scaler.state_dict()
    state = LoopState(1, step.recipe, steps, history.epochs, history.best_epoch, scaler, start)
    optimiser = step.optimiser.state_dict()["state"]
    folder.mkdir(parents=True, exist_ok=True)
    save_checkpoint(Checkpoint(state, weights_of(step.model), best, optimiser), folder)


def _resume(saved: Checkpoint, step: Step, steps: int, start: tuple[float, ...]) -> History:
    state = saved.state
    shapes = [{n: t.shape for n, t in w.items()} for w in (saved.latest, step.model.state_dict())]
    if (state.recipe, state.steps_per_epoch, shapes[0]) != (step.recipe, steps, shapes[1]):
        raise RunError(
            "The folder's checkpoint is for another model, recipe or loader; use a new folder."
        )
    if not same_model(state.start, start):
        raise RunError(
            "The folder's checkpoint began from other weights; use a new folder, or to resume, "
            "start from the same weights or the same seed."
        )
    step.model.load_state_dict(saved.latest)
    step.optimiser.load_state_dict(step.optimiser.state_dict() | {"state": saved.optimiser})
    if state.scaler:
        step.scaler.load_state_dict(state.scaler)
    if step.world.leads:
        log.info("Resuming after epoch %d.", len(state.epochs))
    return History(state.epochs, state.best_epoch)
