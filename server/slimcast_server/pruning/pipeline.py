"""From a model and images to a finished run of a smaller model, in named steps."""

import copy
import logging
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

from torch import nn

from slimcast_client.paths import local_path
from slimcast_server.pruning.analysis.channels import Cost, analyse
from slimcast_server.pruning.budget import Budget
from slimcast_server.pruning.errors import PruningError
from slimcast_server.pruning.importance.scoring import Scoring
from slimcast_server.pruning.methods.adjustment import ROUNDS, adjust
from slimcast_server.pruning.methods.curl import check_budget, curl
from slimcast_server.pruning.methods.gradual import check_reach, gradual
from slimcast_server.pruning.methods.recovery import LONG_RECOVERY, MixupDistillation, refine
from slimcast_server.pruning.methods.weak_layer import NU, weak_layer
from slimcast_server.pruning.surgery import rehearse_cut
from slimcast_server.pruning.trainer import Pruned, Trainer
from slimcast_server.training import DataError, joined_world
from slimcast_server.training.loop import write_metrics
from slimcast_server.training.models import Network, checked_onnx, widths
from slimcast_server.training.runs import (
    EVALUATION_BATCH,
    STAGES,
    Data,
    Result,
    Settings,
    begin_run,
    card_for,
    claimed_folder,
    decode_images,
    fingerprint,
    fit_head,
    load_inputs,
    measure_result,
    onnx_source,
    open_onnx_run,
    require_within,
    save_run,
    validation_score,
)

log = logging.getLogger(__name__)

Name = Literal["curl", "weak-layer", "adjust"]
PROXY_IMAGES = 256
HELD_OUT_IMAGES = 256


@dataclass(frozen=True)
class Method:
    name: Name = "curl"
    scoring: Scoring = "auto"  # curl's
    nu: float = NU  # weak-layer's
    rounds: int = ROUNDS  # adjust's, as is the cap
    most_parameters: int | None = None

    def __post_init__(self) -> None:
        for given, choices in ((self.name, get_args(Name)), (self.scoring, get_args(Scoring))):
            if given not in choices:
                raise PruningError(f"{given!r} is none of {', '.join(choices)}.")


@dataclass(frozen=True)
class Summary:
    result: Result
    before: Cost
    after: Cost
    widths: dict[str, tuple[int, int]]  # by layer, before and after
    left_whole: dict[str, str]


def prune(
    model: Path | str,
    data: Path | str,
    folder: Path | str,
    budget: Budget,
    method: Method | None = None,
    settings: Settings | None = None,
) -> Summary:
    """Prune a torch classifier or an ONNX model into the run `folder`, as `slimcast prune` does.

    The same call resumes a run that was interrupted. A finished run is never overwritten.
    """
    folder, method, settings = local_path(folder), method or Method(), settings or Settings()
    if settings.shrinks:
        raise PruningError(
            "Pruning gives no bases or ratio; train the pruned run for them afterwards."
        )
    if source := onnx_source(model):
        return _prune_onnx(source, data, folder, budget, method, settings)
    with joined_world() as world, ExitStack() as held:
        world.from_leader(lambda: held.enter_context(claimed_folder(folder)))
        splits, network = world.leader_first(lambda: load_inputs(model, data, settings))
        if not splits.classes and not (network.trained and method.name == "curl"):
            raise DataError(
                f"The images in {data} have no labels, which serves only to prune a trained "
                "model with curl; sort them into a folder for each class."
            )
        others = settings.shift, settings.flip, world.size, budget, method
        digest = fingerprint(network, splits, *others)
        images = decode_images(splits, network, settings)

        original = copy.deepcopy(network.module).to(world.device) if network.trained else None
        network, familiar = fit_head(network, splits.classes, original, images)
        _check(network.module, images, budget, method)

        recipe = settings.recipe_for(trained=network.trained)
        card = card_for(network, recipe, settings.torch_batch, digest)
        batches = images.train.shuffled(settings.torch_batch, recipe.seed, world)
        score = validation_score(original, images)
        stages = folder / STAGES
        trainer = Trainer(batches, recipe, None, score, stages, from_scratch=not network.trained)
        world.from_leader(lambda: begin_run(card, folder))
        if method.name == "curl" and not familiar:
            log.info("The model does not know these classes yet, so it is trained on them first.")
            trainer.fit(network.module, "dense")
            original, familiar = network.module, True
            trainer = trainer.fine_tuning()
        pruned = _apply(method, network.module, images, budget, trainer, settings.torch_batch)

        def finish() -> Summary:
            smaller = _as_network(pruned, network)
            peer = original if familiar else None
            result = measure_result(
                smaller.module,
                peer,
                images,
                pruned.history,
                "pruning",
                pruned.after.macs / pruned.before.macs,
            )
            require_within(result, settings.max_drop)
            write_metrics(pruned.history.epochs, folder)
            card = card_for(smaller, recipe, settings.torch_batch, digest)
            save_run(smaller, images, card, result, folder)
            before, after = widths(network.module), widths(smaller.module)
            changes = {name: (before[name], after[name]) for name in after}
            return Summary(result, pruned.before, pruned.after, changes, pruned.left_whole)

        return world.from_leader(finish)


def _prune_onnx(
    model: Path, data: Path | str, folder: Path, budget: Budget, method: Method, settings: Settings
) -> Summary:
    if method.name != "curl":
        raise PruningError(
            f"{method.name} needs labels and a torch model; an ONNX file takes curl."
        )
    with open_onnx_run(model, data, folder, settings, budget, method) as run:
        example, label = run.frames.batch(2, 0), run.trunk.label_of
        channels = analyse(run.trunk, example)
        whole = {
            label(name): run.trunk.in_own_words(why) for name, why in channels.left_whole.items()
        }
        _warn_of(whole)
        check_reach(channels, budget)
        run.begin(rehearse_cut(run.trunk, channels, example))
        pruned = gradual(run, channels, budget, method.scoring)
        result = run.finish(pruned.model, pruned.history, "pruning")
        before, after = widths(run.trunk), widths(pruned.model)
        changes = {label(name): (before[name], after[name]) for name in after}
        return Summary(result, pruned.before, pruned.after, changes, whole)


def _warn_of(left_whole: dict[str, str]) -> None:
    for reason in dict.fromkeys(left_whole.values()):
        names = [name for name, why in left_whole.items() if why == reason]
        log.warning("Left whole, as %s is not understood: %s.", reason, ", ".join(names))


def _check(model: nn.Module, images: Data, budget: Budget, method: Method) -> None:
    """Better to fail now than after hours."""
    channels = analyse(model, images.samples)
    _warn_of(channels.left_whole)
    if method.name == "curl":
        check_budget(channels, budget)
    rehearse_cut(model, channels, images.samples)
    checked_onnx(model, images.samples)


def _apply(
    method: Method, model: nn.Module, images: Data, budget: Budget, trainer: Trainer, batch: int
) -> Pruned:
    if method.name == "weak-layer":
        return weak_layer(model, images.samples, budget, trainer, nu=method.nu)
    if method.name == "adjust":
        held_out = list(images.validation.spread(HELD_OUT_IMAGES).in_order(EVALUATION_BATCH))
        return adjust(
            model,
            images.samples,
            budget,
            trainer,
            held_out,
            rounds=method.rounds,
            most_parameters=method.most_parameters,
        )
    long = trainer.recipe.epochs >= LONG_RECOVERY
    trainer = replace(trainer, loss=MixupDistillation(model, None, images.labelled, mixing=long))
    proxy = images.train.spread(PROXY_IMAGES).whole()
    pruned = curl(model, proxy, budget, trainer, scoring=method.scoring)
    if long:
        refine(pruned.model, model, images.train, trainer, batch, images.labelled)
    return pruned


def _as_network(pruned: Pruned, network: Network) -> Network:
    """A model that is pruned again keeps its first widths."""
    return replace(
        network,
        module=pruned.model,
        widths_before=network.widths_before or widths(network.module),
        padded_sums=network.padded_sums or pruned.padded_sums,
    )
