"""The frame rate of `stream` on a video, against that of the model alone on a prepared input.

    python -m benchmarks.streams yolov8n.slim street.mp4

The two take turns, and the figure is the median of the pairs' ratios. The model runs first on half
of the cores, which leaves the others free, and then on all of them, where decoding must share them.
"""

import io
import statistics
import time
from collections import Counter
from itertools import islice
from pathlib import Path

import click
import onnxruntime

from benchmarks.light import load
from slimcast_client import stream
from slimcast_client.runtimes.onnx_runtime import OnnxRuntimeSession
from slimcast_client.serving.model import Model
from slimcast_client.system.hardware import this_machine
from slimcast_codec.packages.package import Package
from slimcast_codec.packages.rebuild import rebuild

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.argument("package", type=FILE)
@click.argument("video", type=FILE)
@click.option("--frames", default=120, show_default=True, help="At most, in each turn.")
@click.option("--pairs", default=5, show_default=True)
def main(package: Path, video: Path, frames: int, pairs: int) -> None:
    machine, model = this_machine(), load(package)
    click.echo(f"{machine.name}, {machine.cores} cores")
    with Package(package) as opened:
        rebuild(opened, onnx := io.BytesIO())
    for threads, aim in ((max(machine.cores // 2, 1), " (at least 0.9)"), (machine.cores, "")):
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = threads
        model._session = OnnxRuntimeSession(onnxruntime.InferenceSession(onnx.getvalue(), settings))
        click.echo(f"The model on {threads} of them{aim}: {compare(model, video, frames, pairs)}")


def compare(model: Model, video: Path, most: int, pairs: int) -> str:
    feed = model.prepare(next(stream(model, video)).pixels, channels="rgb")
    streamed, bare, stages = [], [], Counter()
    for _ in range(pairs):
        began, count = time.perf_counter(), 0
        for frame in islice(stream(model, video), most):
            count, ended = count + 1, time.perf_counter()
            stages.update(frame.times)
        streamed.append(count / (ended - began))
        began = time.perf_counter()
        for _ in range(count):
            model.run(feed)
        bare.append(count / (time.perf_counter() - began))
    ratio = statistics.median(a / b for a, b in zip(streamed, bare, strict=True))
    rates = " against ".join(f"{statistics.median(each):.1f}" for each in (streamed, bare))
    times = ", ".join(f"{name} {1000 * s / count / pairs:.1f} ms" for name, s in stages.items())
    return f"{ratio:.3f} ({rates} frames a second; {times})"


if __name__ == "__main__":
    main()
