import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from slimcast_client.vision.boxes import Boxes
from slimcast_server.fidelity.figures.average_precision import average_precisions, match
from slimcast_server.fidelity.figures.overlaps import Overlaps
from slimcast_server.samples import TrueBoxes

CLASSES = 4


def image_of(rng):
    """Some true boxes, some of them crowds, and guesses that are near them, double or false."""
    count = rng.integers(0, 7)
    starts = rng.uniform(0, 100, (count + 3, 2))
    corners = np.hstack([starts, starts + rng.uniform(20, 80, (count + 3, 2))])
    classes, rows = rng.integers(0, CLASSES, count + 3), rng.integers(0, count + 3, 12)
    scores, guesses = np.sort(rng.random(12))[::-1], corners[rows] + rng.normal(0, 3, (12, 4))
    truth = TrueBoxes(corners[:count], classes[:count], rng.random(count) < 0.15, [{}] * count)
    return Boxes(guesses, scores, classes[rows], np.empty((12, 0))), truth


def by_pycocotools(images):
    def entries(image, boxes, **columns):
        for row, (x, y, right, bottom) in enumerate(boxes.corners.tolist()):
            box, index = [x, y, right - x, bottom - y], int(boxes.classes[row])
            fields = {name: column[row].item() for name, column in columns.items()}
            yield {"image_id": image, "category_id": index, "bbox": box, "area": 1, **fields}

    true = [e for i, (_, t) in enumerate(images) for e in entries(i, t, iscrowd=t.crowds)]
    found = [e for i, (f, _) in enumerate(images) for e in entries(i, f, score=f.scores)]
    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": index} for index in range(len(images))],
        "categories": [{"id": index} for index in range(CLASSES)],
        "annotations": [{"id": index, **entry} for index, entry in enumerate(true, 1)],
    }
    coco.createIndex()
    evaluation = COCOeval(coco, coco.loadRes(found), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation.eval["precision"][:, :, :, 0, -1].mean((0, 1))


@pytest.mark.parametrize("seed", range(3))
def test_each_classs_ap_is_that_of_pycocotools_also_in_a_resampling(seed):
    rng = np.random.default_rng(seed)
    images = [image_of(rng) for _ in range(30)]
    draws = np.array([np.ones(30), rng.integers(0, 2, 30)], int)
    _, ours = average_precisions([match(*each, Overlaps.of_boxes(*each)) for each in images], draws)
    assert 0.05 < ours.min() < ours.max() < 0.9
    for draw, found in zip(draws, ours, strict=True):
        drawn = [images[index] for index in np.flatnonzero(draw)]
        np.testing.assert_allclose(found, by_pycocotools(drawn), atol=1e-9)
