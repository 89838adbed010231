"""What a user is shown for each sample, as boxes, so that any two models of a task compare."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx

from slimcast_client.vision import Boxes, Placement, boxes_of, mask_in_image, masks_of, regions_of
from slimcast_codec.packages.description import Description
from slimcast_server.fidelity.measures.detection import Reader
from slimcast_server.fidelity.recording import floored, require_finite
from slimcast_server.fidelity.tasks.classifier import log_probabilities
from slimcast_server.graphs import Runner, Tensors, emulate_half
from slimcast_server.progress import Progress
from slimcast_server.samples import Feeds, Origin


def answers_of(
    model: onnx.ModelProto, described: Description, feeds: Feeds, progress: Progress, stage: str
) -> dict[str, Boxes]:
    """Run a classifier, a detector or a segmenter, and return its answers by the samples' names."""
    read = {"classifier": _classes, "detector": _objects, "segmenter": _regions}[described.task]
    run, answers = Runner(emulate_half(model), [port.name for port in described.outputs]), {}
    for batch, feed in enumerate(progress(feeds, stage)):
        require_finite(outputs := floored(run(feed)))
        origins = feeds.origins_of(batch)
        for origin, boxes in zip(origins, read(described, feed, outputs, origins), strict=False):
            kept = np.isin(boxes.classes, described.kept_classes or boxes.classes)
            answers[origin.name] = boxes[kept]
    return answers


def _classes(
    described: Description, feed: Tensors, outputs: Tensors, origins: list[Origin]
) -> Iterator[Boxes]:
    """The best class is one box, of the whole sample."""
    for row in log_probabilities(outputs[described.outputs[0].name], described.scores or "logits"):
        yield boxes_of([(0, 0, 1, 1, np.exp(row.max()), row.argmax())])


def _objects(
    described: Description, feed: Tensors, outputs: Tensors, origins: list[Origin]
) -> Iterator[Boxes]:
    assert described.head
    how = described.preprocessing
    batch, first, second, third = next(each.shape for each in feed.values() if each.ndim == 4)
    size = (second, first) if third <= 4 < first else (third, second)
    images = Reader(described.head, (how.width, how.height) if how else size, batch)(outputs)
    for origin, candidates in zip(origins, images, strict=False):
        boxes = replace(found := candidates.boxes(), extra=found.extra[:, :0], keypoints=None)
        yield boxes.in_image(Placement.of(origin.size, how)) if how and origin.size else boxes


def _regions(
    described: Description, feed: Tensors, outputs: Tensors, origins: list[Origin]
) -> Iterator[Boxes]:
    how, maps = described.preprocessing, described.maps
    assert maps
    for origin, mask in zip(origins, masks_of(maps, outputs[maps.output]), strict=False):
        if how and origin.size:
            mask = mask_in_image(mask, Placement.of(origin.size, how), how)
        yield regions_of(mask)
