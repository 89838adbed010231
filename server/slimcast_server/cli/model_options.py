"""The options of `pack`, `prune` and `train` that say what a model is, and how it is fed."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from slimcast_codec.packages.description import (
    Channels,
    Interpolation,
    Layout,
    Resize,
    TaskName,
)

if TYPE_CHECKING:
    from slimcast_server.samples import ImageOptions

PATH = click.Path(path_type=Path)


def image_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)(?:[x,](\d+))?", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 224 or 48x320.")
    return int(match[1]), int(match[2] or match[1])


def numbers(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.replace(",", " ").split()))
    except ValueError:
        raise ValueError("give one number, or three joined by commas.") from None


def choice(literal: Any) -> click.Choice[str]:
    return click.Choice(get_args(literal), case_sensitive=False)


_OPTIONS = [
    click.option(
        "--same-scenes",
        is_flag=True,
        help="Devices see only the scenes in --data, so the result may fail on others.",
    ),
    click.option("--task", type=choice(TaskName), help="What the model is, if it does not show."),
    click.option(
        "--head",
        metavar="NAME|FILE.toml",
        help="How a detector's outputs hold its boxes: yolov8, yolo-nas, d-fine, ... or a file.",
    ),
    click.option(
        "--class-names", type=PATH, help="A text file of one name a line, or a JSON list."
    ),
    click.option(
        "--preprocess",
        "image_preset",
        type=str.lower,
        metavar="PRESET",
        help="How images become inputs: imagenet, yolo, yolox, ... Leave it out to see them all.",
    ),
    click.option(
        "--image-size", type=image_size, metavar="HxW", help="If the model takes any size."
    ),
    click.option(
        "--resize", "image_resize", type=choice(Resize), help="How an image is made to fit."
    ),
    click.option(
        "--crop-fraction", "image_crop_fraction", type=float, help="How much a crop keeps."
    ),
    click.option("--interpolation", "image_interpolation", type=choice(Interpolation)),
    click.option("--pixel-scale", "image_scale", type=float, help="Multiplies pixels of 0 to 255."),
    click.option("--mean", "image_mean", type=numbers, metavar="A,B,C", help="Subtracted next."),
    click.option("--std", "image_std", type=numbers, metavar="A,B,C", help="Divides last."),
    click.option("--channels", "image_channels", type=choice(Channels)),
    click.option("--layout", "image_layout", type=choice(Layout)),
]


def model_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def pop_image_options(options: dict[str, Any]) -> ImageOptions:
    from slimcast_server.samples import ImageOptions

    return ImageOptions(
        **{f.name: options.pop(f"image_{f.name}", None) for f in fields(ImageOptions)}
    )
