"""`pack`'s time, size and drift beside those of another checkout, at the default goal.

    python -m benchmarks.pack_time OTHER_CHECKOUT MODEL CALIBRATION VALIDATION [pack's options]

Both packages are judged by this checkout's measure, on samples that neither has seen.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx

from benchmarks.pretrained import rebuilt
from slimcast_codec.packages.package import Package
from slimcast_server.fidelity import load_original
from slimcast_server.graphs import read_onnx
from slimcast_server.samples import find_samples

COMMAND = [sys.executable, "-c", "from slimcast_server.cli import main; main()", "pack"]


def timed_pack(checkout, arguments):
    """Return the seconds of CPU time, and of the clock."""

    def now():
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        return used.ru_utime + used.ru_stime, time.perf_counter()

    path = os.pathsep.join(str(Path(checkout, part)) for part in ("server", "client", "codec"))
    started, environment = now(), os.environ | {"PYTHONPATH": path}
    subprocess.run([*COMMAND, *arguments], env=environment, check=True, stdout=subprocess.DEVNULL)
    return [end - start for start, end in zip(started, now(), strict=True)]


def main(other, model, calibration, validation, *options):
    with tempfile.TemporaryDirectory() as work, tempfile.TemporaryFile() as spool:
        runs = []
        for number, checkout in enumerate((other, Path(__file__).parents[1])):
            path = Path(work, f"{number}.slim")
            times = timed_pack(checkout, [model, "-o", path, "--data", calibration, *options])
            runs.append((checkout, path, *times))
        with Package(path) as package:
            described = package.description
        source, files = read_onnx(Path(model)), find_samples(Path(validation))
        judge, _ = load_original(source, described, files, spool).settle()
        print("| checkout | CPU, s | clock, s | times smaller | drift |")
        for checkout, path, cpu, clock in runs:
            drift = judge.drift(onnx.load_from_string(rebuilt(path)), 0)
            ratio = Path(model).stat().st_size / path.stat().st_size
            print(f"| {checkout} | {cpu:.0f} | {clock:.0f} | {ratio:.1f} | {drift:.4f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
