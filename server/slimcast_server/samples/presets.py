"""Settling how images are fed to a model, from presets, options and the model's own shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from slimcast_codec import limits
from slimcast_codec.description import Channels, Layout, Port, Preprocessing, Resize
from slimcast_server.errors import OptionError

PRESETS: dict[str, dict[str, Any]] = {
    "imagenet": {
        "crop_fraction": 0.875,
        "mean": (0.485, 0.456, 0.406),
        "std": (0.229, 0.224, 0.225),
    },
    "inception": {"crop_fraction": 0.875, "mean": (0.5,), "std": (0.5,)},
    "yolo": {"resize": "letterbox"},
    "paddleocr": {"resize": "stretch", "channels": "bgr", "mean": (0.5,), "std": (0.5,)},
    "unit": {"resize": "stretch"},
    "raw": {"resize": "stretch", "scale": 1.0},
}
PRESET_SIDES = {"imagenet": 224, "yolo": 640}  # for a model that takes any size


@dataclass(frozen=True)
class ImageOptions:
    """A preset and changes to it. What is None comes from the preset or from the model."""

    preset: str | None = None
    size: tuple[int, int] | None = None  # height, width
    resize: Resize | None = None
    crop_fraction: float | None = None
    interpolation: Literal["bilinear", "bicubic"] | None = None
    scale: float | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    channels: Channels | None = None
    layout: Layout | None = None


def takes_images(ports: Sequence[Port]) -> bool:
    """As floats. Integer pixels suit no default."""
    shape = ports[0].shape if len(ports) == 1 and ports[0].dtype.startswith("float") else None
    return shape is not None and len(shape) == 4 and (shape[1] in (1, 3) or shape[3] in (1, 3))


def settle_preprocessing(
    options: ImageOptions, ports: Sequence[Port], known: Preprocessing | None, classifier: bool
) -> Preprocessing:
    """`known` came with the model or its previous release, and stands in for a preset."""
    shape = ports[0].shape if len(ports) == 1 else None
    if shape is None or len(shape) != 4 or ports[0].dtype == "other":
        raise OptionError("The model does not take one batch of images; give .npy or .npz samples.")
    changes = {key: value for key, value in vars(options).items() if value is not None}
    preset = changes.pop("preset", None)
    if preset is None and known is None:
        preset = _default_preset(changes, classifier)
    if preset is not None and preset not in PRESETS:
        raise OptionError(f"There is no preset {preset!r}; choose from {', '.join(PRESETS)}.")
    start = PRESETS[preset] if preset else msgspec.to_builtins(known)

    layout = options.layout or ("nhwc" if shape[3] in (1, 3) and shape[1] not in (1, 3) else "nchw")
    depth, *sides = shape[1:] if layout == "nchw" else (shape[3], *shape[1:3])
    default = (start.get("height"), start.get("width"))
    if preset in PRESET_SIDES:
        default = (PRESET_SIDES[preset],) * 2
    height, width = _size(sides, changes.pop("size", None), default)
    channels = options.channels or ("grey" if depth == 1 else start.get("channels", "rgb"))
    if isinstance(depth, int) and depth != (1 if channels == "grey" else 3):
        raise OptionError(f"The model takes {depth} channels, not {channels}; give .npy samples.")
    fields = {**_for_channels(start, channels), **changes, "channels": channels, "layout": layout}
    fields |= {"height": height, "width": width, "dtype": ports[0].dtype}
    return _checked(fields)


def explain(how: Preprocessing) -> str:
    fit = {
        "crop": f"centre crop of {how.crop_fraction:g}",
        "stretch": "stretched",
        "letterbox": f"letterboxed in grey {how.pad}",
    }[how.resize]
    mean, std = (",".join(f"{value:g}" for value in values) for values in (how.mean, how.std))
    return (
        f"{how.height}x{how.width} {how.channels} {how.layout}, {fit}, {how.interpolation}, "
        f"pixel scale {how.scale:.4g}, mean {mean}, std {std}"
    )


def _default_preset(changes: dict[str, Any], classifier: bool) -> str:
    if classifier:
        return "imagenet"
    if changes.keys() & {"scale", "mean", "std"}:
        return "unit"
    raise OptionError(
        "Only a classifier has a default preprocessing, since wrong inputs would pass unseen; "
        f"give --preprocess {'|'.join(PRESETS)}, or --task classifier if it is one."
    )


def _size(
    sides: Sequence[int | str | None], asked: Sequence[int] | None, default: Sequence[int | None]
) -> list[int]:
    size = []
    for side, wanted in zip(sides, asked or default, strict=True):
        if isinstance(side, int) and asked and side != wanted:
            raise OptionError(f"The model takes images of {tuple(sides)}; leave out --image-size.")
        if not isinstance(chosen := side if isinstance(side, int) else wanted, int):
            raise OptionError("The model takes images of any size; give --image-size HxW.")
        size.append(chosen)
    return size


def _for_channels(start: dict[str, Any], channels: str) -> dict[str, Any]:
    """Keep each colour's mean and deviation with that colour."""
    fields = dict(start)
    for key in {"mean", "std"} & start.keys():
        if channels == "grey":
            fields[key] = (sum(start[key]) / len(start[key]),)
        elif channels != start.get("channels", "rgb"):
            fields[key] = start[key][::-1]
    return fields


def _checked(fields: dict[str, Any]) -> Preprocessing:
    try:
        how = msgspec.convert(fields, Preprocessing)
    except msgspec.ValidationError as error:
        raise OptionError(f"The preprocessing is invalid ({error}); correct it.") from error
    if not {len(how.mean), len(how.std)} <= {1, 1 if how.channels == "grey" else 3}:
        raise OptionError("--mean and --std each take one value, or one for each channel.")
    if not all(map(math.isfinite, (how.scale, *how.mean, *how.std))) or 0 in (how.scale, *how.std):
        raise OptionError(
            "--pixel-scale, --mean and --std must be finite, and only a mean can be 0."
        )
    if not 0 < how.crop_fraction <= 1:
        raise OptionError("--crop-fraction must be above 0 and at most 1.")
    if min(how.height, how.width) < 1 or 3 * how.height * how.width > limits.INPUT_VALUES:
        raise OptionError(f"An image has from 1 to {limits.INPUT_VALUES} values; change its size.")
    if not how.dtype.startswith("float") and how.scale / min(map(abs, how.std)) < 0.5:
        raise OptionError(f"The model takes {how.dtype} pixels; give --preprocess raw.")
    return how
