"""What `pack` is asked for, and which requests make no sense whatever the model."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, get_args

import onnx

from slimcast_codec.packages.description import Int8Form
from slimcast_codec.packages.package import Package
from slimcast_server.errors import SamplesError, UsageError
from slimcast_server.graphs import computes_in_half, fold, is_quantised
from slimcast_server.packing.splits import MIN_SAMPLES

Int8Choice = Literal[Int8Form, "off"]


@dataclass(frozen=True)
class Goal:
    """With none of these, the measure's default drift is the budget."""

    max_drift: float | None = None
    ratio: float | None = None
    size: int | None = None
    lossless: bool = False
    any_loss: bool = False  # a size is met even if that ruins the model

    @staticmethod
    def of(max_drift: float | None, ratio: float | None, size: int | None, lossless: bool) -> Goal:
        """With a size, an infinite drift lifts the default limit and changes nothing else."""
        if max_drift == math.inf and (ratio or size):
            return Goal(None, ratio, size, lossless, any_loss=True)
        return Goal(max_drift, ratio, size, lossless)

    def __post_init__(self) -> None:
        numbers = {"--max-drift": self.max_drift, "--ratio": self.ratio, "--size": self.size}
        given = {option: value for option, value in numbers.items() if value is not None}
        if given.keys() >= {"--ratio", "--size"} or (given and self.lossless):
            raise UsageError(
                "Give only one of --ratio and --size, and do not combine --lossless with another "
                "goal."
            )
        for option, value in given.items():
            if not 0 < value < math.inf:
                raise UsageError(f"{option} must be a number above zero.")

    @property
    def has_size(self) -> bool:
        return bool(self.ratio or self.size)

    def most_bytes(self, original_bytes: int) -> int | None:
        return self.size if self.ratio is None else max(1, int(original_bytes / self.ratio))


@dataclass(frozen=True)
class Precision:
    fp16: bool = False
    int8: Int8Form | None = None  # with `fp16` for the layers that it leaves
    half_scales: bool = False  # for both: Q and DQ are FP16 too, which TensorRT 8 cannot read

    @staticmethod
    def of(
        fp16: bool | None, int8: Int8Choice | None, model: onnx.ModelProto, base: Package | None
    ) -> Precision:
        """What is None comes from the base, unless the model has a precision of its own."""
        if base and not (computes_in_half(folded := fold(model)) or is_quantised(folded)):
            int8 = int8 or base.description.int8
            if fp16 is None:
                fp16 = base.description.precision == "fp16" and int8 != "cpu"
        if int8 == "cpu" and fp16:
            raise UsageError(
                "INT8 for a CPU, whether from --int8 or from the base, gains nothing from FP16; "
                "leave out --fp16, or give --int8 tensorrt or --int8 off."
            )
        return Precision(bool(fp16), None if int8 == "off" else int8)


FP32 = Precision()


def check_options(
    goal: Goal, data: object, fp16: bool | None, int8: str | None, measure: object
) -> None:
    if int8 not in (None, *get_args(Int8Choice)):
        raise UsageError(f"--int8 is one of {', '.join(get_args(Int8Choice))}.")
    if not goal.lossless and data is None:
        raise SamplesError(
            "Loss cannot be measured without samples; give --data with images, a video, or at "
            f"least {MIN_SAMPLES} of the model's real inputs as tensors, or use --lossless."
        )
    if goal.lossless and fp16:
        raise UsageError("FP16 is lossy; give either --lossless or --fp16.")
    if goal.lossless and int8 not in (None, "off"):
        raise UsageError("INT8 is lossy; give either --lossless or --int8.")
    if measure and goal == Goal():
        raise UsageError("Your own measure has no default budget; give max_drift.")
