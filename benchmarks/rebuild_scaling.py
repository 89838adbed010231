"""A rebuild's time and peak memory as a model grows to 500 MB, all of it in one tensor."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from slimcast_codec.packages.description import Description, SelfTest
from slimcast_codec.packages.package import Hole, encode_package
from slimcast_codec.weights.quantised import Quantised

COLUMNS, TAPS = 1024, 9
MEGABYTES = (50, 150, 500)
# A process of its own, whose peak is the rebuild's alone. The peak includes Python and numpy.
CHILD = """
import os, pathlib, re, sys, time
from slimcast_codec.packages.package import Package
from slimcast_codec.packages.rebuild import rebuild
started = time.perf_counter()
with Package(sys.argv[1]) as package, open(os.devnull, "wb") as out:
    rebuild(package, out)
print(time.perf_counter() - started)
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


def write(path, megabytes, exact):
    rng, rows = np.random.default_rng(0), megabytes * 10**6 // (4 * COLUMNS * TAPS)
    spreads = rng.uniform(0.3, 3, (COLUMNS, TAPS)).astype(np.float32)
    quantised = Quantised(
        rng.integers(-2047, 2048, (TAPS, TAPS)).astype(np.int16),
        rng.uniform(1e-5, 2e-5, rows).astype(np.float32),
        np.ones(COLUMNS, np.float32),
        np.rint(rng.standard_normal((rows, COLUMNS, TAPS), np.float32) * spreads).astype(np.int16),
    )
    data = quantised.weights().tobytes()
    hole = Hole(
        "w", "float32", (rows, COLUMNS, 3, 3), 0, len(data), 4, None if exact else quantised
    )
    description = Description(
        inputs=(),
        outputs=(),
        ir_version=8,
        opset=17,
        self_test=SelfTest(0, (), ()),
        original_bytes=0,
    )
    with path.open("wb") as out:
        out.writelines(encode_package([(data, [hole])], description))


def main():
    print("| model | package | rebuild | per 100 MB | peak memory |")
    print("|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.slim"
        for kind in ("quantised", "lossless"):
            for megabytes in MEGABYTES:
                write(path, megabytes, exact=kind == "lossless")
                output = subprocess.check_output([sys.executable, "-c", CHILD, path])
                seconds, peak = map(float, output.split())
                print(
                    f"| {megabytes} MB | {kind} | {seconds:.2f} s "
                    f"| {100 * seconds / megabytes:.2f} s | {peak * 1024 / 1e6:.0f} MB |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
