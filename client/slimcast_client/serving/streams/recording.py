"""Drawn frames, written as an H.264 video that keeps their times."""

from __future__ import annotations

from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, Iterator, Optional

import numpy as np
from PIL import Image, ImageOps

from slimcast_client.system.output_files import OutputError
from slimcast_client.vision.drawing import MARK
from slimcast_client.vision.video import Video, VideoError, pyav
from slimcast_codec.files import atomic_write

CONTAINERS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska"}
TICKS = 90_000  # in a second. The usual frame rates divide it
SHORTEST_STEP = TICKS // 1000  # Matroska counts milliseconds
IMAGES_A_SECOND = 5  # for frames that have no times
_ENCODING = {
    "preset": "ultrafast",  # the model needs the processor more
    "tune": "zerolatency",  # each frame gives its packet at once
    "crf": "23",
    "colorspace": "smpte170m",  # what PyAV converts RGB to
}


@contextmanager
def recording(path: Path) -> Iterator[Recorder]:
    """Yield a recorder whose video becomes `path`, whole, if the block ends without an error."""
    with atomic_write(path) as out:
        settings = {"format": CONTAINERS[path.suffix.lower()]}
        try:
            with pyav().open(f"file:{out.name}", "w", **settings) as container:
                yield (recorder := Recorder(container))
                recorder.finish()
        except pyav().FFmpegError as error:
            raise OutputError(f"{path} cannot be written ({error.strerror}).") from error


def is_recording(path: Path) -> bool:
    with suppress(VideoError), Video.of_file(path) as video:
        return MARK in video.container.metadata.values()
    return False


class Recorder:
    """The first frame gives the video its size, and later ones are fitted into that."""

    def __init__(self, container: Any) -> None:
        self._container, self._av = container, pyav()
        self._stream: Any = None
        self._size = 0, 0
        self._held: list[Any] = []  # the last frame's packets, until its duration is known
        self._tick, self._step = 0, TICKS // IMAGES_A_SECOND
        self._last: Optional[int] = None  # the last frame's own time, in ticks

    def add(self, image: Image.Image, seconds: Optional[float]) -> None:
        """Add an RGB frame. One whose time is unknown or runs back keeps the pace so far."""
        own = None if seconds is None else round(seconds * TICKS)
        if self._stream is None:
            self._begin(image.size)
        else:
            if own is not None and self._last is not None and own >= self._last:
                self._step = max(own - self._last, SHORTEST_STEP)
            self._tick += self._step
            self._release()
        self._last = own
        frame = self._av.VideoFrame.from_ndarray(self._fitted(image), "rgb24")
        frame.pts, frame.time_base = self._tick, Fraction(1, TICKS)
        self._held = self._stream.encode(frame)

    def finish(self) -> None:
        self._held += self._stream.encode(None)
        self._release()

    def _begin(self, size: tuple[int, int]) -> None:
        self._container.metadata["comment"], self._size = MARK, size
        self._stream = self._container.add_stream("libx264", options=dict(_ENCODING))
        encoder = self._stream.codec_context
        encoder.width, encoder.height = (side + side % 2 for side in size)
        self._stream.time_base = encoder.time_base = Fraction(1, TICKS)

    def _fitted(self, image: Image.Image) -> Any:
        pixels = np.asarray(image if image.size == self._size else ImageOps.pad(image, self._size))
        across, down = (side % 2 for side in self._size)  # H.264's colours need even sides
        return (
            np.pad(pixels, ((0, down), (0, across), (0, 0)), "edge") if across or down else pixels
        )

    def _release(self) -> None:
        held, self._held = self._held, []
        for packet in held:
            packet.duration = self._step
            self._container.mux(packet)
