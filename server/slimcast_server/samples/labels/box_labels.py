"""Finding the samples' boxes, in whichever format they are kept."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from slimcast_server.errors import SamplesError
from slimcast_server.samples.files import Origin, SampleFiles
from slimcast_server.samples.label_places import label_files
from slimcast_server.samples.labels.coco_boxes import coco_boxes, coco_files
from slimcast_server.samples.labels.true_boxes import TrueBoxes
from slimcast_server.samples.labels.unused_labels import warn_of_unused
from slimcast_server.samples.labels.yolo_boxes import yolo_boxes

log = logging.getLogger(__name__)


def read_boxes(
    files: SampleFiles, origins: Sequence[Origin], names: Sequence[str], classes: int, extra: int
) -> dict[str, TrueBoxes]:
    """Return the boxes of each image that has labels. `extra` counts a pose's further columns."""
    sizes = {origin.name: origin.size for origin in origins if origin.size}
    texts = label_files(files.root, files.names, files.labels, ".txt") if sizes else {}
    jsons = coco_files(files) if sizes else []
    if texts and jsons:
        log.warning("Using YOLO's text files. To use %s instead, give it as --labels.", jsons[0])
    if texts:
        return yolo_boxes(files, texts, sizes, names, classes, extra)
    if found := coco_boxes(files, jsons, sizes, names, classes):
        return found
    if files.labels:
        raise SamplesError(f"{files.labels} has boxes for none of the images; check --labels.")
    if jsons:
        log.warning("%s is not used: it names none of the images.", jsons[0])
    else:
        warn_of_unused(files, "COCO's JSON, or YOLO's text files that are named as the images are")
    return {}
