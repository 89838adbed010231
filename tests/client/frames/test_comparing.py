from types import SimpleNamespace

import numpy as np
import pytest

from slimcast_client.frames.answers import Answer
from slimcast_client.frames.comparing import with_agreement, with_retention
from slimcast_client.usage import FrameCheck
from slimcast_client.vision import Boxes, boxes_of, regions_of
from slimcast_client.vision.images import Frame
from tests.client.frames.spots import frame

CHECK, NONE = FrameCheck(runtime="cuda"), boxes_of([])


def box(score=0.9, left=0, index=0, shape=0.0):
    plain = boxes_of([(left, 0, left + 10, 10, score, index)])
    boxes = Boxes(plain.corners, plain.scores, plain.classes, np.full((1, 4), shape))
    return Answer(boxes, boxes[boxes.scores > 0.25])


def ranked(*pairs):
    boxes = boxes_of([(0, 0, 1, 1, score, index) for index, score in pairs])
    return Answer(boxes, boxes[:1])


def mask(width):
    pixels = np.tile(np.arange(100) < width, (10, 1)).astype(np.int16)
    return Answer(regions_of(pixels), regions_of(pixels), pixels)


def values(scale):
    return Answer(NONE, NONE, summaries=np.full((1, 8), scale))


@pytest.mark.parametrize(
    ("own", "cpu", "verdict"),
    [
        (box(0.24), box(0.26), "passed"),
        (box(0.26), box(0.24), "passed"),
        (box(left=1), box(), "passed"),
        (box(left=3), box(), "strays"),
        (box(0.5), box(), "strays"),
        (box(index=1), box(), "strays"),
        (box(shape=0.5), box(), "strays"),
        (box(), box(0.1), "strays"),
        (box(0.1), box(0.1), "unchecked"),
        (ranked((1, 0.45), (2, 0.44)), ranked((2, 0.45), (1, 0.44)), "passed"),
        (ranked((1, 0.9), (2, 0.1)), ranked((2, 0.9), (1, 0.1)), "strays"),
        (mask(20), mask(21), "passed"),
        (mask(2), mask(5), "strays"),
        (values(1.05), values(1), "passed"),
        (values(2), values(1), "strays"),
    ],
)
def test_what_counts_as_the_cpus_answer(own, cpu, verdict):
    assert with_agreement(CHECK, [own] * 20, [cpu] * 20).verdict == verdict


def test_a_runtime_that_overflows_on_a_few_frames_strays():
    assert with_agreement(CHECK, [box()] * 62 + [None] * 2, [box()] * 64).verdict == "strays"
    assert (
        with_agreement(CHECK, [box()] * 62 + [None] * 2, [box()] * 62 + [None] * 2).agreement == 1
    )


@pytest.mark.parametrize(
    ("task", "before", "after", "scenes", "verdict"),
    [
        ("classifier", ranked((1, 0.9)), ranked((1, 0.6)), 20, "passed"),
        ("classifier", ranked((1, 0.9)), ranked((2, 0.9)), 20, "finds less"),
        ("classifier", ranked((1, 0.9)), ranked((2, 0.9)), 2, "unchecked"),
        ("classifier", ranked((1, 0.2)), ranked((2, 0.9)), 20, "unchecked"),
        ("segmenter", mask(30), mask(40), 20, "passed"),
        ("segmenter", mask(30), mask(0), 20, "finds less"),
    ],
)
def test_classifiers_and_segmenters_are_judged_by_scenes(task, before, after, scenes, verdict):
    described = SimpleNamespace(task=task, class_names=(), kept_classes=())
    frames = [Frame(frame(n % scenes), (0, 1, 2)) for n in range(20)]
    check = with_retention(CHECK, frames, (described, [before] * 20), (described, [after] * 20))
    assert check.verdict == verdict


def test_a_detector_that_fires_everywhere_is_broken():
    described = SimpleNamespace(task="detector", class_names=(), kept_classes=())
    flood = boxes_of([(10 * n, 0, 10 * n + 10, 10, 0.9, 0) for n in range(300)])
    before, after = [box(left=10 * n) for n in range(20)], [Answer(flood, flood)] * 20
    check = with_retention(CHECK, [], (described, before), (described, after))
    assert (check.kept, check.verdict) == (1, "broken")
