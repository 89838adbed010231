"""Detectors and segmenters, from a folder of photos to a device's boxes and masks."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from PIL import Image

from slimcast_client.cli import main as device_command
from slimcast_client.vision.drawing import is_drawing
from slimcast_server import packing
from slimcast_server.cli import main
from slimcast_server.reporting import report
from tests.support.detectors import NAMES, detector, segmenter, with_nms
from tests.support.graphs import run
from tests.support.photos import photo_folder
from tests.support.site import NAME, Site

pytestmark = pytest.mark.usefixtures("quick_reports")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return photo_folder(tmp_path_factory.mktemp("frames") / "photos", 96)


@pytest.fixture
def deploy(tmp_path, photos):
    """Pack a model, publish it on a channel of its own, and load it on a device."""

    def deploy(model, name="a", **options):
        (folder := tmp_path / name).mkdir()
        onnx.save(model, folder / "m.onnx")
        packed = packing.pack(folder / "m.onnx", folder / "m.slim", **{"data": photos, **options})
        site = Site(folder, folder / "store")
        site.publish(packed.path)
        site.update(runtime="cpu")
        loaded = site.device().load(NAME, "cpu")
        return SimpleNamespace(onnx=folder / "m.onnx", packed=packed, site=site, model=loaded)

    return deploy


def kept(original, other, photos):
    """The share of one model's clear boxes that the other finds within a pixel."""
    found = [
        any(b.name == a.name and np.allclose(a.box, b.box, atol=1) for b in other.detect(path, 0.1))
        for path in sorted(photos.iterdir())
        for a in original.detect(path, 0.4)
    ]
    assert len(found) > 50
    return np.mean(found)


def test_an_ultralytics_export_needs_no_option_and_a_new_last_layer_is_a_patch(deploy, photos):
    exact, small = deploy(detector(), "exact", lossless=True), deploy(detector())
    fidelity, described = small.packed.fidelity, small.model.description
    assert (described.head.kind, described.class_names) == ("yolov8", NAMES)
    assert small.packed.ratio > 4 and kept(exact.model, small.model, photos) > 0.95
    assert fidelity.boxes.kept > 5 * fidelity.boxes.lost and fidelity.agreement.value > 0.85

    tuned = detector()
    scores = next(tensor for tensor in tuned.graph.initializer if tensor.name == "scores")
    scores.raw_data = np.flip(onnx.numpy_helper.to_array(scores), 0).tobytes()
    second = deploy(tuned, "tuned", base=small.packed.path)
    small.site.publish(second.packed.path)
    assert small.site.update(runtime="cpu").patched
    assert second.packed.patch_bytes < second.packed.bytes / 3


def test_keypoints_are_kept_and_returned_in_the_photos_pixels(deploy, photos):
    model = detector(keypoints=2)
    loaded, checked = deploy(model).model, 0
    for path in sorted(photos.iterdir())[:40]:
        rows = run(model, {"x": loaded.prepare(path)})[0][0].T
        row = rows[rows[:, 4:7].max(1).argmax()]
        if (
            np.diff(np.sort(rows[:, 4:7].max(1))[-2:]) > 0.1
            and row[4:7].max() > 0.4
            and 8 < row[1] < 54
        ):
            wanted = (row[7:].reshape(2, 3) - [0, 6, 0]) * [20 / 64, 16 / 51, 1]
            np.testing.assert_allclose(loaded.detect(path)[0].keypoints, wanted, atol=0.3)
            checked += 1
    assert checked >= 3


def test_a_head_that_nobody_knows_keeps_its_boxes(deploy, photos):
    model = detector(metadata=False, shape=[1, 1, 7, 8, 8])
    strange = deploy(model, preprocess="yolo")
    feeds = [{"x": strange.model.prepare(path)} for path in sorted(photos.iterdir())[:32]]
    before = np.concatenate([run(model, feed)[0].reshape(7, -1).T for feed in feeds])
    after = np.concatenate([strange.model(feed).reshape(7, -1).T for feed in feeds])
    missed = abs(before - after)[before[:, 4:].max(1) > 0.25]
    assert strange.packed.task == "other" and strange.packed.ratio > 3
    assert missed[:, :4].mean() < 0.2 and missed[:, 4:].mean() < 0.02


def test_a_detector_that_finds_nothing_is_refused(deploy):
    with pytest.raises(packing.OptionError, match=r"no box in any sample.*--preprocess"):
        deploy(detector(bias=-40))
    with pytest.raises(packing.OptionError, match="2 class names for 3 classes"):
        deploy(detector(metadata=False), "b", preprocess="yolo", class_names=["a", "b"])


def test_a_model_that_ends_in_nms(deploy, photos):
    options = {"head": "boxes", "preprocess": "yolo"}
    with pytest.raises(packing.OptionError, match="give --data"):
        deploy(with_nms(detector()), "blind", lossless=True, data=None, **options)
    half = deploy(with_nms(detector()), fp16=True, **options)
    head = half.model.description.head
    assert (head.labels.start, head.scores.start, head.boxes.start) == (0, 1, 2)
    # The NMS drops a box that falls just under its threshold, which agreement counts as lost.
    fidelity = report(half.onnx, half.packed.path, data=photos).fidelity
    assert fidelity.boxes.kept > 8 * fidelity.boxes.lost and fidelity.agreement.value > 0.75
    again = deploy(with_nms(detector()), "b", lossless=True, data=None, base=half.packed.path)
    assert again.model.description.head == head


def test_new_metadata_replaces_the_bases_head(deploy, tmp_path):
    base, pose = deploy(detector(), lossless=True).packed.path, detector(keypoints=1)
    for side in pose.graph.input[0].type.tensor_type.shape.dim[2:]:
        side.dim_param = "side"
    described = deploy(pose, "b", lossless=True, base=base).model.description
    assert described.head.keypoint_values == 3
    named = deploy(pose, "c", lossless=True, preprocess="yolo").model.description
    assert named.preprocessing.height == 64


def test_one_label_file_does_not_switch_the_gate_off(deploy, photos, tmp_path):
    rough, folder = deploy(detector(), ratio=11), shutil.copytree(photos, tmp_path / "begun")
    (folder / "00.txt").write_text("0 0.5 0.5 0.1 0.1")
    gate = report(rough.onnx, rough.packed.path, data=folder, max_drop=1).gate
    assert (gate.figure, gate.passed) == ("agreement", False)


def test_run_prints_boxes_and_draws_them(deploy, photos, tmp_path):
    exact = deploy(detector(), lossless=True)
    path = next(path for path in sorted(photos.iterdir()) if exact.model.detect(path))
    words = ["run", NAME, path, "--dir", exact.site.device().directory, "--runtime", "cpu"]

    def said(*more):
        return CliRunner().invoke(device_command, [*map(str, [*words, *more])]).stdout

    found, (result,) = exact.model.detect(path), json.loads(said("--json"))["results"]
    assert [(b["name"], tuple(b["box"])) for b in result["boxes"]] == [
        (b.name, b.box) for b in found
    ]
    lines = said("--draw", tmp_path / "drawn").splitlines()
    assert lines[1].split()[:2] == [f"{found[0].score:.1%}", found[0].name]
    assert is_drawing(drawn := tmp_path / "drawn" / path.name)
    assert Image.open(drawn).tobytes() != Image.open(path).tobytes()
    assert "nothing found" in said("--threshold", 1)


def test_the_report_gives_map_and_gates_a_release_against_the_live_one(deploy, photos, tmp_path):
    exact, rough = deploy(detector(), "exact", lossless=True), deploy(detector(), ratio=11)
    labelled = shutil.copytree(photos, tmp_path / "labelled")
    for path in photos.iterdir():
        boxes = [(b.index, np.divide(b.box, (20, 16, 20, 16))) for b in exact.model.detect(path)]
        lines = ([i, *(b[:2] + b[2:]) / 2, *b[2:] - b[:2]] for i, b in boxes if all(b[2:] > b[:2]))
        (labelled / f"{path.stem}.txt").write_text("\n".join(" ".join(map(str, x)) for x in lines))

    page = tmp_path / "r.html"
    found = report(rough.onnx, rough.packed.path, page, data=labelled, show_images=True).fidelity
    score, drop = found.score, -100 * found.score.change.value
    assert score.original.value > 0.95 and drop > 2 and found.boxes.lost
    assert [each.name for each in score.by_class] == list(NAMES)
    assert "mAP" in page.read_text() and "image/jpeg" in page.read_text()

    for allowed, code in ((drop + 0.5, 0), (drop - 0.5, 1)):
        words = [exact.packed.path, rough.packed.path, "--data", labelled, "-o", page]
        result = CliRunner().invoke(main, ["report", *map(str, [*words, "--max-drop", allowed])])
        assert result.exit_code == code, result.output


def test_a_size_with_a_drift_fails_and_without_one_fails_if_it_ruins(deploy, tmp_path):
    with pytest.raises(packing.TargetError, match="At this size"):
        deploy(detector(), ratio=11, max_drift=0.01)
    assert not (tmp_path / "a/m.slim").exists()
    with pytest.raises(packing.TargetError, match=r"ruins the model.*agreement fell by"):
        deploy(detector(), "b", ratio=17)


@pytest.mark.parametrize(
    ("maps", "ending", "layout", "values"),
    [
        (3, "Identity", "nchw", "logits"),
        (3, "Softmax", "nhwc", "softmax"),
        (1, "Sigmoid", "nchw", "sigmoid"),
        (3, "ArgMax", "nchw", "classes"),
    ],
)
def test_a_segmenter_keeps_its_pixels(deploy, photos, maps, ending, layout, values):
    small = deploy(segmenter(maps, ending, layout), task="segmenter", preprocess="unit")
    same = []
    for path in sorted(photos.iterdir())[:24]:
        image = Image.open(path).resize((32, 16))
        (logits,) = run(segmenter(maps), {"x": small.model.prepare(image)})[0]
        wanted = logits.argmax(0) if maps > 1 else logits[0] > 0
        same.append(small.model.segment(image) == wanted.repeat(2, 0).repeat(4, 1))
    assert small.model.description.maps.values == values and small.packed.ratio > 3
    assert np.mean(same) == pytest.approx(small.packed.fidelity.same_pixels.value, abs=0.02)
    assert np.mean(same) > 0.96


def test_masks_give_miou(deploy, photos, tmp_path):
    exact = deploy(segmenter(), "exact", task="segmenter", preprocess="unit", lossless=True)
    shutil.copytree(photos, tmp_path / "set/images")
    (tmp_path / "set/masks").mkdir()
    masks = {path.name: exact.model.segment(path) for path in photos.iterdir()}
    for name, mask in masks.items():
        Image.fromarray(np.uint8(mask.clip(max=1))).save(tmp_path / "set/masks" / name)
    counts = np.bincount(np.ravel(list(masks.values())))
    score = report(exact.onnx, exact.packed.path, data=tmp_path / "set").fidelity.score
    assert (score.name, score.samples, score.change.value) == ("mIoU", 96, 0)
    assert [c.rebuilt for c in score.by_class] == pytest.approx([1, counts[1] / counts[1:].sum()])

    for name, mask in masks.items():
        Image.fromarray(np.uint8((mask + 1) % 3)).save(tmp_path / "set/masks" / name)
    with pytest.raises(packing.SamplesError, match=r"mIoU of 0\.0"):
        report(exact.onnx, exact.packed.path, data=tmp_path / "set")
