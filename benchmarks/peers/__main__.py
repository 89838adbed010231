"""Slimcast beside other ways to shrink a model: size against drift, and decode time.

The peers' files and answers do not depend on Slimcast, so they are kept in the work folder, and a
second run only packs again. Every decoder is timed again, in turns.
"""

import hashlib
import shutil
import sys
from functools import partial

import numpy as np
import onnxruntime
from PIL import Image

from benchmarks.peers import codecs, standard
from benchmarks.peers.plot import add_to_plot
from benchmarks.peers.timing import decode_times, timed
from benchmarks.pretrained import MODELS, Validation, drift, images, onnx_model, parser
from slimcast_server.demo import photo_crops

PEERS = (codecs.lossless, codecs.int8, standard.nncodec)


def compare(name, data, work, peers_only):
    model, validation = onnx_model(name, work), Validation(data / "validation")
    subject = codecs.Subject(name, model, data / "calibration", validation)
    folder = work / f"{name}-{digest([model, *images(subject.calibration), *validation.files])}"
    folder.mkdir(exist_ok=True)
    if not (kept := folder / "original.npy").exists():
        np.save(kept, validation.log_probabilities(model.read_bytes()))
    original, results, decoders = np.load(kept), [], []
    for codec in PEERS if peers_only else (codecs.slimcast, *PEERS):
        for entry in codec(subject):
            path = folder / f"{entry.codec} {entry.settings}"
            seconds, logs = encoded(entry, path, original, reuse=codec in PEERS)
            ratio, moved = model.stat().st_size / path.stat().st_size, drift(original, logs)
            print(name, path.name, f"{ratio:.1f} @ {moved:.4f}", file=sys.stderr)
            figures = {"ratio": ratio, "drift": moved, "top1": validation.top1(logs)}
            results.append({"codec": entry.codec, "settings": entry.settings, **figures})
            results[-1]["encode_seconds"] = seconds
            decoders.append(partial(entry.decode, path))
            if entry.settings in ("default", "--lossless"):  # no peer checks a hash
                results.append({**results[-1], "settings": f"{entry.settings}, no hash"})
                decoders.append(partial(codecs.rebuild_without_hash, path))
    if not peers_only:
        for result, seconds in zip(results, decode_times(decoders), strict=True):
            result["decode_seconds"] = seconds
        show(name, results)
        add_to_plot(name, results, work)


def encoded(entry, path, original, reuse):
    """Return the seconds that the encoder took, and the decoded model's answers."""
    if not (kept := path.with_suffix(".npz")).exists() or not reuse:
        _, seconds = timed(partial(entry.encode, path))
        np.savez(kept, seconds=seconds, logs=entry.answers(path) if entry.answers else original)
    with np.load(kept) as found:
        return float(found["seconds"]), found["logs"]


def digest(paths):
    found = hashlib.sha256()
    for path in paths:
        found.update(path.read_bytes())
    return found.hexdigest()[:12]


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
    print(f"\n| {MODELS[name]} | times smaller | drift | top-1 | encode, s | decode, ms |")
    print("|---" * 6 + "|")
    for each in results:
        top1 = "" if each["top1"] is None else f"{each['top1']:.1%}"
        print(
            f"| {each['codec']}, {each['settings']} | {each['ratio']:.2f} | {each['drift']:.4f} "
            f"| {top1} | {each['encode_seconds']:.0f} | {each['decode_seconds'] * 1e3:,.0f} |",
            flush=True,
        )


def main():
    arguments = parser(__doc__, nargs="?")
    arguments.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    arguments.add_argument("--peers-only", action="store_true", help="prepare for a later run")
    args = arguments.parse_args()
    onnxruntime.set_default_logger_severity(3)  # its quantiser leaves unused constants behind
    if args.data is None:
        print("With no DATA, six photos stand in for ImageNet, so the drifts mean little.")
    data = args.data or stand_in(args.work / "stand-in")
    if not all((data / part).is_dir() for part in ("calibration", "validation")):
        arguments.error(f"{data} must hold the folders calibration and validation")
    for name in args.models:
        compare(name, data, args.work, args.peers_only)


if __name__ == "__main__":
    main()
