"""The original's speed and memory against the rebuilt model's, here or on a real device."""

import hashlib
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from slimcast_client.diagnosis import Benchmark
from slimcast_client.runtimes import in_child
from slimcast_client.system import memory_figure, this_machine
from slimcast_server.graphs import count_macs, fold, open_session, parameters, timed_in_turns
from slimcast_server.reporting.errors import ReportError
from slimcast_server.reporting.subjects import Subject

SECONDS = 10
MAX_BENCH_BYTES = 1_000_000
SAME_WORK = 0.01  # MACs that differ by less than this share


@dataclass(frozen=True)
class Speed:
    runs: int
    p50_ms: float
    p99_ms: float
    middle_half_ms: tuple[float, float] | None  # a device's bench does not give it
    memory_bytes: int | None


@dataclass(frozen=True)
class Timed:
    machine: str
    runtime: str
    original: Speed | None  # None if only the package was benched
    rebuilt: Speed
    times_faster: float | None
    middle_half: tuple[float, float] | None = None  # of that, over the turns taken here


@dataclass(frozen=True)
class Inference:
    macs: tuple[int, int]  # the original's, and the rebuilt model's
    parameters: tuple[int, int]
    same_work: bool
    on_device: bool
    timed: tuple[Timed, ...]  # those that ran both models first, and then by speed


def inference(
    original: Subject, rebuilt: Subject, benched: Sequence[Timed], scratch: Path
) -> Inference:
    work = count_macs(original.model, original.example), count_macs(rebuilt.model, rebuilt.example)
    sizes = parameters(fold(original.model)), parameters(fold(rebuilt.model))
    timed = tuple(benched) or (_timed_here(original, rebuilt, scratch),)
    return Inference(work, sizes, math.isclose(*work, rel_tol=SAME_WORK), bool(benched), timed)


def benches_of(files: Sequence[Path], sha256: str, variants: Collection[str]) -> list[Path]:
    """Return one variant's files and the original's, or none if only other variants have any."""
    hashes = {file: _read_bench(file).model_sha256 for file in files}
    if sha256 not in hashes.values() and not set(variants).isdisjoint(hashes.values()):
        return []
    return [file for file in files if hashes[file] == sha256 or hashes[file] not in variants]


def read_benches(files: Sequence[Path], original: Subject, rebuilt_sha256: str) -> list[Timed]:
    """Each file is known by its model's hash: the package's, or that of the original, lossless."""
    if not files:
        return []
    original_sha256 = hashlib.sha256(original.model.SerializeToString()).hexdigest()
    benches: dict[str, Benchmark] = {}
    for file in files:
        bench = _read_bench(file)
        if bench.model_sha256 not in {rebuilt_sha256, original_sha256} - set(benches):
            raise ReportError(
                f"{file} is for another model, or repeats a model that another --bench file has; "
                "give one for this package, and optionally one for the original packed with "
                "--lossless."
            )
        benches[bench.model_sha256] = bench
    ours, theirs = benches.pop(rebuilt_sha256, None), benches.get(original_sha256)
    if ours is None or not ours.timings:
        raise ReportError("No --bench file has a timing of the package; add one.")
    if theirs and theirs.hardware.name != ours.hardware.name:
        raise ReportError("The --bench files are from different machines; use one device for both.")
    if theirs and [*theirs.input_shapes.values()] != [*ours.input_shapes.values()]:
        raise ReportError(
            "The --bench files timed inputs of different shapes; pack both with the same --data."
        )
    before, timed = _speeds(theirs) if theirs else {}, []
    for runtime, speed in _speeds(ours).items():
        faster = before[runtime].p50_ms / speed.p50_ms if runtime in before else None
        timed.append(Timed(ours.hardware.name, runtime, before.get(runtime), speed, faster))
    return sorted(timed, key=lambda each: (each.original is None, each.rebuilt.p50_ms))


def _read_bench(file: Path) -> Benchmark:
    with file.open("rb") as opened:
        try:
            bench = msgspec.json.decode(opened.read(MAX_BENCH_BYTES), type=Benchmark)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ReportError(
                f"{file} is not what `slimcast-device bench --json` prints ({error})."
            ) from error
    if not all(t.p50_ms > 0 and 0 <= (t.peak_memory_bytes or 0) < 2**63 for t in bench.timings):
        raise ReportError(f"{file} has a figure that cannot be right; bench the model again.")
    return bench


def _speeds(bench: Benchmark) -> dict[str, Speed]:
    return {
        t.runtime: Speed(t.runs, t.p50_ms, t.p99_ms, None, t.peak_memory_bytes)
        for t in bench.timings
    }


def _timed_here(original: Subject, rebuilt: Subject, scratch: Path) -> Timed:
    before, after = timed_in_turns(
        (original.model, rebuilt.model), (original.example, rebuilt.example), SECONDS
    )

    def speed(subject: Subject, times: np.ndarray) -> Speed:
        low, p50, high, p99 = np.percentile(times, [25, 50, 75, 99]).tolist()
        return Speed(len(times), p50, p99, (low, high), _memory(subject, scratch))

    speeds = speed(original, before), speed(rebuilt, after)
    low, faster, high = np.percentile(before / after, [25, 50, 75]).tolist()
    return Timed(this_machine().name, "cpu", *speeds, faster, (low, high))


def _memory(subject: Subject, scratch: Path) -> int | None:
    np.savez(scratch / "example.npz", *subject.example.values())
    (scratch / "example.onnx").write_bytes(subject.model.SerializeToString())
    paths = {"model": str(scratch / "example.onnx"), "example": str(scratch / "example.npz")}
    (grown,) = in_child(f"{__name__}:memory_taken", int, names=list(subject.example), **paths)
    return grown or None


def memory_taken(model: str, example: str, names: list[str]) -> Iterator[int]:
    """A child's job: how far its peak grows to load and run a model. 0 where Linux cannot say."""
    with np.load(example) as arrays:
        feed = dict(zip(names, arrays.values(), strict=True))
    before = memory_figure("/proc/self/status", "VmRSS") or 0
    open_session(model).run(None, feed)
    yield (memory_figure("/proc/self/status", "VmHWM") or 0) - before
