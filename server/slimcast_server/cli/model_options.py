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
        help="Use this only if devices will never see other scenes than those in --data. The "
        "result is fitted to those scenes, and may fail on others.",
    ),
    click.option(
        "--task",
        type=choice(TaskName),
        help="The kind of model. A segmenter needs this option.  [default: recognised from the "
        "outputs]",
    ),
    click.option(
        "--head",
        metavar="NAME|FILE.toml",
        help="The layout of a detector's outputs: a name such as yolov8, yolo-nas or d-fine, or a "
        "file that describes it.  [default: recognised from the outputs]",
    ),
    click.option(
        "--class-names",
        type=PATH,
        help="A file of the classes' names: text with one name on each line, or a JSON list.",
    ),
    click.option(
        "--preprocess",
        "image_preset",
        type=str.lower,
        metavar="PRESET",
        help="How images are resized and normalised, such as imagenet, yolo or yolox. If the "
        "model's metadata does not say and you leave this out, the error lists every preset.",
    ),
    click.option(
        "--image-size",
        type=image_size,
        metavar="HxW",
        help="The input's size, for a model that accepts any size.",
    ),
    click.option(
        "--resize",
        "image_resize",
        type=choice(Resize),
        help="How an image is fitted to the input's size.",
    ),
    click.option(
        "--crop-fraction",
        "image_crop_fraction",
        type=float,
        help="The fraction of the image's side that a centre crop keeps.",
    ),
    click.option(
        "--interpolation",
        "image_interpolation",
        type=choice(Interpolation),
        help="The filter for resizing.",
    ),
    click.option(
        "--pixel-scale",
        "image_scale",
        type=float,
        help="The factor by which pixel values of 0 to 255 are multiplied.",
    ),
    click.option(
        "--mean",
        "image_mean",
        type=numbers,
        metavar="A,B,C",
        help="The mean of each channel, which is subtracted after --pixel-scale.",
    ),
    click.option(
        "--std",
        "image_std",
        type=numbers,
        metavar="A,B,C",
        help="The standard deviation of each channel, by which values are divided after --mean.",
    ),
    click.option(
        "--channels",
        "image_channels",
        type=choice(Channels),
        help="The colour channels that the model expects.",
    ),
    click.option(
        "--layout", "image_layout", type=choice(Layout), help="The order of the input's axes."
    ),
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
