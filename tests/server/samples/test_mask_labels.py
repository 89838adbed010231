"""Masks, however they are stored and wherever data sets keep them."""

import numpy as np
import pytest
from PIL import Image

from slimcast_server.errors import SamplesError
from slimcast_server.samples import find_masks, find_samples, mask_legend, read_mask

BLACK, WHITE, RED, BLUE = (0, 0, 0), (255, 255, 255), (250, 0, 0), (0, 0, 250)
NAMES = ("background", "road", "car")


def stored(row, form):
    """Make a mask of one row of greys or colours. `form` is a mode, or a palette."""
    colours = [(each,) * 3 if isinstance(each, int) else each for each in row]
    if form == "I;16":
        return Image.fromarray(np.uint16([row]))
    if form == "optimised":  # a palette of just the colours that this mask has
        form = sorted(set(colours), reverse=True)
    if isinstance(form, str):
        return Image.fromarray(np.uint8([colours])).convert(form)
    image = Image.fromarray(np.uint8([[form.index(each) for each in colours]]))
    image.putpalette(np.ravel(form).tolist())
    return image


@pytest.fixture
def read(tmp_path):
    def read(rows, classes, form="RGB", names=()):
        paths = [tmp_path / f"{number}.png" for number in range(len(rows))]
        for path, row in zip(paths, rows, strict=True):
            stored(row, form).save(path)
        legend = mask_legend(paths, names, classes)
        return [read_mask(path, (3, 1), classes, legend)[0].tolist() for path in paths]

    return read


@pytest.mark.parametrize("form", ["L", "LA", "I;16", "RGB", "RGBA", "optimised"])
def test_greys_are_classes_however_they_are_stored(read, form):
    assert read([[0, 2, 255], [1, 1, 2]], 3, form) == [[0, 2, -1], [1, 1, 2]]
    assert read([[0, 255, 255], [255] * 3], 2, form) == [[0, 1, 1], [1, 1, 1]]
    assert read([[0, 0, 255], [0, 1, 255]], 2, form) == [[0, 0, -1], [0, 1, -1]]
    with pytest.raises(SamplesError, match=r"1\.png has class 9"):
        read([[0, 0, 1], [0, 9, 1]], 3, form)
    with pytest.raises(SamplesError, match="only black and white"):
        read([[0, 0, 255]] * 2, 3, form)


@pytest.mark.parametrize("form", ["RGB", "optimised"])
def test_pascal_vocs_colours(read, form):
    person, car, border = (192, 128, 128), (128, 128, 128), (224, 224, 192)
    assert read([[BLACK, person, border], [car] * 3], 21, form) == [[0, 15, -1], [7, 7, 7]]


def test_other_colours_need_one_palette_or_a_list(read, tmp_path):
    rows = [[BLACK, RED, BLUE], [BLACK, BLACK, BLUE]]
    assert read(rows, 3, [BLACK, BLUE, RED]) == [[0, 2, 1], [0, 0, 1]]
    for form in ("RGB", "optimised"):
        with pytest.raises(SamplesError, match=r"#fa0000.*labelmap\.txt"):
            read(rows, 3, form)
    lines = "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncar:0,0,250::\nroad:250,0,0::\n"
    (tmp_path / "labelmap.txt").write_text(lines)
    assert read(rows, 3, names=NAMES) == [[0, 1, 2], [0, 0, 2]]
    assert read([[0, 1, 2]], 3, names=NAMES) == [[0, 2, 1]]


def test_masks_that_cannot_be_right(read, tmp_path):
    with pytest.raises(SamplesError, match="size"):
        read([[0, 1]], 3)
    with pytest.raises(SamplesError, match="transparency"):
        read([[(0, 0, 0, 0), (0, 0, 0, 255), (0, 0, 0, 0)]], 2, "RGBA")
    (tmp_path / "_classes.csv").write_text("Class, Pixel Value\nroad, 1")
    with pytest.raises(SamplesError, match="names no class"):
        read([[0, 1, 2]], 3)


def lay_out(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        stored([0, 1, 2], "RGB").save(folder / name)
    return find_samples(folder)


def test_roboflows_masks_are_labels_and_follow_its_list(tmp_path):
    (tmp_path / "_classes.csv").write_text("Pixel Value, Class\n0, background\n1, car\n2, road")
    files = lay_out(tmp_path, ["a.rf.1.jpg", "a.rf.1_mask.png", "b.png", "b_mask.png"])
    masks = find_masks(files)
    assert files.names == tuple(masks) == ("a.rf.1.jpg", "b.png")
    legend = mask_legend(list(masks.values()), NAMES, 3)
    assert read_mask(masks["b.png"], (3, 1), 3, legend).tolist() == [[0, 2, 1]]


def test_no_mask_of_cvats_is_a_sample(tmp_path):
    masks = ["SegmentationClass/a.png", "SegmentationClass/gone.png", "SegmentationObject/a.png"]
    files = lay_out(tmp_path, ["JPEGImages/a.PNG", *masks])
    assert files.names == ("JPEGImages/a.PNG",)
    assert find_masks(files) == {"JPEGImages/a.PNG": tmp_path / masks[0]}


def test_masks_of_other_names_are_no_samples_and_are_pointed_out(tmp_path, caplog):
    files = lay_out(tmp_path, ["images/a.jpg", "masks/a_gt.png"])
    assert files.names == ("images/a.jpg",) and find_masks(files) == {}
    assert "a_gt.png are not used" in caplog.text


def test_a_class_of_face_masks_is_no_folder_of_labels(tmp_path):
    assert len(lay_out(tmp_path, ["faces/1.png", "masks/1.png", "masks/2.jpg"]).names) == 3
