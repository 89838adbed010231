"""Timing a release on each runtime, each in a process of its own."""

from __future__ import annotations

import gc
import logging
import time
import timeit
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Iterator, Optional, Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from slimcast_client.frames import check_on_frames
from slimcast_client.runtimes.child import in_child
from slimcast_client.runtimes.choice import Skipped, prepare_engine, writable_folders
from slimcast_client.runtimes.errors import InputError
from slimcast_client.runtimes.interface import ModelFiles
from slimcast_client.runtimes.loading import load
from slimcast_client.runtimes.manifest_copy import read_manifest
from slimcast_client.runtimes.names import FASTEST_FIRST
from slimcast_client.system.hardware import Hardware, memory_figure, this_machine
from slimcast_client.system.precisions import precision_name
from slimcast_client.usage.frame_check import GAPS, FrameCheck
from slimcast_codec.errors import SlimcastError
from slimcast_codec.packages import selftest

log = logging.getLogger(__name__)

WARM_UP_SHARE = 0.2  # of the timed runs, during which a Jetson raises its clocks


class UnusableFramesError(InputError):
    """No runtime could be compared on this `data`."""


class Timing(msgspec.Struct, frozen=True):
    runtime: str
    load_seconds: float  # importing the runtime, loading the model and its self-test; no build
    p50_ms: float
    p99_ms: float
    inferences_per_second: float
    runs: int
    peak_memory_bytes: Optional[int]  # resident in the process
    system_memory_bytes: Optional[int]  # taken from the machine, so with a Jetson's GPU memory
    difference: Optional[float] = None  # of the worst output from the CPU's, relative to its norm
    frame_check: Optional[FrameCheck] = None  # as an update makes it, if there is `data`


@dataclass(frozen=True)
class Benchmark:
    model_sha256: str
    precision: str
    input_shapes: dict[str, tuple[int, ...]]
    hardware: Hardware
    timings: tuple[Timing, ...]
    skipped: tuple[Skipped, ...]
    runs_in: str = ""  # the precision in words, with any INT8; files from 0.2.0 lack it


def bench(
    release: Path,
    *,
    cache: Path,
    runtimes: Sequence[str] = FASTEST_FIRST,
    runs: int = 200,
    data: Optional[Path] = None,
) -> Benchmark:
    """Time the self-test's input on each runtime that works, after building any engine.

    With `data`, a folder of frames or a video, each is also compared with the CPU on those.
    """
    timings: list[Timing] = []
    skipped: list[Skipped] = []
    with writable_folders(release, cache) as (engines, cache), TemporaryDirectory() as answers:
        source = ModelFiles.of(release, engines, cache)
        for runtime in dict.fromkeys(runtimes):
            log.info("Trying %s.", runtime)
            try:
                prepare_engine(release, runtime, engines, cache)
                check = _check_on(data, release, runtime, engines) if data else None
                (timing,) = in_child(
                    f"{__name__}:measure",
                    Timing,
                    release=str(release),
                    engines=str(engines),
                    runtime=runtime,
                    runs=runs,
                    answers=answers,
                )
                timings.append(msgspec.structs.replace(timing, frame_check=check))
            except UnusableFramesError:
                raise
            except SlimcastError as error:
                skipped.append(Skipped(runtime, str(error)))
        compared = tuple(_compared_with_cpu(timing, Path(answers)) for timing in timings)
    shapes = {probe.name: probe.shape for probe in source.description.self_test.probes}
    precision, runs_in = source.description.precision, precision_name(read_manifest(release))
    return Benchmark(
        source.sha256, precision, shapes, this_machine(), compared, tuple(skipped), runs_in
    )


def _check_on(data: Path, release: Path, runtime: str, engines: Path) -> FrameCheck:
    check = check_on_frames(data, release, runtime, engines=engines, repeat_cpu=True)
    if not check.frames:
        raise UnusableFramesError(f"{data} cannot be used: {GAPS[check.gaps[0]]}.")
    return check


def measure(release: str, engines: str, runtime: str, runs: int, answers: str) -> Iterator[Timing]:
    """Time one runtime, in a child process, and leave its outputs in the folder `answers`."""
    source = ModelFiles.of(Path(release), Path(engines), cache=Path(answers))
    test = source.description.self_test
    feeds = selftest.inputs(test)
    free_before = memory_figure("/proc/meminfo", "MemAvailable")
    start = time.perf_counter()
    with closing(load(runtime, source)) as session:
        load_seconds = time.perf_counter() - start
        timer = timeit.Timer(lambda: session.run(feeds), setup=gc.enable)  # as in an application
        timer.timeit(1 + int(WARM_UP_SHARE * runs))
        seconds = timer.repeat(runs, number=1)
        free_after = memory_figure("/proc/meminfo", "MemAvailable")
        outputs = session.run(feeds)
    steady = [outputs[sketch.name] for sketch in test.sketches if sketch.ordered]
    np.savez(Path(answers, runtime), *steady)
    yield Timing(
        runtime=runtime,
        load_seconds=load_seconds,
        p50_ms=1000 * float(np.percentile(seconds, 50)),
        p99_ms=1000 * float(np.percentile(seconds, 99)),
        inferences_per_second=runs / sum(seconds),
        runs=runs,
        peak_memory_bytes=memory_figure("/proc/self/status", "VmHWM"),
        system_memory_bytes=free_before and free_after and max(0, free_before - free_after),
    )


def _compared_with_cpu(timing: Timing, answers: Path) -> Timing:
    if not (answers / "cpu.npz").exists():
        return timing
    with np.load(answers / "cpu.npz") as cpu, np.load(answers / f"{timing.runtime}.npz") as own:
        worst = max((_difference(own[key], cpu[key]) for key in cpu), default=None)
    return msgspec.structs.replace(timing, difference=worst)


def _difference(output: NDArray[Any], reference: NDArray[Any]) -> float:
    if output.shape != reference.shape:
        return 1.0
    wide = reference.astype(np.float64)
    return float(np.linalg.norm(output - wide) / (np.linalg.norm(wide) or 1))
