"""`train --ratio` beside `pack --ratio` alone, judged on labelled images that neither has seen.

python -m benchmarks.for_a_size MODEL FRAMES SAMPLES VALIDATION -o FOLDER --ratio 20 --minutes 5

FRAMES are for `train`, and SAMPLES for `pack`. Run it again to resume.
"""

import argparse
import math
from pathlib import Path

from benchmarks.pruning_onnx import compare
from slimcast_server import packing, training


def main():
    arguments = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "frames", "samples", "validation"):
        arguments.add_argument(name, type=Path)
    arguments.add_argument("-o", dest="folder", type=Path, required=True)
    arguments.add_argument("--ratio", type=float, required=True)
    arguments.add_argument("--minutes", type=float, required=True)
    args = arguments.parse_args()

    if not (trained := args.folder / "trained/model.onnx").exists():
        settings = training.Settings(ratio=args.ratio, minutes=args.minutes, max_drop=100)
        training.train(args.model, args.frames, trained.parent, settings)
    results = []
    for name, model in (("alone", args.model), ("trained", trained)):
        packed = packing.pack(
            model,
            args.folder / f"{name}.slim",
            data=args.samples,
            ratio=args.ratio,
            max_drift=math.inf,
        )
        rebuilt = packing.unpack(packed.path, args.folder / f"{name}.onnx", force=True)
        results.append((name, rebuilt.path, packed.bytes))
    compare(args.model, results, args.validation)


if __name__ == "__main__":
    main()
