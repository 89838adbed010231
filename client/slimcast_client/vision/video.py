"""Video files and live streams, decoded by PyAV into the pixels that a player would show."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from slimcast_client.vision.images import Frame, ImageError

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts", ".h264", ".h265"}
)
# FFmpeg goes by a file's contents, and some of its formats are lists of other files and addresses
# to open. These hold nothing but their own data.
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,h264,hevc"
MOST_PIXELS = 1 << 26  # in a frame: twice 8K


class VideoError(ImageError):
    """A video cannot be opened, has no frames, or broke off."""


def is_video(path: str | Path) -> bool:
    return Path(path).suffix.lower() in VIDEO_SUFFIXES


def pyav() -> Any:
    try:
        import av
    except ImportError as error:
        raise VideoError(
            "Video needs PyAV; install it with `pip install 'slimcast[video]'`."
        ) from error
    return av


class Video:
    """An open video, for one thread at a time. Its decoded frames are PyAV's, until `picture`."""

    def __init__(self, address: str, name: str, live: bool = True, **settings: Any) -> None:
        """Open any address of FFmpeg's, with `av.open`'s settings. Errors show only `name`."""
        self.name, self._live, self._av = name, live, pyav()
        if int(self._av.__version__.partition(".")[0]) < 19:  # refuses tags that are not UTF-8
            settings["metadata_errors"] = "ignore"
        try:
            self.container = self._av.open(address, **settings)
        except self._av.FFmpegError as error:
            advice = "check the address" if live else "it is damaged, or is not a video"
            raise VideoError(f"{name} cannot be opened ({error.strerror}); {advice}.") from None
        self.stream: Any = next(iter(self.container.streams.video), None)
        if self.stream is None or self.stream.codec_context is None:
            self.close()
            raise VideoError(f"{name} holds no video that can be decoded.")
        self.stream.codec_context.options = {"max_pixels": str(MOST_PIXELS)}
        self._converter: _Converter | None = None

    @classmethod
    def of_file(cls, path: Path) -> Video:
        """Open a local file, which can make FFmpeg open nothing else."""
        path.stat()
        if not path.is_file():
            raise VideoError(f"{path} is not a regular file.")
        only: Mapping[str, str] = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "file"}
        return cls(f"file:{path}", str(path), live=False, container_options=only)

    def __enter__(self) -> Video:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.container.close()

    @property
    def rate(self) -> float | None:
        """Frames a second, if the video says."""
        rate = self.stream.guessed_rate or self.stream.average_rate
        return float(rate) if rate else None

    def frames(self) -> Iterator[Any]:
        """Yield the frames that are whole. A file that was cut short just ends early."""
        found = False
        for packet in self.packets():
            for frame in self.decode(packet):
                found = True
                yield frame
        for frame in self.decode(None):
            found = True
            yield frame
        if not found:
            raise VideoError(f"{self.name} has no frame that can be decoded.")

    def packets(self) -> Iterator[Any]:
        try:
            yield from (packet for packet in self.container.demux(self.stream) if packet.size)
        except self._av.FFmpegError as error:
            if self._live:
                raise VideoError(f"{self.name} broke off ({error.strerror}).") from None

    def seek(self, seconds: float = 0, byte: int | None = None) -> None:
        """Go to about the last keyframe before a time or, in MPEG-TS, to a place in the file."""
        try:
            if byte is None:
                ticks = math.floor(seconds / self.stream.time_base) + (self.stream.start_time or 0)
                self.container.seek(ticks, stream=self.stream)
            else:
                self.container.seek(byte, unsupported_byte_offset=True)
        except self._av.FFmpegError as error:
            raise VideoError(f"{self.name} does not allow seeking ({error.strerror}).") from None

    def decode(self, packet: Any) -> list[Any]:
        """Return the whole frames that a packet completes, or for None, those still held back."""
        if packet is None or not packet.is_corrupt:
            with suppress(self._av.FFmpegError):
                frames = self.stream.codec_context.decode(packet)
                return [frame for frame in frames if not frame.is_corrupt]
        return []

    def seconds(self, frame: Any) -> float | None:
        """When a frame, or a packet's, is shown, from the video's start."""
        if frame.pts is None:
            return None
        return float((frame.pts - (self.stream.start_time or 0)) * self.stream.time_base)

    def picture(self, frame: Any) -> Frame:
        """Convert a decoded frame to upright RGB, by its own colour range and matrix."""
        if self._converter is None or self._converter.form != _form(frame):
            turns = _turns(frame) if self._converter is None else self._converter.turns
            self._converter = _Converter(frame, turns)
        return self._converter(frame)


class _Converter:
    """FFmpeg's filters, as `ffmpeg` saves a PNG. PyAV's own conversion differs by version."""

    def __init__(self, frame: Any, turns: list[tuple[str, ...]]) -> None:
        self.form, self.turns, self._graph = _form(frame), turns, pyav().filter.Graph()
        width, height, pixel_format, *_ = self.form
        nodes = [
            self._graph.add(*each)
            for each in (
                ("buffer", f"video_size={width}x{height}:pix_fmt={pixel_format}:time_base=1/1"),
                ("scale", "flags=bicubic"),
                ("format", "rgb24"),
                *turns,
                ("buffersink",),
            )
        ]
        for source, sink in zip(nodes, nodes[1:]):
            source.link_to(sink)
        self._graph.configure()

    def __call__(self, frame: Any) -> Frame:
        self._graph.push(frame)
        return Frame(np.ascontiguousarray(self._graph.pull().to_ndarray()), (0, 1, 2))


def _form(frame: Any) -> tuple[int, int, str, int, int]:
    return frame.width, frame.height, frame.format.name, frame.colorspace, frame.color_range


def _turns(frame: Any) -> list[tuple[str, ...]]:
    """Name the filters that follow the display matrix, to the nearest quarter turn."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return []
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))  # x, y go to a x + c y, b x + d y
    if abs(b) > abs(a):
        return [("transpose", "cclock_flip"), *_flips(c, b)]
    return _flips(a, d)


def _flips(across: int, down: int) -> list[tuple[str, ...]]:
    return [(name,) for name, sign in (("hflip", across), ("vflip", down)) if sign < 0]
