"""What the client costs: its start-up against numpy's, and a call against the runtime's own.

    python benchmarks/light.py resnet18.slim

The two sides of each figure take turns, and the figure is the median of the pairs' ratios.
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from slimcast_client.serving.model import Model
from slimcast_client.system.hardware import this_machine
from slimcast_codec.packages import selftest
from slimcast_codec.packages.package import Package
from slimcast_codec.packages.rebuild import rebuild


@click.command()
@click.argument("package", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--starts", default=30, show_default=True)
@click.option("--calls", default=500, show_default=True)
def main(package: Path, starts: int, calls: int) -> None:
    click.echo(f"{this_machine().name}, {this_machine().cores} cores")
    command = Path(sys.executable).with_name("slimcast-device")
    compare(
        "slimcast-device --help, against importing numpy (at most 2)",
        lambda: subprocess.run([command, "--help"], check=True, stdout=subprocess.DEVNULL),
        lambda: subprocess.run([sys.executable, "-c", "import numpy"], check=True),
        starts,
    )
    model = load(package)
    feeds = selftest.inputs(model.description.self_test)
    # The model's own session: a second one would bring a second pool of spinning threads.
    session = model._session._session
    compare(
        "model(x), against InferenceSession.run (at most 1.03)",
        lambda: model(feeds),
        lambda: session.run(None, feeds),
        calls,
    )


def load(path: Path) -> Model:
    with TemporaryDirectory() as folder:
        release = Path(folder)
        (release / "package.slim").symlink_to(path.resolve())
        with Package(path) as package, (release / "model.onnx").open("wb") as out:
            rebuild(package, out)
        return Model(release, runtime="cpu", cache=release)


def compare(what: str, ours: Callable[[], object], base: Callable[[], object], pairs: int) -> None:
    seconds: dict[object, list[float]] = {ours: [], base: []}
    for pair in range(pairs):
        for work in (ours, base) if pair % 2 else (base, ours):
            start = time.perf_counter()
            work()
            seconds[work].append(time.perf_counter() - start)
    ratio = statistics.median(a / b for a, b in zip(seconds[ours], seconds[base], strict=True))
    medians = (f"{1000 * statistics.median(each):.1f} ms" for each in seconds.values())
    click.echo(f"{what}: {ratio:.3f} ({' against '.join(medians)})")


if __name__ == "__main__":
    main()
