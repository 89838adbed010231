"""Each family's head gives back the boxes that were put in, and a misreading is refused."""

import io
import json
import logging
import re
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from msgspec.structs import replace

from slimcast_codec.packages.description import Columns, Head
from slimcast_server.errors import OptionError, UsageError
from slimcast_server.fidelity import Spec, load_original
from slimcast_server.fidelity.measures.detection import Reader, detection
from slimcast_server.fidelity.recognising.heads.stated import ALIASES, as_option, named_heads
from slimcast_server.fidelity.recognising.spec import merged
from slimcast_server.fidelity.tasks.detector import Detector
from slimcast_server.graphs import OnnxFile, read_notes
from slimcast_server.packing.lossless import lossless_task
from slimcast_server.samples import Origin, find_samples
from tests.support.detectors import NAMES, Finder, square, squares

ULTRALYTICS = {"stride": 32, "names": list(NAMES), "task": "detect"}


def no_object(f):
    return f.join(f.logits, f.table(np.zeros((len(f.cells), 1)) + 0.5))


def spare(f):
    return f.table(np.zeros((len(f.cells), 1)) - 9.5)


def constant(f, value):
    return f.table(np.full((len(f.cells), 1), value))


def finished(f, *outputs):
    return [f.best(each) for each in outputs]


# A name that --head takes for each layout, and its outputs.
FAMILIES = {
    "YOLOv8": ("yolov8", lambda f: [f.turned(f.join(f.box(), f.scores))]),
    "YOLOv8 by rows": ("yolo11", lambda f: [f.join(f.box(), f.scores)]),
    "TFLite": ("yolov8", lambda f: [f.turned(f.join(f.box(shares=True), f.scores))]),
    "YOLOv5": ("yolov5", lambda f: [f.join(f.box(), f.with_objectness())]),
    "YOLOv6": ("yolov6", lambda f: [f.join(f.box(), constant(f, 1), f.scores)]),
    "YOLOX": ("yolox", lambda f: [f.join(f.box("grids"), f.with_objectness())]),
    "YOLO-NAS": ("yolo-nas", lambda f: [f.box("xyxy"), f.scores]),
    "PP-YOLOE": ("pp-yoloe", lambda f: [f.box("xyxy"), f.turned(f.scores)]),
    "DeepStream": ("deepstream", lambda f: [f.join(f.box("xyxy"), f.score, f.label())]),
    "YOLO26": ("yolo26", lambda f: finished(f, f.join(f.box("xyxy"), f.score, f.label()))),
    "YOLOv7's rows": (
        "boxes",
        lambda f: finished(f, f.join(constant(f, 0), f.box("xyxy"), f.label(), f.score)),
    ),
    "Paddle's rows": ("boxes", lambda f: finished(f, f.join(f.label(), f.score, f.box("xyxy")))),
    "D-FINE": ("deim", lambda f: finished(f, f.label(), f.box("xyxy"), f.score)),
    "TensorFlow": ("tensorflow", lambda f: finished(f, f.box("yxyx", True), f.label(1), f.score)),
    "torchvision": ("boxes", lambda f: finished(f, f.box("xyxy"), f.label(1), f.score)),
    "DETR": ("detr", lambda f: finished(f, no_object(f), f.box(shares=True))),
    "RT-DETR": ("rt-detr", lambda f: finished(f, f.join(f.box(shares=True), f.scores))),
    "RF-DETR": ("rf-detr", lambda f: finished(f, f.box(shares=True), f.join(f.logits, spare(f)))),
    "RF-DETR with a root": (
        "rf-detr",
        lambda f: finished(f, f.box(shares=True), f.join(spare(f), f.logits)),
    ),
    "SSD": (
        "ssd",
        lambda f: [f.Softmax(f.join(constant(f, 0.5), f.logits), axis=2), f.box("xyxy", True)],
    ),
}


def model_of(ending, classes=3, **metadata):
    finder = Finder(classes)
    return finder.ending_in(ending(finder), **metadata)


def family(name, **metadata):
    return model_of(FAMILIES[name][1], **metadata)


@dataclass
class Read:
    described: Any
    seen: Any

    @property
    def head(self):
        return self.described.head

    def boxes(self):
        """Yield each frame's number, and its boxes."""
        for origin, outputs in zip(self.seen.origins, self.seen.outputs, strict=True):
            yield int(origin.name[0]), next(Reader(self.head, Finder.SIZE, 1)(outputs)).boxes()

    def assert_right(self):
        for index, found in self.boxes():
            assert found.classes.tolist() == [index % 3]
            wanted = np.add(2 * square(index), [-16, -12, 16, 12])
            np.testing.assert_allclose(found.corners[0], wanted, atol=0.01)


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    return squares(tmp_path_factory.mktemp("heads") / "frames")


@pytest.fixture
def read(frames, tmp_path):
    """Settle a model on the frames. `toml` is the text of a --head file, and `base` a release."""

    def read(model, toml=None, data=frames, base=None, **options):
        if toml:
            (path := tmp_path / "head.toml").write_text(toml)
            options["head"] = str(path)
        spec = Spec.of_options(**{"preprocess": "yolo", "class_names": NAMES, **options})
        spec = merged(spec, Spec.of_package(base)) if base else spec
        original = load_original(
            OnnxFile(model, 0), spec, data and find_samples(data), io.BytesIO()
        )
        if not data:
            return Read(lossless_task(original), None)
        judge, described = original.settle()
        return Read(described, judge.original)

    return read


def advised(error):
    """The options that an error ends by advising."""
    if lines := re.findall(r"`(\w+ = [^`]*)`", str(error.value)):
        return {"toml": "\n".join(lines)}
    return {"head": re.findall(r"--head ([\w-]+) for", str(error.value))[-1]}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_is_read_unnamed_by_its_name_and_from_its_own_file(read, name):
    found, named = read(family(name)), read(family(name), head=FAMILIES[name][0])
    lines = re.findall("`(.*?)`", as_option(found.head))
    for each in (found, named, read(family(name), "\n".join(lines))):
        each.assert_right()
    assert found.head.overlap == named.head.overlap
    new = name in ("PP-YOLOE", "TensorFlow", "torchvision")
    assert found.head.format_version == named.head.format_version == (3 if new else 2)


@pytest.mark.parametrize("name", ["YOLOv8", "TFLite", "YOLOv5", "YOLOX", "YOLO-NAS", "DeepStream"])
def test_a_familys_name_is_enough_with_no_samples(read, name):
    model, head = family(name), FAMILIES[name][0]
    assert read(model, head=head, data=None).head == read(model, head=head).head


@pytest.mark.parametrize("name", ["YOLOv8", "YOLOv5", "YOLOv6", "DeepStream", "YOLO26", "DETR"])
def test_a_family_is_read_with_no_class_names_to_count(read, name):
    read(family(name), class_names=None).assert_right()


def test_every_other_name_leads_to_a_head():
    assert set(ALIASES.values()) <= set(named_heads())
    with pytest.raises(UsageError, match=r"one of boxes, .*yolox, or a FILE\.toml"):
        Spec.of_options(head="yolov4")


@pytest.mark.parametrize(
    ("name", "wrong", "fault"),
    [
        ("YOLOv8", {"head": "yolov5"}, "finds no box"),
        ("YOLOv5", {"head": "yolov8", "class_names": None}, "nearly everywhere|objectness for"),
        ("YOLOX", {"head": "yolov5"}, "do not show|outside the image"),
        ("DeepStream", {"head": "yolov8"}, "do not show a yolov8 head"),
        ("DeepStream", {"head": "yolov10"}, "an NMS were missing"),
        ("DETR", {"head": "rf-detr"}, "a softmax's last score"),
        ("TensorFlow", {"head": "d-fine"}, "does not follow a shift: only 0 of"),
        ("YOLO-NAS", {"toml": 'columns = [["box"], ["scores"]]\nbox = "cxcywh"'}, "follow a shift"),
        ("TFLite", {"toml": 'columns = ["box", "scores"]\nunits = "pixels"'}, "but not its values"),
        (
            "YOLOv8",
            {"toml": 'columns = ["box", "scores 9"]'},
            "No output has the number of columns",
        ),
    ],
)
def test_a_wrong_head_is_refused_with_advice_that_works(read, name, wrong, fault):
    with pytest.raises(OptionError, match=fault) as error:
        read(family(name), **wrong)
    read(family(name), **advised(error)).assert_right()


def test_boxes_that_do_not_follow_the_pixels_are_refused_unless_the_user_is_sure(read):
    def swapped(f):
        f.centres = f.centres[:, ::-1]
        return [f.join(f.box(), f.scores)]

    with pytest.raises(OptionError, match=r"as yolov8 .*follow a shift.*prove = false"):
        read(model_of(swapped))
    sure = 'columns = ["box", "scores"]\nbox = "cxcywh"\nunits = "pixels"\nprove = false'
    assert read(model_of(swapped), sure).head.overlap


def test_a_model_that_finds_nothing_is_told_of_its_preprocessing(read):
    with pytest.raises(OptionError, match=r"no box in any sample.*--preprocess"):
        read(model_of(lambda f: [f.join(f.box(), f.Mul(f.scores, f.constant(0.1)))]))


def test_outputs_of_no_known_head_are_plain_numbers_unless_a_detector_was_asked_for(read):
    model = model_of(lambda f: [f.join(f.logits, f.logits, f.logits)])
    assert read(model).described.task == "other"
    with pytest.raises(OptionError, match=r"\(1, 420, 9\).*--task other"):
        read(model, task="detector")


def test_a_last_column_may_be_an_angle_so_it_must_be_stated(read):
    def turning(f):
        return [f.turned(f.join(f.box(), f.scores, f.Mul(f.score, f.constant(-0.1))))]

    with pytest.raises(OptionError, match=r"more than one way.*--head yolov8 for") as error:
        read(model_of(turning))
    assert read(model_of(turning), **advised(error)).head.angle.start == 7
    assert read(model_of(turning), head="yolov8").head.extra.count == 1
    assert read(model_of(turning, **ULTRALYTICS | {"task": "obb"}), head="yolov8").head.angle


def test_two_outputs_are_one_reading_only_if_they_give_the_same_objects(read):
    def twice(f, other):
        return [f.join(f.box(), f.scores), f.join(f.box(), other)]

    read(model_of(lambda f: twice(f, f.scores))).assert_right()
    with pytest.raises(OptionError, match=r'more than one way.*"out 0".*"out 1"'):
        read(model_of(lambda f: twice(f, f.Gather(f.scores, f.integers(1, 2, 0), axis=2))))


@pytest.mark.parametrize("shares", [False, True])
def test_keypoints_are_known_by_the_graph_and_by_moving(read, shares):
    pose = model_of(lambda f: [f.join(f.box(shares=shares), f.scores, f.points(17, shares))])
    found = read(pose, class_names=None)
    assert (found.head.scores.count, len(found.head.skeleton)) == (3, 19)
    for index, boxes in found.boxes():
        np.testing.assert_allclose(boxes.keypoints[0, 5, :2], np.add(square(index), (5.5, 0)), 1e-4)


def test_further_columns_that_do_not_move_are_no_keypoints(read):
    def ending(f):
        return [f.join(f.box(), f.scores, f.numbers(6))]

    assert not read(model_of(ending)).head.keypoint_values
    with pytest.raises(OptionError, match=r"with 2 keypoints.*follow a shift"):
        read(model_of(ending, **ULTRALYTICS | {"task": "pose", "kpt_shape": [2, 3]}))


def segmenting(f, order=(0, 1, 2, 3)):
    maps = f.Transpose(f.Conv("x", f.weight(6, 3, 4, 4), strides=[4, 4]), perm=order)
    return {"rows": f.join(f.box(), f.scores, f.numbers(6)), "maps": maps}


def test_mask_coefficients_are_known_by_their_prototypes(read):
    head = read(model_of(lambda f: segmenting(f, (0, 2, 3, 1))), class_names=None).head
    assert (head.prototypes, head.prototype_layout, head.extra.count) == ("maps", "nhwc", 6)


def test_maps_that_no_head_reads_are_named(read, caplog):
    def ending(f):
        return segmenting(f) | {"rows": f.join(f.box(), f.scores)}

    assert not read(model_of(ending)).head.prototypes
    assert "`detect` gives nothing from 'maps'" in caplog.text


def test_a_detector_with_masks_is_no_segmenter(read):
    with pytest.raises(OptionError, match="leave out --task"):
        read(model_of(segmenting, **ULTRALYTICS | {"task": "segment"}), task="segmenter")


def test_a_bases_head_stands_and_gains_its_masks_but_a_misread_one_does_not(read):
    described = read(model := model_of(segmenting)).described
    older = replace(described, head=replace(described.head, prototypes=None, overlap=0.5))
    assert read(model, base=older, data=None).head == replace(described.head, overlap=0.5)

    box, objectness, label = (Columns("out 0", 6, *span) for span in ((0, 4), (4, 5), (5, 6)))
    misread = Head(kind="yolov8", boxes=box, scores=objectness, extra=label, overlap=0.7)
    with pytest.raises(OptionError, match="Another reading passes"):
        read(family("DeepStream"), base=replace(older, head=replace(misread, corners=True)))


def test_a_file_describes_a_layout_that_has_no_name(read):
    def faces(f):
        return [f.join(f.numbers(2), f.box("xywh"), f.points(), f.logits)]

    text = """
        columns = ["skip 2", "box", "keypoints 6", "scores"]
        box = "xywh"
        activation = "sigmoid"
        skeleton = [[0, 1]]
        nms = 0.3
    """
    (found := read(model_of(faces), text)).assert_right()
    assert (found.head.keypoint_values, found.head.skeleton, found.head.overlap) == (
        3,
        ((0, 1),),
        0.3,
    )
    with pytest.raises(OptionError, match=r"give --data.*box and units"):
        read(model_of(faces), text, data=None)
    assert read(model_of(faces), f'{text}units = "pixels"', data=None).head == found.head


def test_the_file_on_the_page_reads_its_face_detector(read):
    def faces(f):
        points = f.table(np.tile(f.centres + 0.5, 5))
        return [
            f.join(
                f.box(), f.score, points, f.Add(f.Mul(f.score, f.constant(0.1)), constant(f, 0.9))
            )
        ]

    page = (Path(__file__).parents[3] / "docs/reference/heads.md").read_text()
    found = read(model_of(faces), re.search("```toml(.*?)```", page, re.S)[1], class_names=None)
    for index, boxes in found.boxes():
        np.testing.assert_allclose(boxes.keypoints, [5 * [np.add(square(index), 0.5)]])


@pytest.mark.parametrize("dense", [True, False])
def test_a_top_left_corner_is_not_taken_for_a_centre(read, dense):
    def rows(f):
        return finished(f, f.join(f.box("xywh"), f.score, f.label()))

    def places(f):
        # As centres, these would all lie inside the image, and follow every shift.
        return [f.join(f.Add(f.box("xywh"), f.constant([12, 8, -24, -16])), f.scores)]

    assert read(model_of(places if dense else rows)).head.top_left


@pytest.mark.parametrize("form", ["xyxy", "yxyx"])
def test_boxes_that_fill_the_samples_are_not_guessed_at(read, form):
    def filled(f):
        box = f.table(np.tile([0.01, 0.02, 0.99, 0.98], (len(f.cells), 1)))
        return finished(f, f.join(box, f.score, f.label()))

    with pytest.raises(OptionError, match="more than one way") as error:
        read(model_of(filled), task="detector")
    (way,) = (each for each in str(error.value).split("; or ") if f'"{form}"' in each)
    found = read(model_of(filled), "\n".join(re.findall("`(.*?)`", way)))
    assert (found.head.corners, found.head.y_first) == (True, form == "yxyx")
    assert not read(model_of(filled), head="yolov10").head.y_first


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('colums = ["box", "scores"]', "no key 'colums'; use columns"),
        ('box = "xyxy"', "missing required field `columns`"),
        ('columns = ["boxes", "scores"]', "'boxes' is not a kind of column; use box, "),
        ('columns = ["box 5", "scores"]', "always takes 4"),
        ('columns = ["box", "class"]', "either 'scores' or one 'score'"),
        ('columns = ["box", ["scores"]]', "not of both"),
        ('columns = ["box", "scores", "box"]', "'box' twice"),
        ('columns = ["box", "scores"]\nbox = "ltrb"', "box takes 'cxcywh', 'xyxy'"),
        ('columns = ["box", "scores"]\nnms = 45', "nms is wrong"),
        ('columns = ["box", "scores"]\nfirst_class = 1', "needs a 'class'"),
        ("columns = [box]", "line 1"),
        pytest.param("columns = " + "[" * 5000, "describe a head", id="deep"),
        pytest.param("#" * 70_000, "over 65536 bytes", id="long"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, cause):
    (path := tmp_path / "head.toml").write_text(text)
    with pytest.raises(UsageError, match=cause):
        Spec.of_options(head=path)


def test_a_file_as_notepad_saves_it_is_read(tmp_path):
    (path := tmp_path / "HEAD.TOML").write_bytes(b'\xef\xbb\xbfcolumns = ["Box", "Scores"]\r\n')
    assert Spec.of_options(head=str(path)).head.words == ["box", "scores"]


@pytest.mark.parametrize("name", ["TensorFlow", "torchvision"])
def test_classes_that_may_count_from_one_are_asked_about(read, name):
    four = (*NAMES, "fish")
    with pytest.raises(OptionError, match="from 0 or from 1") as error:
        read(family(name), class_names=four)
    text = advised(error)["toml"].replace("first_class = 0", "first_class = 1")
    read(family(name), text, class_names=four).assert_right()
    assert read(family(name), class_names=("background", *four)).head.first_class == 0


def test_a_class_that_has_no_name_is_refused(read):
    with pytest.raises(OptionError, match="2 class names, but the model gives classes from 0 to 2"):
        read(family("YOLO26"), class_names=NAMES[:2])


def test_a_spare_score_is_asked_about_unless_the_samples_or_the_metadata_place_it(read):
    def ending(f):
        return finished(f, f.box(shares=True), f.join(spare(f), f.logits, spare(f)))

    four = ("fish", *NAMES)
    with pytest.raises(OptionError, match="spare score is the first or the last") as error:
        read(model_of(ending), class_names=four)
    assert read(model_of(ending), **advised(error), class_names=four).head.scores.start == 1
    noted = json.dumps({"class_id_to_name": dict(enumerate(four))})
    head = read(model_of(ending, rfdetr_inference=noted), class_names=None).head
    assert (head.scores.start, head.scores.stop) == (0, 4)
    noted = json.dumps({"class_id_to_name": dict(enumerate(NAMES))})
    many = model_of(FAMILIES["RF-DETR"][1], 90, rfdetr_inference=noted)
    read(many, class_names=None).assert_right()


def test_cocos_80_names_are_spread_over_its_91_numbers(read):
    model = model_of(lambda f: finished(f, f.box(shares=True), f.logits), classes=91)
    names = read(model, class_names=[f"c{n}" for n in range(80)]).described.class_names
    assert (names[0], names[1], names[13], names[90]) == ("N/A", "c0", "c11", "c79")


@pytest.mark.parametrize("classes", [4, 9])
def test_four_scores_are_not_taken_for_a_box(read, classes):
    model = model_of(lambda f: [f.scores, f.box("xyxy")], classes)
    read(model, class_names=None, task="detector").assert_right()


def test_there_may_be_more_classes_than_places(read):
    names = [f"c{n}" for n in range(601)]
    read(model_of(FAMILIES["YOLOv8"][1], 601), class_names=names).assert_right()


def test_tensors_serve_as_samples(read, tmp_path, caplog):
    images = np.concatenate([feed["x"] for feed in read(family("TensorFlow")).seen.feeds])
    np.save(tmp_path / "images.npy", images)
    with caplog.at_level(logging.INFO):
        options = {"data": tmp_path / "images.npy", "preprocess": None, "task": "detector"}
        assert read(family("TensorFlow"), **options).head.y_first
    assert "16 of 16 boxes moved" in caplog.text


@pytest.mark.parametrize(
    ("name", "metadata", "wanted"),
    [
        ("YOLO26", {"description": "Ultralytics YOLOv10n model"}, ("detector", "yolov10", "yolo")),
        ("YOLOv8", {"description": "YOLO11n trained on /rtdetr/a"}, ("detector", "yolov8", "yolo")),
        ("RT-DETR", {"head": "RTDETRDecoder"}, ("detector", "detr", "rt-detr")),
        ("YOLOv8", {"task": "semantic"}, ("segmenter", None, "yolo")),
    ],
)
def test_what_ultralytics_metadata_says(name, metadata, wanted):
    notes = read_notes(family(name, **ULTRALYTICS | metadata))
    assert (notes.task, notes.head, notes.preset) == wanted


@pytest.mark.parametrize("name", ["YOLOv8", "TFLite", "YOLOv5", "YOLOX", "PP-YOLOE", "DETR"])
def test_the_weights_of_each_head_foretell_its_loss(read, name):
    found, rng = read(family(name)), np.random.default_rng(0)
    original = found.seen.outputs[0]
    measure = detection(Reader(found.head, Finder.SIZE, 1), [original])
    weights = measure.weights(original)
    other = {n: original[n] * rng.uniform(0.99, 1, original[n].shape) for n in weights}
    foretold = sum((weights[n] * np.square(other[n] - original[n])).sum() for n in weights)
    assert measure.errors(original, original) == 0
    assert 0.3 < foretold / measure.errors(original, other) < 3


def test_a_crowd_of_one_class_agrees_with_itself(read):
    starts = np.mgrid[0:96:6, 0:64:6].reshape(2, -1).T
    outputs = {"out 0": np.float32([np.c_[starts, starts + 4, np.full(176, 0.9), np.zeros(176)]])}
    task = Detector(None, None, None, (), {}, Reader(read(family("YOLO26")).head, (96, 64), 1))
    (compared,) = task.compare(outputs, outputs, [Origin("a")])
    assert astuple(compared.counts) == (176, 0, 0)


def test_a_narrowed_detector_may_find_objects_of_no_class(read):
    def narrowed(f):
        return [f.join(f.box(), f.Mul(f.with_objectness(), f.constant([1, 1, 0, 0])))]

    with pytest.raises(OptionError, match="first class for an objectness"):
        read(model_of(narrowed), head="yolov5")
    assert read(model_of(narrowed, **{"slimcast.kept_classes": [0]}), head="yolov5").head.objectness
