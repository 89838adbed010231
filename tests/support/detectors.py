"""A small detector and a small segmenter, whose answers really depend on the photo."""

import numpy as np
import onnx
from PIL import Image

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


class Finder(Builder):
    """Really finds the red, green and blue squares of `squares`, in a YOLO's grids.

    Each method gives some columns, as (1, rows, columns), to end it as one family or another does.
    """

    SIZE = (160, 128)

    def __init__(self, classes=3):
        super().__init__()
        self.classes, (width, height) = classes, self.SIZE
        cells = [(x, y, s) for s in (8, 16, 32) for y, x in np.ndindex(height // s, width // s)]
        self.cells = np.array(cells, float)
        weights = self.constant(14 * np.eye(classes, 3)[..., None, None])
        bias, flat = self.constant([-11] * classes), self.integers(1, classes, -1)
        pools = (self.AveragePool("x", kernel_shape=[s, s], strides=[s, s]) for s in (8, 16, 32))
        maps = [self.Reshape(self.Conv(each, weights, bias), flat) for each in pools]
        self.logits = self.turned(self.Concat(*maps, axis=2))
        self.scores = self.Sigmoid(self.logits)
        self.score = self.ReduceMax(self.scores, axes=[2])
        self.centres = self.cells[:, :2] * self.cells[:, 2:] // 32 * 32 + 16

    def integers(self, *values):
        return self.constant(values, "int64")

    def table(self, *columns):
        return self.constant(np.hstack(columns)[None])

    def join(self, *parts):
        return self.Concat(*parts, axis=2)

    def turned(self, table):
        return self.Transpose(table, perm=[0, 2, 1])

    def box(self, form="cxcywh", shares=False):
        """Each box is 32 wide and 24 high."""
        sizes, middle = np.broadcast_to([32, 24], self.centres.shape), self.centres
        first, last, cells = middle - sizes / 2, middle + sizes / 2, self.cells
        pairs = {
            "cxcywh": (middle, sizes),
            "xywh": (first, sizes),
            "grids": (middle / cells[:, 2:] - cells[:, :2], np.log(sizes / cells[:, 2:])),
        }.get(form, (first, last))
        pairs = [each / self.SIZE if shares else each for each in pairs]
        return self.table(*(each[:, ::-1] if form == "yxyx" else each for each in pairs))

    def points(self, count=2, shares=False):
        """Keypoints that lie 0.5, 1.5, ... pixels right of the centre, each with a score."""
        places = (
            np.add(self.centres, (n + 0.5, 0)) / (self.SIZE if shares else 1) for n in range(count)
        )
        return self.join(*(self.join(self.table(each), self.score) for each in places))

    def numbers(self, count):
        return self.table(self.rng.normal(size=(len(self.cells), count)))

    def label(self, first=0):
        return self.Add(self.Cast(self.ArgMax(self.scores, axis=2), to=1), self.constant(first))

    def with_objectness(self):
        return self.join(self.score, self.Softmax(self.logits, axis=2))

    def best(self, table):
        """Keep one row for each square, as a DETR's queries or an NMS would."""
        coarsest = self.Mul(self.score, self.table(self.cells[:, 2:] == 32))
        scores = self.Squeeze(coarsest, self.integers(0, 2))
        self.TopK(scores, self.integers(12), out=[f"top {len(self.nodes)}", f"{len(self.nodes)}"])
        return self.Gather(table, self.nodes[-1].output[1], axis=1)

    def ending_in(self, outputs, **metadata):
        """The outputs are a list, or by their names."""
        if not isinstance(outputs, dict):
            outputs = {f"out {index}": each for index, each in enumerate(outputs)}
        for name, tensor in outputs.items():
            self.Identity(tensor, out=name)
        model = self.model({"x": [1, 3, *self.SIZE[::-1]]}, dict.fromkeys(outputs))
        onnx.helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
        return model


def squares(folder):
    """Write dark frames. Frame n has a bright square at `square(n)`, of class n % 3."""
    folder.mkdir()
    for index in range(9):
        pixels = np.random.default_rng(index).integers(0, 50, (*Finder.SIZE[::-1], 3), np.uint8)
        x, y = square(index)
        pixels[y - 16 : y + 16, x - 16 : x + 16, index % 3] = 255
        Image.fromarray(pixels).save(folder / f"{index}.png")
    return folder


def square(index):
    return 16 + 32 * (index % 5), 16 + 32 * (index % 4)
