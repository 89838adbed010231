"""Detectors and a segmenter: Slimcast beside int8 weights with zstd, and beside NNCodec."""

import argparse
import contextlib
import io
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import zstandard
from nncodec import nnc
from onnx import numpy_helper

from benchmarks.peers.codecs import rebuild_with_hash
from benchmarks.peers.plot import add_to_plot
from benchmarks.peers.standard import ALWAYS, FOLDED_QP
from benchmarks.peers.timing import decode_times, timed
from slimcast_codec.packages.package import Package
from slimcast_server.fidelity import load_original
from slimcast_server.graphs import find_layers, fold, read_onnx, set_data
from slimcast_server.packing import pack, unpack
from slimcast_server.reporting.alternatives import as_int8
from slimcast_server.samples import find_samples

# Each model's options for `pack`, its fixed ratios, and NNCodec's steps.
CASES = {
    "yolov8n-320": ({}, (11, 13), (-38, -34, -30)),
    "yolox-nano": ({"preprocess": "yolox"}, (8,), (-54, -50, -46)),
    "deeplabv3": ({"preprocess": "deeplab", "task": "segmenter"}, (), (-46, -42, -38)),
}


def slimcast(source, data, work, options, ratio):
    path = work / f"{source.stem}-{ratio or 'default'}.slim"
    packed, seconds = timed(partial(pack, source, path, data=data, ratio=ratio, **options))
    model = onnx.load(unpack(path, work / "rebuilt.onnx", force=True).path)
    label = f"Slimcast, {f'`--ratio {ratio}`' if ratio else 'default'}"
    return label, packed.bytes, model, seconds, partial(rebuild_with_hash, path)


def int8(original):
    rounded, seconds = timed(partial(as_int8, original))
    return "int8, weights only", rounded.bytes, rounded.model, seconds, None


def nncodec(original, qp):
    """It codes the folded layers and their biases, and zstd the rest of the graph."""

    def quietly(function, *arguments, **options):
        with contextlib.redirect_stdout(io.StringIO()):
            return function(*arguments, **options)

    model, rest = fold(original), fold(original)
    nodes = (use.node for layer in find_layers(model) for use in layer.nodes)
    names = {value.name for node in nodes for value in node.inputs if value}
    tensors = {t.name: t for t in model.graph.initializer if t.name in names}
    for tensor in rest.graph.initializer:
        if tensor.name in tensors:
            set_data(tensor, np.zeros(0, np.float32))
    weights = {name: np.array(numpy_helper.to_array(tensor)) for name, tensor in tensors.items()}
    options = {**ALWAYS, "nonweight_qp": FOLDED_QP, "return_bitstream": True}
    stream, seconds = timed(partial(quietly, nnc.compress, weights, None, qp, **options))
    decode = partial(quietly, nnc.decompress, bytearray(stream))
    for name, values in decode().items():
        set_data(tensors[name], values)
    size = len(stream) + len(zstandard.compress(rest.SerializeToString(), 19))
    return f"NNCodec, `qp {qp}`", size, model, seconds, decode


def compare(name, args, scratch):
    (options, ratios, qps), source = CASES[name], args.models / f"{name}.onnx"
    original, calibration = onnx.load(source), args.data / "calibration"
    entries = [slimcast(source, calibration, args.work, options, r) for r in (None, *ratios)]
    entries += [int8(original), *(nncodec(original, qp) for qp in qps)]

    with Package(args.work / f"{name}-default.slim") as package:
        described = package.description
    # Labels that are boxes say nothing of a segmenter, which is judged by agreement alone.
    files = find_samples(args.data / "validation")
    judge, _ = load_original(read_onnx(source), described, files, scratch).settle()

    score = judge.fidelity(original).score
    figure = f"mAP, from {100 * score.original.value:.1f}" if score else "pixels the same, %"
    print(f"\n| {name} | times smaller | agreement | {figure} | encode, s | decode, ms |")
    print("|---" * 6 + "|")
    decoders = [decode for *_, decode in entries if decode]
    times, results = dict(zip(decoders, decode_times(decoders), strict=True)), []
    for label, size, model, seconds, decode in entries:
        found, ratio = judge.fidelity(model), source.stat().st_size / size
        value, agreement = (
            found.score.rebuilt if found.score else found.same_pixels,
            found.agreement,
        )
        print(
            f"| {label} | {ratio:.1f} | {100 * agreement.value:.1f} | {100 * value.value:.1f} "
            f"| {seconds:.0f} | {f'{1e3 * times[decode]:.0f}' if decode else ''} |",
            flush=True,
        )
        results.append({"codec": label.split(",")[0], "ratio": ratio, "agreement": agreement.value})
    add_to_plot(name, results, args.work)


def main():
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("data", type=Path, help="holds calibration/, and validation/ with boxes")
    arguments.add_argument("models", type=Path, help="holds NAME.onnx for each name")
    arguments.add_argument("--names", nargs="+", choices=CASES, default=list(CASES))
    arguments.add_argument("--work", type=Path, default=Path("build/benchmarks"))
    args = arguments.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    for name in args.names:
        with tempfile.TemporaryFile() as scratch:
            compare(name, args, scratch)


if __name__ == "__main__":
    main()
