"""Mask, keypoint and rotated mAP, from a detector's outputs and a file of labels."""

import json

import numpy as np
import pytest
from msgspec import structs
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from slimcast_client.vision import instance_masks, quads_of
from slimcast_codec.packages.description import Preprocessing
from slimcast_server.fidelity import Detector, Fidelity, Gate
from slimcast_server.fidelity.figures.intervals import Estimate
from slimcast_server.fidelity.measures.detection import Reader, detection
from slimcast_server.samples import Origin, find_samples, read_boxes
from tests.server.fidelity.shapes import CLASSES, INPUT, KINDS, OBJECTS, head_of, outputs_of

HOW, SIZE = Preprocessing(*INPUT[::-1], "letterbox"), (192, 96)
ZOOM, TOP = 1.5, 16  # an image's pixels in one of the input's, and the padding above it
ORIGINS = [Origin(f"{number}.jpg", SIZE) for number in range(12)]
NAMES = ("cat", "dog")


def detector(kind, outputs, folder=None, head=None):
    read, truth = Reader(head or head_of(kind), INPUT, 1), {}
    if folder:
        for origin in ORIGINS:
            (folder / origin.name).touch()
        truth = read_boxes(find_samples(folder, None), ORIGINS, NAMES, CLASSES, read.head)
    return Detector(measure := detection(read, outputs), measure, HOW, NAMES, truth, read)


def judged(task, before, after, origins=ORIGINS):
    compared = [task.compare(b, a, [o])[0] for b, a, o in zip(before, after, origins, strict=True)]
    return task.summarise(Fidelity("detection", len(origins), Estimate(0, 0, 0), ()), compared)


def answers(task, outputs):
    pairs = zip(outputs, ORIGINS, strict=True)
    return [task.found(next(task.read(each)), origin) for each, origin in pairs]


def masks_of(found):
    masks = instance_masks(found.boxes, found.candidates.prototypes(), INPUT, found.place)
    return [each.pixels() for each in masks]


def compressed(mask):
    runs = coco_masks.encode(np.asfortranarray(mask, np.uint8))
    return {**runs, "counts": runs["counts"].decode()}


def uncompressed(mask):
    edges = np.flatnonzero(np.diff(mask.T.ravel(), prepend=False))
    return {"size": mask.shape, "counts": np.diff(edges, prepend=0, append=mask.size).tolist()}


def entries(found, shapes):
    """List every image's objects as COCO does. `shapes` gives each object's further fields."""
    for image, each in enumerate(found):
        columns = each.boxes.corners.tolist(), each.boxes.classes.tolist(), each.boxes.scores
        for (x, y, right, bottom), index, score, more in zip(*columns, shapes(each), strict=True):
            box = {"bbox": [x, y, right - x, bottom - y], "score": float(score)}
            yield {"image_id": image, "category_id": index, **box, **more}


def write_coco(folder, annotations):
    sides = {"width": SIZE[0], "height": SIZE[1]}
    document = {
        "info": {},
        "images": [{"id": i, "file_name": o.name, **sides} for i, o in enumerate(ORIGINS)],
        "categories": [{"id": index, "name": name} for index, name in enumerate(NAMES)],
        "annotations": [{"id": index, **each} for index, each in enumerate(annotations, 1)],
    }
    (path := folder / "labels.json").write_text(json.dumps(document))
    return path


def by_pycocotools(path, results, kind):
    coco = COCO(path)
    results = [{key: value for key, value in each.items() if key != "bbox"} for each in results]
    evaluation = COCOeval(coco, coco.loadRes(results), kind)
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation.eval["precision"][:, :, :, 0, -1].mean((0, 1))


def polygons(rng, found):
    """Draw a rough ellipse in each box, now and then with an island beside it."""
    for x, y, right, bottom in found.boxes.corners:
        turns, radii = (
            np.linspace(0, 2 * np.pi, 12, endpoint=False),
            rng.uniform(0.38, 0.5, (12, 1)),
        )
        ring = (0.5 + radii * np.c_[np.cos(turns), np.sin(turns)]) * (right - x, bottom - y) + (
            x,
            y,
        )
        island = [[x, y, x + 6, y, x, y + 6]] if rng.random() < 0.3 else []
        yield [ring.ravel().tolist(), *np.array(island, float).tolist()]


# COCO fills a polygon on a grid of fifths of a pixel, so a few pixels at its edge may differ.
@pytest.mark.parametrize(
    ("form", "within"), [(compressed, 1e-9), (uncompressed, 1e-9), (None, 0.01)]
)
def test_mask_map_is_that_of_pycocotools(tmp_path, form, within):
    rng = np.random.default_rng(0)
    true, guessed = (outputs_of("mask", len(ORIGINS), noise) for noise in (0, 0.3))

    def labelled(found):
        for shape in map(form, masks_of(found)) if form else polygons(rng, found):
            yield {"segmentation": shape, "area": 1, "iscrowd": int(rng.random() < 0.15)}

    task = detector("mask", true)
    path = write_coco(tmp_path, [*entries(answers(task, true), labelled)][::2])
    results = entries(
        answers(task, guessed), lambda f: ({"segmentation": compressed(m)} for m in masks_of(f))
    )
    (masks,) = judged(detector("mask", true, tmp_path), true, guessed).shapes
    ours = [each.rebuilt for each in masks.score.by_class]
    assert masks.score.name == "mask mAP50-95" and 0.05 < min(ours) < max(ours) < 0.9
    np.testing.assert_allclose(ours, by_pycocotools(path, [*results], "segm"), atol=within)


@pytest.mark.parametrize("seed", range(2))
def test_keypoint_map_is_that_of_pycocotools(tmp_path, seed):
    rng = np.random.default_rng(seed)
    true, guessed = (outputs_of("keypoint", len(ORIGINS), noise, seed) for noise in (0, 0.3))

    def labelled(found):
        for points in found.boxes.keypoints:
            seen = rng.integers(0, 3, (17, 1)) * (rng.random() < 0.8)
            values = (np.hstack([points[:, :2], seen]) * (seen > 0)).ravel().tolist()
            fields = {"area": rng.uniform(300, 900), "iscrowd": int(rng.random() < 0.1)}
            yield {"keypoints": values, "num_keypoints": int((seen > 0).sum()), **fields}

    task = detector("keypoint", true)
    path = write_coco(tmp_path, [*entries(answers(task, true), labelled)][::2])
    results = entries(
        answers(task, guessed),
        lambda found: ({"keypoints": each.ravel().tolist()} for each in found.boxes.keypoints),
    )
    (poses,) = judged(detector("keypoint", true, tmp_path), true, guessed).shapes
    ours = [each.rebuilt for each in poses.score.by_class]
    assert 0.05 < min(ours) < max(ours) < 0.9
    np.testing.assert_allclose(ours, by_pycocotools(path, [*results], "keypoints"), atol=1e-9)


def write_yolo(folder, kind, outputs, boxes_only=False):
    """Label just what the model finds."""
    for origin, found in zip(ORIGINS, answers(detector(kind, outputs), outputs), strict=True):
        boxes, lines = found.boxes, []
        for row, (start, stop) in enumerate(boxes.corners.reshape(-1, 2, 2) / SIZE):
            values = [*(start + stop) / 2, *stop - start]
            if kind == "keypoint" and not boxes_only:
                values += [v for p in boxes.keypoints[row] for v in (*p[:2] / SIZE, 2)]
            elif kind == "rotated" and not boxes_only:
                values = (boxes.quads[row] / SIZE).ravel()
            elif not boxes_only:
                turns = np.linspace(0, 2 * np.pi, 20, endpoint=False)
                ring = 0.5 + 0.45 * np.c_[np.cos(turns), np.sin(turns)]
                values = (start + ring * (stop - start)).ravel()
            lines.append(" ".join(map(str, [boxes.classes[row], *values])))
        (folder / origin.name).with_suffix(".txt").write_text("\n".join(lines))


def ruined(kind, outputs):
    """Invert the masks, shuffle the keypoints or mirror the angles. The upright boxes stay."""
    for each in outputs:
        table, extra = each["y"].copy(), each["y"][..., 4 + CLASSES :]
        table[..., 4 + CLASSES :] = np.roll(extra, 3, -1) if kind == "keypoint" else -extra
        yield {**each, "y": table}


@pytest.mark.parametrize("labels", ["none", "boxes", "shapes"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_gate_fails_ruined_shapes_in_sound_boxes_and_names_them(tmp_path, kind, labels):
    good = outputs_of(kind, len(ORIGINS))
    if labels != "none":
        write_yolo(tmp_path, kind, good, labels == "boxes")
    task = detector(kind, good, tmp_path)
    same, found = judged(task, good, good), judged(task, good, ruined(kind, good))
    figure = f"{kind} mAP50-95" if labels == "shapes" else f"{kind} agreement"
    own = "agreement" if labels == "none" else "mAP50-95"
    assert same.drops() == [(own, pytest.approx(0)), (figure, pytest.approx(0))]
    assert Gate.of(same, 0).passed and Gate.of(same, 0).figure == own
    assert labels != "shapes" or same.shapes[0].score.original.value > 0.6
    for gate in Gate.of(found, 0.5), Gate.of(found):
        assert (
            not gate.passed and str(gate).startswith(f"{figure} fell by") and ";" not in str(gate)
        )
        assert [(each.figure, each.passed) for each in gate.others] == [(own, True)]
    assert Gate.of(found, Gate.of(found).largest_drop + 0.01).passed


def test_a_rotated_box_is_matched_by_the_area_that_it_truly_shares(tmp_path):
    """A square and its turn by an eighth share an octagon: an IoU of 0.707, so 5 overlaps of 10."""
    square = {"y": np.float32([[[64, 48, 30, 30, 0.9, 0, 0]]])}
    quad = quads_of(np.array([[49.0, 33, 79, 63]]), np.array([np.pi / 4]))[0]
    for origin in ORIGINS:
        values = ((quad - (0, TOP)) * ZOOM / SIZE).ravel()
        (tmp_path / origin.name).with_suffix(".txt").write_text(" ".join(map(str, [0, *values])))
    outputs = [square] * len(ORIGINS)
    (figures,) = judged(detector("rotated", outputs, tmp_path), outputs, outputs).shapes
    assert figures.score.original.value == pytest.approx(0.5)


def test_labels_on_which_the_originals_shapes_are_useless_leave_it_to_agreement(tmp_path, caplog):
    good = outputs_of("keypoint", len(ORIGINS))
    write_yolo(tmp_path, "keypoint", [*ruined("keypoint", good)])
    found = judged(detector("keypoint", good, tmp_path), good, good)
    assert found.drops()[1][0] == "keypoint agreement" and "keypoint mAP50-95 of 0" in caplog.text


def test_an_object_with_no_outline_is_neither_missed_nor_a_false_find(tmp_path, caplog):
    good = outputs_of("rotated", len(ORIGINS))
    write_yolo(tmp_path, "rotated", good, boxes_only=True)
    plain = (tmp_path / "0.txt").read_text()
    write_yolo(tmp_path, "rotated", good)
    (tmp_path / "0.txt").write_text(plain)
    score = judged(detector("rotated", good, tmp_path), good, good).shapes[0].score
    assert score.original.value == pytest.approx(1) and f"{OBJECTS} of the" in caplog.text
    assert sum(each.count for each in score.by_class) == OBJECTS * (len(ORIGINS) - 1)


def test_keypoints_that_are_in_place_but_hidden_do_not_agree():
    good = outputs_of("keypoint", len(ORIGINS))
    hidden = [{"y": each["y"].copy()} for each in good]
    for each in hidden:
        each["y"][..., 4 + CLASSES + 2 :: 3] = 0
    assert judged(detector("keypoint", good), good, hidden).shapes[0].agreement.value < 0.1


@pytest.mark.parametrize("size", [None, (3840, 1920)])
def test_masks_agree_with_themselves_if_empty_or_of_any_image(size):
    good, origins = outputs_of("mask", 2), [Origin("a", size), Origin("b", size)]
    good[0]["y"][0, :2, 4 + CLASSES :] *= 0
    head = structs.replace(head_of("mask"), prototype_layout="nhwc")
    good = [{**each, "maps": each["maps"].transpose(0, 2, 3, 1)} for each in good]
    task = detector("mask", good, head=head)
    assert judged(task, good, good, origins).shapes[0].agreement.value == pytest.approx(1)
    assert judged(task, good, ruined("mask", good), origins).shapes[0].agreement.value < 0.3
