"""What a package says about its model: enough to feed it, test it and read its answers."""

from __future__ import annotations

from typing import Dict, Literal, Optional, Sequence, Tuple, Union

from msgspec import Struct, field

TaskName = Literal["classifier", "detector", "segmenter", "other"]
HeadName = Literal["yolov8", "yolov5", "yolox", "boxes", "detr"]
MeasureName = Literal["kl", "detection", "segmentation", "relative", "custom"]
Scores = Literal["logits", "probabilities"]
Precision = Literal["fp32", "fp16"]
# ONNX Runtime's CPU provider and TensorRT fuse different graphs.
Int8Form = Literal["cpu", "tensorrt"]
# What a device does on x86 without VNNI, where sums of int8 weights can overflow: nothing, as these
# cannot; have ONNX Runtime make them uint8; have it compute in floats; or refuse the model.
Int8Guard = Literal["none", "unsigned", "unfused", "refuse"]
# "corner" is a letterbox with all its padding on the right and below. "line" is for a line of
# text: it fills the height, and is padded on the right or else squeezed.
Resize = Literal["crop", "stretch", "letterbox", "corner", "line"]
# Pillow's two filters antialias when they shrink an image, and OpenCV's linear one does not.
Interpolation = Literal["bilinear", "bicubic", "opencv"]
Channels = Literal["rgb", "bgr", "grey"]
Layout = Literal["nchw", "nhwc"]

MEASURES: Dict[MeasureName, str] = {
    "kl": "mean KL, nats",
    "detection": "loss in scores and boxes",
    "segmentation": "error in uncertain pixels' logits",
    "relative": "relative error",
    "custom": "your own measure",
}


class Port(Struct, frozen=True):
    """An input or output. A dimension is a size, a name, or None when it is dynamic and unnamed."""

    name: str
    dtype: str  # numpy's name for it, or "other" for a sequence, a map or a type that numpy lacks
    shape: Optional[Tuple[Union[int, str, None], ...]]  # None when even the rank is unknown

    @property
    def fixed_batch(self) -> Optional[int]:
        """The length of the first axis, unless that is dynamic."""
        return self.shape[0] if self.shape and isinstance(self.shape[0], int) else None

    def fits(self, shape: Sequence[int]) -> bool:
        """Say whether a tensor of this shape is one that the port declares."""
        return self.shape is None or (
            len(shape) == len(self.shape)
            and all(a == b for a, b in zip(shape, self.shape) if isinstance(b, int))
        )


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
    interpolation: Interpolation = "bilinear"
    pad: Union[int, float] = 114  # the grey where the image does not reach
    scale: float = 1 / 255
    mean: Tuple[float, ...] = (0.0,)  # one value, or one per channel in the model's order
    std: Tuple[float, ...] = (1.0,)
    channels: Channels = "rgb"
    layout: Layout = "nchw"
    dtype: str = "float32"

    def shape(self, batch: int) -> Tuple[int, ...]:
        depth, sides = 1 if self.channels == "grey" else 3, (self.height, self.width)
        return (batch, depth, *sides) if self.layout == "nchw" else (batch, *sides, depth)

    def __str__(self) -> str:
        fit = {
            "crop": f"centre crop of {self.crop_fraction:g}",
            "stretch": "stretched",
            "letterbox": f"letterboxed in grey {self.pad}",
            "corner": f"padded right and below in grey {self.pad}",
            "line": f"full height, padded on the right in grey {self.pad}",
        }[self.resize]
        mean, std = (",".join(f"{value:g}" for value in each) for each in (self.mean, self.std))
        return (
            f"{self.height}x{self.width} {self.channels} {self.layout}, {fit}, "
            f"{self.interpolation}, pixel scale {self.scale:.4g}, mean {mean}, std {std}"
        )


class Columns(Struct, frozen=True):
    """Part of an output that is a table, with a row for each candidate box."""

    output: str
    width: int  # of the whole table
    start: int
    stop: int
    transposed: bool = False  # this table is stored the other way round from that of the boxes

    @property
    def count(self) -> int:
        return self.stop - self.start


class Head(Struct, frozen=True, kw_only=True):
    """Where a detector's outputs keep their boxes and scores, and how those are encoded."""

    kind: HeadName  # the nearest of the families that every device knows; it decodes nothing
    boxes: Columns
    scores: Columns  # one for each class or, if there are `labels`, one in all
    objectness: Optional[Columns] = None  # multiplies the scores
    labels: Optional[Columns] = None  # each row's class
    first_class: int = 0  # the label that stands for class 0
    extra: Optional[Columns] = None  # such as mask coefficients or keypoints
    keypoint_values: int = 0  # 2 or 3 if the extra columns are keypoints, each beginning x, y
    normalised_keypoints: bool = False  # in shares of the input's sides
    skeleton: Tuple[Tuple[int, int], ...] = ()  # the pairs of keypoints that a drawing joins
    # If the extra columns are mask coefficients: the output whose maps they mix into logits.
    prototypes: Optional[str] = None
    prototype_layout: Layout = "nchw"
    angle: Optional[Columns] = None  # in radians, by which a box is turned from x towards y
    columns_first: bool = False  # the tables are stored transposed
    corners: bool = False  # a box is x1, y1, x2, y2, where otherwise it is a centre and a size
    top_left: bool = False  # a box's size comes after its top left corner, and not its centre
    y_first: bool = False  # a box's numbers go y, x, y, x
    normalised: bool = False  # in shares of the input's sides, where otherwise in its pixels
    strides: Tuple[int, ...] = ()  # if any, centres are offsets from grids and sizes logarithms
    activation: Literal["none", "sigmoid", "softmax"] = "none"  # a softmax ends with "no object"
    overlap: Optional[float] = None  # the IoU above which NMS drops a box; None needs no NMS

    @property
    def parts(self) -> Tuple[Columns, ...]:
        parts = (self.boxes, self.scores, self.objectness, self.labels, self.extra, self.angle)
        return tuple(part for part in parts if part)

    @property
    def box_form(self) -> str:
        if self.corners:
            return "yxyx" if self.y_first else "xyxy"
        return "xywh" if self.top_left else "cxcywh"

    def __str__(self) -> str:
        units = "on grids" if self.strides else "from 0 to 1" if self.normalised else "in pixels"
        words = f"{'rotated' if self.angle else self.box_form} boxes {units}"
        if self.extra and self.keypoint_values:
            words += f" with {self.extra.count // self.keypoint_values} keypoints"
        elif self.extra:
            words += " with masks" if self.prototypes else f" with {self.extra.count} more columns"
        return words + (" before NMS" if self.overlap else "")

    def has_columns_first(self, part: Columns) -> bool:
        """Say whether the part's table is stored as (columns, rows)."""
        return self.columns_first != part.transposed

    @property
    def format_version(self) -> int:
        """The oldest package format whose readers would not misread this by ignoring a field."""
        new = (self.angle, self.normalised_keypoints, self.first_class, self.top_left, self.y_first)
        return 3 if any(new) or any(part.transposed for part in self.parts) else 2


class Maps(Struct, frozen=True):
    """A segmenter's output, which has a map for each class or one of the classes themselves."""

    output: str
    # Logits are a softmax's if there are several maps, and a sigmoid's if there is one.
    values: Literal["logits", "softmax", "sigmoid", "classes"]
    count: int  # of maps
    layout: Layout = "nchw"


class Scenes(Struct, frozen=True, omit_defaults=True):
    """How many scenes the samples showed, and so what a figure from them is worth."""

    count: int
    widened: bool = False  # they were too few, so altered views of them stood in for others
    same: bool = False  # the user said that devices see no others, so none was held out

    def __str__(self) -> str:
        return f"{self.count} scene{'' if self.count == 1 else 's'}"


class Drift(Struct, frozen=True, omit_defaults=True):
    """How far the rebuilt model's outputs are from the original's, on held-out samples."""

    value: float
    measure: MeasureName
    samples: int
    scenes: Optional[Scenes] = None  # None if each sample was a scene of its own

    @property
    def evidence(self) -> str:
        """Say what the value was measured on, in words that follow it."""
        if self.scenes and self.scenes.same:
            return f"on the {self.scenes} that it was packed for, and unknown on any other"
        if self.scenes and self.scenes.widened:
            return f"estimated from altered views of only {self.scenes}; others may drift more"
        return f"on {self.samples} held-out samples"


class Change(Struct, frozen=True, kw_only=True):
    """What `prune` or `train` cost a model, on images that it was not trained on."""

    step: str  # "pruning", "bases" or "training"
    figure: str  # the task's own, such as "top-1", or with no labels the "agreement"
    drop: float  # of that figure, in points
    samples: int
    macs: Optional[float] = None  # the share that is left
    times_faster: Optional[float] = None  # in ONNX Runtime, on the CPU that trained it
    scenes: Optional[Scenes] = None  # as in `Drift`

    def __str__(self) -> str:
        work = f", {self.macs:.0%} of the MACs" if self.macs and self.step == "pruning" else ""
        way = "down" if self.drop >= 0 else "up"
        images = f"{self.samples} images"
        if self.scenes and self.scenes.same:
            images += f" of the {self.scenes} that it was trained on"
        return f"{self.figure} {way} {abs(self.drop):.1f} points on {images}{work}"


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
    precision: Precision = "fp32"  # of whatever is not in integers
    int8: Optional[Int8Form] = None  # if `pack` made it so
    int8_layers: Tuple[str, ...] = ()  # the weights of the layers that compute in integers
    int8_guard: Int8Guard = "unsigned"  # for those layers; packages of version 0.2 do not say
    task: TaskName = "other"
    scores: Optional[Scores] = None  # what a classifier's one output holds
    head: Optional[Head] = None  # a detector's
    maps: Optional[Maps] = None  # a segmenter's
    class_names: Tuple[str, ...] = ()
    preprocessing: Optional[Preprocessing] = None
    shape_ranges: Tuple[ShapeRange, ...] = ()  # empty when packed without samples
    drift: Optional[Drift] = None  # None when the package is lossless
    widths: Dict[str, Tuple[int, int]] = field(default_factory=dict)  # before and after pruning
    kept_classes: Tuple[int, ...] = ()  # if any, the model has been silenced on all others
    changes: Tuple[Change, ...] = ()  # made before it was packed, so not part of the drift

    @property
    def format_version(self) -> int:
        """The oldest package format whose readers understand all of this."""
        how = self.preprocessing
        new = how and (
            how.resize in ("corner", "line")
            or how.interpolation == "opencv"
            or not isinstance(how.pad, int)
        )
        return max(
            3 if how and len(self.inputs) > 1 else 1,
            self.head.format_version if self.head else 1,
            2 if new or self.int8 or self.task == "segmenter" else 1,
        )
