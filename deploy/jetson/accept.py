"""The acceptance test for a Jetson. It needs no network, no store and no key."""

from __future__ import annotations

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Iterator

import click

from slimcast_client.cli.checking import data_option, echo_benchmark, echo_findings
from slimcast_client.diagnosis.bench import Benchmark, bench
from slimcast_client.diagnosis.doctor import RUNS, examine
from slimcast_client.install.targets import survey, targets_of
from slimcast_client.runtimes.names import FASTEST_FIRST
from slimcast_client.system.terminal import printable
from slimcast_client.usage.frame_check import PASSED
from slimcast_codec.errors import SlimcastError
from slimcast_codec.packages.bundle import Bundle, starts_as_bundle, variants_of
from slimcast_codec.packages.package import Package
from slimcast_codec.packages.rebuild import rebuild
from slimcast_codec.releases.targets import listed

GOLDEN = Path(__file__).resolve().parents[2] / "tests" / "golden"
# Not all of that folder: TensorRT cannot read INT8 in the form for a CPU.
DEFAULTS = ("cnn.slim", "cnn-fp16.slim", "detector.slim", "int8-tensorrt.slim")
# Twice what FP16's rounding, which is also TF32's, does to the touchiest model tried on a CPU.
TOLERANCE = 0.02


@click.command()
@click.argument("packages", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--runs", type=click.IntRange(1), default=200, help="Timed inferences.")
@data_option
def main(packages: tuple[Path, ...], runs: int, data: Path | None) -> None:
    """Rebuild each package, run it on every runtime, and compare with the CPU's answers.

    With no PACKAGES, four small ones from tests/golden are used. Exits with 1 unless all is well.
    """
    if data and not packages:
        raise click.UsageError("Name the packages to run on --data.")
    packages = packages or tuple(filter(Path.exists, (GOLDEN / name for name in DEFAULTS)))
    if not packages:
        raise click.UsageError(f"There are no packages in {GOLDEN}; name one.")
    findings = examine(Path.cwd())
    echo_findings(findings)
    working = [f.topic for f in findings if f.topic in FASTEST_FIRST and f.detail == RUNS]
    problems = [f"{finding.topic}: {finding.repair}" for finding in findings if finding.repair]
    if not set(working) - {"cpu"}:
        problems.append("No runtime uses the GPU; see the row for tensorrt.")
    for path in packages:
        try:
            for name, package in packages_in(path):
                click.echo(f"\n{printable(name)}")
                echo_benchmark(result := measure(package, working, runs, data))
                problems += (f"{name}: {problem}" for problem in problems_in(result))
        except SlimcastError as error:
            problems.append(f"{path.name}: {error}")
    click.echo("\n".join(["", *map(printable, problems), "FAILED" if problems else "PASSED"]))
    raise SystemExit(bool(problems))


def packages_in(path: Path) -> Iterator[tuple[str, Path]]:
    """Yield a package itself, or each part and variant in the file that suits this device."""
    if not starts_as_bundle(path):
        yield path.name, path
        return
    own = targets_of(survey())
    with Bundle(path) as bundle, TemporaryDirectory(prefix="slimcast-") as folder:
        package = Path(folder, path.name)
        for variants in variants_of([each for each in bundle.members if each.model]).values():
            suitable = [m for m in variants if not m.target or any(map(m.target.suits, own))]
            if not suitable:
                offered = listed(member.target for member in variants)
                raise SlimcastError(
                    f"It is for {offered}, and this device's target is {listed(own)}."
                )
            for member in suitable:
                with package.open("wb") as out:
                    bundle.extract(member, out)
                yield (
                    " ".join(filter(None, (path.name, member.name, listed([member.target])))),
                    package,
                )


def measure(path: Path, runtimes: list[str], runs: int, data: Path | None) -> Benchmark:
    with TemporaryDirectory(prefix="slimcast-") as folder:
        release = Path(folder)
        (release / "package.slim").symlink_to(path.resolve())
        with Package(path) as package, (release / "model.onnx").open("wb") as out:
            rebuild(package, out)
        return bench(release, cache=release / "cache", runtimes=runtimes, runs=runs, data=data)


def problems_in(result: Benchmark) -> Iterator[str]:
    for skipped in result.skipped:
        yield f"{skipped.runtime} failed. {skipped.reason}"
    if "cpu" not in (timing.runtime for timing in result.timings):
        yield "There are no answers from the CPU to compare with; install ONNX Runtime."
    for timing in result.timings:
        if timing.difference is not None and not timing.difference <= TOLERANCE:
            yield f"{timing.runtime} is off the CPU's answers by {timing.difference:.2g}."
        if timing.frame_check and timing.frame_check.verdict != PASSED:
            yield f"{timing.runtime} did not pass on the frames ({timing.frame_check})."


if __name__ == "__main__":
    main()
