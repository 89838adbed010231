"""Frames with their answers. Decoding and preparing run beside the inference."""

from __future__ import annotations

import copy
import os
import time
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Callable, Generator, Iterable, Mapping, Optional, Sequence, TypeVar, Union

import numpy as np
from numpy.typing import NDArray

from slimcast_client.runtimes.errors import InputError
from slimcast_client.runtimes.interface import Tensors
from slimcast_client.serving.answers import TASKS, Seen, batch_of
from slimcast_client.serving.model import Model
from slimcast_client.serving.streams.addresses import Address, live_address
from slimcast_client.serving.streams.cameras import Camera
from slimcast_client.serving.streams.files import Decoded, UnreadableError, files_in, frames_of
from slimcast_client.serving.streams.stages import Stages
from slimcast_client.system.paths import local_path
from slimcast_client.vision.boxes import THRESHOLD
from slimcast_client.vision.images import Frame, Picture
from slimcast_codec.packages.description import Description

T = TypeVar("T")
Source = Union[str, "os.PathLike[str]"]
OnError = Callable[[UnreadableError], object]


@dataclass(frozen=True, eq=False)
class AnsweredFrame:
    """One frame from `stream`, with the model's answer for it."""

    source: str  # its file, or its camera with no password
    number: int  # in that source, from 0. A camera's skipped frames count
    seconds: Optional[float]  # from the source's start; None for an image
    skipped: int  # frames that a camera sent since the last one that was answered
    answer: Optional[Seen]  # what `classify`, `detect` or `segment` gives; None for other models
    release: Optional[str]
    times: Mapping[str, float]  # the seconds that each stage spent on it
    outputs: Tensors = field(repr=False)
    description: Description = field(repr=False)
    picture: Picture = field(repr=False)

    @cached_property
    def pixels(self) -> NDArray[np.uint8]:
        """The frame in RGB, as (height, width, 3)."""
        picture = self.picture
        return picture.pixels if isinstance(picture, Frame) else np.array(picture.convert("RGB"))


def stream(
    model: Model,
    source: Union[Source, Sequence[Source]],
    *,
    threshold: float = THRESHOLD,
    top: int = 5,
    on_error: Optional[OnError] = None,
) -> Generator[AnsweredFrame, None, None]:
    """Run a model on images, videos, folders or a camera, and yield each frame with its answer.

    A camera is a device path or an RTSP address. The model always gets its newest frame, and it is
    reconnected whenever it drops. A file that cannot be read raises an error, unless `on_error` is
    given, which is then called with the error. If the model is refreshed between frames, the new
    release answers the next one. Closing the generator stops its background threads.
    """
    return answered_frames(model, located(source), threshold, top, on_error)


def located(source: Union[Source, Sequence[Source]]) -> Union[Address, list[Path]]:
    """Return the one camera, or all the files, that the source names."""
    sources: Sequence[Any] = source if isinstance(source, (list, tuple)) else [source]
    if not all(isinstance(each, (str, os.PathLike)) for each in sources):
        raise InputError(
            "A source must be an RTSP address, a path such as /dev/video0, or a list of paths."
        )
    cameras = [address for address in map(live_address, sources) if address]
    if cameras and len(sources) > 1:
        raise InputError("A camera never ends, so it must be the only source.")
    if cameras:
        return cameras[0]
    return [file for each in sources for file in files_in(local_path(os.fspath(each)))]


def answered_frames(
    model: Model,
    source: Union[Address, Sequence[Path]],
    threshold: float,
    top: int,
    on_error: Optional[OnError],
) -> Generator[AnsweredFrame, None, None]:
    """Like `stream`, for a source that has been `located`."""
    live, last = isinstance(source, Address), -1
    with Stages() as stages:
        if isinstance(source, Address):
            frames = Camera(source, stages).frames()
            # The model runs only when an answer is asked for, so a slow reader saves its work.
            works = stages.add(_prepared(model, frames), supersedes=lambda _: True)
        else:
            works = stages.add(_inferred(stages.add(_prepared(model, frames_of(source)))))
        for work in works:
            if isinstance(work, UnreadableError):
                if on_error is None:
                    raise work
                on_error(work)
                continue
            if vars(work.model) != vars(model):
                work = _Work(model, work.frame)
            yield work.answered(threshold, top, max(work.frame.number - last - 1, 0) if live else 0)
            last = work.frame.number


class _Work:
    """A frame on its way through one release, whatever becomes of the model meanwhile."""

    def __init__(self, model: Model, frame: Decoded) -> None:
        self.model, self.frame = copy.copy(model), frame
        self._times = {"decode": frame.took}
        self._feed = self._timed("prepare", batch_of, self.model.description, frame.picture)
        self._outputs: Optional[Tensors] = None

    def infer(self) -> Tensors:
        if self._outputs is None:
            run = partial(self.model.run, to_decode=True)
            self._outputs = self._timed("inference", run, self._feed)
        return self._outputs

    def answered(self, threshold: float, top: int, skipped: int) -> AnsweredFrame:
        frame, described, outputs = self.frame, self.model.description, self.infer()
        size, answer = frame.picture.size, None
        if described.task in TASKS:
            answer = self._timed("answer", self.model.decode, outputs, size, threshold, top)
        return AnsweredFrame(
            source=frame.source,
            number=frame.number,
            seconds=frame.seconds,
            skipped=skipped,
            answer=answer,
            release=getattr(self.model, "release", None),
            times=self._times,
            outputs=outputs,
            description=described,
            picture=frame.picture,
        )

    def _timed(self, stage: str, work: Callable[..., T], *arguments: Any) -> T:
        began = time.perf_counter()
        result = work(*arguments)
        self._times[stage] = time.perf_counter() - began
        return result


_Works = Generator[Union[_Work, UnreadableError], None, None]


def _prepared(model: Model, frames: Iterable[Union[Decoded, UnreadableError]]) -> _Works:
    for frame in frames:
        yield _Work(model, frame) if isinstance(frame, Decoded) else frame


def _inferred(works: Iterable[Union[_Work, UnreadableError]]) -> _Works:
    for work in works:
        if isinstance(work, _Work):
            work.infer()
        yield work
