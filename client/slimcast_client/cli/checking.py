"""`bench` and `doctor`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Optional

import click

from slimcast_client.cli.updating import dir_option
from slimcast_client.device import Device
from slimcast_client.runtimes import RuntimeUnavailableError
from slimcast_client.runtimes.names import FASTEST_FIRST
from slimcast_client.system.terminal import (
    echo_json,
    echo_table,
    human_bytes,
    json_option,
    printable,
)

if TYPE_CHECKING:
    from slimcast_client.diagnosis.bench import Benchmark
    from slimcast_client.diagnosis.doctor import Finding

data_option = click.option(
    "--data",
    type=click.Path(exists=True, path_type=Path),
    metavar="FRAMES",
    help="Images or videos on which to compare each runtime's answers with the CPU's.",
)


@click.command()
@click.argument("name", required=False)
@dir_option
@click.option(
    "--runtime",
    "runtimes",
    type=click.Choice(FASTEST_FIRST),
    multiple=True,
    help="Time only this runtime. May be repeated.",
)
@click.option(
    "--runs",
    type=click.IntRange(1),
    default=200,
    show_default=True,
    help="The number of inferences to time.",
)
@data_option
@json_option
def bench(
    name: Optional[str],
    directory: Path,
    runtimes: tuple[str, ...],
    runs: int,
    data: Optional[Path],
    as_json: bool,
) -> None:
    """Time a model on each runtime that works on this device.

    NAME is a model, or a bundle's NAME/PART. Leave it out if the folder has only one model.
    """
    from slimcast_client.diagnosis.bench import bench

    device = Device(directory)
    if name is None:
        if len(device.names()) != 1:
            raise click.UsageError(f"This folder has {len(device.names())} models; name one.")
        (name,) = device.names()
    release = device.package_folder(name)
    result = bench(
        release, cache=device.cache, runtimes=runtimes or FASTEST_FIRST, runs=runs, data=data
    )
    if as_json:
        echo_json(result)
    else:
        echo_benchmark(result)
    if not result.timings or (runtimes and result.skipped):
        raise RuntimeUnavailableError(result.skipped[-1].reason)


def echo_benchmark(result: Benchmark) -> None:
    shapes = ", ".join(f"{name} {shape}" for name, shape in result.input_shapes.items())
    click.echo(printable(f"{result.runs_in}, {shapes}, on {result.hardware.name}"))
    heading = ("runtime", "load", "p50", "p99", "per second", "peak memory", "gap to the CPU")
    rows = [
        (
            timing.runtime,
            f"{timing.load_seconds:.2f} s",
            f"{timing.p50_ms:.2f} ms",
            f"{timing.p99_ms:.2f} ms",
            f"{timing.inferences_per_second:.1f}",
            human_bytes(timing.peak_memory_bytes) if timing.peak_memory_bytes else "-",
            "-" if timing.difference is None else f"{timing.difference:.2g}",
        )
        for timing in result.timings
    ]
    echo_table([heading, *rows])
    echo_table((each.runtime, each.frame_check) for each in result.timings if each.frame_check)
    echo_table((f"not {each.runtime}", each.reason) for each in result.skipped)


@click.command()
@click.option(
    "--dir",
    "directory",
    envvar="SLIMCAST_DIR",
    default=".",
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder whose disk is checked.  [default: the current one]",
)
@json_option
def doctor(directory: Path, as_json: bool) -> None:
    """Check this device's set-up, and say how to repair it. Exits with 1 if it needs repair."""
    from slimcast_client.diagnosis.doctor import examine

    findings = examine(directory)
    healthy = not any(finding.repair for finding in findings)
    if as_json:
        echo_json({"healthy": healthy, "findings": findings})
    else:
        echo_findings(findings)
    if not healthy:
        raise click.exceptions.Exit(1)


def echo_findings(findings: list[Finding]) -> None:
    rows = [[(each.topic, each.detail), ("  repair", each.repair)] for each in findings]
    echo_table(row for pair in rows for row in pair if row[1])


COMMANDS = [bench, doctor]
