"""What `train` and `prune` share: their options, and the rows of their result."""

import logging
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from slimcast_client.system import json_option
from slimcast_server.cli.model_options import model_options, pop_image_options
from slimcast_server.cli.progress import progress_bar
from slimcast_server.progress import Progress, silent

if TYPE_CHECKING:
    from slimcast_server.training import Result, Settings


_OPTIONS: list[Callable[[Callable[..., None]], Callable[..., None]]] = [
    click.argument("model"),
    click.option(
        "--data",
        required=True,
        metavar="PATH",
        help="The images to train on: a video, a folder of images and videos, or one of the data "
        "sets cifar10, cifar100 and svhn.",
    ),
    click.option(
        "--labels",
        type=click.Path(exists=True, path_type=Path),
        help="The images' labels, if they are not stored with the images.",
    ),
    click.option(
        "-o",
        "--output",
        required=True,
        metavar="RUN",
        type=click.Path(file_okay=False, path_type=Path),
        help="A new folder for the results, or the folder of an unfinished run to resume.",
    ),
    click.option(
        "--epochs",
        type=click.IntRange(min=0),
        help="The number of passes over the images.  [default: 30, or 10 for a trained model; an "
        "ONNX model goes by --minutes]",
    ),
    click.option(
        "--minutes",
        type=click.FloatRange(min=0, min_open=True),
        help="For an ONNX model: the time limit for the whole run.  [default: 30, unless you give "
        "--epochs]",
    ),
    click.option(
        "--classes",
        metavar="A,B",
        help="For an ONNX model: keep only these classes, given by name or number.",
    ),
    click.option(
        "--max-drop",
        type=click.FloatRange(0, 100),
        metavar="POINTS",
        help="Fail if top-1, mAP or mIoU falls by more than this. Without labels, the limit "
        "applies to the agreement with the original.  [default: a loose limit that catches "
        "only a ruined model]",
    ),
    click.option(
        "--batch-size",
        type=click.IntRange(min=2),
        help="The number of images in a training step.  [default: 128; for an ONNX model, it "
        "depends on the input's size]",
    ),
    click.option(
        "--learning-rate",
        type=click.FloatRange(min=0, min_open=True),
        help="The peak learning rate.  [default: 0.2, or 0.002 for a trained model; for an ONNX "
        "model, it depends on the batch size]",
    ),
    click.option(
        "--weights",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="A .safetensors file to start from.",
    ),
    click.option(
        "--from-scratch",
        is_flag=True,
        help="Start from random weights instead of timm's or torchvision's.",
    ),
    click.option(
        "--new-classes/--no-new-classes",
        default=None,
        help="For a torch model whose classes differ from the labels: learn the labels as new "
        "classes, or keep the model's own.",
    ),
    model_options,
    click.option(
        "--no-flip",
        is_flag=True,
        help="Never mirror an image in training. Use this for text, digits or arrows.",
    ),
    click.option(
        "--mixed-precision/--no-mixed-precision",
        default=True,
        help="Train in 16 bits where the hardware is faster at that.  [default: on]",
    ),
    click.option(
        "--seed",
        type=click.IntRange(0, 2**32 - 1),
        default=0,
        show_default=True,
        help="The random seed.",
    ),
    json_option,
]


def run_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def settings_from(*, no_flip: bool, classes: str | None, **options: Any) -> "Settings":
    from slimcast_server.training import Settings

    images = pop_image_options(options)
    kept = [name.strip() for name in (classes or "").split(",") if name.strip()]
    if classes is not None and not kept:
        raise click.UsageError("--classes names no class.")
    return Settings(preprocess=images, classes=kept, flip=not no_flip, **options)


def speaks_for_all() -> bool:
    """Under torchrun, one process does."""
    return os.environ.get("RANK", "0") == "0"


def run_progress() -> AbstractContextManager[Progress]:
    """Show the progress in the process that speaks, and silence the others' logs."""
    if speaks_for_all():
        return progress_bar()
    logging.getLogger("slimcast_server").setLevel(logging.ERROR)
    return nullcontext(silent)


def accuracy_rows(result: "Result") -> list[tuple[str, str]]:
    shares = {
        "top-1": result.top1,
        "original's top-1": result.original_top1,
        "agreement with the original": result.agreement,
    }
    change = result.change
    faster = change.times_faster if change else None
    shared = ", of scenes that were trained on" if result.same_scenes else ""
    return [
        *(
            [("speed", f"{faster:.2f} times the original's, in ONNX Runtime on this CPU")]
            if faster
            else []
        ),
        ("best epoch", f"{result.best_epoch} of {result.epochs}"),
        *([("scenes", f"{result.scenes:,}")] if result.scenes else []),
        ("test images", f"{result.test_images:,}{shared}"),
        *((name, f"{share:.2%}") for name, share in shares.items() if share is not None),
        *(("cost", str(each)) for each in filter(None, [change, *result.shape_changes])),
    ]
