"""DETRs: how small they pack, and how many of the original's sure boxes they keep.

A DETR has many weak boxes, so agreement here takes those that score over 0.4 as the truth.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from benchmarks.pretrained import rebuilt
from slimcast_client.vision import MOST_BOXES
from slimcast_codec.packages.package import Package
from slimcast_server.fidelity import load_original
from slimcast_server.fidelity.figures.average_precision import average_precisions, match
from slimcast_server.fidelity.figures.intervals import class_means
from slimcast_server.graphs import read_onnx
from slimcast_server.packing import pack
from slimcast_server.reporting.alternatives import as_int8
from slimcast_server.samples import find_samples

SURE = 0.4
SIDE = 416


def export_detr(path):
    """`facebook/detr-resnet-50`, with its pixel mask. This needs transformers and timm."""
    import torch
    from transformers import DetrForObjectDetection

    class Boxes(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.m = DetrForObjectDetection.from_pretrained(
                "facebook/detr-resnet-50", attn_implementation="eager", use_kernels=False
            )

        def forward(self, pixel_values, pixel_mask):
            found = self.m(pixel_values=pixel_values, pixel_mask=pixel_mask)
            return found.logits, found.pred_boxes

    torch.onnx.export(
        Boxes().eval(),
        (torch.rand(1, 3, SIDE, SIDE), torch.ones(1, SIDE, SIDE, dtype=torch.int64)),
        path,
        input_names=["pixel_values", "pixel_mask"],
        output_names=["logits", "pred_boxes"],
        opset_version=17,
        dynamo=False,
    )


def figures(judge, model):
    """Return the agreement on sure boxes, and each model's mAP, all with its own choices."""
    task, seen, agreed, compared = judge.task, judge.original, [], []
    for batch, after in enumerate(seen.replayed(model, task.read.outputs, held=False)):
        before, origins = seen.outputs[batch], seen.feeds.origins_of(batch)
        compared += task.compare(before, after, origins)
        for origin, *both in zip(origins, task.read(before), task.read(after), strict=True):
            was, now = (task.found(each, origin) for each in both)
            truth = replace(was, boxes=was.boxes[was.boxes.scores > SURE]).as_truth()
            agreed.append(match(now.boxes, truth, now.overlaps(truth), MOST_BOXES))
    agreement = class_means(average_precisions(agreed, np.ones((1, len(agreed))))[1])[0]
    _, score = task.figures(compared, "mAP")
    return 100 * agreement, 100 * score.rebuilt.value, 100 * score.original.value


def packed(args, goal):
    """`goal` is `default`, `fp16` or a ratio."""
    options = {"default": {}, "fp16": {"fp16": True}}
    started = time.process_time()
    return pack(
        args.model,
        args.work / f"{args.model.stem}-{goal}.slim",
        data=args.data / "calibration",
        preprocess=args.preprocess,
        class_names=args.class_names,
        **(options[goal] if goal in options else {"ratio": float(goal)}),
    ), time.process_time() - started


def main():
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("model", type=Path, help="a missing detr-resnet-50.onnx is exported")
    arguments.add_argument("data", type=Path, help="holds calibration/, and validation/ with boxes")
    arguments.add_argument("--preprocess")
    arguments.add_argument("--class-names", type=Path)
    arguments.add_argument(
        "--goals", nargs="+", default=["default"], help="default, fp16 or ratios"
    )
    arguments.add_argument("--int8-weights", action="store_true", help="add a row for those")
    arguments.add_argument("--work", type=Path, default=Path("build/benchmarks"))
    args = arguments.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    if args.model.name == "detr-resnet-50.onnx" and not args.model.exists():
        export_detr(args.model)

    def row(name, size, model, seconds=""):
        agreement, after, before = figures(judge, model)
        print(
            f"| {args.model.stem} | {name} | {args.model.stat().st_size / size:.1f} "
            f"| {agreement:.1f} | {after:.1f}, from {before:.1f} | {seconds} |",
            flush=True,
        )

    print("| model | goal | times smaller | agreement | mAP | CPU, s |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryFile() as scratch:
        judge, source = None, read_onnx(args.model)
        for goal in args.goals:
            result, seconds = packed(args, goal)
            if judge is None:
                files, described = find_samples(args.data / "validation"), described_by(result.path)
                judge, _ = load_original(source, described, files, scratch).settle()
            row(goal, result.bytes, onnx.load_from_string(rebuilt(result.path)), f"{seconds:.0f}")
        if args.int8_weights:
            rounded = as_int8(source.model)
            row("int8 weights and zstd", rounded.bytes, rounded.model)


def described_by(path):
    with Package(path) as package:
        return package.description


if __name__ == "__main__":
    main()
