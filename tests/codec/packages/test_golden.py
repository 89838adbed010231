"""Files of each format version. They never change, and every later release must open them."""

import hashlib
import io

import onnxruntime
import pytest

from slimcast_client.runtimes.onnx_runtime import keep_integers_exact
from slimcast_codec.packages import selftest
from slimcast_codec.packages.bundle import Bundle
from slimcast_codec.packages.description import Columns, Maps
from slimcast_codec.packages.package import Package
from slimcast_codec.packages.patch import apply_patch
from slimcast_codec.packages.rebuild import rebuild
from slimcast_codec.releases.targets import Target
from slimcast_codec.weights import entropy, trellis
from tests.support import reference
from tests.support.golden import GOLDEN
from tests.support.packages import tiny_package

MODELS = {
    "cnn-fp16": "123b6b6a2374ce0265384e4c88a1c8ca6f6e1a0a3d50a17777a571299a52df04",
    "cnn-next": "d44fc84230662629a3916da80a5af4ef62a5b029d0b3912b6b34cb2fc2de6476",
    "cnn": "09952e6b8b2de80f7f56b32e2333b3245d4fffdfd2dd51838f6d73bdd7d35221",
    "detector": "ad4493edfada18bd7b16d368363a62a2de47c225f7bd4a1356baa2b4bee63d92",
    "rotated": "9b5bc9114c021c9f316f4b1472fef3e1fa17c0d67fdf2c95a93dacf80d53352e",
    "segmenter": "da1f20a1a930341a64e1cb00497de92947cc4a2ec8c11e0f5eb1bd694864fb91",
    "every-mode": "75c0cfaa74dfc1838053de58f70558a21a4031c6bcffa5cb6cd239c0eea8a053",
    "trellis": "632f1ccae0e1d13a7b9fbbd1a9be4a7d514764545d2586871001745e2f4f3827",
    "int8-cpu": "ff03a16ba6a7a8919e7dc1a61e733f129826a3f9b490d68e708ebb66fe0801b6",
    "int8-tensorrt": "e0e8ec2f1ce23729de80a816872e00cd1d994edf35e80933495a1189f636e869",
    "lossless": "a9c8d215cd479dcc7430a52342d829e04f346f039577d71e26d8bee3196c3983",
}


def rebuilt(path):
    with Package(path) as package:
        rebuild(package, model := io.BytesIO())
    return model.getvalue()


@pytest.mark.parametrize("name", MODELS)
def test_a_package_rebuilds_to_the_same_bytes_and_passes_its_self_test(name):
    path = GOLDEN / f"{name}.slim"
    model = rebuilt(path)
    assert hashlib.sha256(model).hexdigest() == MODELS[name]
    assert reference.decode(path.read_bytes()) == model

    with Package(path) as package:
        test = package.description.self_test
        keep_integers_exact(settings := onnxruntime.SessionOptions(), package.description)
    session = onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])
    assert test.sketches
    selftest.check(test, {"y": session.run(None, selftest.inputs(test))[0]})


def test_they_hold_every_mode_and_a_trellis_with_faults(monkeypatch):
    modes, run = set(), reference.run

    def spy(block, count):
        modes.add(block.getvalue()[block.tell()])
        return run(block, count)

    monkeypatch.setattr(reference, "run", spy)
    reference.decode((GOLDEN / "every-mode.slim").read_bytes())
    assert modes == {entropy.ZEROS, entropy.WIDE, entropy.SPARSE, *entropy.DIGITS_PER_BYTE}
    with Package(GOLDEN / "trellis.slim") as package:
        path = trellis.find(package.block(1).matrix)
    assert path.lag == 2 and path.faults.any() and path.coded[0] not in (0, 255)


@pytest.mark.parametrize(
    ("name", "sha256"),
    [
        ("cnn", MODELS["cnn-next"]),
        ("retrained", "47d8b9e5e4ca5e45869b7dbd3410dc2a4d3d64f31ffb282b008d9a75ca379b2a"),
        ("detector", "1cf6f87a6876bf52b9829232393245eea6321c25de11c02deb15499d6e7dfeee"),
    ],
)
def test_a_patch_gives_the_next_release(tmp_path, name, sha256):
    old, patch = GOLDEN / f"{name}.slim", GOLDEN / f"{name}-next.patch"
    with Package(old) as base, (tmp_path / "next.slim").open("wb") as out:
        apply_patch(base, patch, out)
    model = rebuilt(tmp_path / "next.slim")
    assert hashlib.sha256(model).hexdigest() == sha256
    assert reference.patched(old.read_bytes(), patch.read_bytes()) == model


def test_what_version_2_adds_is_read():
    with Package(GOLDEN / "detector.slim") as detector:
        head = detector.description.head
    with Package(GOLDEN / "segmenter.slim") as segmenter:
        maps, how = segmenter.description.maps, segmenter.description.preprocessing
    assert detector.version == segmenter.version == 2
    assert (head.extra, head.keypoint_values, head.overlap) == (Columns("y", 10, 7, 10), 3, 0.7)
    assert maps == Maps("y", "softmax", 3, "nhwc")
    assert (how.resize, how.interpolation, how.pad) == ("line", "opencv", 127.5)


def test_what_version_3_adds_is_read():
    with Package(GOLDEN / "rotated.slim") as rotated, Bundle(GOLDEN / "variants.slim") as varied:
        head, inputs = rotated.description.head, rotated.description.inputs
        cpu, jetpack5 = varied.members
        varied.extract(jetpack5, package := io.BytesIO())
    assert rotated.version == varied.version == 3
    assert (head.angle, head.top_left, head.y_first) == (Columns("y", 7, 6, 7), True, True)
    assert [port.name for port in inputs] == ["x", "scale_factor"]
    assert (cpu.name, cpu.model.sha256) == ("", MODELS["cnn"])
    assert jetpack5.target == Target("jetpack5", "tensorrt", (8, 5), "fp16")
    assert package.getvalue() == (GOLDEN / "cnn-fp16.slim").read_bytes()


def test_the_self_tests_input_is_the_same_everywhere():
    with Package(GOLDEN / "cnn.slim") as package:
        x = selftest.inputs(package.description.self_test)["x"]
    assert hashlib.sha256(x.tobytes()).hexdigest().startswith("92e1fbfdb8956d42")


def test_what_is_written_today_follows_the_formats_page(tmp_path):
    path = tiny_package(tmp_path / "new.slim", width=48)
    assert reference.decode(path.read_bytes()) == rebuilt(path)
