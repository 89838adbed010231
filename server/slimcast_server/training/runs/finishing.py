"""The last steps of `train` and `prune`: measure the model, and complete its run folder."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import torch
from msgspec import structs
from torch import Tensor, nn

from slimcast_codec.description import Change
from slimcast_server.errors import TargetError
from slimcast_server.graphs import TrainedGrid, open_session
from slimcast_server.training.bases import Bases, basis_layers, dense_copy
from slimcast_server.training.loop import History, Recipe
from slimcast_server.training.models import (
    INPUT,
    Network,
    export_onnx,
    parameter_count,
    predict,
    shapes,
    top1,
    write_weights,
)
from slimcast_server.training.runs import run_folder
from slimcast_server.training.runs.preparation import EVALUATION_BATCH, Data
from slimcast_server.training.runs.run_folder import Card, Result
from slimcast_server.training.runs.sizing import require_better

# A quarter of `pack`'s own default, which costs a small model more accuracy than its bases do.
MAX_DRIFT = 0.005


def card_for(network: Network, recipe: Recipe, batch_size: int, fingerprint: str) -> Card:
    pruning = None
    if network.widths_before:
        groups = shapes.groups(network.module)
        pruning = shapes.Pruning(network.widths_before, groups, network.padded_sums)
    return Card(
        source=network.source,
        classes=network.classes,
        preprocessing=network.preprocessing,
        bases=_bases(network),
        pruning=pruning,
        recipe=recipe,
        batch_size=batch_size,
        fingerprint=fingerprint,
    )


def _bases(network: Network) -> dict[str, Bases]:
    return {name: layer.choice for name, layer in basis_layers(network.module).items()}


def measure_result(
    model: nn.Module,
    original: nn.Module | None,
    images: Data,
    history: History,
    step: str,
    macs: float | None = None,
) -> Result:
    """`step` names what was done to `original`."""
    batches = images.test.in_order(EVALUATION_BATCH)
    logits, labels = predict(model, batches)
    before = None if original is None else predict(original, batches)[0]
    result = Result(
        parameters=parameter_count(model),
        dense_parameters=parameter_count(dense_copy(model)),
        basis_layers=len(basis_layers(model)),
        epochs=len(history.epochs),
        best_epoch=history.best_epoch,
        test_images=len(labels),
        top1=top1(logits, labels) if images.labelled else None,
        original_top1=top1(before, labels) if images.labelled and before is not None else None,
        agreement=None if before is None else top1(logits, before.argmax(1)),
    )
    if before is None:
        return result
    change = _change(step, logits, before, labels if images.labelled else None)
    return structs.replace(result, change=structs.replace(change, macs=macs))


def packing_cost(original: nn.Module, images: Data, rebuilt: onnx.ModelProto) -> Change:
    session = open_session(rebuilt.SerializeToString())
    batches = images.test.in_order(EVALUATION_BATCH)
    answers = [session.run(None, {INPUT: x.contiguous().numpy()})[0] for x, _ in batches]
    (before, labels), logits = predict(original, batches), torch.tensor(np.concatenate(answers))
    return _change("packing", logits, before, labels if images.labelled else None)


def exported(network: Network, images: Data) -> onnx.ModelProto:
    """Return the ONNX file that the run would write now."""
    with TemporaryDirectory() as folder:
        _export(network, images, path := Path(folder, run_folder.ONNX), network.changes)
        return onnx.load(path)


def _change(step: str, logits: Tensor, before: Tensor, labels: Tensor | None) -> Change:
    figure, truth = ("agreement", before.argmax(1)) if labels is None else ("top-1", labels)
    drop = top1(before, truth) - top1(logits, truth)
    return Change(step=step, figure=figure, drop=100 * drop, samples=len(truth))


def require_within(result: Result, max_drop: float | None, untrained: Change | None = None) -> None:
    """Fail before anything is written. The checkpoints stay, so a second try trains no more.

    With no `max_drop`, the limit is what the same size costs `untrained`.
    """
    if max_drop is None:
        return require_better(result.change, untrained)
    if result.change is None:
        raise TargetError("--max-drop needs a trained model that knows the classes; leave it out.")
    if round(result.change.drop, 6) > max_drop:
        raise TargetError(
            f"The result has {result.change}, which is over --max-drop. Ask for less or train for "
            "longer, in a new folder; or to accept it, repeat the command without --max-drop."
        )


def save_run(
    network: Network,
    images: Data,
    card: Card,
    result: Result,
    folder: Path,
    grids: Sequence[TrainedGrid] = (),
) -> None:
    changes = (*network.changes, *filter(None, [result.change]))
    write_weights(network.module, folder / run_folder.WEIGHTS)
    _export(network, images, folder / run_folder.ONNX, changes, grids)
    card = structs.replace(card, changes=changes, bases=_bases(network))  # rounding drops some
    run_folder.finish_run(card, result, folder)


def _export(
    network: Network,
    images: Data,
    path: Path,
    changes: Sequence[Change],
    grids: Sequence[TrainedGrid] = (),
) -> None:
    export_onnx(
        network.module,
        images.samples,
        path,
        preprocessing=network.preprocessing,
        class_names=network.classes,
        widths_before=network.widths_before,
        max_drift=MAX_DRIFT,
        grids=grids,
        changes=changes,
        task="classifier",
        force=True,
    )
