"""Slimcast beside other ways to shrink a model, in one run: size against drift, and decode time."""

import json
import shutil
import statistics
import sys
import time
from dataclasses import asdict, dataclass

import onnxruntime
from PIL import Image

from benchmarks.peers import codecs, standard
from benchmarks.peers.plot import plot
from benchmarks.pretrained import MODELS, Validation, drift, onnx_model, parser
from slimcast_server.demo import photo_crops

TURNS = 5


@dataclass(frozen=True)
class Result:
    codec: str
    settings: str
    ratio: float
    drift: float
    top1: float | None
    encode_seconds: float
    decode_seconds: float


def encoded(name, data, work):
    model, validation = onnx_model(name, work), Validation(data / "validation")
    subject = codecs.Subject(name, model, data / "calibration", validation, work)
    original = validation.log_probabilities(model.read_bytes())
    entries = []
    for codec in (codecs.slimcast, codecs.lossless, codecs.int8, standard.nncodec):
        for entry in codec(subject):
            logs = entry.answers() if entry.answers else original
            ratio, moved = model.stat().st_size / entry.bytes, drift(original, logs)
            print(name, entry.codec, entry.settings, f"{ratio:.1f} @ {moved:.4f}", file=sys.stderr)
            entries.append((entry, ratio, moved, validation.top1(logs)))
    return entries


def timed(entries):
    turns = [[seconds(entry.decode) for entry, *_ in entries] for _ in range(TURNS)]
    return [
        Result(entry.codec, entry.settings, *scores, entry.seconds, statistics.median(times))
        for (entry, *scores), times in zip(entries, zip(*turns, strict=True), strict=True)
    ]


def seconds(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def stand_in(folder):
    """Crops of the demo's photos, with those of a third of the photos kept for validation."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    crops = sorted(photo_crops(folder / "crops").iterdir())
    for index, crop in enumerate(crops):
        part = folder / ("validation" if index < len(crops) // 3 else "calibration")
        part.mkdir(exist_ok=True)
        Image.open(crop).resize((256, 256)).save(part / crop.name, quality=95)
    return folder


def show(name, results):
    print(f"\n{MODELS[name]}\n")
    print("| codec | settings | times smaller | drift | top-1 | encode | decode |")
    print("|---" * 7 + "|")
    for each in results:
        top1 = "" if each.top1 is None else f"{each.top1:.1%}"
        print(
            f"| {each.codec} | {each.settings} | {each.ratio:.2f} | {each.drift:.4f} | {top1} "
            f"| {each.encode_seconds:.0f} s | {each.decode_seconds * 1e3:,.0f} ms |",
            flush=True,
        )


def main():
    arguments = parser(__doc__, nargs="?")
    arguments.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    args = arguments.parse_args()
    onnxruntime.set_default_logger_severity(3)  # its quantiser leaves unused constants behind
    if args.data is None:
        print("With no DATA, six photos stand in for ImageNet, so the drifts mean little.")
    data, results = args.data or stand_in(args.work / "stand-in"), {}
    if not all((data / part).is_dir() for part in ("calibration", "validation")):
        arguments.error(f"{data} must hold the folders calibration and validation")
    entries = {name: encoded(name, data, args.work) for name in args.models}
    print("Timing the decoders.", file=sys.stderr)
    for name in args.models:
        found = timed(entries[name])
        show(name, found)
        results[name] = [asdict(result) for result in found]
        (args.work / "peers.json").write_text(json.dumps(results, indent=1))
    plot(results, args.work / "peers.svg")
    print(f"\nThe plot is {args.work / 'peers.svg'}.")


if __name__ == "__main__":
    main()
