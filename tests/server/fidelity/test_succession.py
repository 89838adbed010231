"""Which release may follow the live one."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from slimcast_client.vision import Boxes
from slimcast_server import packing, reporting
from slimcast_server.fidelity import Fidelity, Succession, succession_gate
from slimcast_server.fidelity.figures.fidelity import ClassScore, Score, ShapeFigures
from slimcast_server.fidelity.figures.intervals import Estimate
from slimcast_server.samples import find_samples
from tests.support.graphs import Builder
from tests.support.photos import photo_folder

NAMES = ("person", "car", "dog")


def seen(change=lambda boxes: boxes):
    """Twenty frames of eight objects in a row, the surest first. One of those is a dog."""
    lefts, classes = 20.0 * np.arange(8)[:, None], np.array([0, 0, 1, 0, 0, 1, 0, 0])
    boxes = Boxes(lefts * [1, 0, 1, 0] + [0, 0, 10, 10], np.linspace(0.9, 0.3, 8), classes, lefts)
    with_dog = replace(boxes, classes=np.array([0, 2, *classes[2:]]))
    return {str(frame): change(with_dog if frame < 5 else boxes) for frame in range(20)}


def follows(change, names=NAMES):
    return Succession.of(seen(), seen(change), NAMES, names)


def near(value):
    return Estimate(value, value, value)


@pytest.mark.parametrize(
    "change, fault",
    [
        (lambda b: replace(b, corners=b.corners + 1.5, scores=b.scores / 2), None),
        (lambda b: b[[*range(8)] * 2], None),
        (lambda b: b[:5], None),
        (lambda b: b[:2], "50.0% of the live release's 80 confident answers"),
        (lambda b: b[:0], "0.0%"),
        (lambda b: replace(b, corners=b.corners + 5), "0.0%"),
        (lambda b: b[b.classes != 2], "stopped finding dog"),
        (lambda b: b[[*range(8)] * 4], "640 answers where the live release gives 160"),
    ],
)
def test_with_no_labels_it_must_still_find_what_the_live_one_was_sure_of(change, fault):
    gate = succession_gate(follows(change), None, max_drop=0)
    assert gate.passed == (fault is None) and (fault or "") in str(gate)
    assert succession_gate(follows(change), None, min_kept=0).passed


def test_classes_are_known_by_their_names():
    moved = follows(lambda b: replace(b, classes=b.classes + 1), ("bike", *NAMES))
    assert moved.kept == 1


def test_frames_in_which_neither_finds_anything_prove_nothing():
    empty = seen(lambda b: b[:0])
    assert not succession_gate(Succession.of(empty, empty, (), ()), None).passed
    assert succession_gate(Succession.of(empty, seen(lambda b: b[:1]), (), ()), None).passed


@pytest.mark.parametrize("dog, passed", [(0.0, False), (0.5, True)])
def test_labels_decide_but_a_mean_over_classes_hides_no_lost_one(dog, passed):
    score = Score("mAP50-95", 20, near(0.4), near(0.4), near(0), (ClassScore("dog", 5, 0.4, dog),))
    fidelity = Fidelity("detection", 20, near(1), (), near(0.2), score=score)
    assert succession_gate(follows(lambda b: b[:1]), fidelity, 1).passed == passed


@pytest.mark.parametrize("masks, passed", [(0.05, False), (0.5, True)])
def test_masks_may_move_as_the_boxes_do_and_not_vanish(masks, passed):
    shapes = (ShapeFigures("mask", near(masks), None),)
    fidelity = Fidelity("detection", 20, near(1), (), near(0.6), shapes=shapes)
    assert succession_gate(follows(lambda b: b), fidelity).passed == passed


@pytest.mark.parametrize(
    "error, min_kept, passed", [(0.2, None, True), (0.3, None, False), (2, 0, True)]
)
def test_a_model_of_no_known_task_is_held_to_its_error(error, min_kept, passed):
    assert (
        succession_gate(None, Fidelity("relative", 20, near(error), ()), 1, min_kept).passed
        == passed
    )


@pytest.mark.parametrize("task", ["classifier", "segmenter"])
def test_other_tasks_have_answers_too(task, tmp_path):
    def package(name, silenced):
        b = Builder()
        bias = b.constant([0, 0, -9 * silenced])
        maps = b.Conv("x", b.constant(8 * np.eye(3)[..., None, None]), bias)
        b.Identity(b.Flatten(b.GlobalAveragePool(maps)) if task == "classifier" else maps, out="y")
        onnx.save(b.model({"x": [1, 3, 16, 20]}, {"y": None}), source := tmp_path / "model.onnx")
        options = {"lossless": True, "task": task, "class_names": NAMES, "preprocess": "unit"}
        return packing.pack(source, tmp_path / name, data=files, **options).path

    files = find_samples(photo_folder(tmp_path / "photos", 48))
    live, new = package("live.slim", False), package("new.slim", True)
    assert succession_gate(reporting.succession(live, live, files), None).passed
    assert reporting.succession(live, new, files).lost_classes == ("dog",)
