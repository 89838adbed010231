"""Finding the samples' boxes, in whichever format they are kept."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace

from slimcast_codec.packages.description import Head
from slimcast_server.errors import SamplesError
from slimcast_server.samples.files import Origin, SampleFiles
from slimcast_server.samples.label_places import label_files
from slimcast_server.samples.labels.coco_boxes import coco_boxes, coco_files
from slimcast_server.samples.labels.true_boxes import (
    Pose,
    ShapeKind,
    TrueBoxes,
    keypoint_count,
    shape_kinds,
)
from slimcast_server.samples.labels.unused_labels import warn_of_unused
from slimcast_server.samples.labels.yolo_boxes import yolo_boxes

log = logging.getLogger(__name__)

WANTED = {"mask": "outline or mask", "keypoint": "keypoints", "rotated": "outline of four corners"}


def read_boxes(
    files: SampleFiles, origins: Sequence[Origin], names: Sequence[str], classes: int, head: Head
) -> dict[str, TrueBoxes]:
    """Return the objects of each image that has labels, with the shapes that `head` gives too."""
    found = _read(files, origins, names, classes, head)
    kinds = [kind for kind in shape_kinds(head) if _are_labelled(kind, found, head)]
    return {name: replace(boxes, kinds=kinds) for name, boxes in found.items()}


def _are_labelled(kind: ShapeKind, found: dict[str, TrueBoxes], head: Head) -> bool:
    """Say whether at least half of the objects have a shape that the model's can be held to."""
    objects = [(name, shapes) for name, boxes in found.items() for shapes in boxes.shapes]
    for name, shapes in objects:
        pose = shapes.get(kind)
        if isinstance(pose, Pose) and len(pose.points) != keypoint_count(head):
            log.warning(
                "The labels of %s have %d keypoints and the model has %d, so its keypoints are "
                "judged by agreement.",
                *(name, len(pose.points), keypoint_count(head)),
            )
            return False
    lacking = [name for name, shapes in objects if kind not in shapes]
    enough = bool(objects) and 2 * len(lacking) <= len(objects)
    if any(shapes for _, shapes in objects) and lacking:
        outcome = "they are left out of the %s mAP" if enough else "there is no %s mAP"
        log.warning(
            f"%d of the %d labelled objects, such as one in %s, have no %s, so {outcome}.",
            *(len(lacking), len(objects), lacking[0], WANTED[kind], kind),
        )
    return enough


def _read(
    files: SampleFiles, origins: Sequence[Origin], names: Sequence[str], classes: int, head: Head
) -> dict[str, TrueBoxes]:
    sizes = {origin.name: origin.size for origin in origins if origin.size}
    texts = label_files(files.root, files.names, files.labels, ".txt") if sizes else {}
    jsons = coco_files(files) if sizes else []
    if texts and jsons:
        log.warning("Using YOLO's text files. To use %s instead, give it as --labels.", jsons[0])
    if texts:
        return yolo_boxes(files, texts, sizes, names, classes, head)
    if found := coco_boxes(files, jsons, sizes, names, classes, head):
        return found
    if files.labels:
        raise SamplesError(f"{files.labels} has boxes for none of the images; check --labels.")
    if jsons:
        log.warning("%s is not used: it names none of the images.", jsons[0])
    else:
        warn_of_unused(files, "COCO's JSON, or YOLO's text files that are named as the images are")
    return {}
