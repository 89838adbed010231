"""From a model and images to a finished run of a smaller model, in named steps."""

import logging
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

from slimcast_server.progress import Progress, silent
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
from slimcast_server.pruning.trainer import STAGES, Pruned, Trainer
from slimcast_server.training import DataError, Result, Run, Settings, open_run
from slimcast_server.training.models import EVALUATION_BATCH, widths
from slimcast_server.training.run_folder import onnx_source
from slimcast_server.training.sources import OnnxSource, Source, TorchSource

log = logging.getLogger(__name__)

Name = Literal["curl", "weak-layer", "adjust"]
PROXY_IMAGES = 256
HELD_OUT_IMAGES = 256
WARNED = 5  # reasons for leaving layers whole; a transformer has several in each block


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


T = TypeVar("T", Budget, Method)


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
    budget: Budget | None = None,
    method: Method | Name | None = None,
    settings: Settings | None = None,
    *,
    progress: Progress = silent,
    **options: Any,
) -> Summary:
    """Prune a torch classifier or an ONNX model into the run `folder`, as `slimcast prune` does.

    Any field of `Budget`, `Method` or `Settings` may be given as a keyword, such as `macs=0.5`.
    The same call resumes a run that was interrupted. A finished run is never overwritten.
    """
    if budget is None and "macs" not in options:
        raise PruningError("Say which fraction of the MACs to keep, as in macs=0.5.")
    budget = _with(budget or Budget(1), options)
    method = _with(method if isinstance(method, Method) else Method(method or "curl"), options)
    settings = replace(settings or Settings(), **options)
    if settings.shrinks:
        raise PruningError(
            "`prune` does not take bases or a ratio; train the pruned run for them afterwards."
        )
    if onnx_source(model) and method.name != "curl":
        raise PruningError(
            f"{method.name} needs labels and a torch model; an ONNX file takes curl."
        )
    with open_run(model, data, folder, settings, budget, method, progress=progress) as run:
        source, example = run.source, run.source.samples(2)
        if isinstance(source, TorchSource) and not source.labelled and method.name != "curl":
            raise DataError(f"{method.name} needs labels; give --labels, or use --method curl.")
        channels = analyse(source.module, example)
        whole = {
            source.label_of(n): source.in_own_words(why) for n, why in channels.left_whole.items()
        }
        _warn_of(whole)
        if method.name == "curl":
            (check_reach if isinstance(source, OnnxSource) else check_budget)(channels, budget)
        run.plan(*_stages(source, method))
        run.begin(
            rehearse_cut(source.module, channels, example), makes_original=method.name == "curl"
        )
        if isinstance(source, OnnxSource):
            pruned = gradual(run, source, channels, budget, method.scoring)
        else:
            assert isinstance(source, TorchSource)
            pruned = _as_in_the_papers(run, source, budget, method)
            source.padded_sums |= pruned.padded_sums
        result = run.finish(pruned.model, pruned.history, "pruning")
        before, after = widths(source.module), widths(pruned.model)
        changes = {source.label_of(name): (before[name], after[name]) for name in after}
        return Summary(result, pruned.before, pruned.after, changes, whole)


def _with(given: T, options: dict[str, Any]) -> T:
    """Move the options that are fields of `given` into it."""
    return replace(
        given, **{f.name: options.pop(f.name) for f in fields(given) if f.name in options}
    )


def _stages(source: Source, method: Method) -> list[tuple[str, float]]:
    """Guess each stage's share of the training."""
    if isinstance(source, OnnxSource):
        return [("Cutting", 0.45), ("Training", 0.55)]
    if method.name == "weak-layer":
        return [(STAGES["soft"], 2 / 3), ("Training", 1 / 3)]
    if method.name == "adjust":
        return [*[(STAGES["round"], 0.5 / method.rounds)] * method.rounds, ("Training", 2 / 3)]
    dense = [] if source.original else [(STAGES["dense"], 1.0)]
    refinement = [(STAGES["refinement"], 0.1)] if source.card.recipe.epochs >= LONG_RECOVERY else []
    return [*dense, ("Scoring channels", 0.1), ("Training", 1.0), *refinement]


def _warn_of(left_whole: dict[str, str]) -> None:
    reasons = list(dict.fromkeys(left_whole.values()))
    for reason in reasons[:WARNED]:
        names = [name for name, why in left_whole.items() if why == reason]
        log.warning("Left whole, as %s is not understood: %s.", reason, ", ".join(names))
    if more := sum(why in reasons[WARNED:] for why in left_whole.values()):
        log.warning("%d more layers are left whole; --json lists them all.", more)


def _as_in_the_papers(run: Run, source: TorchSource, budget: Budget, method: Method) -> Pruned:
    model, example = source.module, source.samples(source.fitting_samples)
    stage = source.stage(model, 0, 1, {})
    trainer = Trainer(
        stage.loader, stage.recipe, None, stage.score, run.stages, not source.trained, run.progress
    )
    if method.name == "weak-layer":
        return weak_layer(model, example, budget, trainer, nu=method.nu)
    if method.name == "adjust":
        held_out = list(source.validation.spread(HELD_OUT_IMAGES).in_order(EVALUATION_BATCH))
        rounds, most = method.rounds, method.most_parameters
        return adjust(
            model, example, budget, trainer, held_out, rounds=rounds, most_parameters=most
        )
    if source.original is None:
        log.info("The model does not know these classes yet, so it is trained on them first.")
        trainer.fit(model, "dense")
        run.take_for_original(model)
        trainer = trainer.fine_tuning()
    long = trainer.recipe.epochs >= LONG_RECOVERY
    trainer = replace(trainer, loss=MixupDistillation(model, None, source.labelled, mixing=long))
    pruned = curl(model, source.samples(PROXY_IMAGES), budget, trainer, scoring=method.scoring)
    if long:
        refine(pruned.model, model, source.images, trainer, run.card.batch_size, source.labelled)
    return pruned
