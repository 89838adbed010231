"""Having a child process make the check, and deciding what its death means."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Callable, Literal, Optional

from msgspec import Struct

from slimcast_client.runtimes.child import in_child
from slimcast_client.runtimes.choice import ENGINES_FOLDER, Verdict
from slimcast_client.system.paths import local_path
from slimcast_client.usage import FrameCheck
from slimcast_client.usage.frame_check import Serving
from slimcast_codec.errors import SlimcastError

Stage = Literal["reading", "release", "serving", "cpu"]

TRIES = 2  # of a stage that is not the release's own, before the check goes on without it


class Step(Struct, frozen=True):
    """The child's word: the stage that it begins, or how the check has ended."""

    stage: Optional[Stage] = None
    check: Optional[FrameCheck] = None
    failure: Optional[Verdict] = None  # to load the release


def checker_on(frames: str | Path | None) -> Optional[Callable[..., FrameCheck]]:
    """Return the check that an update makes, if it was given frames."""
    return partial(check_on_frames, local_path(frames).absolute()) if frames else None


def check_on_frames(
    frames: Path,
    release: Path,
    runtime: str,
    serving: Serving | str | None = None,
    *,
    engines: Optional[Path] = None,
    repeat_cpu: bool = False,
) -> FrameCheck:
    """Run a prepared release on `frames`, and compare it with the CPU and the `serving` release.

    In place of that release, give the gap that says why there is none. `repeat_cpu` compares even
    the cpu runtime with itself. This raises only if the release cannot run on its own runtime.
    """
    deaths: list[Stage] = []
    while True:
        steps = in_child(
            "slimcast_client.frames.running:run_check",
            Step,
            frames=str(frames),
            release=str(release),
            engines=str(engines or release / ENGINES_FOLDER),
            runtime=runtime,
            serving=serving,
            on_cpu=repeat_cpu or runtime != "cpu",
            given_up=[stage for stage in deaths if deaths.count(stage) >= TRIES],
        )
        last = Step()
        try:
            for step in steps:
                last = step
        except SlimcastError:
            if last.stage is None or last.stage == "release":
                raise
            deaths.append(last.stage)
            continue
        if last.failure:
            raise last.failure.error()
        assert last.check
        return last.check
