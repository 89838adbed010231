"""A segmenter's axes are proved by shifting its samples."""

import numpy as np
import onnx
import pytest

from slimcast_server import packing
from tests.support.graphs import Builder
from tests.support.photos import photo_folder

SIDE, CELLS = 32, 16
TO_LAYOUT = {"nchw": [0, 1, 2, 3], "nhwc": [0, 2, 3, 1], "ncwh": [0, 1, 3, 2]}


def segmenter(count, takes="nchw", gives="nchw", prior=0.0, ending="Identity", region=1):
    """`prior` is the size of a pattern that stays in its place whatever the image."""
    b = Builder()
    image = b.Transpose("x", perm=np.argsort(TO_LAYOUT[takes]).tolist())
    logits = b.Conv(image, b.weight(count, 3, 2, 2, name="scores", gain=20), strides=[2, 2])
    logits = b.Mul(logits, b.constant(region))
    fixed = np.random.default_rng(0).normal(0, prior, (count, CELLS, CELLS))
    b.Transpose(
        getattr(b, ending)(b.Add(logits, b.constant(fixed))), perm=TO_LAYOUT[gives], out="y"
    )
    return b.model({"x": np.take([1, 3, SIDE, SIDE], TO_LAYOUT[takes]).tolist()}, {"y": None})


@pytest.fixture
def maps_in(packed, tmp_path):
    photos = photo_folder(tmp_path / "photos", 8)

    def maps_in(model, data=photos, **options):
        options |= {"task": "segmenter", "preprocess": "unit", "lossless": True}
        return packing.inspect(packed(model, data=data, **options).result.path).maps

    return maps_in


@pytest.mark.parametrize("takes", ["nchw", "nhwc"])
@pytest.mark.parametrize("gives", ["nchw", "nhwc"])
@pytest.mark.parametrize(("count", "options"), [(CELLS, {}), (CELLS + 2, {"data": None})])
def test_classes_as_many_as_a_side_are_told_from_it(maps_in, takes, gives, count, options):
    maps = maps_in(segmenter(count, takes, gives), **options)
    assert (maps.count, maps.layout) == (count, gives)


def test_what_stays_in_its_place_does_not_hide_what_moves(maps_in):
    assert maps_in(segmenter(CELLS, gives="nhwc", prior=100)).layout == "nhwc"


@pytest.mark.parametrize("rows", [2, 6])
def test_maps_that_are_masked_but_for_a_band_are_proved_in_it(maps_in, rows):
    band = np.arange(CELLS)[:, None] < rows
    assert maps_in(segmenter(CELLS, gives="nhwc", region=band)).layout == "nhwc"
    with pytest.raises(packing.OptionError, match="maps move with the image"):
        maps_in(segmenter(3, gives="ncwh", region=band))


def test_maps_on_their_side_are_refused(maps_in):
    with pytest.raises(packing.OptionError, match=r"tried 'y' as 3 maps in nchw.*--task other"):
        maps_in(segmenter(3, gives="ncwh"))


def test_a_mask_that_no_sample_marks_needs_no_proof(maps_in):
    b = Builder()
    logits = b.Conv("x", b.weight(2, 3, 1, 1, name="scores"), b.constant([100, 0]))
    b.ArgMax(logits, axis=1, out="y")
    model = b.model({"x": [1, 3, SIDE, SIDE]}, {"y": (onnx.TensorProto.INT64, None)})
    assert maps_in(model).values == "classes"


def test_one_map_of_whole_numbers_is_classes(maps_in):
    assert maps_in(segmenter(1, ending="Round")).values == "classes"
