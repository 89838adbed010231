"""A device's boxes, masks, keypoints and angles beside Ultralytics' own for the same file.

    python -m benchmarks.ultralytics_answers MODEL.onnx PHOTOS

It also times all the work around the inference. It needs `pip install ultralytics`, which
Slimcast itself never does.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
import onnx
import torch
from ultralytics import YOLO

from benchmarks.exports import on_a_device
from slimcast_client.serving import detections_in

FRAME, OBJECTS = (1920, 1080), 20
FAINTEST = 1e-4  # the lowest threshold at which a frame's objects are looked for
NEAR = 2  # pixels within which two boxes are taken for the same


def corner_gap(found, result, row):
    """Return how far the furthest corner is. A rotated box may begin at any of its four."""
    if result.obb is None:
        return np.abs(found.box - result.boxes.xyxy[row].numpy()).max()
    pairs = np.array(found.corners)[:, None] - result.obb.xyxyxyxy[row].numpy()
    return np.abs(pairs).max(2).min(0).max()


def other_gaps(found, result, row):
    if result.masks is not None:
        ours, theirs = found.mask, result.masks.data[row].numpy() > 0
        yield "1 - IoU of masks", 1 - (ours & theirs).sum() / (ours | theirs).sum()
    if result.keypoints is not None:
        ours, theirs = np.array(found.keypoints), result.keypoints.data[row].numpy()
        inside = ours[:, :2].clip(0, result.orig_shape[::-1])  # as Ultralytics' are
        yield "worst keypoint, pixels", np.abs(inside - theirs[:, :2]).max()
        yield "worst keypoint's score", np.abs(ours[:, 2:] - theirs[:, 2:]).max(initial=0)
    if result.obb is not None:
        x, y = np.subtract(found.corners[1], found.corners[0])
        turn = np.degrees(np.arctan2(y, x) - result.obb.xywhr[row, 4].item())
        yield "angle, degrees", abs((turn + 45) % 90 - 45)  # a quarter turn only swaps the sides


def compare_answers(ours, theirs, frames, threshold):
    """Pair each of their boxes with our nearest of its class."""
    gaps, counts = defaultdict(list), np.zeros(2, int)
    for frame in frames:
        found = ours.detect(frame, threshold, channels="bgr")
        result = theirs(frame, conf=threshold, retina_masks=True)[0]
        boxes = result.boxes if result.obb is None else result.obb
        counts += len(boxes), len(found)
        for row, index in enumerate(boxes.cls.tolist()):
            alike = [(corner_gap(e, result, row), e) for e in found if e.index == index]
            gap, nearest = min(alike, key=lambda pair: pair[0], default=(np.inf, None))
            if gap < NEAR:
                gaps["worst corner, pixels"].append(gap)
                gaps["score"].append(abs(nearest.score - boxes.conf[row].item()))
                for name, value in other_gaps(nearest, result, row):
                    gaps[name].append(value)
    print(
        f"Of Ultralytics' {counts[0]} boxes, {len(gaps['score'])} are within {NEAR} pixels of one "
        f"of Slimcast's {counts[1]}.\n{'gap':24}  median    mean     95%"
    )
    for name, values in gaps.items():
        if values:
            figures = np.median(values), np.mean(values), np.percentile(values, 95)
            print(f"{name:24}", *(f"{figure:7.4f}" for figure in figures))


def timed(work, *arguments):
    started = time.thread_time()
    return work(*arguments), 1e3 * (time.thread_time() - started)


def our_times(ours, frame, threshold, keep):
    """Make every mask at the frame's size, and `keep` them all or else let each go in turn."""

    def decode(outputs):
        masks = (each.mask for each in detections_in(ours.description, outputs, FRAME, threshold))
        return list(masks) if keep else [mask is None for mask in masks]

    batch, preparing = timed(lambda: ours.prepare(frame, channels="bgr"))
    masks, decoding = timed(decode, ours.run(batch))
    return preparing, decoding, len(masks)


def their_times(predictor, frame, threshold, retina_masks):
    predictor.args.conf, predictor.args.retina_masks = threshold, retina_masks
    with torch.inference_mode():
        batch, preparing = timed(predictor.preprocess, [frame])
        results, decoding = timed(predictor.postprocess, predictor.inference(batch), batch, [frame])
    return preparing, decoding, len(results[0])


def compare_times(ours, predictor, frames):
    """Take turns on each frame, at the threshold that leaves it 20 objects."""
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    times = defaultdict(list)
    for frame in (cv2.resize(frame, FRAME) for frame in frames):
        scores = [each.score for each in ours.detect(frame, FAINTEST, channels="bgr")]
        if len(scores) <= OBJECTS:
            continue
        threshold = (scores[OBJECTS - 1] + scores[OBJECTS]) / 2
        times["Ultralytics"].append(their_times(predictor, frame, threshold, False))
        times["Slimcast"].append(our_times(ours, frame, threshold, keep=False))
        if ours.description.head.prototypes:
            times["Slimcast, masks kept"].append(our_times(ours, frame, threshold, keep=True))
            times["Ultralytics, retina_masks"].append(
                their_times(predictor, frame, threshold, True)
            )
    usual = np.array(times["Ultralytics"]).reshape(-1, 3)[:, :2].sum(1)
    if not len(usual):
        raise SystemExit(f"No frame has {OBJECTS} objects to time.")
    print(f"Medians of {len(usual)} 1080p frames, in ms of one thread:")
    print(f"{'':26} prepare  decode objects  share of Ultralytics' (and the most)")
    for name, rows in times.items():
        shares = np.array(rows)[:, :2].sum(1) / usual
        figures = *np.median(rows, 0), np.median(shares)
        print(f"{name:26}", *(f"{figure:7.2f}" for figure in figures), f"({shares.max():.2f})")


def main():
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("model", type=Path, help="an Ultralytics export")
    arguments.add_argument("photos", type=Path)
    arguments.add_argument("--threshold", type=float, default=0.25)
    arguments.add_argument("--most", type=int, help="photos to compare")
    arguments.add_argument("--timed", type=int, default=20, help="photos to time")
    args = arguments.parse_args()
    paths = sorted(path for path in args.photos.rglob("*") if path.suffix in (".jpg", ".png"))
    frames = [cv2.imread(str(path)) for path in paths[: args.most]]
    notes = {each.key: each.value for each in onnx.load(args.model).metadata_props}
    yolo = YOLO(args.model, task=notes["task"])

    def theirs(frame, **options):
        return yolo(frame, device="cpu", verbose=False, **options)

    with tempfile.TemporaryDirectory() as work, on_a_device(args.model, None, Path(work)) as ours:
        compare_answers(ours, theirs, frames, args.threshold)
        compare_times(ours, yolo.predictor, frames[: args.timed])


if __name__ == "__main__":
    main()
