"""The rows of a head that needs no NMS are a set, so their order is no loss."""

import io

import numpy as np
import pytest
from msgspec.structs import replace

from slimcast_codec.packages.description import Columns, Head
from slimcast_server.fidelity import record
from slimcast_server.fidelity.measures.detection import Reader, detection
from slimcast_server.fidelity.measuring import detector_measure
from slimcast_server.graphs import input_ports
from slimcast_server.progress import silent
from slimcast_server.samples.feeds import spool_samples
from slimcast_server.samples.files import Origin, Sample
from tests.support.detectors import detector, with_nms

QUERIES = 12
BOXES = Columns("y", 8, 0, 4)
HEADS = {
    "softmax": Head(kind="detr", boxes=BOXES, scores=Columns("y", 8, 4, 8), activation="softmax"),
    "sigmoid": Head(kind="detr", boxes=BOXES, scores=Columns("y", 8, 4, 8), activation="sigmoid"),
}
FINISHED = Head(
    kind="boxes", boxes=BOXES, scores=Columns("y", 8, 4, 5), labels=Columns("y", 8, 5, 6)
)


def queries(seed=0):
    rng = np.random.default_rng(seed)
    centres, sizes = rng.uniform(20, 300, (QUERIES, 2)), rng.uniform(20, 40, (QUERIES, 2))
    return np.hstack([centres, sizes, rng.normal(0, 2, (QUERIES, 4))]).astype(np.float32)


def loss(head, original, other):
    both = [{"y": each[None]} for each in (original, other)]
    return detection(Reader(head, (320, 320), 1), both[:1]).errors(*both).item()


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("seed", range(5))
def test_queries_that_swap_objects_lose_only_their_noise(name, seed):
    head, original, rng = HEADS[name], queries(seed), np.random.default_rng(seed)
    noisy = original + rng.normal(0, 0.2, original.shape).astype(np.float32)
    swapped, dense = rng.permutation(noisy), replace(head, overlap=0.7)
    assert loss(head, original, swapped) == pytest.approx(loss(head, original, noisy))
    assert 0.8 < loss(head, original, noisy) / loss(dense, original, noisy) <= 1
    assert loss(dense, original, swapped) > 20 * loss(dense, original, noisy) > 0


def test_one_box_cannot_stand_for_two_objects():
    original = queries()
    original[:2, 4:] = 9, -9, -9, -9
    twice = original[[0, 0, *range(2, QUERIES)]]
    assert loss(HEADS["sigmoid"], original, twice) > 0.03


def test_finished_rows_are_matched_within_their_class():
    original = queries()[:3]
    original[:, 4:6] = (0.5, 1), (0.5, 1), (0.5, 2)
    same_class, other_class = original.copy(), original.copy()
    same_class[:, :4], other_class[:, :4] = original[[1, 0, 2], :4], original[[2, 1, 0], :4]
    assert loss(FINISHED, original, same_class) == 0
    assert loss(FINISHED, original, other_class) == pytest.approx(2 / 3)


def test_a_box_that_flies_off_costs_no_more_than_its_score():
    original = queries()[:4]
    original[:, 4:6] = 0.5, 0
    for distance in (1e3, 1e5):
        flown = original.copy()
        flown[0, 0] += distance
        assert loss(FINISHED, original, flown) == pytest.approx(1 / 4)


def test_a_faint_box_counts_little_and_the_weights_say_so():
    original = queries()[:2]
    original[:, 4:6] = (0.975, 0), (0.025, 1)
    moved = original.copy()
    moved[1, 0] += moved[1, 2] / 10
    assert loss(FINISHED, original, moved) == pytest.approx(0.025 / 10 * 0.1, rel=1e-3)
    outputs = {"y": original[None]}
    weights = detection(Reader(FINISHED, (320, 320), 1), [outputs]).weights(outputs)["y"]
    assert (weights * (moved - original) ** 2).sum() == pytest.approx(0.025 / 10 * 0.1, rel=1e-3)


def test_one_unsteady_photo_counts_less_but_two_count_in_full():
    def drift(head, *worst):
        measure = detection(Reader(head, (320, 320), 1), [{"y": queries()[None]}])
        return measure.drift(np.array([*worst, *[0.01] * (20 - len(worst))])[:, None])

    head = HEADS["sigmoid"]
    assert drift(head, 0.04) == pytest.approx(0.01)
    assert drift(head, 0.84) == pytest.approx(0.02)
    assert drift(head, 0.41, 0.41) == pytest.approx(0.05)
    assert drift(replace(head, overlap=0.7), 0.81) == pytest.approx(0.05)
    assert drift(head, np.inf) == np.inf


def test_only_a_set_under_a_softmax_has_the_larger_budget():
    heads = HEADS["softmax"], HEADS["sigmoid"], replace(HEADS["softmax"], overlap=0.7)
    measures = (detection(Reader(h, (320, 320), 1), [{"y": queries()[None]}]) for h in heads)
    assert [each.default_budget for each in measures] == [0.12, 0.032, 0.032]


def test_a_model_with_its_own_nms_has_a_smaller_budget():
    model, file = with_nms(detector()), io.BytesIO()
    images = np.random.default_rng(0).random((4, 1, 3, 64, 64), np.float32)
    samples = (Sample(Origin(str(i)), {"x": x}) for i, x in enumerate(images))
    seen = record(model, spool_samples(samples, input_ports(model), file), file, silent)
    labels, scores, boxes = (Columns("rows", 6, *each) for each in ((0, 1), (1, 2), (2, 6)))
    head = Head(kind="boxes", boxes=boxes, scores=scores, labels=labels, corners=True)
    assert detector_measure(Reader(head, (64, 64), 1), seen).default_budget == 0.02
