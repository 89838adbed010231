"""Inputs that describe the image are filled in, by `pack` and on the device."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from slimcast_client.vision import second_inputs
from slimcast_codec.packages.description import Port, Preprocessing
from slimcast_codec.packages.package import Package
from slimcast_server.errors import OptionError
from slimcast_server.packing import pack
from tests.support.detectors import SIDE, detector
from tests.support.graphs import Builder
from tests.support.photos import photo_folder
from tests.support.site import NAME, Site


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return photo_folder(tmp_path_factory.mktemp("frames") / "photos", 64)


def scaled_by(name, shape=(1, 2)):
    """The small detector, with a first input of the sides to which it scales its boxes."""
    plain, b = detector(), Builder()
    b.nodes, b.tensors = list(plain.graph.node), list(plain.graph.initializer)
    zoom = b.Div(b.Cast(b.Reshape(name, b.constant([1, -1, 1], "int64")), to=1), b.constant(SIDE))
    b.Mul("y", b.Concat(zoom, zoom, b.constant(np.ones((1, 3, 1))), axis=1), out="z")
    inputs = {name: (TensorProto.INT64, list(shape)), "x": [1, 3, SIDE, SIDE]}
    model = b.model(inputs, {"z": [1, 7, 64]})
    model.metadata_props.extend(plain.metadata_props)
    return model


def served(model, folder, **options):
    folder.mkdir()
    onnx.save(model, folder / "m.onnx")
    site = Site(folder, folder / "store")
    site.publish(pack(folder / "m.onnx", folder / "m.slim", **options).path)
    site.update(runtime="cpu")
    return site.device().load(NAME, "cpu")


@pytest.mark.parametrize("shape, with_data", [((1, 2), True), ((2,), False)])
def test_a_model_that_asks_for_the_size_gives_the_same_boxes(shape, with_data, photos, tmp_path):
    options = {"lossless": True, "data": photos if with_data else None}
    plain = served(detector(), tmp_path / "plain", **options)
    sized = served(scaled_by("orig_target_sizes", shape), tmp_path / "sized", **options)

    paths = sorted(photos.iterdir())[:8]
    expected = [plain.detect(path) for path in paths]
    assert any(expected)
    assert [sized.detect(path) for path in paths] == expected
    assert np.array_equal(sized(sized.prepare(paths[0])), plain(plain.prepare(paths[0])))
    for name, version in (("plain", 2), ("sized", 3)):
        with Package(tmp_path / name / "m.slim") as package:
            assert package.description.format_version == version


@pytest.mark.parametrize(
    "name, shape, cause",
    [("zoom", (1, 2), "inputs are zoom, x"), ("scale_factor", (1, 4), "cannot be filled in")],
)
def test_an_input_that_is_not_understood_is_named(name, shape, cause, photos, tmp_path):
    onnx.save(scaled_by(name, shape), tmp_path / "m.onnx")
    with pytest.raises(OptionError, match=cause):
        pack(tmp_path / "m.onnx", tmp_path / "m.slim", data=photos, preprocess="yolo")


def test_each_family_gets_the_sides_in_its_own_order():
    ports = [
        Port("im_shape", "float32", (None, 2)),
        Port("image", "float32", (None, 3, 32, 64)),
        Port("scale_factor", "float32", (None, 2)),
        Port("orig_target_sizes", "int64", (None, 2)),
        Port("pixel_mask", "int64", (None, 4, 4)),
    ]
    filled = second_inputs(ports, Preprocessing(32, 64, "corner"))
    assert {name: array.tolist() for name, array in filled.items()} == {
        "im_shape": [[32, 64]],
        "scale_factor": [[1, 1]],
        "orig_target_sizes": [[64, 32]],
        "pixel_mask": [[[1, 1, 1, 1]] * 4],
    }
