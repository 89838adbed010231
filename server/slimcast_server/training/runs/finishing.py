"""The last steps of `train` and `prune`: measure the model, and complete its run folder."""

from pathlib import Path

from torch import nn

from slimcast_server.training.bases import basis_layers, dense_copy
from slimcast_server.training.loop import History, Recipe
from slimcast_server.training.models import (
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
        bases={name: layer.choice for name, layer in basis_layers(network.module).items()},
        pruning=pruning,
        recipe=recipe,
        batch_size=batch_size,
        fingerprint=fingerprint,
    )


def measure_result(
    model: nn.Module, original: nn.Module | None, images: Data, history: History
) -> Result:
    batches = images.test.in_order(EVALUATION_BATCH)
    logits, labels = predict(model, batches)
    before = None if original is None else predict(original, batches)[0]
    return Result(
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


def save_run(network: Network, images: Data, card: Card, result: Result, folder: Path) -> None:
    write_weights(network.module, folder / run_folder.WEIGHTS)
    export_onnx(
        network.module,
        images.samples,
        folder / run_folder.ONNX,
        preprocessing=network.preprocessing,
        class_names=network.classes,
        widths_before=network.widths_before,
        max_drift=MAX_DRIFT,
        task="classifier",
        force=True,
    )
    run_folder.finish_run(card, result, folder)
