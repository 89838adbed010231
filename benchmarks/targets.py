"""What several targets cost in one `pack`, beside each of them alone.

python -m benchmarks.targets MODEL CALIBRATION cpu,jetpack5,jetpack7:int8 [pack's options]
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.pack_time import timed_pack
from slimcast_server import packing


def main(model, calibration, targets, *options):
    seconds = {}
    for wanted in (targets, *reversed(targets.split(","))):
        with tempfile.TemporaryDirectory() as work:
            arguments = [model, "-o", (path := Path(work, "a.slim")), "--data", calibration]
            checkout = Path(__file__).parents[1]
            seconds[wanted], _ = timed_pack(checkout, [*arguments, "--for", wanted, *options])
            print(f"{wanted}: {seconds[wanted]:.0f} s of CPU", flush=True)
            for target, each in packing.inspect_bundle(path).variants.items():
                print(f"  {target}: {each.bytes} bytes, drift {each.drift.value:.4f}", flush=True)
    print(f"{seconds.pop(targets) / max(seconds.values()):.2f} times the slowest alone")


if __name__ == "__main__":
    main(*sys.argv[1:])
