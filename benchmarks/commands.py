"""Each step from an ImageNet classifier to an answer, timed as a command and as a Python call.

    python -m benchmarks.commands MODEL IMAGES

A command's time includes its start-up. The calls share one process, whose imports are not counted.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def command(program, *arguments):
    """Return the seconds and the peak gigabytes."""
    started, path = time.perf_counter(), Path(sys.executable).with_name(program)
    child = subprocess.Popen([path, *arguments], stdout=subprocess.DEVNULL)
    _, status, used = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{program} {arguments[0]} failed.")
    return time.perf_counter() - started, used.ru_maxrss / 2**20


def by_commands(model, images, photo):
    packs = ("slimcast", "pack", model, "--preprocess", "imagenet")
    command("slimcast", "keygen", "k")
    yield "pack", command(*packs, "-o", "a.slim", "--data", images)
    yield "pack --lossless", command(*packs, "-o", "b.slim", "--lossless")
    yield "inspect", command("slimcast", "inspect", "a.slim")
    yield "unpack", command("slimcast", "unpack", "a.slim", "-o", "a.onnx")
    yield "publish", command("slimcast", "publish", "a.slim", "store", "m", "--key", "k.key")
    device = "slimcast-device"
    yield "update", command(device, "update", "store", "m", "--trust", "k.pub", "--dir", "device")
    yield "run", command(device, "run", "m", photo, "--dir", "device")
    yield "report", command("slimcast", "report", model, "a.slim", "--data", images, "-o", "a.html")


def by_calls(model, images, photo):
    # A child's peak memory begins at its parent's, so these wait until the commands are done.
    from slimcast_client import Device
    from slimcast_server import packing, publishing, reporting

    keys = publishing.keygen("k")
    for call in (
        lambda: packing.pack(model, "a.slim", preprocess="imagenet", data=images),
        lambda: packing.pack(model, "b.slim", preprocess="imagenet", lossless=True),
        lambda: packing.inspect("a.slim"),
        lambda: packing.unpack("a.slim", "a.onnx"),
        lambda: publishing.publish("a.slim", "store", "m", key=keys.private),
        lambda: Device("device").update("store", "m", trust=keys.public),
        lambda: Device("device").load("m").classify(photo),
        lambda: reporting.report(model, "a.slim", data=images, output="a.html"),
    ):
        started = time.perf_counter()
        call()
        yield time.perf_counter() - started


def main(model, images):
    model, images, results = Path(model).resolve(), Path(images).resolve(), []
    for steps in (by_commands, by_calls):
        with tempfile.TemporaryDirectory() as work:
            os.chdir(work)
            results.append(list(steps(model, images, min(images.iterdir()))))
    print("| step | command, s | its peak, GB | Python, s |")
    for (name, (seconds, peak)), call in zip(*results, strict=True):
        print(f"| {name} | {seconds:.2f} | {peak:.1f} | {call:.2f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
