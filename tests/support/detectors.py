"""A small detector and a small segmenter, whose answers really depend on the photo."""

import numpy as np
import onnx

from tests.support.graphs import Builder

SIDE, CELLS = 64, 64  # pixels, and places in a grid of 8 by 8
NAMES = ("cat", "dog", "bird")


def _features(b):
    h = b.Sub("x", b.constant(0.5))
    for index, (width, inputs) in enumerate(((16, 3), (32, 16), (48, 32))):
        weights = b.weight(width, inputs, 3, 3, name=f"layer {index}", gain=2.5)
        h = b.Tanh(b.Conv(h, weights, strides=[2, 2], pads=[1] * 4))
    return h


def detector(seed=0, keypoints=0, bias=-6.0, metadata=True, shape=None):
    """Laid out as Ultralytics exports a YOLOv8: (1, 4 + classes + 3 * keypoints, cells)."""
    b = Builder(seed)
    h, centres = _features(b), np.mgrid[4:SIDE:8, 4:SIDE:8][::-1].reshape(1, 2, CELLS)

    def columns(count, name, gain=1.0, start=0.0):
        weights = b.weight(count, 48, 1, 1, name=name, gain=gain)
        flat = b.constant([1, count, CELLS], "int64")
        return b.Reshape(b.Conv(h, weights, b.constant([start] * count)), flat)

    parts = [
        b.Add(columns(2, "centres", 3), b.constant(centres)),
        columns(2, "sizes", 2, 10),
        b.Sigmoid(columns(len(NAMES), "scores", 4, bias)),
    ]
    for index in range(keypoints):
        parts.append(b.Add(columns(2, f"point {index}", 3), b.constant(centres)))
        parts.append(b.Sigmoid(columns(1, f"seen {index}")))
    shape = shape or [1, 4 + len(NAMES) + 3 * keypoints, CELLS]
    b.Reshape(b.Concat(*parts, axis=1), b.constant(shape, "int64"), out="y")
    model = b.model({"x": [1, 3, SIDE, SIDE]}, {"y": shape})
    notes = {"stride": "8", "names": str(dict(enumerate(NAMES))), "imgsz": str([SIDE, SIDE])}
    notes |= {"task": "pose", "kpt_shape": f"[{keypoints}, 3]"} if keypoints else {"task": "detect"}
    onnx.helper.set_model_props(model, notes if metadata else {})
    return model


def with_nms(model):
    """End the detector in finished rows, as many as it finds, in PaddleDetection's order."""
    b = Builder()
    b.nodes, b.tensors = list(model.graph.node), list(model.graph.initializer)

    def integers(*values):
        return b.constant(values, "int64")

    def pick(tensor, indices, axis):
        return b.Gather(tensor, integers(*indices), axis=axis)

    rows = b.Squeeze(b.Transpose("y", perm=[0, 2, 1]), integers(0))
    centres, halves = pick(rows, (0, 1), 1), b.Mul(pick(rows, (2, 3), 1), b.constant(0.5))
    corners = b.Concat(b.Sub(centres, halves), b.Add(centres, halves), axis=1)
    limits = integers(20), b.constant([0.5]), b.constant([0.25])
    kept = b.NonMaxSuppression(b.Unsqueeze(corners, integers(0)), pick("y", (4,), 1), *limits)
    places = b.Squeeze(pick(kept, (2,), 1), integers(1))
    found = (b.Gather(each, places) for each in (pick(rows, (4,), 1), corners))
    b.Concat(b.Cast(pick(kept, (1,), 1), to=1), *found, axis=1, out="rows")
    return b.model({"x": [1, 3, SIDE, SIDE]}, {"rows": ["found", 6]})


def segmenter(maps=3, ending="Identity", layout="nchw"):
    b = Builder()
    logits = b.Conv(_features(b), b.weight(maps, 48, 1, 1, name="scores", gain=6))
    ended = getattr(b, ending)(logits, **({"axis": 1} if ending in ("Softmax", "ArgMax") else {}))
    b.Transpose(ended, perm=[0, 1, 2, 3] if layout == "nchw" else [0, 2, 3, 1], out="y")
    kind = onnx.TensorProto.INT64 if ending == "ArgMax" else onnx.TensorProto.FLOAT
    return b.model({"x": [1, 3, SIDE, SIDE]}, {"y": (kind, None)})
