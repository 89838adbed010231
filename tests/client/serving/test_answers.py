"""Boxes and masks on the device, from a model whose outputs are always the same."""

import numpy as np
import pytest
from PIL import Image

from slimcast_client.runtimes import InputError
from slimcast_client.vision.boxes import overlaps
from slimcast_client.vision.candidates import Candidates
from slimcast_codec.packages.description import Maps, Preprocessing
from tests.client.serving.fixed import FRAME, HEAD, ROWS, giving


@pytest.fixture
def detector(load):
    how = Preprocessing(16, 16, "letterbox", interpolation="opencv")
    return load(giving(ROWS), task="detector", head=HEAD, preprocessing=how, class_names=("a", "b"))


def test_boxes_are_suppressed_by_class_and_lie_in_the_images_own_pixels(detector):
    found = detector.detect(FRAME, channels="bgr")
    assert [(each.name, each.box) for each in found] == [
        ("a", (24, 8, 40, 24)),
        ("b", (24, 8, 40, 24)),
        ("a", (52, 0, 64, 12)),
    ]
    assert [each.score for each in found] == pytest.approx([0.9, 0.7, 0.3])
    assert len(detector.detect(FRAME, 0.1, channels="bgr")) == 4


def test_a_path_an_image_and_a_cameras_array_are_prepared_alike(detector, tmp_path):
    Image.fromarray(FRAME).save(tmp_path / "a.png")
    with_alpha = np.dstack([FRAME[..., ::-1], np.zeros((32, 64), np.uint8)])
    wanted = detector.prepare(tmp_path / "a.png")
    for image, order in ((Image.fromarray(FRAME), None), (FRAME, "rgb"), (with_alpha, "bgr")):
        np.testing.assert_array_equal(detector.prepare(image, channels=order), wanted)
    # OpenCV shrinks by four from the two middle pixels of each four, on both axes.
    middles = FRAME.reshape(8, 4, 16, 4, 3)[:, 1:3, :, 1:3].mean((1, 3)).transpose(2, 0, 1)
    np.testing.assert_allclose(255 * wanted[0, :, 4:12], middles, atol=1.01)
    np.testing.assert_allclose(255 * wanted[0, :, :4], 114, atol=1e-3)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda model: model.detect(FRAME), 'channels="bgr"'),
        (lambda model: model.detect(FRAME / 255, channels="rgb"), "must be uint8"),
        (lambda model: model.detect(FRAME, 25, channels="rgb"), "from 0 to 1"),
        (lambda model: model.segment(FRAME, channels="rgb"), "not a segmenter; call detect"),
    ],
)
def test_nothing_is_guessed(detector, call, cause):
    with pytest.raises(InputError, match=cause):
        call(detector)


@pytest.mark.parametrize("seed", range(3))
def test_nms_in_blocks_is_plain_nms(seed):
    rng = np.random.default_rng(seed)
    rows = np.hstack([rng.uniform(20, 60, (400, 4)), rng.random((400, 2))])
    every = Candidates(HEAD, {"y": rows[None]}, (80, 80))
    corners, classes, kept = every.corners(slice(None)), rows[:, 4:].argmax(1), []
    clashes = (overlaps(corners, corners) > 0.5) & (classes[:, None] == classes)
    for row in np.argsort(-rows[:, 4:].max(1)):
        kept += [] if clashes[row, kept].any() else [row]
    np.testing.assert_array_equal(every.boxes(0).corners, corners[kept])


def test_a_mask_covers_the_image_and_not_the_padding(load):
    classes = np.array([[2, 2, 2, 2], [0, 0, 1, 1], [0, 1, 1, 1], [2, 2, 2, 2]])
    model = load(
        giving(np.eye(3)[classes]),
        task="segmenter",
        maps=Maps("y", "softmax", 3, "nhwc"),
        preprocessing=Preprocessing(16, 16, "letterbox"),
    )
    mask = model.segment(FRAME, channels="rgb")
    np.testing.assert_array_equal(mask, classes[1:3].repeat(16, 0).repeat(16, 1))
