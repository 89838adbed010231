"""How each ONNX file in a folder is read, and what a device then finds in some photos.

    python -m benchmarks.exports MODELS PHOTOS [NAME ...]

MODELS/options.toml may give `pack` options for each file, under its name without the suffix:

    detr = {preprocess = "detr", size = [480, 640], task = "detector", class_names = "coco.txt"}
"""

import argparse
import logging
import sys
import tempfile
from collections import Counter
from pathlib import Path

import msgspec

from slimcast_client import Device
from slimcast_codec.errors import SlimcastError
from slimcast_server import packing, publishing

THRESHOLD = 0.4  # under which a DETR's boxes are mostly noise


def on_a_device(path, photos, work, preprocess=None, size=None, class_names=None, **options):
    packed = packing.pack(
        path,
        work / "m.slim",
        data=photos,
        lossless=True,
        preprocess=packing.ImageOptions(preprocess, size and tuple(size)),
        class_names=class_names and path.with_name(class_names),
        **options,
    )
    keys, device = publishing.keygen(work / "k"), Device(work / "device")
    publishing.publish(packed.path, work / "store", "m", key=keys.private)
    device.update(work / "store", "m", trust=keys.public, runtime="cpu")
    return device.load("m", "cpu")


def commonest(model, photos):
    found = (each for photo in photos for each in model.detect(photo, THRESHOLD))
    counts = Counter(each.name or each.index for each in found)
    return f"{counts.total()} boxes: " + ", ".join(f"{n} {c}" for c, n in counts.most_common(4))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("photos", type=Path, help="a folder of a dozen JPEG files")
    parser.add_argument("names", nargs="*", help="of the models to try, if not all")
    given = parser.parse_args()
    heads = logging.getLogger("slimcast_server.fidelity.recognising.heads")
    heads.setLevel(logging.INFO)
    heads.addHandler(logging.StreamHandler(sys.stdout))
    listed = given.models / "options.toml"
    options = msgspec.toml.decode(listed.read_bytes()) if listed.exists() else {}
    for name in given.names or sorted(path.stem for path in given.models.glob("*.onnx")):
        with tempfile.TemporaryDirectory() as work:
            path = given.models / f"{name}.onnx"
            try:
                model = on_a_device(path, given.photos, Path(work), **options.get(name, {}))
            except SlimcastError as error:
                print(f"{name}: refused. {error}")
                continue
            photos, task = sorted(given.photos.glob("*.jpg")), model.description.task
            print(f"{name}: {commonest(model, photos) if task == 'detector' else task}")


if __name__ == "__main__":
    main()
