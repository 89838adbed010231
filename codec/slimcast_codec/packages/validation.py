"""The rules of a package's description, which a device allocates and indexes by."""

from __future__ import annotations

import math
import re
from typing import Sequence

from slimcast_codec import limits
from slimcast_codec.errors import LimitError, MalformedError
from slimcast_codec.packages.description import Description, Head, Preprocessing

_NUMERIC = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)")


def validate_description(described: Description) -> None:
    """Raise a `PackageError` unless every size is within the limits and fits the model's ports."""
    for port in (*described.inputs, *described.outputs):
        if port.dtype != "other" and not _NUMERIC.fullmatch(port.dtype):
            raise MalformedError(f"port {port.name!r} has no valid type")
    inputs = {port.name: port for port in described.inputs}
    shapes = [(probe.name, probe.shape) for probe in described.self_test.probes]
    for probe in described.self_test.probes:
        if not _NUMERIC.fullmatch(probe.dtype):
            raise MalformedError(f"self-test input {probe.name!r} has no valid type")
        _validate_size(probe.name, probe.shape)
    for port in described.inputs:
        _validate_size(port.name, [side for side in port.shape or () if isinstance(side, int)])
    shapes += [(r.name, s) for r in described.shape_ranges for s in (r.smallest, r.largest)]
    if any(name not in inputs or not inputs[name].fits(shape) for name, shape in shapes):
        raise MalformedError("its self-test or its samples' shapes do not fit its inputs")
    if described.preprocessing:
        _validate_preprocessing(described.preprocessing, described)
    outputs = {port.name for port in described.outputs}
    head, maps = described.head, described.maps
    if (described.task == "detector") != bool(head and _is_sound(head, outputs)):
        raise MalformedError("its detector's head is invalid")
    if (described.task == "segmenter") != bool(maps and maps.output in outputs and maps.count > 0):
        raise MalformedError("its segmenter's maps are invalid")


def _validate_size(name: str, shape: Sequence[int]) -> None:
    if len(shape) > limits.RANK or min(shape, default=0) < 0:
        raise MalformedError(f"input {name!r} has no valid shape")
    if math.prod(max(side, 1) for side in shape) > limits.INPUT_VALUES:
        raise LimitError(f"input {name!r} has over {limits.INPUT_VALUES} values")


def _validate_preprocessing(how: Preprocessing, described: Description) -> None:
    batch = next((port.fixed_batch for port in described.inputs if port.shape), None)
    if (batch or 1) * how.height * how.width > limits.INPUT_VALUES:
        raise LimitError(f"a batch of its images has over {limits.INPUT_VALUES} pixels")
    counts = {1, 1 if how.channels == "grey" else 3}
    if not (
        min(how.height, how.width) > 0
        and 0 < how.crop_fraction <= 1
        and {len(how.mean), len(how.std)} <= counts
        and all(how.std)
        and _NUMERIC.fullmatch(how.dtype)
    ):
        raise MalformedError("its image preprocessing is invalid")


def _is_sound(head: Head, outputs: set[str]) -> bool:
    points, values = head.extra.count if head.extra else 0, head.keypoint_values or 1
    return (
        all(p.output in outputs and 0 <= p.start < p.stop <= p.width for p in head.parts)
        and head.boxes.count == 4
        and head.keypoint_values in (0, 2, 3)
        and (not head.keypoint_values or (points > 0 and points % values == 0))
        and all(0 <= end < points // values for pair in head.skeleton for end in pair)
        and head.first_class in (0, 1)
        and (head.angle is None or head.angle.count == 1)
        and (head.prototypes is None or bool(head.extra and head.prototypes in outputs))
        and len(set(head.strides)) == len(head.strides)
        and all(stride in (4, 8, 16, 32, 64, 128) for stride in head.strides)
    )
