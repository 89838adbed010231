"""The frames of images and videos, and of the folders that hold them."""

from __future__ import annotations

import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Generator, Iterable, Iterator, Optional, Union

from slimcast_client.runtimes.errors import InputError
from slimcast_client.system.folders import list_files
from slimcast_client.vision.images import SUFFIXES, Picture, read_image
from slimcast_client.vision.video import VIDEO_SUFFIXES, Video, is_video
from slimcast_codec.errors import SlimcastError
from slimcast_codec.packages.parallel import cores


@dataclass(frozen=True)
class Decoded:
    source: str
    number: int
    seconds: Optional[float]
    picture: Picture
    took: float  # seconds


class UnreadableError(InputError):
    """One file of several has no answer."""

    def __init__(self, path: Path, cause: Exception) -> None:
        super().__init__(f"{path}: {cause.strerror}." if isinstance(cause, OSError) else str(cause))
        self.path = path


def is_folder(path: str | Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112 (pathlib's raises where it may not look)


def files_in(source: Path) -> list[Path]:
    """Return a file itself, or a folder's images and videos, with 9.jpg before 10.jpg."""
    if not is_folder(source):
        return [source]
    paths = (source / name for name in sorted(list_files(source), key=_naturally))
    if files := [path for path in paths if path.suffix.lower() in SUFFIXES | VIDEO_SUFFIXES]:
        return files
    raise InputError(f"{source} holds no images and no videos; give another folder.")


def frames_of(files: Iterable[Path]) -> Generator[Union[Decoded, UnreadableError], None, None]:
    """Yield every frame, and an error in place of a file that cannot be read."""
    for path in files:
        try:
            began = time.perf_counter()
            for number, (seconds, picture) in enumerate(_pictures(path)):
                yield Decoded(str(path), number, seconds, picture, time.perf_counter() - began)
                began = time.perf_counter()
        except (SlimcastError, OSError) as error:
            yield UnreadableError(path, error)


def _pictures(path: Path) -> Iterator[tuple[Optional[float], Picture]]:
    if not is_video(path):
        if path.exists() and not path.is_file():  # a pipe would keep the thread for ever
            raise InputError(f"{path} is not a regular file.")
        yield None, read_image(path)
        return
    with Video.of_file(path) as video:
        video.stream.codec_context.thread_type = "AUTO"  # several frames at once
        video.stream.codec_context.thread_count = max(cores() // 2, 1)  # the rest are the model's
        for frame in video.frames():
            yield video.seconds(frame), video.picture(frame)


def _naturally(name: str) -> list[Union[str, int]]:
    pieces = re.split(r"(\d+)", name.casefold())
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)]
