"""What the codec's benchmarks share: pretrained models, and drift on images that `pack` never saw.

The drift here is computed apart from `pack`'s own code, so that it checks it.
"""

import argparse
import csv
import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

from slimcast_client.vision.images import SUFFIXES
from slimcast_codec.packages.package import Package
from slimcast_codec.packages.rebuild import rebuild

MODELS = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "mobilenetv2": "mobilenetv2_100.ra_in1k",
}
SIDE = 224
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def parser(description, **options):
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument(
        "data",
        type=Path,
        help="holds calibration/, and validation/ with a labels.csv",
        **options,
    )
    arguments.add_argument("--work", type=Path, default=Path("build/benchmarks"))
    return arguments


def onnx_model(name, work):
    path = work / f"{name}.onnx"
    if not path.exists():
        work.mkdir(parents=True, exist_ok=True)
        export_pretrained(MODELS[name], path)
    return path


def export_pretrained(name, path):
    """One of timm's ImageNet classifiers, with its class names."""
    import timm
    import torch
    from timm.data.imagenet_info import ImageNetInfo

    from slimcast_server.training import export_onnx

    network, info = timm.create_model(name, pretrained=True), ImageNetInfo()
    names = [info.index_to_description(index).partition(",")[0] for index in range(1000)]
    samples = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    export_onnx(network, samples, path, class_names=names, task="classifier", force=True)


def rebuilt(package):
    out = io.BytesIO()
    with Package(package) as opened:
        rebuild(opened, out)
    return out.getvalue()


def images(folder):
    return sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() in SUFFIXES)


def tensor(path):
    """The middle 224x224 pixels, with no resizing."""
    pixels = np.asarray(Image.open(path).convert("RGB"), np.float32) / 255
    top, left = ((side - SIDE) // 2 for side in pixels.shape[:2])
    return ((pixels[top : top + SIDE, left : left + SIDE] - MEAN) / STD).transpose(2, 0, 1)


@dataclass
class Validation:
    folder: Path

    def __post_init__(self):
        self.files, self.labels = images(self.folder), None
        if (table := self.folder / "labels.csv").exists():
            rows = list(csv.DictReader(table.read_text().splitlines()))
            self.files = [self.folder / row["file"] for row in rows]
            self.labels = np.array([int(row["label"]) for row in rows])

    def log_probabilities(self, model):
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        name = session.get_inputs()[0].name
        logits = [session.run(None, {name: tensor(path)[None]})[0][0] for path in self.files]
        logits = np.array(logits, np.float64)
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    def top1(self, logs):
        return None if self.labels is None else np.mean(logs.argmax(1) == self.labels)


def drift(original, rebuilt):
    return (np.exp(original) * (original - rebuilt)).sum(1).mean()
