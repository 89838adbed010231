"""Choosing a runtime for a release, by trying each in a child process."""

from __future__ import annotations

import os
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Callable, Dict, Iterator, Literal, Optional, Sequence, Tuple, Type

from msgspec import Struct

from slimcast_client.runtimes.child import in_child
from slimcast_client.runtimes.engines.limits import record_limits
from slimcast_client.runtimes.errors import (
    FindsLessError,
    ReleaseRejectedError,
    ResourcesError,
    RuntimeUnavailableError,
)
from slimcast_client.runtimes.names import FASTEST_FIRST, WITH_ENGINES, require_known
from slimcast_codec.errors import SlimcastError

ENGINES_FOLDER = "runtime"

Outcome = Literal["passed", "resources", "rejected", "unavailable"]
# When every runtime fails, the kind that comes first here is the one reported.
_ERRORS: Dict[Outcome, Type[SlimcastError]] = {
    "resources": ResourcesError,
    "rejected": ReleaseRejectedError,
    "unavailable": RuntimeUnavailableError,
}


class Skipped(Struct, frozen=True):
    """A runtime that was tried and is not used, with the reason."""

    runtime: str
    reason: str


class Prepared(Struct, frozen=True):
    """The runtime that passed the self-test, and why each faster one is not used."""

    runtime: str
    skipped: Tuple[Skipped, ...] = ()


class Verdict(Struct, frozen=True):
    """How an attempt on one runtime ended, in a form that a child process can send back."""

    runtime: str
    outcome: Outcome
    reason: str = ""

    @classmethod
    def of(cls, runtime: str, error: SlimcastError) -> Verdict:
        kinds = (outcome for outcome, kind in _ERRORS.items() if isinstance(error, kind))
        return cls(runtime, next(kinds, "rejected"), str(error))

    def error(self) -> SlimcastError:
        return _ERRORS[self.outcome](self.reason)


def prepare(
    release: Path,
    *,
    runtime: str = "auto",
    cache: Path,
    previous: Optional[str] = None,
    check: Callable[[str], None] = lambda runtime: None,
) -> Prepared:
    """Pick a runtime for the release folder, build its engine and pass the self-test on it.

    `previous` is the runtime that serves now. "auto" does not leave it for a slower one because
    of a passing cause, and never leaves the GPU for the CPU. `check` is given each runtime that
    has passed the self-test, and fails it by raising.

    Raises `ReleaseRejectedError`, `ResourcesError` or `RuntimeUnavailableError`.
    """
    if runtime == "auto":
        prepared = _fastest_that_passes(release, cache, previous, check)
    else:
        prepare_engine(release, runtime, release / ENGINES_FOLDER, cache)
        check(runtime)
        prepared = Prepared(runtime)
    if prepared.runtime in WITH_ENGINES:
        record_limits(release)
    return prepared


def _fastest_that_passes(
    release: Path, cache: Path, previous: Optional[str], check: Callable[[str], None]
) -> Prepared:
    stays_on_gpu = previous not in (None, "cpu")
    candidates = [name for name in _ranking(release) if not (stays_on_gpu and name == "cpu")]
    failures: list[Verdict] = []
    for tested in _trials(candidates, release, release / ENGINES_FOLDER, cache):
        verdict = _checked(tested, check)
        if verdict.outcome == "passed":
            return Prepared(verdict.runtime, tuple(Skipped(f.runtime, f.reason) for f in failures))
        if verdict.outcome == "resources" and verdict.runtime == previous:
            raise verdict.error()
        failures.append(verdict)
    telling = _most_telling(failures, previous or "cpu")
    if stays_on_gpu:
        raise _ERRORS[telling.outcome](
            f"{telling.reason} The model is on the GPU, and moves to the CPU only if you ask "
            "for the cpu runtime by name."
        )
    raise telling.error()


def _checked(tested: Verdict, check: Callable[[str], None]) -> Verdict:
    try:
        if tested.outcome == "passed":
            check(tested.runtime)
    except FindsLessError:
        raise  # it is the model's fault, so no other runtime would do better
    except SlimcastError as error:
        return Verdict.of(tested.runtime, error)
    return tested


def prepare_engine(release: Path, runtime: str, engines: Path, cache: Path) -> None:
    """Pass the self-test on this one runtime, leaving any engine that it needs in `engines`."""
    require_known(runtime)
    (verdict,) = _trials([runtime], release, engines, cache)
    if verdict.outcome != "passed":
        raise verdict.error()


@contextmanager
def writable_folders(release: Path, cache: Path) -> Iterator[tuple[Path, Path]]:
    """Yield the folders for engines and the cache, or a temporary one to anyone but their owner.

    Root gets a temporary one too, since the updater could neither replace nor remove root's files.
    """
    if release.stat().st_uid == os.geteuid() and os.access(release, os.W_OK):
        yield release / ENGINES_FOLDER, cache
    else:
        with TemporaryDirectory(prefix="slimcast-") as folder:
            yield Path(folder), Path(folder)


def check_runtime(runtime: str) -> Verdict:
    """Check, in a child process, that the runtime computes one small convolution correctly."""
    try:
        job = "slimcast_client.runtimes.runtime_check:run"
        (verdict,) = in_child(job, Verdict, runtime=runtime)
    except SlimcastError as error:
        return Verdict.of(runtime, error)
    return verdict


def _ranking(release: Path) -> list[str]:
    """Return the runtimes in the order in which "auto" tries them for this release.

    FP16 kernels are switched off in ort-tensorrt, so for an FP16 graph cuda goes before it.
    TensorRT cannot read the CPU's form of INT8, and cuda would compute it in floats.
    """
    from slimcast_client.runtimes.manifest_copy import read_manifest

    described = read_manifest(release).description
    if described.int8 == "cpu":
        return ["cpu", "cuda"]
    if described.precision == "fp16" and not described.int8:
        return ["tensorrt", "cuda", "ort-tensorrt", "cpu"]
    return list(FASTEST_FIRST)


def _trials(names: Sequence[str], release: Path, engines: Path, cache: Path) -> Iterator[Verdict]:
    """Yield one verdict per runtime, in order. Each installed runtime gets a fresh process."""
    remaining = list(names)
    while remaining:
        verdicts = in_child(
            "slimcast_client.runtimes.loading:try_first_installed",
            Verdict,
            runtimes=tuple(remaining),
            release=str(release),
            engines=str(engines),
            cache=str(cache),
        )
        try:
            for verdict in verdicts:
                remaining.remove(verdict.runtime)
                yield _blame(verdict)
        except SlimcastError as death:
            if remaining:
                yield _blame(Verdict.of(remaining.pop(0), death))


def _blame(verdict: Verdict) -> Verdict:
    """Turn a rejection into the device's fault if the runtime fails the runtime check too."""
    if verdict.outcome != "rejected":
        return verdict
    control = check_runtime(verdict.runtime)
    if control.outcome == "passed":
        return verdict
    if control.outcome == "resources":
        return control
    return Verdict(verdict.runtime, "unavailable", control.reason)


def _most_telling(failures: Sequence[Verdict], expected: str) -> Verdict:
    kinds = list(_ERRORS)
    return min(failures, key=lambda f: (kinds.index(f.outcome), f.runtime != expected))
