"""What several targets cost in one `pack`, beside each of them alone.

python -m benchmarks.targets MODEL CALIBRATION cpu,jetpack5,jetpack7:int8 [pack's options]
"""

import shlex
import sys
import tempfile
from pathlib import Path

from benchmarks.commands import timed_command
from slimcast_server import packing


def main(model, calibration, targets, *options):
    seconds = {}
    for wanted in (targets, *reversed(targets.split(","))):
        with tempfile.TemporaryDirectory() as work:
            path = Path(work, "a.slim")
            words = [model, "-o", str(path), "--data", calibration, "--for", wanted, *options]
            seconds[wanted], _ = timed_command(f"slimcast pack {shlex.join(words)}")
            print(f"{wanted}: {seconds[wanted]:.0f} s of CPU", flush=True)
            for target, each in packing.inspect_bundle(path).variants.items():
                print(f"  {target}: {each.bytes} bytes, drift {each.drift.value:.4f}", flush=True)
    print(f"{seconds.pop(targets) / max(seconds.values()):.2f} times the slowest alone")


if __name__ == "__main__":
    main(*sys.argv[1:])
