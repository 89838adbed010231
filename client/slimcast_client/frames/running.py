"""The check itself, in a child process. The frames stay in its memory, and nothing is written.

So every model sees the same pixels, whatever a camera does to the folder meanwhile. One model is
loaded at a time.
"""

from __future__ import annotations

import os
import signal
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Iterator, Optional, Sequence

from slimcast_client.frames.answers import Answer, answers_of
from slimcast_client.frames.checking import Stage, Step
from slimcast_client.frames.comparing import comparable, judged, with_agreement, with_retention
from slimcast_client.frames.sampling import Sample, sample_frames
from slimcast_client.runtimes.choice import ENGINES_FOLDER
from slimcast_client.runtimes.interface import ModelFiles
from slimcast_client.runtimes.loading import load, try_runtime
from slimcast_client.usage.frame_check import FrameCheck, Serving
from slimcast_client.vision.inputs import image_port
from slimcast_codec.errors import SlimcastError

# After this long, the process ends itself. A network mount can hang for ever.
LIMIT_SECONDS = {"reading": 180, "release": 0, "serving": 900, "cpu": 900}
NICENESS = 10  # the application goes on serving meanwhile
_TROUBLE = (SlimcastError, OSError, MemoryError)


def run_check(
    frames: str,
    release: str,
    engines: str,
    runtime: str,
    serving: Sequence[Any] | str | None,
    on_cpu: bool,
    given_up: Sequence[Stage],
) -> Iterator[Step]:
    """Announce each stage, and end with the result. See `check_on_frames`."""
    os.nice(NICENESS)
    source, check = _files(release, engines), FrameCheck(runtime=runtime)
    described, how = source.description, source.description.preprocessing
    if not (how and image_port(described.inputs)):
        yield Step(check=check.lacking("no preprocessing"))
        return

    yield _beginning("reading")
    sample = Sample(gap="no folder") if "reading" in given_up else sample_frames(Path(frames), how)
    if not sample.frames:
        yield Step(check=check.lacking(sample.gap))
        return

    yield _beginning("release")
    own: list[Optional[Answer]] = []
    ran = try_runtime(runtime, lambda _: own.extend(_answers(source, runtime, sample)))
    if ran.outcome != "passed":
        yield Step(failure=ran)
        return
    check, sample = judged(check, own), Sample(sample.frames[: len(own)])

    if isinstance(serving, str):
        check = check.lacking(serving)
    elif serving:
        yield _beginning("serving")
        compared = None
        if "serving" not in given_up:
            with suppress(*_TROUBLE):
                compared = _against_serving(check, source, own, Serving(*serving), sample)
        check = compared or check.lacking("serving failed")

    if on_cpu:
        yield _beginning("cpu")
        reference = []
        if "cpu" not in given_up:
            with suppress(*_TROUBLE):
                reference = _answers(source, "cpu", sample)
        check = with_agreement(check, own, reference)
    yield Step(check=check)


def _beginning(stage: Stage) -> Step:
    signal.alarm(LIMIT_SECONDS[stage])
    return Step(stage)


def _files(release: str, engines: str | Path) -> ModelFiles:
    return ModelFiles.of(Path(release), Path(engines), cache=Path(engines))  # nothing is built


def _answers(source: ModelFiles, runtime: str, sample: Sample) -> list[Optional[Answer]]:
    with closing(load(runtime, source)) as session:
        return answers_of(session.run, source.description, sample.frames)


def _against_serving(
    check: FrameCheck,
    source: ModelFiles,
    own: Sequence[Optional[Answer]],
    serving: Serving,
    sample: Sample,
) -> FrameCheck:
    live = _files(serving.place, Path(serving.place, ENGINES_FOLDER))
    if source.description.task == "other":
        return check.lacking("no task")
    if source.description.task == "classifier" and serving.beside_others:
        return check.lacking("later stage")
    if not comparable(live.description, source.description):
        return check.lacking("other task")
    before = _answers(live, serving.runtime, sample)
    return with_retention(
        check, sample.frames, (live.description, before), (source.description, own)
    )
