"""A device's boxes beside Ultralytics' own for the same file, and the time around the inference.

It needs `pip install ultralytics`, which Slimcast itself never does.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from ultralytics import YOLO

from slimcast_client import Device
from slimcast_client.serving.answers import detections_in
from slimcast_server import packing, publishing

FRAME = (1920, 1080)


def on_a_device(path, work):
    packed, keys = packing.pack(path, work / "m.slim", lossless=True), publishing.keygen(work / "k")
    publishing.publish(packed.path, work / "store", "m", key=keys.private)
    Device(work / "device").update(work / "store", "m", trust=keys.public, runtime="cpu")
    return Device(work / "device").load("m", "cpu")


def compare_boxes(ours, theirs, frames):
    """Pair each of their boxes with our nearest of its class."""
    gaps, counts = [], np.zeros(2, int)
    for frame in frames:
        found, rows = ours.detect(frame, channels="bgr"), theirs(frame)[0].boxes.data.numpy()
        counts += len(rows), len(found)
        for *box, score, index in rows.tolist():
            alike = (each for each in found if each.index == index)
            pairs = ((np.abs(np.subtract(e.box, box)).max(), abs(e.score - score)) for e in alike)
            gaps.append(min(pairs, default=(np.inf, np.inf)))
    near = np.array([gap for gap in gaps if gap[0] < 2])
    print(
        f"Of Ultralytics' {counts[0]} boxes, {len(near)} are within 2 pixels of one of Slimcast's "
        f"{counts[1]}; their median gap is {np.median(near[:, 0]):.2f} pixels and "
        f"{np.median(near[:, 1]):.4f} in score."
    )


def compare_times(ours, theirs, frames):
    times = []
    for frame in frames:
        speed = theirs(frame)[0].speed
        started = time.perf_counter()
        batch = ours.prepare(frame, channels="bgr")
        prepared, outputs, ran = time.perf_counter(), ours.run(batch), time.perf_counter()
        detections_in(ours.description, outputs, FRAME, 0.25)
        mine = 1e3 * (prepared - started), 1e3 * (time.perf_counter() - ran)
        times.append((*mine, speed["preprocess"], speed["postprocess"]))
    a, b, c, d = map(statistics.median, zip(*times, strict=True))
    print(
        f"On a 1080p frame, Slimcast prepares in {a:.2f} ms and decodes in {b:.2f}, and "
        f"Ultralytics in {c:.2f} and {d:.2f}: {(a + b) / (c + d):.2f} of its time."
    )


def main():
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("model", type=Path, help="an Ultralytics export")
    arguments.add_argument("photos", type=Path)
    args = arguments.parse_args()
    torch.set_num_threads(1)
    photos = [Image.open(path).convert("RGB") for path in sorted(args.photos.rglob("*.jpg"))]
    own, large = (
        [
            np.ascontiguousarray(np.asarray(photo.resize(size or photo.size))[..., ::-1])
            for photo in photos
        ]
        for size in (None, FRAME)
    )
    yolo = YOLO(args.model, task="detect")

    def theirs(frame):
        return yolo(frame, device="cpu", verbose=False)

    with tempfile.TemporaryDirectory() as work, on_a_device(args.model, Path(work)) as ours:
        compare_boxes(ours, theirs, own)
        compare_times(ours, theirs, large)


if __name__ == "__main__":
    main()
