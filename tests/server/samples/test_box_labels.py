"""Boxes, in the files and the folders where data sets keep them."""

import json

import numpy as np
import pytest
from msgspec import structs

from slimcast_codec.packages.description import Columns, Head
from slimcast_server.errors import SamplesError
from slimcast_server.samples import Origin, Region, class_labels, find_samples, read_boxes

NAMES = ("cat", "hot dog", "bird")
BOX = [10, 5, 30, 15]  # in an image of 40 by 20
DOG = [[*BOX, 1]]
LINE, FIRST = "1 0.5 0.5 0.5 0.5", "0 0.5 0.5 0.5 0.5"
OUTLINE = "1 0.25 0.25 0.75 0.25 0.5 0.75"
ROBOFLOW = ((0, "pets", "none"), (1, "a", "pets"), (2, "b", "pets"), (3, "c", "pets"))
PLAIN = Head(kind="yolov8", boxes=Columns("y", 7, 0, 4), scores=Columns("y", 7, 4, 7))


def posed(points, values):
    extra = Columns("y", 7 + points * values, 7, 7 + points * values)
    return structs.replace(PLAIN, extra=extra, keypoint_values=values)


def coco(images=None, categories=((7, "Hot Dog"), (9, "cat")), zoom=1, **image):
    """`images` has the category of each file's one box, or None."""
    images, box = images or {"a.jpg": 7}, [zoom * side for side in (10, 5, 20, 10)]
    sides = {"width": 40 * zoom, "height": 20 * zoom}
    return json.dumps(
        {
            "images": [{"id": i, "file_name": f, **sides, **image} for i, f in enumerate(images)],
            "annotations": [
                {"image_id": i, "category_id": category, "bbox": box}
                for i, category in enumerate(images.values())
                if category is not None
            ],
            "categories": [
                dict(zip(("id", "name", "supercategory"), c, strict=False)) for c in categories
            ],
        }
    )


@pytest.fixture
def samples(tmp_path):
    def samples(files, image="data/a.jpg", data="data", labels=None):
        for name, text in {image: "", **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(text.encode())
        return find_samples(tmp_path / data, labels and tmp_path / labels)

    return samples


@pytest.fixture
def boxes(samples):
    def boxes(files, names=NAMES, classes=3, head=PLAIN, **place):
        found = samples(files, **place)
        origins = [Origin(name, (40, 20)) for name in found.names]
        return {
            name: np.c_[truth.corners.round(6), truth.classes].tolist()
            for name, truth in read_boxes(found, origins, names, classes, head).items()
        }

    return boxes


def split(name):
    return {"image": f"{name}/a.jpg", "data": name}


@pytest.mark.parametrize(
    ("files", "options"),
    [
        ({"data/a.txt": LINE}, {}),
        ({"data/a.jpg.txt": f"{LINE}\n{LINE}"}, {}),
        ({"data/A.TXT": "\ufeff\r\n1.0\t0.5 0.5  0.5 0.5 \r\n\r\n"}, {}),
        ({"data/labels/a.txt": LINE}, {"image": "data/images/a.jpg"}),
        ({"labels/val/a.txt": LINE}, split("images/val")),
        ({"elsewhere/a.txt": LINE}, {"labels": "elsewhere"}),
        ({"x/val/a.txt": LINE}, {"image": "data/images/val/a.jpg", "labels": "x"}),
        # Outlines, poses, and either with the number of CVAT's track.
        ({"data/a.txt": OUTLINE}, {}),
        ({"data/a.txt": OUTLINE + " 0.5 0.5" * 15}, {}),
        ({"data/a.txt": f"{OUTLINE} 12"}, {}),
        ({"data/a.txt": f"{LINE} 12"}, {}),
        ({"data/a.txt": LINE + " 0.4 0.4 2 0 0 0"}, {}),
        ({"data/a.txt": LINE + " 0.4 0.4 2 0 0 0 12"}, {}),
        ({"data/a.txt": LINE + " 0.4 0.4" * 3}, {"head": posed(3, 2)}),
        ({"data/a.txt": LINE + " 0.4 0.4", "data/d.yaml": "names: {1: hot dog}\nkpt_shape: 1"}, {}),
        # Lists of classes, as labelImg, Label Studio, CVAT, Roboflow and Ultralytics write them.
        ({"data/a.txt": FIRST, "data/classes.txt": "Hot_Dog\r\ncat\r\n"}, {}),
        ({"labels/a.txt": FIRST, "classes.txt": "hot-dog\ncat"}, split("images")),
        ({"obj_train_data/a.txt": FIRST, "obj.names": "hot dog"}, split("obj_train_data")),
        ({"valid/labels/a.txt": FIRST, "data.yaml": "names: ['hot dog']"}, split("valid/images")),
        ({"labels/val/a.txt": FIRST, "x.yml": "names:\n  0: hot dog"}, split("images/val")),
        ({"data/a.txt": LINE, "classes.txt": "another\nset's", "data/x.yaml": "a: ["}, {}),
        ({"data/a.txt": LINE, "data/classes.txt": "cat\nsausage\nbird"}, {}),
        ({"data/a.txt": LINE, "data/classes.txt": "x\ny\nz"}, {"names": ()}),
        ({"data/a.txt": LINE, "data/data.yaml": "names: ['0', '1', '2']"}, {}),
        ({"data/a.txt": f"{LINE}\n3 .5 .5 .1 .1", "data/x.names": "\n".join([*NAMES, "fox"])}, {}),
        # A model that skips some numbers.
        ({"data/a.txt": FIRST}, {"names": ("N/A", "hot dog", "bird")}),
        ({"data/a.txt": LINE}, {"names": ("N/A", "hot dog", "bird")}),
        (
            {"data/a.txt": f"{FIRST}\n1 .5 .5 .1 .1", "data/x.names": "hot dog\nfox"},
            {"names": ("N/A", "hot dog", "N/A")},
        ),
        # COCO's JSON.
        ({"data/boxes.json": coco(), "data/notes.json": "[]"}, {}),
        ({"annotations/instances_data.json": coco({"frames\\A.JPG": 7}, zoom=3)}, {}),
        ({"annotations/instances_default.json": coco()}, split("images/default")),
        ({"result.json": coco({"images/a.jpg": 7}, width=None, height=None)}, split("images")),
        ({"x.json": coco({"other/a.jpg": 9, "data/a.jpg": 7, "z/a.jpg": 9})}, {"labels": "x.json"}),
        ({"data/x.json": coco({"a.jpg": 3}, ((1, "cat"), (2, "bird"), (3, "hot_dog")))}, {}),
        ({"data/x.json": coco({"a.jpg": 2}, ROBOFLOW)}, {"names": ()}),
        ({"data/x.json": coco({"a.jpg": 1}, ROBOFLOW)}, {"names": (), "classes": 4}),
        ({"data/x.json": coco({"a.jpg": 1}, ((1, "a"), (5, "b")))}, {"names": (), "classes": 9}),
    ],
)
def test_each_way_to_keep_boxes(boxes, files, options):
    assert list(boxes(files, **options).values()) == [DOG]


@pytest.mark.parametrize(
    ("files", "options", "cause"),
    [
        ({"data/a.txt": "1 20 10 20 10"}, {}, "Line 1 of .*a.txt"),
        ({"data/a.txt": f"{LINE}\n3 0.5 0.5 0.5 0.5"}, {}, "Line 2 .*class under 3"),
        ({"data/a.txt": "1 0,5 0,5 0,5 0,5"}, {}, "Line 1"),
        ({"data/a.txt": "1 0.5 0.5 nan 0.5"}, {}, "Line 1"),
        ({"data/a.txt": "1 0.5 0.5 -0.1 0.5"}, {}, "Line 1"),
        ({"data/a.txt": LINE, "data/labels/a.txt": FIRST}, {}, "Both .* label a.jpg"),
        ({"x/a.txt": LINE, "data/b/a.jpg": ""}, {"labels": "x"}, "could label a.jpg or b/a.jpg"),
        ({"data/a.txt": LINE, "data/classes.txt": "bird\nfox\ncat"}, {}, "classes.txt has 'fox'"),
        ({"data/a.txt": LINE, "data/classes.txt": "cat"}, {}, "no name for class 1"),
        ({"data/a.txt": LINE, "data/a.names": "x", "data/b.names": "y"}, {}, "different classes"),
        ({"data/a.txt": LINE, "data/data.yaml": "names: [cat"}, {}, "data.yaml has no readable"),
        ({"data/x.json": coco(), "data/y.json": coco()}, {}, "Two files"),
        ({"data/x.json": coco(categories=((7, "fox"),))}, {}, "'fox'.*--class-names"),
        ({"data/x.json": coco({"a.jpg": 1}, ROBOFLOW)}, {"names": (), "classes": 9}, "not clear"),
        ({"data/x.json": coco({"x/a.jpg": 7, "y/a.jpg": 9})}, {}, "both x/a.jpg and y/a.jpg"),
        (
            {"x.json": coco(), "data/b/a.jpg": ""},
            {"image": "data/c/a.jpg", "labels": "x.json"},
            "could be",
        ),
        ({"data/x.json": coco({"a.jpg": 7, "b.jpg": 9}, id=0)}, {}, "two images the id 0"),
        ({"data/x.json": coco(width=20, height=40)}, {}, "on its side"),
        ({"data/x.json": coco()[:-9]}, {}, "not COCO's JSON"),
        ({"data/x.json": coco(dict.fromkeys("abc", 7), width=21)}, {}, "two corners"),
        ({"x.json": coco({"b.jpg": 7})}, {"labels": "x.json"}, "none of the images"),
    ],
)
def test_boxes_in_doubt_are_refused(boxes, files, options, cause):
    with pytest.raises(SamplesError, match=cause):
        boxes(files, **options)


def test_an_image_never_gets_the_boxes_of_its_namesake_in_another_folder(boxes):
    listed = coco({"one/a.jpg": 7, "two/a.jpg": 9, "two/b.jpg": 9})
    files = {"one/b.jpg": "", "x.json": listed}
    assert boxes(files, labels="x.json", **split("one")) == {"a.jpg": DOG}


def test_each_folder_has_its_own_file_of_boxes(boxes):
    files = {"data/x/_.json": coco(), "data/y/_.json": coco({"a.jpg": 9}), "data/y/a.jpg": ""}
    assert boxes(files, image="data/x/a.jpg") == {"x/a.jpg": DOG, "y/a.jpg": [[*BOX, 0]]}


def test_a_folder_that_nobody_labelled_is_not_taken_for_empty(boxes):
    files = {"data/a.txt": LINE, "data/b.jpg": "", "data/c.jpg": "", "data/c.txt": ""}
    assert boxes(files | {"data/new/d.jpg": ""}) == {"a.jpg": DOG, "b.jpg": [], "c.jpg": []}


@pytest.mark.parametrize(
    ("files", "told"),
    [
        ({"data/a.xml": "<annotation/>"}, "a.xml are not used"),
        ({"data/a.json": '{"shapes": []}'}, "a.json are not used"),
        ({"data/labels/1f3c-a.txt": LINE}, "1f3c-a.txt are not used"),
        ({"data/_annotations.csv": "filename,xmin\na.jpg,3"}, "_annotations.csv are not used"),
        ({"data/annotations.xml": '<image name="a.jpg"/>'}, "annotations.xml are not used"),
        ({"data/x.json": coco({"b.jpg": 7})}, "x.json is not used"),
        ({"data/x.json": coco(), "data/a.txt": LINE}, "x.json instead"),
        ({"data/x.json": coco(), "data/b.jpg": ""}, "such as b.jpg, are not in"),
        ({"data/a.txt": LINE, "data/b.jpg": "", "data/b (1).txt": LINE}, "b (1).txt, match no"),
        ({"data/README.txt": "Frames", "data/camera.json": "{}"}, None),
    ],
)
def test_labels_that_go_unused_are_named(boxes, files, told, caplog):
    boxes(files)
    warnings = [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]
    assert [told in each for each in warnings] == ([True] if told else [])


def test_a_classifiers_table_that_goes_unused_is_named(samples, caplog):
    assert class_labels(samples({"train.csv": "file,label\na.jpg,cat"}, **split("images"))) == {}
    assert "train.csv are not used" in caplog.text


def test_every_file_of_labels_counts_as_an_input(samples, tmp_path):
    files = dict.fromkeys(
        ["labels/val/a.txt", "masks/val/a.png", "annotations/x.json", "d.yaml"], ""
    )
    found = samples(files, **split("images/val"))
    assert {tmp_path / name for name in files} <= set(found.paths())


MASKED = structs.replace(PLAIN, extra=Columns("y", 9, 7, 9), prototypes="maps")
TURNED = structs.replace(PLAIN, angle=Columns("y", 8, 7, 8))
RUNS = {"size": [20, 40], "counts": [205, 10, *[10, 10] * 19, 205]}
RING = [10, 5, 30, 5, 30, 15, 10, 15]
CORNERS = "1 .25 .25 .75 .25 .75 .75 .25 .75"


def annotated(zoom=1, **fields):
    document = json.loads(coco(zoom=zoom))
    document["annotations"][0] |= fields
    return {"data/boxes.json": json.dumps(document)}


@pytest.fixture
def truth(samples):
    return lambda files, head: read_boxes(
        samples(files), [Origin("a.jpg", (40, 20))], NAMES, 3, head
    )["a.jpg"]


@pytest.mark.parametrize(
    "files",
    [
        {"data/a.txt": CORNERS},
        {"data/a.txt": f"{CORNERS} .25 .25 7"},
        annotated(segmentation=[RING, [1, 1]]),
        annotated(segmentation=RING),
        annotated(3, segmentation=[[3 * each for each in RING]]),
        annotated(segmentation=RUNS),
        annotated(2, segmentation={"size": [40, 80], "counts": [810, *[20] * 79, 810]}),
    ],
)
def test_each_form_of_a_mask_gives_the_same_pixels(truth, files):
    found, wanted = truth(files, MASKED), Region(10, 5, np.ones((10, 20), bool))
    region = found.shapes[0]["mask"].region((40, 20))
    assert found.kinds == ["mask"] and region.area == region.shared(wanted) == 200


@pytest.mark.parametrize(
    "files", [{"data/a.txt": CORNERS}, annotated(segmentation=[RING + RING[:2]])]
)
def test_four_corners_are_a_rotated_box(truth, files):
    assert truth(files, TURNED).shapes[0]["rotated"].ravel().tolist() == RING


@pytest.mark.parametrize("values", [2, 3])
@pytest.mark.parametrize(
    "files",
    [
        {"data/a.txt": f"{LINE} .5 .5 2 0 0 0 .25 .25 1"},
        {"data/a.txt": f"{LINE} .5 .5 2 .9 .9 0 .25 .25 1 12"},
        {
            "data/a.txt": f"{LINE} .5 .5 0 0 .25 .25",
            "data/d.yaml": f"names: {[*NAMES]}\nkpt_shape:",
        },
        annotated(2, keypoints=[40, 20, 2, 0, 0, 0, 20, 10, 1], area=None),
    ],
)
def test_each_form_of_a_pose_gives_the_same_points(truth, files, values):
    found = truth(files, posed(3, values))
    pose = found.shapes[0]["keypoint"]
    assert found.kinds == ["keypoint"] and pose.labelled.tolist() == [True, False, True]
    assert pose.points[pose.labelled].tolist() == [[20, 10], [10, 5]]


@pytest.mark.parametrize(
    ("files", "head", "warning"),
    [
        ({"data/a.txt": LINE}, MASKED, ""),
        (annotated(segmentation=[], keypoints=None), posed(3, 3), ""),
        (annotated(segmentation="not for a plain detector"), PLAIN, ""),
        ({"data/a.txt": f"{LINE} .5 .5 2"}, posed(3, 3), "1 keypoints and the model has 3"),
        ({"data/a.txt": OUTLINE}, TURNED, "no outline of four corners, so there is no rotated mAP"),
        ({"data/a.txt": f"{OUTLINE}\n{LINE}\n{FIRST}"}, MASKED, "2 of the 3 labelled objects"),
    ],
)
def test_labels_without_the_models_shapes_still_give_boxes(truth, caplog, files, head, warning):
    found = truth(files, head)
    assert not found.kinds and found.corners[0].tolist() == BOX
    assert warning in caplog.text and bool(warning) == bool(caplog.text)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (annotated(segmentation=[RING[:-1]]), "not pairs"),
        (annotated(segmentation=[["NaN", *RING[1:]]]), "faulty annotation"),
        (annotated(segmentation={**RUNS, "size": [40, 20]}), "is 20 by 40"),
        (annotated(segmentation={**RUNS, "counts": [5, 10**30]}), "do not add up"),
        (annotated(segmentation={**RUNS, "counts": "o" * 99}), "compressed form"),
        (annotated(keypoints=[1, 2]), "not triples"),
        ({"data/a.txt": f"{LINE} 20 10 2"}, "keypoint that is not in normalised"),
    ],
)
def test_a_faulty_shape_is_refused_by_name(truth, files, cause):
    with pytest.raises(SamplesError, match=cause):
        truth(files, structs.replace(posed(1, 3), angle=TURNED.angle))
