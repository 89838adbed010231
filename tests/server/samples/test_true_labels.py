"""Boxes and masks, in the files and the folders where data sets keep them."""

import json

import numpy as np
import pytest
from PIL import Image

from slimcast_server.errors import SamplesError
from slimcast_server.samples import Origin, find_samples, read_boxes, read_mask

NAMES = ("cat", "dog")
DOG = [[10, 5, 30, 15]]  # in an image of 40 by 20
LINE = "1 0.5 0.5 0.5 0.5"


def coco(file="a.jpg", categories=((7, "Dog"), (9, "cat")), zoom=1):
    box = [zoom * side for side in (10, 5, 20, 10)]
    return json.dumps(
        {
            "images": [{"id": 4, "file_name": file, "width": 40 * zoom, "height": 20 * zoom}],
            "annotations": [{"image_id": 4, "category_id": 7, "bbox": box}],
            "categories": [{"id": number, "name": name} for number, name in categories],
        }
    )


@pytest.fixture
def boxes(tmp_path):
    def boxes(files, image="data/a.jpg", data="data", labels=None):
        for name, text in {image: "", **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(text.encode())
        found = find_samples(tmp_path / data, labels and tmp_path / labels)
        (truth,) = read_boxes(found, [Origin(found.names[0], (40, 20))], NAMES, 2, 0).values()
        return truth.corners.round(6).tolist(), truth.classes.tolist()

    return boxes


@pytest.mark.parametrize(
    ("files", "place"),
    [
        ({"data/a.txt": LINE}, {}),
        ({"data/A.TXT": "\ufeff\r\n1.0\t0.5 0.5  0.5 0.5 \r\n\r\n", "data/classes.txt": "x"}, {}),
        ({"data/a.txt": "1 0.25 0.25 0.75 0.25 0.5 0.75"}, {}),  # an outline
        ({"data/labels/a.txt": LINE}, {"image": "data/images/a.jpg"}),
        ({"labels/val/a.txt": LINE}, {"image": "images/val/a.jpg", "data": "images/val"}),
        ({"elsewhere/a.txt": LINE}, {"labels": "elsewhere"}),
        ({"data/boxes.json": coco(), "data/notes.json": "[]"}, {}),
        ({"annotations/instances_data.json": coco("frames\\A.JPG", zoom=3)}, {}),
        ({"x.json": coco(categories=((2, "one"), (7, "two")))}, {"labels": "x.json"}),
    ],
)
def test_each_way_to_keep_boxes(boxes, files, place):
    assert boxes(files, **place) == (DOG, [1])


@pytest.mark.parametrize(
    ("files", "labels", "cause"),
    [
        ({"data/a.txt": "1 20 10 20 10"}, None, "Line 1 of .*a.txt"),
        ({"data/a.txt": f"{LINE}\n2 0.5 0.5 0.5 0.5"}, None, "Line 2 .*class under 2"),
        ({"data/a.txt": "1 0,5 0,5 0,5 0,5"}, None, "Line 1"),
        ({"data/x.json": coco(), "data/y.json": coco()}, None, "Two files"),
        ({"data/x.json": coco(categories=((7, "fox"),))}, None, "--class-names"),
        ({"x.json": coco("b.jpg")}, "x.json", "none of the images"),
        ({"x.json": "{"}, "x.json", "not COCO's JSON"),
    ],
)
def test_boxes_in_doubt_are_refused(boxes, files, labels, cause):
    with pytest.raises(SamplesError, match=cause):
        boxes(files, labels=labels)


@pytest.mark.parametrize("mode", ["L", "P", "RGB"])
def test_masks(tmp_path, mode):
    def read(values, classes, size=(3, 1)):
        Image.fromarray(np.uint8([values])).convert(mode).save(tmp_path / "a.png")
        return read_mask(tmp_path / "a.png", size, classes).tolist()

    assert read([0, 2, 255], 3) == [[0, 2, -1]]
    assert read([0, 255, 255], 2) == [[0, 1, 1]]
    with pytest.raises(SamplesError, match="has class 9"):
        read([0, 9, 1], 3)
    with pytest.raises(SamplesError, match="size"):
        read([0, 1, 1], 3, (6, 2))
