"""Pruning an ONNX file with no labels, judged on labelled images that no run has seen.

    python -m benchmarks.pruning_onnx MODEL FRAMES VALIDATION -o FOLDER --macs 0.5 --minutes 10

`--l1` chooses the channels by their filters' L1 norms, with the same refits and recovery. `--bases`
and `--smaller` go on through `train` and `pack --int8 cpu`. Run it again to resume.
"""

import argparse
import logging
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.int8_rule import seconds, session
from slimcast_server import packing, pruning, training
from slimcast_server.fidelity import Spec, load_original, narrowed
from slimcast_server.graphs import count_macs, read_onnx
from slimcast_server.pruning.importance.criteria import weight_sums
from slimcast_server.pruning.methods import gradual
from slimcast_server.pruning.widths import knobs_for
from slimcast_server.samples import find_samples

MOST_IMAGES, TURNS = 10_000, 30


def l1_scores(trunk, channels, *_):
    """Each norm over its group's mean, as in Torch-Pruning, whatever the MACs saved."""
    scores, groups = weight_sums(trunk, channels), channels.free
    saved, _ = knobs_for(channels, groups).slopes([len(group.units) for group in groups])
    for group, each in zip(groups, saved, strict=True):
        scores[group.units] *= each / scores[group.units].mean()
    return scores


def compare(original, results, validation):
    """Print a row for each result, which is its name, its ONNX file and the bytes to be sent."""
    source, files = read_onnx(original), find_samples(validation)
    with tempfile.TemporaryFile() as spool:
        # The first result's metadata says what the original is, and which classes were kept.
        loaded = load_original(read_onnx(results[0][1]), Spec(), files, spool, most=MOST_IMAGES)
        loaded, feeds = replace(loaded, model=source.model), loaded.feeds
        if loaded.described.kept_classes:
            _, described = replace(loaded, files=None).settle(loaded.record(feeds[:16]))
            loaded = replace(loaded, model=narrowed(source.model, described, feeds[0]))
        judge, _ = loaded.settle()
        print("| step | MACs | times smaller | times faster | agreement | figure |")
        for name, path, size in results:
            changed = read_onnx(path).model
            found, feed = judge.fidelity(changed), feeds[0]
            sessions = [session(each) for each in (source.model, changed)]
            faster = np.median(
                [np.divide(*(seconds(s, feed) for s in sessions)) for _ in range(TURNS)]
            )
            score = found.score or next(iter(found.accuracy), None)
            figure = f"{found.same_pixels.value:.1%} of pixels" if found.same_pixels else ""
            if score:
                figure = f"{100 * score.rebuilt.value:.2f}, from {100 * score.original.value:.2f}"
            print(
                f"| {name} | {count_macs(changed, feed) / count_macs(source.model, feed):.3f} | "
                f"{source.size / size:.1f} | {faster:.2f} | "
                f"{100 * found.agreement.value:.1f} | {figure} |"
            )


def main():
    arguments = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "frames", "validation"):
        arguments.add_argument(name, type=Path)
    arguments.add_argument("-o", dest="folder", type=Path, required=True)
    arguments.add_argument("--macs", type=float, required=True)
    arguments.add_argument("--minutes", type=float, required=True, help="for each run")
    arguments.add_argument("--classes", nargs="+", default=())
    arguments.add_argument("--preprocess")
    arguments.add_argument("--task")
    arguments.add_argument("--l1", action="store_true")
    arguments.add_argument("--bases", type=int)
    arguments.add_argument("--smaller", type=float, help="times, than MODEL")
    args = arguments.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("slimcast_server").setLevel(logging.INFO)
    if args.l1:
        gradual.channel_scores = l1_scores
    settings = training.Settings(
        minutes=args.minutes,
        classes=args.classes,
        preprocess=args.preprocess,
        task=args.task,
        max_drop=100,
    )

    last = args.folder / "pruned/model.onnx"
    if not last.exists():
        budget = pruning.Budget(args.macs)
        pruning.prune(args.model, args.frames, last.parent, budget, settings=settings)
    results = [("pruned", last, last.stat().st_size)]
    if args.bases:
        pruned, last = last, args.folder / "bases/model.onnx"
        if not last.exists():
            training.train(
                pruned.parent, args.frames, last.parent, replace(settings, bases=args.bases)
            )
        results.append(("on bases", last, last.stat().st_size))
    if args.smaller:
        size = int(args.model.stat().st_size / args.smaller)
        packed = packing.pack(
            last, args.folder / "model.slim", data=args.frames, size=size, int8="cpu"
        )
        rebuilt = packing.unpack(packed.path, args.folder / "rebuilt.onnx", force=True)
        results.append(("packed", rebuilt.path, packed.bytes))
    compare(args.model, results, args.validation)


if __name__ == "__main__":
    main()
