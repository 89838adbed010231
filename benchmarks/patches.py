"""Patches over a chain of real retrainings, beside fresh packages at the same drift budget.

    python -m benchmarks.patches RELEASES --data SAMPLES --test OTHERS [--int8 cpu]

RELEASES holds v1.onnx, v2.onnx and so on, as benchmarks.retraining or benchmarks.retraining_yolo
writes them. Each is packed with no base, and with the release before as its base. Drift and
agreement are measured on OTHERS, which `pack` never sees.
"""

import argparse
import io
import tempfile
import time
from pathlib import Path

import onnx

from slimcast_codec.packages.package import Package
from slimcast_codec.packages.patch import apply_patch, make_patch
from slimcast_codec.packages.rebuild import rebuild
from slimcast_server.fidelity import load_original
from slimcast_server.graphs import read_onnx
from slimcast_server.packing import pack
from slimcast_server.samples import find_samples


def timed(function, *args, **options):
    started = time.process_time()
    return function(*args, **options), time.process_time() - started


def fidelities(model, packages, test):
    found = []
    with Package(packages[0]) as first, tempfile.TemporaryFile() as scratch:
        original = load_original(read_onnx(model), first.description, find_samples(test), scratch)
        judge, _ = original.settle()
        for path in packages:
            with Package(path) as package:
                rebuild(package, rebuilt := io.BytesIO())
            found.append(judge.fidelity(onnx.load_from_string(rebuilt.getvalue())))
    return found


def seconds_to_apply(base, new):
    patch = new.with_suffix(".patch")
    with Package(base) as old, Package(new) as package:
        with patch.open("wb") as out:
            make_patch(old, package, out)
        return timed(apply_patch, old, patch, io.BytesIO())[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--test", type=Path, required=True)
    parser.add_argument("--int8", choices=["cpu", "tensorrt"])
    parser.add_argument("--last", type=int, help="the number of the last release to pack")
    args = parser.parse_args()
    first, *later = sorted(args.releases.glob("v?.onnx"))[: args.last]

    def release(model, base=None):
        name = f"{model.stem}-{args.int8 or 'fp32'}-{'based' if base else 'fresh'}.slim"
        options = {"data": args.data, "int8": args.int8, "base": base and base.path, "force": True}
        return timed(pack, model, args.releases / name, **options)

    base, _ = release(first)
    print(f"{first.stem} has {base.bytes / 1e6:.2f} MB, and runs in {base.runs_in}.")
    print(
        "| release | fresh package | patch | of fresh | package | times its base "
        "| drift: fresh, with a base | agreement: fresh, with a base "
        "| CPU seconds: fresh, with a base, to apply |"
    )
    print("|---" * 9 + "|")
    for model in later:
        (fresh, fresh_seconds), (based, seconds) = release(model), release(model, base)
        found = fidelities(model, (fresh.path, based.path), args.test)
        drifts = ", ".join(f"{each.drift.value:.3g}" for each in found)
        agreements = ", ".join(f"{100 * each.agreement.value:.1f}" for each in found)
        print(
            f"| {model.stem} | {fresh.bytes / 1e6:.2f} MB | {based.patch_bytes / 1e6:.2f} MB "
            f"| {based.patch_bytes / fresh.bytes:.0%} | {based.bytes / 1e6:.2f} MB "
            f"| {based.bytes / base.bytes:.2f} | {drifts} | {agreements} "
            f"| {fresh_seconds:.0f}, {seconds:.0f}, "
            f"{seconds_to_apply(base.path, based.path):.1f} |",
            flush=True,
        )
        base = based


if __name__ == "__main__":
    main()
