"""Choosing frames from a folder that nobody looks after. What cannot be used is passed over."""

from __future__ import annotations

import math
import random
import time
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Iterator, List

import numpy as np
from PIL import Image

from slimcast_client.system.folders import list_files
from slimcast_client.vision.boxes import Array
from slimcast_client.vision.images import SUFFIXES, Frame, as_frame, as_pil, read_image
from slimcast_client.vision.video import VIDEO_SUFFIXES, Video, is_video
from slimcast_codec.errors import SlimcastError
from slimcast_codec.packages.description import Preprocessing

MOST_FRAMES, MOST_FILES = 64, 512
READING_SECONDS = 60
MOST_PIXELS = 1 << 20  # in a frame that is kept, so that all of them take at most 200 MB
THUMBNAIL_SIDE = 32
# In a thumbnail's grey levels: a frame is dark if nothing in it is this bright, blank if nothing
# differs by this much, and a repeat if nothing differs from another frame by this much.
DARK, BLANK, REPEAT = 32, 16, 8
SEEK_SECONDS = 4  # a frame that is nearer than this is reached sooner by decoding
STRIDE = 25  # frames, in a video that does not give its length


@dataclass(frozen=True)
class Sample:
    frames: List[Frame] = field(default_factory=list)  # in a random order, so any first few will do
    gap: str = "no frames"  # why there are none, if so


def thumbnail(frame: Frame) -> Array:
    """Return the brightest colour of each cell, so that a red light in the dark counts."""
    small = as_pil(frame).resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BOX)
    return np.asarray(np.atleast_3d(np.asarray(small)).max(2), np.int16)


def sample_frames(source: Path, how: Preprocessing) -> Sample:
    """Take distinct frames from all over a folder or a video, shrunk to what the model needs."""
    try:
        names = [""] if source.is_file() else list_files(source)
    except (SlimcastError, OSError):
        return Sample(gap="no folder")
    suffixes, draws = tuple(SUFFIXES | VIDEO_SUFFIXES), random.Random(0)
    names = [name for name in names if (name or source.name).lower().endswith(suffixes)]
    files = [source / name for name in draws.sample(names, min(len(names), MOST_FILES))]
    pixels, deadline = (
        min(2 * how.width * how.height, MOST_PIXELS),
        time.monotonic() + READING_SECONDS,
    )
    videos = [path for path in files if is_video(path)]
    each = math.ceil(max(MOST_FRAMES - len(files) + len(videos), 1) / max(len(videos), 1))

    frames: list[Frame] = []
    seen: list[Array] = []
    for picture in (found for path in files for found in _pictures(path, pixels, each)):
        small = thumbnail(frame := _shrunk(picture, pixels))
        repeats = any(np.abs(small - other).max() < REPEAT for other in seen)
        if small.max() >= DARK and np.ptp(small) >= BLANK and not repeats:
            frames.append(frame)
            seen.append(small)
        if len(frames) == MOST_FRAMES or time.monotonic() > deadline:
            break
    draws.shuffle(frames)
    return Sample(frames, "no PyAV" if videos and not find_spec("av") else "no frames")


def _pictures(path: Path, pixels: int, count: int) -> Iterator[Image.Image]:
    """Yield an image, or `count` of a video's frames, unless the file is half-written or gone."""
    with suppress(Exception):  # decoders raise all kinds of errors on damaged files
        if is_video(path):
            with Video.of_file(path) as video:
                yield from (as_pil(video.picture(frame)) for frame in _spread(video, count))
        elif path.is_file():  # and not a pipe
            yield read_image(path, least=math.isqrt(pixels // 2))


def _spread(video: Video, count: int) -> Iterator[object]:
    length, frames, now = (video.container.duration or 0) / 1e6, video.frames(), 0.0
    if not length:
        yield from islice(frames, 0, count * STRIDE, STRIDE)
        return
    for wanted in (np.arange(count) + 0.5) * length / count:
        if wanted - now > SEEK_SECONDS:
            video.seek(wanted)
            frames = video.frames()
        for frame in frames:
            now = seconds if (seconds := video.seconds(frame)) is not None else wanted
            if now >= wanted:
                yield frame
                break


def _shrunk(image: Image.Image, pixels: int) -> Frame:
    zoom = math.sqrt(pixels / (image.width * image.height))
    if zoom < 1:
        size = max(1, int(image.width * zoom)), max(1, int(image.height * zoom))
        image = image.resize(size, Image.Resampling.BILINEAR, reducing_gap=2)
    return as_frame(image)
