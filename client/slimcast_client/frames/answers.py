"""A model's answer for a frame, in a small form in which two answers can be compared."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from typing import Callable, Optional, Sequence

import numpy as np

from slimcast_client.runtimes.errors import InferenceError
from slimcast_client.runtimes.feeds import conform
from slimcast_client.runtimes.interface import Tensors
from slimcast_client.serving.answers import batch_of, boxes_in, mask_in, top_classes
from slimcast_client.vision.boxes import THRESHOLD, Array, Boxes
from slimcast_client.vision.images import Frame
from slimcast_client.vision.instances import InstanceMask
from slimcast_client.vision.retention import boxes_of, regions_of
from slimcast_codec.packages.description import Description
from slimcast_codec.packages.selftest import summarise

RUNNING_SECONDS = 120  # after which a model is given no more frames
FAINT = 0.05  # boxes are kept down to this score, since rounding can take one past the threshold
RUNNERS_UP = 5  # classes, for the same reason
MASK_STRIDE, SHAPE_SIDE, SUMMARY_LENGTH = 4, 12, 256


@dataclass(frozen=True)
class Answer:
    """A classifier's classes are boxes of the whole frame, and a segmenter's are around regions."""

    boxes: Boxes  # with the faint ones. `extra` has a coarse mask, or the keypoints' places
    shown: Boxes  # those that an application gets
    mask: Optional[Array] = None  # a segmenter's, thinned out
    summaries: Optional[Array] = None  # (outputs, length), for a model of no known task


def answers_of(
    run: Callable[[Tensors], Tensors], described: Description, frames: Sequence[Frame]
) -> list[Optional[Answer]]:
    """Answer for the first frames, as time allows. None stands for an error, or for NaN."""
    deadline = time.monotonic() + RUNNING_SECONDS
    answers: list[Optional[Answer]] = []
    for frame in frames:
        feed = conform(described.inputs, batch_of(described, frame))
        try:
            answers.append(_answer(described, run(feed), frame.size))
        except InferenceError:
            answers.append(None)
        if time.monotonic() > deadline:
            break
    return answers


def _answer(described: Description, outputs: Tensors, size: tuple[int, int]) -> Answer:
    if described.task == "detector":
        boxes, masks = boxes_in(described, outputs, size, FAINT)
        boxes = replace(boxes, extra=_shapes(boxes, masks))
        return Answer(boxes, boxes[boxes.scores > THRESHOLD])
    if described.task == "classifier":
        (scores,) = outputs.values()
        best = top_classes(described, scores[0], RUNNERS_UP)
        boxes = boxes_of([(0, 0, 1, 1, each.probability, each.index) for each in best])
        return Answer(boxes, boxes[:1])
    if described.task == "segmenter":
        regions = regions_of(mask := mask_in(described, outputs, size))
        return Answer(regions, regions, mask[::MASK_STRIDE, ::MASK_STRIDE].copy())
    sketches = described.self_test.sketches
    summaries = np.array([summarise(outputs[s.name], SUMMARY_LENGTH, s.ordered) for s in sketches])
    if not np.isfinite(summaries).all():
        raise InferenceError("The model's outputs contain NaN or infinity.")
    return Answer(boxes_of([]), boxes_of([]), summaries=summaries.reshape(-1, SUMMARY_LENGTH))


def _shapes(boxes: Boxes, masks: Sequence[InstanceMask]) -> Array:
    """Return each box's mask on a small grid, or its keypoints in shares of its longer side."""
    if masks:
        return np.array([_on_grid(each.patch()) for each in masks], np.float32)
    if boxes.keypoints is None or not len(boxes.scores):
        return boxes.extra[:, :0]
    sides = (boxes.corners[:, 2:] - boxes.corners[:, :2]).max(1)
    places = (boxes.keypoints[..., :2] - boxes.corners[:, None, :2]) / sides[:, None, None]
    return np.asarray(places.reshape(len(sides), -1))


def _on_grid(patch: Array) -> Array:
    if not patch.size:
        return np.zeros(SHAPE_SIDE**2)
    centres = (np.arange(SHAPE_SIDE) + 0.5) / SHAPE_SIDE
    return np.asarray(
        patch[np.ix_(*((centres * side).astype(int) for side in patch.shape))].ravel()
    )
