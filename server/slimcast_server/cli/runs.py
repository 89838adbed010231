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
        help="A video, a folder of images and videos, or cifar10, cifar100 or svhn.",
    ),
    click.option(
        "--labels",
        type=click.Path(exists=True, path_type=Path),
        help="The images' labels, if they are not in a usual place.",
    ),
    click.option(
        "-o",
        "--output",
        required=True,
        metavar="RUN",
        type=click.Path(file_okay=False, path_type=Path),
        help="A new folder, or an unfinished run to resume.",
    ),
    click.option(
        "--epochs",
        type=click.IntRange(min=0),
        help="[default: 30, or 10 if trained; ONNX: see --minutes]",
    ),
    click.option(
        "--minutes",
        type=click.FloatRange(min=0, min_open=True),
        help="ONNX: the time for the whole run.  [default: 30, unless there are --epochs]",
    ),
    click.option(
        "--classes", metavar="A,B", help="ONNX: the only classes to keep, by name or number."
    ),
    click.option(
        "--max-drop",
        type=click.FloatRange(0, 100),
        metavar="POINTS",
        help="Fail if top-1, mAP or mIoU falls by more; with no labels, the agreement.  "
        "[default: a limit that only a ruined model is over]",
    ),
    click.option(
        "--batch-size", type=click.IntRange(min=2), help="[default: 128; ONNX: by its input]"
    ),
    click.option(
        "--learning-rate",
        type=click.FloatRange(min=0, min_open=True),
        help="At its peak.  [default: 0.2 with SGD, 0.002 if trained; ONNX: by the batch]",
    ),
    click.option(
        "--weights",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="A .safetensors file to start from.",
    ),
    click.option("--from-scratch", is_flag=True, help="Skip timm's or torchvision's weights."),
    click.option(
        "--new-classes/--no-new-classes",
        default=None,
        help="torch: learn labels that are not the model's classes, or keep its own classes.",
    ),
    model_options,
    click.option(
        "--no-flip", is_flag=True, help="Never mirror an image: for text, digits or arrows."
    ),
    click.option(
        "--mixed-precision/--no-mixed-precision",
        default=True,
        help="Train in 16 bits where the hardware is faster at that.  [default: on]",
    ),
    click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, show_default=True),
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
        "agreement with it": result.agreement,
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
