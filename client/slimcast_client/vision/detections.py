"""What an application gets for each object: its box, and any mask, keypoints or corners."""

from __future__ import annotations

from dataclasses import InitVar, dataclass, fields
from typing import Any, Optional, Sequence, Tuple

from slimcast_client.vision.boxes import Array, Boxes
from slimcast_client.vision.instances import InstanceMask, Pixels

Points = Tuple[Tuple[float, ...], ...]


@dataclass(frozen=True)
class Detection:
    """One object that `detect` found. All coordinates are in the original image's pixels."""

    box: tuple[float, ...]  # x1, y1, x2, y2 in the image's own pixels
    score: float
    index: int
    name: Optional[str]  # None when the package has no class names
    keypoints: Points = ()  # each x and y in those pixels, and any score
    extra: tuple[float, ...] = ()  # other fields as the model gave them, such as mask coefficients
    corners: Points = ()  # a rotated box's four, clockwise, each x and y in those pixels
    # It is no field, so that answers compare, hash and go through `asdict` as plain values.
    instance: InitVar[Optional[InstanceMask]] = None

    def __post_init__(self, instance: Optional[InstanceMask]) -> None:
        object.__setattr__(self, "instance", instance)

    @property
    def mask(self) -> Optional[Pixels]:
        """The object's mask as booleans of (height, width), or None if the model gives no masks.

        Each access makes a new array, since keeping 300 masks of a 4K frame would take 2.5 GB.
        """
        instance = instance_of(self)
        return instance.pixels() if instance else None

    def as_json(self) -> dict[str, Any]:
        """Return what `json.dumps` can write. A mask is in COCO's compressed RLE."""
        plain = {each.name: getattr(self, each.name) for each in fields(self)}
        instance = instance_of(self)
        return {**plain, "mask": instance.rle() if instance else None}


def instance_of(found: Detection) -> Optional[InstanceMask]:
    instance: Optional[InstanceMask] = vars(found)["instance"]
    return instance


def detections(
    boxes: Boxes, names: Sequence[str], masks: Sequence[InstanceMask] = ()
) -> list[Detection]:
    """Turn boxes that are `in_image` into what an application gets."""
    return [
        Detection(
            box=tuple(boxes.corners[row].tolist()),
            score=float(boxes.scores[row]),
            index=index,
            name=names[index] if 0 <= index < len(names) else None,
            keypoints=_points(boxes.keypoints, row),
            extra=tuple(boxes.extra[row].tolist()),
            corners=_points(boxes.quads, row),
            instance=masks[row] if masks else None,
        )
        for row, index in enumerate(boxes.classes.tolist())
    ]


def _points(points: Optional[Array], row: int) -> Points:
    return () if points is None else tuple(map(tuple, points[row].tolist()))
