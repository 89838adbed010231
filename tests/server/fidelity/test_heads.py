"""Each family's head is known from its values, and gives back the boxes that were put in."""

from dataclasses import astuple

import numpy as np
import pytest

from slimcast_client.vision.candidates import Candidates, grid_cells
from slimcast_server.errors import OptionError
from slimcast_server.fidelity.measures.detection import Reader, detection
from slimcast_server.fidelity.recognising.heads import SeenOutputs, find_head
from slimcast_server.fidelity.tasks.detector import Detector
from slimcast_server.samples import Origin

SIZE, CLASSES = (96, 64), 5
CELLS = grid_cells(SIZE, (8, 16, 32)).astype(float)
ROWS, PLACES, LABELS, SCORES = len(CELLS), [14, 100], [3, 1], [0.9, 0.6]
CORNERS = [[10, 8, 30, 20], [50, 10, 90, 50]]


def scene():
    """Return every row's centre and size, and its scores. Only two rows hold an object."""
    rng = np.random.default_rng(0)
    boxes = np.hstack([(CELLS[:, :2] + 0.5) * CELLS[:, 2:], rng.uniform(4, 20, (ROWS, 2))])
    boxes[PLACES] = [[20, 14, 20, 12], [70, 30, 40, 40]]
    scores = rng.uniform(1e-4, 2e-3, (ROWS, CLASSES))
    scores[PLACES, LABELS] = SCORES
    return boxes, scores


def corners(boxes):
    return np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])


def with_objectness(boxes, scores):
    objectness = np.sqrt(scores.max(1, keepdims=True))
    return np.hstack([boxes, objectness, scores / objectness])


def on_grids(boxes):
    cells, strides = CELLS[:, :2], CELLS[:, 2:]
    return np.hstack([boxes[:, :2] / strides - cells, np.log(boxes[:, 2:] / strides)])


def best(scores):
    return np.stack([scores.max(1), scores.argmax(1)], 1)


def with_no_object(scores):
    return np.log(np.hstack([scores, 1 - scores.sum(1, keepdims=True)])) + 5


HEADS = {
    "yolov8": ("yolov8", lambda b, s: [np.hstack([b, s]).T]),
    "yolov8, transposed": ("yolov8", lambda b, s: [np.hstack([b, s])]),
    "yolov8, in shares": ("yolov8", lambda b, s: [np.hstack([b / (2 * SIZE), s]).T]),
    "yolov5": ("yolov5", lambda b, s: [with_objectness(b, s)]),
    "yolox": ("yolox", lambda b, s: [with_objectness(on_grids(b), s)]),
    "yolox, decoded": ("yolox", lambda b, s: [with_objectness(b, s)]),
    "finished rows": ("boxes", lambda b, s: [np.hstack([corners(b), best(s)])]),
    "yolov7's rows": ("boxes", lambda b, s: [np.c_[np.zeros(ROWS), corners(b), best(s)[:, ::-1]]]),
    "finished, apart": ("boxes", lambda b, s: [corners(b), s.argmax(1), s.max(1)]),
    "detr": ("detr", lambda b, s: [with_no_object(s), b / (2 * SIZE)]),
    "deformable detr": ("detr", lambda b, s: [np.log(s / (1 - s)), b / (2 * SIZE)]),
    "rt-detr": ("detr", lambda b, s: [np.hstack([b / (2 * SIZE), s])]),
}
each_head = pytest.mark.parametrize(("kind", "encode"), HEADS.values(), ids=HEADS)


def outputs_of(encode, boxes, scores):
    return {f"out {i}": np.float32(each[None]) for i, each in enumerate(encode(boxes, scores))}


def head_of(outputs, kind):
    return find_head(SeenOutputs([outputs], SIZE, 1, CLASSES), kind, real=True)


@each_head
@pytest.mark.parametrize("named", [True, False])
def test_the_boxes_come_back(kind, encode, named):
    outputs = outputs_of(encode, *scene())
    found = Candidates(head_of(outputs, kind if named else None), outputs, SIZE).boxes()
    np.testing.assert_allclose(found.corners, CORNERS, atol=1e-3)
    np.testing.assert_allclose(found.scores, SCORES, atol=1e-4)
    assert found.classes.tolist() == LABELS


@pytest.mark.parametrize("name", [name for name, (kind, _) in HEADS.items() if kind != "boxes"])
def test_the_loss_minds_the_boxes_that_score_and_its_weights_agree(name):
    (kind, encode), (boxes, scores) = HEADS[name], scene()
    original = outputs_of(encode, boxes, scores)
    measure = detection(Reader(head_of(original, kind), SIZE, 1), [original])
    found = np.isin(np.arange(ROWS), PLACES)[:, None]
    moved, unseen = (outputs_of(encode, boxes + 2 * rows, scores) for rows in (found, ~found))
    fainter = outputs_of(encode, boxes, scores * np.where(found, 0.97, 1))
    assert measure.errors(original, original) == 0
    assert measure.errors(original, moved) > measure.default_budget
    assert measure.errors(original, unseen) < 63 * measure.errors(original, moved) / 20
    for other in (moved, fainter):
        weights = measure.weights(original)
        foretold = sum((weights[n] * np.square(other[n] - original[n])).sum() for n in weights)
        assert 0.3 < foretold / measure.errors(original, other) < 3


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda b, s: (b, s / 10), "no box in any sample"),
        (lambda b, s: (np.add(b, [500, 500, 0, 0]), s), "outside the image"),
        (lambda b, s: (b, s.clip(0.5)), "nearly everywhere"),
    ],
)
def test_boxes_that_make_no_sense_are_refused_with_the_likely_cause(damage, cause):
    with pytest.raises(OptionError, match=f"{cause}.*--preprocess"):
        head_of(outputs_of(HEADS["yolov8"][1], *damage(*scene())), "yolov8")


def test_a_first_class_is_not_taken_for_objectness():
    boxes, scores = scene()
    scores[:9, 0], scores[0, 1] = 0.9, 0.5
    assert head_of(outputs_of(HEADS["yolov8"][1], boxes, scores), None).kind == "yolov8"


def test_rows_with_no_batch_axis_are_never_taken_for_one_or_shared_out():
    rows = np.float32([[0, 10, 8, 30, 20, 3, 0.9], [1, 50, 10, 90, 50, 1, 0.6]])
    head = find_head(SeenOutputs([{"y": rows[:1]}, {"y": rows}], SIZE, 1), "boxes", real=True)
    assert (head.boxes.start, head.scores.start, head.labels.start) == (1, 6, 5)
    with pytest.raises(OptionError, match="do not show"):
        find_head(SeenOutputs([{"y": rows[:1]}, {"y": rows}], SIZE, 2), "boxes", real=True)


def test_a_crowd_of_one_class_agrees_with_itself():
    starts = np.mgrid[0:96:6, 0:64:6].reshape(2, -1).T
    outputs = {"y": np.float32([np.c_[starts, starts + 4, np.full(176, 0.9), np.zeros(176)]])}
    task = Detector(None, None, None, (), {}, Reader(head_of(outputs, "boxes"), SIZE, 1))
    (compared,) = task.compare(outputs, outputs, [Origin("a")])
    assert astuple(compared.counts) == (176, 0, 0)


def test_outputs_of_no_known_head_are_refused():
    with pytest.raises(OptionError, match=r"\(1, 4, 8, 8\).*--task other"):
        head_of({"y": np.ones((1, 4, 8, 8), np.float32)}, None)


def test_a_narrowed_detector_may_find_objects_of_no_class():
    table = with_objectness(*scene())
    table[PLACES[0], 5:], table[[30, 31]] = 0, table[PLACES[0]] * (np.arange(10) < 5)
    outputs = [{"out": table[None].astype(np.float32)}]
    with pytest.raises(OptionError, match="no class"):
        find_head(SeenOutputs(outputs, SIZE, 1, CLASSES), "yolov5", real=True)
    head = find_head(SeenOutputs(outputs, SIZE, 1, CLASSES, narrowed=True), "yolov5", real=True)
    assert head.kind == "yolov5"
