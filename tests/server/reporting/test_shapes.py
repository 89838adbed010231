"""`pack` and `report` on detectors that give masks, keypoints or angles."""

import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from slimcast_server import packing
from slimcast_server.cli import main
from tests.support.detectors import CELLS, NAMES, SIDE, _features
from tests.support.graphs import Builder
from tests.support.photos import photo_folder

TASKS = {"mask": "segment", "keypoint": "pose", "rotated": "obb"}


def exported(kind, path, sign=1):
    """Save a model as Ultralytics lays it out. A `sign` of -1 ruins its shapes, and no box."""
    b = Builder()
    h, centres = _features(b), np.mgrid[4:SIDE:8, 4:SIDE:8][::-1].reshape(1, 2, CELLS)

    def columns(starts, gain):
        weights, flat = b.weight(len(starts), 48, 1, 1, gain=gain), [1, len(starts), CELLS]
        return b.Reshape(b.Conv(h, weights, b.constant(starts)), b.constant(flat, "int64"))

    parts = [b.Add(columns([0, 0], 1), b.constant(centres)), columns([20, 6], 1)]
    parts.append(b.Sigmoid(columns([-6] * len(NAMES), 4)))
    extra = b.Mul(columns([0.8] if kind == "rotated" else [4] * 32, 0.2), b.constant(sign))
    parts.append(
        b.Add(extra, b.constant(np.tile(centres, (1, 16, 1)))) if kind == "keypoint" else extra
    )
    b.Concat(*parts, axis=1, out="y")
    outputs = {"y": [1, 4 + len(NAMES) + (1 if kind == "rotated" else 32), CELLS]}
    if kind == "mask":
        b.Conv(h, b.weight(32, 48, 1, 1), out="maps")
        outputs["maps"] = [1, 32, 8, 8]
    model = b.model({"x": [1, 3, SIDE, SIDE]}, outputs)
    notes = {"stride": "8", "names": str(dict(enumerate(NAMES))), "imgsz": str([SIDE, SIDE])}
    notes |= {"task": TASKS[kind]} | ({"kpt_shape": "[16, 2]"} if kind == "keypoint" else {})
    onnx.helper.set_model_props(model, notes)
    onnx.save(model, path)
    return path


@pytest.mark.usefixtures("quick_reports")
@pytest.mark.parametrize("kind", TASKS)
def test_a_release_whose_shapes_are_ruined_fails_the_gate(tmp_path, kind):
    good, bad = (exported(kind, tmp_path / f"{sign}.onnx", sign) for sign in (1, -1))
    packing.pack(bad, package := tmp_path / "bad.slim", lossless=True)
    data, page = photo_folder(tmp_path / "photos", 10), tmp_path / "page.html"
    options = ["--data", data, "--max-drop", 0.5, "--json", "--show-images", "-o", page]
    result = CliRunner().invoke(main, [*map(str, ["report", good, package, *options])])
    assert result.exit_code == 1 and f"Failed: {kind} agreement fell by" in result.stderr
    found = json.loads(result.stdout)
    (shape,), gate = found["fidelity"]["shapes"], found["gate"]
    assert shape["kind"] == kind and gate["drop"] > 50
    assert [(each["figure"], each["passed"]) for each in gate["others"]] == [("agreement", True)]
    assert f"The {kind} agreement" in page.read_text() and "Rebuilt: " in page.read_text()
