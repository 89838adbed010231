"""Masks, poses and rotated boxes, from a model's outputs to what an application gets."""

import dataclasses
import json
import pickle
import tracemalloc

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

from slimcast_client.runtimes.errors import InferenceError
from slimcast_client.serving.answers import Prediction, as_json, detections_in, drawn
from slimcast_client.vision import Boxes, Detection, Placement, instance_masks
from slimcast_codec.packages.description import (
    Columns,
    Description,
    Head,
    Port,
    Preprocessing,
    SelfTest,
)

IMAGE = (256, 128)  # which is shrunk by 4 into rows 16 to 48 of the input
RAMP = np.tile(np.arange(16, dtype=np.float32) - 7.5, (1, 1, 16, 1))  # over 0 in the right half


def describe(width, resize="letterbox", **head):
    boxes, scores = Columns("y", width, 0, 4), Columns("y", width, 4, 5)
    return Description(
        inputs=(Port("x", "float32", (1, 3, 64, 64)),),
        outputs=(),
        ir_version=8,
        opset=17,
        self_test=SelfTest(0, (), ()),
        original_bytes=0,
        task="detector",
        head=Head(kind="yolov8", boxes=boxes, scores=scores, **head),
        preprocessing=Preprocessing(64, 64, resize),
    )


MASKS = describe(6, extra=Columns("y", 6, 5, 6), prototypes="p")


def detect(described, rows, image=IMAGE, **outputs):
    return detections_in(described, {"y": np.float32([rows]), **outputs}, image, 0.25)


def inked(described, found):
    return np.asarray(drawn(described, Image.new("RGB", IMAGE), found)).any(2)


def random_masks(image, place, size=None):
    rng = np.random.default_rng(0)
    corners = np.sort(rng.uniform(-0.3, 1.3, (30, 2, 2)).clip(0, 1) * image, 1).reshape(-1, 4)
    corners[:2] = (0, 0, *image), (5.6, 5.6, 5.9, 9)  # every pixel, and none
    boxes = Boxes(corners, np.ones(30), np.zeros(30, int), rng.normal(size=(30, 3)))
    prototypes = rng.normal(size=(3, 12, 16)).astype(np.float32)
    return boxes, prototypes, instance_masks(boxes, prototypes, (64, 48), place, size)


@pytest.mark.parametrize("resize", ["letterbox", "corner", "stretch", "crop"])
@pytest.mark.parametrize(("image", "size"), [((301, 97), None), ((90, 200), (9, 20))])
def test_a_mask_is_where_the_bilinear_logits_are_over_0_in_the_box(resize, image, size):
    place = Placement.of(image, Preprocessing(48, 64, resize))
    boxes, prototypes, masks = random_masks(image, place, size)
    x, y = (np.arange(count) / count for count in size or image)  # where each pixel begins
    seen_x = place.left + (x + 0.5 / len(x)) * place.width
    seen_y = place.top + (y + 0.5 / len(y)) * place.height
    across, down = (
        np.array([np.interp(seen / 4 - 0.5, range(cells), one) for one in np.eye(cells)])
        for seen, cells in ((seen_x, 16), (seen_y, 12))
    )
    for (x1, y1, x2, y2), mix, mask in zip(boxes.corners / (2 * image), boxes.extra, masks):
        logits = down.T @ np.tensordot(mix, prototypes, 1) @ across
        rows = (y1 <= y) & (y < y2) & (seen_y >= 0) & (seen_y < 48)
        inside = rows[:, None] & (x1 <= x) & (x < x2) & (seen_x >= 0) & (seen_x < 64)
        clear = (np.abs(logits) > 0.05) | ~inside
        np.testing.assert_array_equal(mask.pixels()[clear], (inside & (logits > 0))[clear])


@pytest.mark.parametrize("image", [(7, 5), (640, 480)])
def test_run_lengths_are_those_of_pycocotools(image):
    coco = pytest.importorskip("pycocotools.mask")
    place = Placement(0, 0, 64, 48, image)
    whole = Boxes(np.array([[0, 0, *image]] * 2), np.ones(2), np.zeros(2), np.array([[1], [-1]]))
    full_and_empty = instance_masks(whole, np.ones((1, 12, 16)), (64, 48), place)
    for mask in [*full_and_empty, *random_masks(image, place)[2][2:]]:
        wanted = coco.encode(np.asfortranarray(mask.pixels(), np.uint8))
        assert mask.rle() == {"size": wanted["size"], "counts": wanted["counts"].decode()}


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_a_mask_is_in_the_images_pixels_and_is_drawn(layout):
    described = replace(MASKS, head=replace(MASKS.head, prototype_layout=layout))
    maps = RAMP.astype(np.float16) if layout == "nchw" else RAMP.transpose(0, 2, 3, 1).copy()
    (found,) = detect(described, [[32, 32, 32, 16, 0.9, 1]], p=maps)
    maps[:] = 0  # as a runtime's next call may do to its buffers
    wanted = np.zeros((128, 256), bool)
    wanted[32:96, 128:192] = True
    assert found.mask.dtype == bool and np.array_equal(found.mask, wanted)
    within = np.s_[50:90, 70:186]  # clear of the box's lines and its label
    np.testing.assert_array_equal(inked(described, [found])[within], wanted[within])


def test_an_answer_with_a_mask_is_still_a_plain_value():
    found, again = (detect(MASKS, [[32, 32, 32, 16, 0.9, 1]], p=RAMP)[0] for _ in range(2))
    assert found == again and len({found, again}) == 1 and found.extra == (1,)
    assert Detection(**dataclasses.asdict(found)) == found
    (written,) = json.loads(json.dumps(as_json(MASKS, [found])))["boxes"]
    assert written.pop("mask")["size"] == [128, 256]
    assert written == json.loads(json.dumps(dataclasses.asdict(found)))
    for copy in (pickle.loads(pickle.dumps(found)), dataclasses.replace(found, name="a")):
        np.testing.assert_array_equal(copy.mask, found.mask)


def test_hundreds_of_masks_of_a_4k_frame_take_the_memory_of_a_few():
    tracemalloc.start()
    try:
        found = detect(MASKS, [[32, 32, 8, 8, 0.9, 1]] * 300, (3840, 2160), p=RAMP)
        assert [each.mask[1080, 2000] for each in found] == [True] * 300
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * 3840 * 2160


def test_masks_that_are_not_numbers_are_refused():
    with pytest.raises(InferenceError, match="masks are not numbers"):
        detect(MASKS, [[32, 32, 32, 16, 0.9, 1]], p=RAMP * np.nan)


def test_a_mask_that_is_thinner_than_a_pixel_is_empty():
    found = detect(MASKS, [[40.1, 32, 0.1, 16, 0.9, 1], [40, 32.1, 16, 0.1, 0.9, 1]], p=RAMP)
    assert [each.mask.sum() for each in found] == [0, 0] and inked(MASKS, found).any()
    assert len({each.as_json()["mask"]["counts"] for each in found}) == 1


@pytest.mark.parametrize("unit", [1, 64])
def test_a_skeleton_joins_the_keypoints_that_are_visible(unit):
    described = describe(
        14,
        extra=Columns("y", 14, 5, 14),
        keypoint_values=3,
        normalised_keypoints=unit > 1,
        skeleton=((0, 1), (1, 2)),
    )
    points = np.array([[20, 30, 0.75], [44, 30, 0.75], [44, 42, 0.25]]) / (unit, unit, 1)
    (found,) = detect(described, [[32, 32, 60, 30, 0.9, *points.flat]])
    assert found.keypoints == ((80, 56, 0.75), (176, 56, 0.75), (176, 104, 0.25))
    assert (found.mask, found.corners, found.extra) == (None, (), ())
    ink = inked(described, [found])
    assert ink[56, 86:170].all() and not ink[64:110, 176].any()


@pytest.mark.parametrize(("resize", "zoom"), [("letterbox", (4, 4)), ("stretch", (4, 2))])
def test_crossed_boxes_are_both_kept_with_their_corners(resize, zoom):
    described = describe(6, resize, angle=Columns("y", 6, 5, 6), overlap=0.5)
    angle = np.arctan2(3, 4)
    rows = [
        [32, 32, 20, 5, score, turn] for score, turn in ((0.9, angle), (0.8, -angle), (0.7, 0.7))
    ]
    found, _ = detect(described, rows)
    corners = np.array([[-6.5, -8], [9.5, 4], [6.5, 8], [-9.5, -4]]) * zoom + (128, 64)
    np.testing.assert_allclose(found.corners, corners, atol=1e-3)
    np.testing.assert_allclose(found.box, [*corners.min(0), *corners.max(0)], atol=1e-3)
    ink, (x, y) = inked(described, [found]), corners[2:].mean(0).astype(int)
    assert ink[y, x] and not ink[round(found.box[3]), round(found.box[0])]


def test_a_label_at_the_right_edge_is_drawn_whole():
    found = detect(describe(5), [[63, 32, 2, 16, 0.9]])
    assert inked(describe(5), found)[:, : int(found[0].box[0]) - 10].any()


def test_a_classifiers_best_class_is_written_in_the_corner():
    described = replace(MASKS, task="classifier", head=None)
    best, second = Prediction(3, "cat", 0.9), Prediction(1, "a much longer name", 0.1)
    ink = inked(described, [best, second])
    assert ink[4:12, 4:30].any() and np.array_equal(ink, inked(described, [best]))
    assert not inked(described, []).any()
