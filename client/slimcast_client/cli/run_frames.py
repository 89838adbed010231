"""`run` on folders, videos and cameras: a line for each frame, and then the frame rate."""

from __future__ import annotations

import json
import logging
import signal
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Mapping, Optional, Sequence, Union

import click

from slimcast_client.cli.destinations import drawings_in, refuse_overwrites, refuse_undrawable
from slimcast_client.serving import answers
from slimcast_client.serving.live import LiveModel
from slimcast_client.serving.run_files import listed
from slimcast_client.serving.streams.addresses import Address, live_address
from slimcast_client.serving.streams.files import UnreadableError, is_folder
from slimcast_client.serving.streams.pipeline import AnsweredFrame, answered_frames
from slimcast_client.serving.streams.recording import CONTAINERS, is_recording, recording
from slimcast_client.system.output_files import OutputError, check_destination
from slimcast_client.system.terminal import printable
from slimcast_client.vision.drawing import is_drawing, save_drawing
from slimcast_client.vision.video import is_video
from slimcast_codec.errors import SlimcastError

REFRESH_SECONDS = 1.0  # between looks for a new release, on a camera

Source = Union[Address, Sequence[Path]]

log = logging.getLogger(__name__)


def has_frames(inputs: Sequence[str], draw: Optional[Path]) -> bool:
    """Whether any input is a camera, a folder or a video, or a video is to be drawn."""
    if draw and _names_video(draw):
        return True
    return any(live_address(each) or is_folder(each) or is_video(each) for each in inputs)


def _names_video(draw: Path) -> bool:
    return is_video(draw) and not is_folder(draw)


def plan_frames(
    model: LiveModel, source: Source, draw: Path, own: Path, force: bool
) -> dict[str, Path]:
    """Check all that will be drawn, and return where each file's or camera's frames go."""
    refuse_undrawable(model)
    files = [] if isinstance(source, Address) else source
    if _names_video(draw) and draw.suffix.lower() in CONTAINERS:
        names = [source.name] if isinstance(source, Address) else map(str, files)
        refuse_overwrites([draw], files, own)
        check_destination(draw, is_recording, force)
        return dict.fromkeys(names, draw)
    if isinstance(source, Address) or _names_video(draw):
        raise OutputError(f"No video can be drawn as {draw}; end its name in .mp4, .mov or .mkv.")
    destinations = {
        str(path): drawing.with_suffix(".mp4") if is_video(path) else drawing
        for path, drawing in drawings_in(draw, files).items()
    }
    refuse_overwrites(list(destinations.values()), files, own)
    draw.mkdir(parents=True, exist_ok=True)
    for path in destinations.values():
        check_destination(path, is_recording if is_video(path) else is_drawing, force)
    return destinations


def run_on_frames(
    model: LiveModel,
    source: Source,
    destinations: Mapping[str, Path],
    threshold: float,
    top: int,
    as_json: bool,
) -> None:
    live, totals, failures = isinstance(source, Address), _Totals(), []

    def fail(error: UnreadableError) -> None:
        log.error("%s", error)
        failures.append(error.path)
        if as_json:
            click.echo(json.dumps({"input": str(error.path), "error": str(error)}))

    frames, looked = answered_frames(model, source, threshold, top, fail), time.monotonic()
    with _Interruption() as interruption, closing(frames), closing(_Drawer()) as drawer:
        try:
            for frame in frames:
                interruption.held, times = True, dict(frame.times)
                if destinations:
                    began = time.perf_counter()
                    drawer.draw(frame, destinations[frame.source])
                    times["draw"] = time.perf_counter() - began
                began, line = time.perf_counter(), (_json_line if as_json else _text_line)(frame)
                totals.add({**times, "format": time.perf_counter() - began}, frame.skipped)
                interruption.held = False  # since a full pipe could keep it here
                click.echo(line)
                if interruption.signal:
                    break
                if live and time.monotonic() - looked > REFRESH_SECONDS:
                    if model.refresh():
                        log.info("Release %s now answers.", model.label or model.release[:12])
                    looked = time.monotonic()
        except KeyboardInterrupt:
            pass
        finally:
            interruption.held = True
    click.echo(totals.summary(live), err=True)
    if failures:
        assert not isinstance(source, Address)
        raise SlimcastError(f"{len(failures)} of {len(source)} files have no answer.")
    if interruption.signal and not live:  # a camera has no other end
        raise click.exceptions.Exit(128 + interruption.signal)


class _Interruption:
    """Makes a signal to stop a KeyboardInterrupt, or only notes it while it is `held`."""

    def __init__(self) -> None:
        self.held, self.signal = False, 0
        self._before: dict[int, Any] = {}

    def __enter__(self) -> _Interruption:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                self._before[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _handle(self, number: int, _: object) -> None:
        self.signal = number
        if not self.held:
            self.held = True
            raise KeyboardInterrupt


class _Drawer:
    """Draws frames into images and videos. It has one video open at a time."""

    def __init__(self) -> None:
        self._open = ExitStack()
        self._video: Optional[Path] = None

    def draw(self, frame: AnsweredFrame, destination: Path) -> None:
        if frame.answer is None:
            raise OutputError("The new release's answers cannot be drawn.")
        image = answers.drawn(frame.description, frame.picture, frame.answer)
        if not is_video(destination):
            save_drawing(image, destination)
            return
        if destination != self._video:
            self._open.close()
            self._video, self._recorder = (
                destination,
                self._open.enter_context(recording(destination)),
            )
        with self._open as video:  # a video that a write has damaged is discarded
            self._recorder.add(image, frame.seconds)
            self._open = video.pop_all()

    def close(self) -> None:
        """Finish the video, whatever has ended the run."""
        self._open.close()


class _Totals:
    def __init__(self) -> None:
        self._frames = self._skipped = 0
        self._began = self._ended = 0.0
        self._seconds: dict[str, float] = defaultdict(float)

    def add(self, times: Mapping[str, float], skipped: int) -> None:
        self._ended = time.perf_counter()
        if not self._frames:  # the wait for a connection is left out
            self._began = self._ended - sum(times.values())
        self._frames += 1
        self._skipped += skipped
        for stage, seconds in times.items():
            self._seconds[stage] += seconds

    def summary(self, live: bool) -> str:
        if not (frames := self._frames):
            return "No frame was answered."
        took, skipped = self._ended - self._began, f", {self._skipped} skipped" if live else ""
        stages = (f"{stage} {1000 * s / frames:.1f} ms" for stage, s in self._seconds.items())
        return (
            f"{frames} frame{'s' if frames > 1 else ''} in {took:.1f} s, "
            f"{frames / took:.1f} frames a second{skipped}.\nEach frame: {', '.join(stages)}."
        )


def _json_line(frame: AnsweredFrame) -> str:
    described, answer = frame.description, frame.answer
    found = (
        listed(described, frame.outputs) if answer is None else answers.as_json(described, answer)
    )
    line = {
        "input": frame.source,
        "frame": frame.number,
        "seconds": None if frame.seconds is None else round(frame.seconds, 6),
        "skipped": frame.skipped,
        "release": frame.release,
    }
    return json.dumps({**line, **found})


def _text_line(frame: AnsweredFrame) -> str:
    when = "" if frame.seconds is None else f"[{frame.number}]  {frame.seconds:.2f} s"
    found = ", ".join(_found(frame)) or "nothing found"
    return f"{printable(frame.source)}{when}  {printable(found)}"


def _found(frame: AnsweredFrame) -> list[str]:
    described, answer = frame.description, frame.answer
    if answer is None:
        outputs = listed(described, frame.outputs)["outputs"]
        return [f"{each['name']} {each['shape']}" for each in outputs]
    if isinstance(answer, list) and described.task == "detector":
        counts = Counter(each.name or f"class {each.index}" for each in answer)
        return [f"{count} {name}" for name, count in counts.most_common()]
    ((kind, rows),) = answers.as_json(described, answer).items()
    share = "share" if kind == "areas" else "probability"
    return [f"{row['name'] or 'class ' + str(row['index'])} {row[share]:.1%}" for row in rows]
