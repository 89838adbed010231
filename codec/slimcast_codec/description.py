"""What a package says about its model: enough to feed it, test it and read its answers."""

from __future__ import annotations

from typing import Dict, Literal, Optional, Tuple, Union

from msgspec import Struct, field

TaskName = Literal["classifier", "other"]
Scores = Literal["logits", "probabilities"]
Precision = Literal["fp32", "fp16"]
MeasureName = Literal["kl", "relative", "custom"]
Resize = Literal["crop", "stretch", "letterbox"]
Channels = Literal["rgb", "bgr", "grey"]
Layout = Literal["nchw", "nhwc"]


class Port(Struct, frozen=True):
    """An input or output. A dimension is a size, a name, or None when it is dynamic and unnamed."""

    name: str
    dtype: str  # numpy's name for it, or "other" for a sequence, a map or a type that numpy lacks
    shape: Optional[Tuple[Union[int, str, None], ...]]  # None when even the rank is unknown


class ShapeRange(Struct, frozen=True):
    """The least and greatest size, per axis, that an input had in the samples."""

    name: str
    smallest: Tuple[int, ...]
    largest: Tuple[int, ...]


class Preprocessing(Struct, frozen=True):
    """How an image becomes the model's input: resize, then `(pixel * scale - mean) / std`."""

    height: int
    width: int
    resize: Resize = "crop"
    crop_fraction: float = 1.0  # of the largest centred crop that fits the image
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    pad: int = 114  # the grey around a letterboxed image
    scale: float = 1 / 255
    mean: Tuple[float, ...] = (0.0,)  # one value, or one per channel in the model's order
    std: Tuple[float, ...] = (1.0,)
    channels: Channels = "rgb"
    layout: Layout = "nchw"
    dtype: str = "float32"


class Drift(Struct, frozen=True):
    """How far the rebuilt model's outputs are from the original's, on held-out samples."""

    value: float
    measure: MeasureName
    samples: int


class Probe(Struct, frozen=True):
    """One synthetic input of the self-test, with values from `low` to `high`."""

    name: str
    dtype: str
    shape: Tuple[int, ...]
    low: float
    high: float


class Sketch(Struct, frozen=True):
    """A summary of one output, and the distance from it that a sound runtime stays within."""

    name: str
    ordered: bool  # False after NMS or TopK, where order and length are not steady
    values: Tuple[float, ...]
    tolerance: float


class SelfTest(Struct, frozen=True):
    seed: int
    probes: Tuple[Probe, ...]
    sketches: Tuple[Sketch, ...]


class Description(Struct, frozen=True, kw_only=True):
    inputs: Tuple[Port, ...]
    outputs: Tuple[Port, ...]
    ir_version: int
    opset: int  # of the default domain
    self_test: SelfTest
    original_bytes: int  # the ONNX file that was packed, with its external data
    precision: Precision = "fp32"
    task: TaskName = "other"
    scores: Optional[Scores] = None  # what a classifier's one output holds
    class_names: Tuple[str, ...] = ()
    preprocessing: Optional[Preprocessing] = None
    shape_ranges: Tuple[ShapeRange, ...] = ()  # empty when packed without samples
    drift: Optional[Drift] = None  # None when the package is lossless
    widths: Dict[str, Tuple[int, int]] = field(default_factory=dict)  # before and after pruning
