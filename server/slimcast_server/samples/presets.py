"""Settling how images are fed to a model, from presets, options and the model's own shape."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from slimcast_client.vision import SECOND_INPUTS, image_port, second_inputs
from slimcast_codec import limits
from slimcast_codec.packages.description import (
    Channels,
    Interpolation,
    Layout,
    Port,
    Preprocessing,
    Resize,
)
from slimcast_server.errors import OptionError

_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_SIGNED = {"mean": (0.5,), "std": (0.5,)}
_UNSCALED = {"scale": 1.0, "mean": (0.0,), "std": (1.0,)}
_OPENCV = {"interpolation": "opencv"}
# Each preset's users, its side for a model that takes any size, and its fields.
PRESETS: dict[str, tuple[str, int | None, dict[str, Any]]] = {
    "imagenet": (
        "torchvision's and most of timm's classifiers",
        224,
        {"crop_fraction": 0.875, **_IMAGENET},
    ),
    "inception": (
        "Keras's Inception and MobileNet, and timm's ViT",
        None,
        {"crop_fraction": 0.875, **_SIGNED},
    ),
    "caffe": (
        "Keras's ResNet-50 and VGG",
        224,
        {
            "crop_fraction": 0.875,
            "channels": "bgr",
            "scale": 1.0,
            "mean": (103.939, 116.779, 123.68),
        },
    ),
    "yolo-cls": ("Ultralytics' classifiers", 224, {}),
    "yolo": ("YOLOv5 to YOLO26, and YOLO-NAS", 640, {"resize": "letterbox", **_OPENCV}),
    "yolox": ("YOLOX", 640, {"resize": "corner", "channels": "bgr", "scale": 1.0, **_OPENCV}),
    "detr": ("DETR, and torchvision's segmenters", None, {"resize": "stretch", **_IMAGENET}),
    "rt-detr": ("RT-DETR and PP-YOLOE+", 640, {"resize": "stretch", **_OPENCV}),
    "d-fine": ("D-FINE, DEIM and RT-DETRv2", 640, {"resize": "stretch"}),
    "rf-detr": (
        "RF-DETR and the first PP-YOLOE",
        None,
        {"resize": "stretch", **_IMAGENET, **_OPENCV},
    ),
    "deeplab": (
        "TensorFlow's DeepLab, and Hugging Face's ViT",
        None,
        {"resize": "stretch", **_SIGNED},
    ),
    "paddleocr": (
        "PaddleOCR's recogniser and direction classifier",
        None,
        {"resize": "line", "pad": 127.5, "channels": "bgr", **_SIGNED, **_OPENCV},
    ),
    "paddleocr-det": (
        "PaddleOCR's detector",
        None,
        {"resize": "stretch", "channels": "bgr", **_IMAGENET, **_OPENCV},
    ),
    "unit": ("any model of stretched pixels from 0 to 1", None, {"resize": "stretch"}),
    "raw": (
        "any model of stretched pixels from 0 to 255, as Keras's EfficientNet",
        None,
        {"resize": "stretch", "scale": 1.0},
    ),
}
# Outside these, the pixel scale was meant for another mean or deviation: of the range of the scaled
# pixels, the largest mean, and of the normalised pixels, the least and the greatest range.
LARGEST_MEAN, RANGES = 4, (0.1, 300)
FEWEST_LEVELS = 127  # of grey, that an input of integers must keep


@dataclass(frozen=True)
class ImageOptions:
    """A preset and changes to it. What is None comes from the preset or from the model."""

    preset: str | None = None
    size: tuple[int, int] | None = None  # height, width
    resize: Resize | None = None
    crop_fraction: float | None = None
    interpolation: Interpolation | None = None
    scale: float | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    channels: Channels | None = None
    layout: Layout | None = None

    @staticmethod
    def of(given: ImageOptions | str | None) -> ImageOptions:
        """Take options as they are, or a preset's name."""
        return given if isinstance(given, ImageOptions) else ImageOptions(given)


def require_image_port(ports: Sequence[Port]) -> Port:
    if port := image_port(ports):
        return port
    if len(ports) == 1:
        raise OptionError("The model does not take one batch of images; give .npy or .npz samples.")
    raise OptionError(
        f"The model's inputs are {', '.join(port.name for port in ports)}. Beside one batch of "
        f"images, only {', '.join(SECOND_INPUTS)} can be filled in; give .npz samples that hold "
        "every input, with no --preprocess."
    )


def is_stated(options: ImageOptions) -> bool:
    """Say whether the options leave nothing to guess."""
    return bool(options.preset or (options.scale is not None and options.resize))


def settle_preprocessing(
    options: ImageOptions, ports: Sequence[Port], known: Preprocessing | None = None
) -> Preprocessing:
    """Apply the options to their preset or, if they name none, to what is `known` of the model."""
    port = require_image_port(ports)
    shape = port.shape or ()
    changes = {key: value for key, value in vars(options).items() if value is not None}
    start = msgspec.to_builtins(known) if known else {}
    default = (start.get("height"), start.get("width"))
    if preset := changes.pop("preset", None):
        if preset not in PRESETS:
            raise OptionError(f"There is no preset {preset!r}; choose from {', '.join(PRESETS)}.")
        _, side, start = PRESETS[preset]
        default = default if known else (side, side)
    if _holds(port.dtype, 0, 255) and start.get("dtype") != port.dtype:
        start = start | _UNSCALED  # such a model scales its own pixels

    layout = options.layout or ("nhwc" if shape[3] in (1, 3) and shape[1] not in (1, 3) else "nchw")
    depth, *sides = shape[1:] if layout == "nchw" else (shape[3], *shape[1:3])
    height, width = _size(sides, changes.pop("size", None), default)
    channels = options.channels or ("grey" if depth == 1 else start.get("channels", "rgb"))
    if isinstance(depth, int) and depth != (1 if channels == "grey" else 3):
        raise OptionError(f"The model takes {depth} channels, not {channels}; give .npy samples.")
    fields = {**_for_channels(start, channels), **changes, "channels": channels, "layout": layout}
    fields |= {"height": height, "width": width, "dtype": port.dtype}
    how = checked_preprocessing(fields)
    filled = second_inputs(ports, how)
    for other in (each for each in ports if each is not port):
        usual = filled[other.name].shape
        if not other.fits(usual) and not other.fits((port.fixed_batch or 1, *usual[1:])):
            raise OptionError(
                f"Input {other.name!r} has the shape {other.shape}, where {usual} is usual, so it "
                "cannot be filled in; give .npz samples that hold every input."
            )
    return how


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


def checked_preprocessing(fields: dict[str, Any]) -> Preprocessing:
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
    span = 255 * abs(how.scale)
    ranges = [span / abs(std) for std in how.std]
    if (
        max(map(abs, how.mean)) > LARGEST_MEAN * span
        or not RANGES[0] < min(ranges) <= max(ranges) < RANGES[1]
    ):
        raise OptionError(
            f"The mean and the deviation do not suit pixels from 0 to {span:g}; give --mean and "
            "--std in that range, or another --pixel-scale."
        )
    if not 0 < how.crop_fraction <= 1:
        raise OptionError("--crop-fraction must be above 0 and at most 1.")
    if min(how.height, how.width) < 1 or 3 * how.height * how.width > limits.INPUT_VALUES:
        raise OptionError(f"An image has from 1 to {limits.INPUT_VALUES} values; change its size.")
    ends = (np.array([[0], [255]]) * how.scale - how.mean) / how.std
    # Rounding clips, so an end may be up to 1 outside the type's range.
    fits = min(ranges) >= FEWEST_LEVELS and _holds(how.dtype, ends.min() + 1, ends.max() - 1)
    if not how.dtype.startswith("float") and not fits:
        middle = 128 if how.dtype == "int8" else 0
        raise OptionError(
            f"The model takes {how.dtype} pixels, which cannot hold values from {ends.min():g} to "
            f"{ends.max():g}; give --pixel-scale 1 --mean {middle} --std 1."
        )
    return how


def _holds(dtype: str, least: float, most: float) -> bool:
    """Say whether this is a type of integers that reaches so far."""
    return "int" in dtype and np.iinfo(dtype).min <= least and most <= np.iinfo(dtype).max


def unstated_preprocessing(top1: Mapping[str, float] | None = None) -> OptionError:
    """Make the refusal that lists the presets, each with its top-1 if that is known."""
    scores = {name: f", top-1 {value:.0%}" for name, value in (top1 or {}).items()}
    listed = "; ".join(f"{name} ({PRESETS[name][0]}{scores.get(name, '')})" for name in PRESETS)
    return OptionError(
        "The model does not say how images become its input, and a wrong guess would give wrong "
        "answers with no error; give --preprocess, or --pixel-scale and --resize. The presets "
        f"are {listed}."
    )
