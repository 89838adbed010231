"""Which releases pass the gate with no labels, for docs/explanation/release-checks.md.

MODELS holds yolov8n-320.onnx, yolov8n-seg.onnx, yolox-nano.onnx, deimv2-atto.onnx and
deeplabv3.onnx. COCO holds calibration/, validation/ and names.txt. WORK keeps the packages.
"""

import argparse
import tempfile
from pathlib import Path

import onnx
from onnx import numpy_helper

from slimcast_codec.packages.package import Package
from slimcast_server import packing
from slimcast_server.fidelity import Succession, answers_of, succession_gate
from slimcast_server.progress import silent
from slimcast_server.samples import find_samples, load_samples

PERSON, CAR, CLASSES = 0, 2, 80
PAIRS = [
    ("YOLOv8n", "YOLOv8n, default pack"),
    ("YOLOv8n, 30 times smaller", "YOLOv8n"),
    ("YOLOX-Nano", "YOLOv8n"),
    ("YOLOv8n", "YOLOX-Nano"),
    ("DEIMv2-Atto", "YOLOv8n"),
    ("YOLOv8n, biases -1", "YOLOv8n"),
    ("YOLOv8n, biases -2", "YOLOv8n"),
    *(("YOLOv8n", f"YOLOv8n, biases {shift:+}") for shift in (-1, -2, -4, 1, 2, 3)),
    ("YOLOv8n", "YOLOv8n, no people"),
    ("YOLOv8n", "YOLOv8n, no cars"),
    ("YOLOv8n", "YOLOv8n, 30 times smaller"),
    ("YOLOv8n", "YOLOv8n-seg"),
    ("YOLOv8n-seg", "YOLOv8n"),
    ("DeepLabv3, default pack", "DeepLabv3"),
    ("DeepLabv3", "DeepLabv3, no people"),
]


def shifted(path, shift, classes=slice(None), count=CLASSES):
    """Move the biases of the last convolutions that score the classes."""
    model = onnx.load(path)
    convs = [node for node in model.graph.node if node.op_type == "Conv"]
    read_again = {name for node in model.graph.node if node.op_type == "Mul" for name in node.input}
    last = {node.input[-1] for node in convs if node.output[0] not in read_again}
    for tensor in model.graph.initializer:
        if tensor.name in last and list(tensor.dims) == [count]:
            bias = numpy_helper.to_array(tensor).copy()
            bias[classes] += shift
            tensor.CopyFrom(numpy_helper.from_array(bias, tensor.name))
    return model


def recipes(models, coco):
    yolo, deeplab = models / "yolov8n-320.onnx", models / "deeplabv3.onnx"
    exact, named = {"lossless": True}, {"lossless": True, "class_names": coco / "names.txt"}
    maps = {"preprocess": "deeplab", "task": "segmenter"}
    yield "YOLOv8n", onnx.load(yolo), named
    yield "YOLOv8n, default pack", onnx.load(yolo), {"class_names": coco / "names.txt"}
    coarse = {"ratio": 30, "max_drift": float("inf"), "class_names": coco / "names.txt"}
    yield "YOLOv8n, 30 times smaller", onnx.load(yolo), coarse
    yield "YOLOX-Nano", onnx.load(models / "yolox-nano.onnx"), named | {"preprocess": "yolox"}
    yield "DEIMv2-Atto", onnx.load(models / "deimv2-atto.onnx"), named | {"preprocess": "d-fine"}
    yield "YOLOv8n-seg", onnx.load(models / "yolov8n-seg.onnx"), named
    yield "DeepLabv3", onnx.load(deeplab), maps | exact
    yield "DeepLabv3, default pack", onnx.load(deeplab), maps


def altered(models):
    """Yield models that are read as the package that their name begins with."""
    yolo = models / "yolov8n-320.onnx"
    for shift in (-4, -2, -1, 1, 2, 3):
        yield f"YOLOv8n, biases {shift:+}", shifted(yolo, shift)
    yield "YOLOv8n, no people", shifted(yolo, -20, PERSON)
    yield "YOLOv8n, no cars", shifted(yolo, -20, CAR)
    yield "DeepLabv3, no people", shifted(models / "deeplabv3.onnx", -50, 15, 21)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("models", "coco", "work"):
        parser.add_argument(name, type=Path)
    given = parser.parse_args()
    given.work.mkdir(exist_ok=True)
    files, described, answers = find_samples(given.coco / "validation"), {}, {}

    def ask(name, model, told):
        with tempfile.TemporaryFile() as spool:
            feeds = load_samples(files, model, told.preprocessing, spool, silent)
            described[name], answers[name] = told, answers_of(model, told, feeds, silent, "")

    for name, model, options in recipes(given.models, given.coco):
        source, path = given.work / "model.onnx", given.work / f"{name}.slim"
        if not path.exists():
            onnx.save(model, source)
            packing.pack(source, path, data=given.coco / "calibration/images", **options)
        with Package(path) as package:
            ask(name, onnx.load(packing.unpack(path, source, force=True).path), package.description)
    for name, model in altered(given.models):
        ask(name, model, described[name.partition(",")[0]])
    for live, new in PAIRS:
        names = (described[each].class_names for each in (live, new))
        found = Succession.of(answers[live], answers[new], *names)
        verdict = "passes" if succession_gate(found, None).passed else "fails"
        counts = f"{found.live_answers} to {found.new_answers}"
        lost = len(found.lost_classes)
        print(f"| {live} | {new} | {found.kept:.0%} | {counts} | {lost} | {verdict} |")


if __name__ == "__main__":
    main()
