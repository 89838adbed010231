"""`pack` on a few scenes, judged on labelled photos of others.

python -m benchmarks.scenes MODEL VALIDATION DATA... [--preprocess NAME] [--ratio R] [--same-scenes]

Each DATA is a video, a folder, or a photo, which is filmed: 64 frames with noise and flicker.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from slimcast_client.vision import SUFFIXES
from slimcast_codec.errors import SlimcastError
from slimcast_server import packing
from slimcast_server.fidelity import Spec, load_original
from slimcast_server.graphs import read_onnx
from slimcast_server.samples import find_samples


def filmed(photo, folder):
    pixels, rng = np.asarray(Image.open(photo).convert("RGB"), float), np.random.default_rng(0)
    for number in range(64):
        frame = pixels * rng.uniform(0.95, 1.05) + rng.normal(0, 3, pixels.shape)
        Image.fromarray(frame.clip(0, 255).astype("u1")).save(folder / f"{number:02}.bmp")
    return folder


def main():
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("model", type=Path)
    arguments.add_argument("validation", type=Path)
    arguments.add_argument("data", type=Path, nargs="+")
    arguments.add_argument("--preprocess")
    arguments.add_argument("--task")
    arguments.add_argument("--ratio", type=float)
    arguments.add_argument("--int8")
    arguments.add_argument("--same-scenes", action="store_true")
    options = vars(arguments.parse_args())
    model, validation, sets = (options.pop(name) for name in ("model", "validation", "data"))

    with tempfile.TemporaryFile() as scratch, tempfile.TemporaryDirectory() as name:
        folder, spec = (
            Path(name),
            Spec.of_options(options["task"], None, options["preprocess"], None),
        )
        judge, _ = load_original(read_onnx(model), spec, find_samples(validation), scratch).settle()
        print("| data | scenes | times smaller | stated drift | on others: drift | points lost |")
        for data in sets:
            frames = filmed(data, folder) if data.suffix.lower() in SUFFIXES else data
            try:
                packed = packing.pack(model, folder / "a.slim", data=frames, **options)
            except SlimcastError as error:
                print(f"| {data.name} | {error} |", flush=True)
                continue
            rebuilt = packing.unpack(packed.path, folder / "a.onnx", force=True).path
            found = judge.fidelity(read_onnx(rebuilt).model)
            figure, lost = found.drop()
            print(
                f"| {data.name} | {packed.scenes} | {packed.ratio:.1f} | {packed.drift.value:.3f} "
                f"| {found.drift.value:.3f} | {lost:.1f} of {figure} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
