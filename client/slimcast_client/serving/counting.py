"""What a served model counts of each call."""

from __future__ import annotations

import math
import time
from contextlib import suppress
from typing import Any

import numpy as np

from slimcast_client.runtimes.errors import InferenceError, InputError
from slimcast_client.runtimes.interface import Session, Tensors
from slimcast_client.serving.answers import TASKS, are_kept, top_classes
from slimcast_client.usage.meter import Answers, Meter
from slimcast_client.vision.candidates import Candidates
from slimcast_client.vision.inputs import image_port
from slimcast_client.vision.masks import Mask, masks_of
from slimcast_codec.packages.description import Description

SAMPLING_SHARE = 0.001  # of the model's time, which may go on decoding outputs just to count them
MASK_SIDE = 16  # a mask is read at about this many rows and columns


class Counter:
    """Counts every call. If the application decodes the outputs itself, this decodes a sample."""

    def __init__(self, meter: Meter, described: Description) -> None:
        self.meter, self._described = meter, described
        self._task = described.task
        # The calls until the next sample. Threads may race over it, which only moves a sample.
        self._countdown = 0 if self._task in TASKS else math.inf

    def run(self, session: Session, feed: Tensors, may_sample: bool) -> Tensors:
        began = time.perf_counter()
        try:
            outputs = session.run(feed)
        except InputError:
            raise
        except Exception:
            self.meter.count_error(new_call=True)
            raise
        ended = time.perf_counter()
        self.meter.count_call(began, ended)
        self._countdown -= may_sample
        if self._countdown < 0 and may_sample:
            self._sample(feed, outputs, ended - began)
        return outputs

    def saw(self, seen: Any) -> None:
        """Count what `seen_in` has given."""
        if self._task == "detector":
            answers: Answers = [(each.index, each.score) for each in seen]
        elif self._task == "segmenter":
            answers = _in_mask(seen)
        else:
            answers = ((seen[0].index, seen[0].probability),) if seen else ()
        self.meter.count_answers(answers)

    def saw_no_numbers(self) -> None:
        self.meter.count_error(new_call=False)
        self.meter.count_answers(())

    def _sample(self, feed: Tensors, outputs: Tensors, call_seconds: float) -> None:
        began, self._countdown = time.thread_time(), math.inf
        # An unusual input may give outputs that the description does not fit.
        with suppress(Exception), np.errstate(all="ignore"):
            try:
                answers = _of_first_image(self._described, feed, outputs)
            except InferenceError:  # the scores are not numbers, so nothing is found
                answers = ()
            self.meter.count_answers(answers)
        share = (time.thread_time() - began) / max(call_seconds, 1e-6)
        self._countdown = share / SAMPLING_SHARE


def _of_first_image(described: Description, feed: Tensors, outputs: Tensors) -> Answers:
    if described.maps:
        maps, output = described.maps, outputs[described.maps.output]
        rows = output.ndim - (3 if maps.layout == "nhwc" else 2)
        every = [slice(None)] * rows + [_thinly(side) for side in output.shape[rows : rows + 2]]
        return _in_mask(masks_of(maps, output[tuple(every)])[0])
    if described.head:
        how, port = described.preprocessing, image_port(described.inputs)
        assert how and port
        batch = len(feed[port.name]) if feed[port.name].ndim == 4 else 1
        boxes = Candidates(described.head, outputs, (how.width, how.height), 0, batch).boxes()
        boxes = boxes[are_kept(described, boxes.classes)]
        return list(zip(boxes.classes.tolist(), boxes.scores.tolist()))
    (scores,) = outputs.values()
    return [(best.index, best.probability) for best in top_classes(described, scores[0], 1)]


def _in_mask(mask: Mask) -> Answers:
    """Return each class but the background, with its share of the pixels."""
    pixels = mask[_thinly(mask.shape[0]), _thinly(mask.shape[1])].ravel()
    counts, size = np.bincount(pixels[pixels > 0]).tolist(), pixels.size
    return [(index, count / size) for index, count in enumerate(counts) if count]


def _thinly(side: int) -> slice:
    step = max(side // MASK_SIDE, 1)
    return slice(step // 2, None, step)
