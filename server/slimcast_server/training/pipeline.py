"""From a model and images to a finished run, in named steps."""

import copy
import logging
import math
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from msgspec import structs
from torch import nn
from torch.optim.swa_utils import update_bn
from torch.utils.data import DataLoader

from slimcast_client.paths import local_path
from slimcast_server.errors import UsageError
from slimcast_server.graphs import TrainedGrid
from slimcast_server.training.bases import convert, dense_copy, make_dense
from slimcast_server.training.data import Splits
from slimcast_server.training.errors import DataError
from slimcast_server.training.hardware import joined_world
from slimcast_server.training.loop import (
    Distillation,
    History,
    Loss,
    Recipe,
    RoundedLoss,
    class_divergence,
    classification,
    fit,
)
from slimcast_server.training.models import Network, checked_onnx
from slimcast_server.training.runs import (
    FLOAT_SHARE,
    STAGES,
    Data,
    Result,
    Settings,
    Sizing,
    finishing,
    open_onnx_run,
    preparation,
    run_folder,
    sample_count,
)

log = logging.getLogger(__name__)

NORM_BATCHES = 100


def train(
    model: Path | str, data: Path | str, folder: Path | str, settings: Settings | None = None
) -> Result:
    """Train a torch classifier or an ONNX model into the run `folder`, as `slimcast train` does.

    The same call resumes a run that was interrupted. A finished run is never overwritten.
    """
    folder, settings = local_path(folder), settings or Settings()
    if source := run_folder.onnx_source(model):
        return _train_onnx(source, data, folder, settings)
    with joined_world() as world, ExitStack() as held:
        world.from_leader(lambda: held.enter_context(run_folder.claimed_folder(folder)))
        splits, network = world.leader_first(lambda: preparation.load_inputs(model, data, settings))
        _check(network, splits, data, settings)
        others = settings.shift, settings.flip, world.size, *filter(None, [settings.ratio])
        fingerprint = preparation.fingerprint(network, splits, *others)
        images = preparation.decode_images(splits, network, settings)

        original = copy.deepcopy(network.module).to(world.device) if network.trained else None
        network, familiar = preparation.fit_head(network, splits.classes, original, images)
        if settings.bases is not None:
            network.module.apply(make_dense)
            samples = images.samples if network.trained else None
            convert(network.module, settings.bases, trained=network.trained, samples=samples)
        checked_onnx(network.module, images.samples)  # fails now, not after hours

        recipe = settings.recipe_for(trained=network.trained)
        card = finishing.card_for(network, recipe, settings.torch_batch, fingerprint)
        batches = images.train.shuffled(card.batch_size, recipe.seed, world)
        loss = _loss(original if settings.shrinks else None, familiar, images.labelled)
        score = preparation.validation_score(original, images)
        peer, sizing, untrained = original if familiar else None, None, None
        if settings.ratio:
            samples = images.train.spread(sample_count(network.preprocessing)).whole()
            sizing = Sizing(settings.ratio, samples.numpy())
        if sizing and peer is not None:
            before = finishing.exported(replace(network, module=peer), images)
            measure = partial(finishing.packing_cost, peer, images)
            untrained = world.from_leader(lambda: sizing.untrained_cost(before, measure))
        elif sizing:  # a rehearsal, so that a size out of reach fails now
            world.from_leader(
                lambda: sizing.start(network.module, finishing.exported(network, images))
            )
        world.from_leader(lambda: run_folder.begin_run(card, folder))

        in_floats = partial(fit, network.module, batches, loss=loss, score=score)
        if not sizing:
            history, grids = in_floats(recipe, folder=folder), tuple[TrainedGrid, ...]()
        else:
            if settings.bases is not None or not familiar:
                first = math.ceil(FLOAT_SHARE * recipe.epochs)
                in_floats(structs.replace(recipe, epochs=first), folder=folder / STAGES / "floats")
                recipe = structs.replace(recipe, epochs=max(recipe.epochs - first, min(first, 1)))
            history, grids = _fit_rounded(network, images, batches, recipe, loss, sizing, folder)

        def finish() -> Result:
            result = finishing.measure_result(network.module, peer, images, history, settings.step)
            finishing.require_within(result, settings.max_drop, untrained)
            finishing.save_run(network, images, card, result, folder, grids)
            return result

        return world.from_leader(finish)


def _fit_rounded(
    network: Network,
    images: Data,
    batches: DataLoader[Any],
    recipe: Recipe,
    loss: Loss,
    sizing: Sizing,
    folder: Path,
) -> tuple[History, tuple[TrainedGrid, ...]]:
    model = network.module
    with joined_world() as world:
        start = world.from_leader(lambda: sizing.start(model, finishing.exported(network, images)))
        rounded = RoundedLoss(model, loss, *start, recipe.epochs * len(batches))
        history, grids = fit(model, batches, recipe, loss=rounded, folder=folder), rounded.finish()
        # Batch norm's running figures are of earlier integers.
        update_bn(islice(batches, NORM_BATCHES), model, world.device)
    return history, grids


def _train_onnx(model: Path, data: Path | str, folder: Path, settings: Settings) -> Result:
    if not settings.shrinks:
        raise UsageError("An ONNX file is trained only to follow itself; give --bases or --ratio.")
    with open_onnx_run(model, data, folder, settings) as run:
        trunk = copy.deepcopy(run.trunk)
        if settings.bases is not None:
            samples = run.frames.batch(run.measured_frames, 0)
            convert(trunk.apply(make_dense), settings.bases, samples=samples)
        run.begin(trunk)
        history = run.shrink(trunk) if settings.ratio else run.recover(trunk)
        return run.finish(trunk, history, settings.step)


def _check(network: Network, splits: Splits, data: Path | str, settings: Settings) -> None:
    if settings.bases is not None:  # a rehearsal, so that a bad plan fails before the decoding
        convert(dense_copy(network.module), settings.bases, trained=network.trained)
    if settings.ratio and not network.trained:
        raise UsageError("--ratio is for a trained model; train it first.")
    if not splits.classes and not (network.trained and settings.shrinks):
        raise DataError(
            f"The images in {data} have no labels, which serves only to make a trained model "
            "smaller; sort them into a folder for each class."
        )


def _loss(teacher: nn.Module | None, familiar: bool, labelled: bool) -> Loss:
    if teacher is None:
        return classification
    labels = "with" if labelled else "without"
    log.info("Recovering by distillation from the original, %s labels.", labels)
    criterion = nn.functional.cross_entropy if labelled else None
    return Distillation(teacher, class_divergence if familiar else None, criterion)
