"""`pack --int8` beside ONNX Runtime's own quantiser: size, fidelity, and speed on one thread.

The second drift and the speed are those of a session with no options, whose sums may overflow.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import onnx
import onnxruntime
import zstandard
from onnxruntime import quantization

from benchmarks.int8_rule import seconds, session
from slimcast_codec.packages.package import Package
from slimcast_server import packing
from slimcast_server.fidelity import load_original
from slimcast_server.graphs import fold, read_onnx, ready_for_int8
from slimcast_server.progress import silent
from slimcast_server.samples import find_samples, load_samples

PEER_SAMPLES, TURNS = 64, 30


class Feeds(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self._feeds = iter(feeds)

    def get_next(self):
        return next(self._feeds, None)


def by_onnx_runtime(model, feeds, work):
    """Q/DQ, unsigned activations, a scale for each channel, and the extremes of 64 samples."""
    onnx.save(ready_for_int8(fold(model)), work / "floats.onnx")
    options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(work / "floats.onnx", work / "peer.onnx", Feeds(feeds), **options)
    data = (work / "peer.onnx").read_bytes()
    return onnx.load_from_string(data), len(zstandard.compress(data))


def main():
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("model", type=Path)
    arguments.add_argument("calibration", type=Path)
    arguments.add_argument("validation", type=Path)
    arguments.add_argument("--preprocess")
    arguments.add_argument("--ratio", type=float)
    arguments.add_argument("--max-drift", type=float)
    arguments.add_argument("--forms", nargs="+", default=["cpu", "tensorrt"])
    arguments.add_argument("--work", type=Path, default=Path("build/benchmarks"))
    args = arguments.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    onnxruntime.set_default_logger_severity(3)
    original, entries = onnx.load(args.model), []
    goal = {"ratio": args.ratio, "max_drift": args.max_drift, "preprocess": args.preprocess}
    for form in args.forms:
        path, started = args.work / f"{args.model.stem}-{form}.slim", time.process_time()
        packed = packing.pack(args.model, path, data=args.calibration, int8=form, **goal)
        took = time.process_time() - started
        model = onnx.load(packing.unpack(path, args.work / "int8.onnx", force=True).path)
        entries.append((f"`{form}`, {len(packed.int8_layers)} layers", model, packed.bytes, took))
    with Package(path) as package, tempfile.TemporaryFile() as scratch:
        described, files = package.description, find_samples(args.validation)
        calibration = find_samples(args.calibration)
        some = load_samples(calibration, original, described.preprocessing, scratch, silent)
        started = time.process_time()
        peer = by_onnx_runtime(original, some[:PEER_SAMPLES], args.work)
        entries.append(("`quantize_static`", *peer, time.process_time() - started))
        judge, _ = load_original(read_onnx(args.model), described, files, scratch).settle()
        feeds = judge.original.feeds
        for name, model, size, took in entries:
            found, pair = judge.fidelity(model), (session(original), session(model))
            with patch("slimcast_server.graphs.runner.as_written", lambda model, unsigned: model):
                plain = judge.fidelity(model)
            turns = (seconds(pair[0], feeds[0]) / seconds(pair[1], feeds[0]) for _ in range(TURNS))
            faster = "" if "tensorrt" in name else f"{statistics.median(turns):.2f}"
            agreement = f"{100 * found.agreement.value:.1f}" if found.agreement else ""
            print(
                f"| {args.model.stem} | {name} | {packed.original_bytes / size:.1f} "
                f"| {found.drift.value:.4f} | {plain.drift.value:.4f} "
                f"| {agreement} | {faster} | {took:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
