"""Frames from all over a video, found by seeking, and named so that they can be read again.

`cam.mp4@12.480s+15` is the fifteenth frame after the keyframe at 12.48 seconds. The clock of an
MPEG-TS file may start again, so there the keyframe's place in the file follows, as in `#188000`.
"""

from __future__ import annotations

import math
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, dropwhile, islice, takewhile
from pathlib import Path
from typing import Any

from PIL import Image

from slimcast_client.vision import Video, VideoError

# What may be decoded on the way to each frame that is taken: three frames of 1080p.
DECODED_PIXELS = 3 * 1920 * 1080
_SEARCHED_BY_BYTE = ("mpegts", "mpeg", "h264", "hevc")  # these have no index
_FRAME = re.compile(r"(.+)@(-?\d+\.\d{3})s(?:\+(\d+))?(?:#(\d+))?", re.DOTALL)


def is_frame(name: str) -> bool:
    return _FRAME.fullmatch(name) is not None


@dataclass(frozen=True)
class Keyframe:
    milliseconds: int
    byte: int | None

    @property
    def place(self) -> int:
        return self.milliseconds if self.byte is None else self.byte


@dataclass(frozen=True)
class FrameName:
    video: str
    keyframe: Keyframe
    after: int  # frames

    @classmethod
    def parse(cls, name: str) -> FrameName | None:
        if not (match := _FRAME.fullmatch(name)):
            return None
        video, seconds, after, byte = match.groups()
        keyframe = Keyframe(round(1000 * float(seconds)), int(byte) if byte else None)
        return cls(video, keyframe, int(after or 0))

    def __str__(self) -> str:
        after = f"+{self.after}" if self.after else ""
        byte = "" if self.keyframe.byte is None else f"#{self.keyframe.byte}"
        return f"{self.video}@{self.keyframe.milliseconds / 1000:.3f}s{after}{byte}"


class Footage:
    """A video that is open, and keeps its place: reading frames in their order is quickest."""

    def __init__(self, root: Path, name: str) -> None:
        self.name, self._path = name, root / name
        self._video = Video.of_file(self._path)
        self._by_byte = self._video.container.format.name in _SEARCHED_BY_BYTE
        self._from: Keyframe | None = None
        self._ahead: Iterator[tuple[int, Any]] = iter(())
        self._next = 0

    def close(self) -> None:
        self._video.close()

    def spread(self, count: int) -> Iterator[tuple[str, Image.Image]]:
        """Yield up to `count` frames, with their names, evenly spaced as far as that is quick."""
        found = False
        for name in self._plan(count):
            if image := self._image(name):
                found = True
                yield str(name), image
        if not found:
            raise VideoError(f"{self._path} has no frame that can be decoded.")

    def opening(self, count: int) -> Iterator[tuple[str, Image.Image]]:
        """Yield the first `count` frames, with their names."""
        names: list[FrameName] = []
        for packet in islice(self._packets_near(0), count):
            if packet.is_keyframe:
                names.append(FrameName(self.name, self._where(packet), 0))
            elif names:
                names.append(replace(names[-1], after=names[-1].after + 1))
        return ((str(name), image) for name in names if (image := self._image(name)))

    def read(self, name: FrameName) -> Image.Image:
        if image := self._image(name):
            return image
        raise VideoError(f"{self._path} has no frame {name}; it may have been changed.")

    def _plan(self, count: int) -> list[FrameName]:
        """Each place takes the keyframe before it, and those that share one spread out after it."""
        if (end := self._end()) is None:
            return []
        places = [end * index // max(count - 1, 1) for index in range(count)]
        keyframes = self._keyframes(places)
        starts = [each.place for each in keyframes]
        shares = Counter(max(bisect_right(starts, place) - 1, 0) for place in places)
        pixels = self._video.stream.codec_context.width * self._video.stream.codec_context.height
        longest_step = math.ceil(DECODED_PIXELS / max(pixels, 1))
        names = []
        for index, share in shares.items():
            reached = islice(self._group(keyframes[index]), share * longest_step)
            length = sum(1 for _ in reached) if share > 1 else 1
            steps = sorted({each * length // share for each in range(share)})
            names += [FrameName(self.name, keyframes[index], after) for after in steps]
        return names

    def _end(self) -> int | None:
        """Find the last place. A recording that was cut short states none, or a wrong one."""
        if self._by_byte:
            return self._path.stat().st_size
        for start in ((self._video.container.duration or 0) // 1000, 0):
            places = (self._where(packet).place for packet in self._packets_near(start))
            if (end := max(places, default=None)) is not None:
                return end
        return None

    def _keyframes(self, places: list[int]) -> list[Keyframe]:
        """Find one near each place: by bytes the next, by time the last. There is at least one."""
        found, furthest = set(), -1.0
        for place in places:
            if place > furthest:
                packet = next((p for p in self._packets_near(place) if p.is_keyframe), None)
                if packet is not None:
                    found.add(self._where(packet))
                furthest = math.inf if packet is None else self._where(packet).place
        found = found or {*map(self._where, islice(self._packets_near(0), 1))}
        return sorted(found, key=lambda each: each.place) or [Keyframe(0, None)]

    def _image(self, name: FrameName) -> Image.Image | None:
        if name.keyframe != self._from or name.after < self._next:
            packets = chain(self._group(name.keyframe), [None])
            self._ahead = enumerate(chain.from_iterable(map(self._video.decode, packets)))
        frame = next((frame for after, frame in self._ahead if after == name.after), None)
        self._from, self._next = name.keyframe, name.after + 1
        return None if frame is None else Image.fromarray(self._video.picture(frame).pixels)

    def _group(self, keyframe: Keyframe) -> Iterator[Any]:
        """Yield the packets from a keyframe up to the next."""
        # Where frames are stored out of order, a seek may pass the keyframe.
        for start in (keyframe.place, max(keyframe.place - 2000, 0)):
            packets = self._packets_near(start)
            rest = dropwhile(lambda packet: self._where(packet).place < keyframe.place, packets)
            if (first := next(rest, None)) is not None and self._where(first) == keyframe:
                yield first
                yield from takewhile(lambda packet: not packet.is_keyframe, rest)
                return

    def _packets_near(self, place: int) -> Iterator[Any]:
        self._from, video = None, self._video
        with suppress(VideoError):  # there is nothing so far into the file
            if self._by_byte:
                video.seek(byte=place)
            else:
                video.seek(seconds=(place + 0.999) / 1000)
            return (packet for packet in video.packets() if self._has_place(packet))
        return iter(())

    def _has_place(self, packet: Any) -> bool:
        return (packet.pos if self._by_byte else self._video.seconds(packet)) is not None

    def _where(self, packet: Any) -> Keyframe:
        seconds = self._video.seconds(packet) or 0
        return Keyframe(math.floor(round(1000 * seconds, 4)), packet.pos if self._by_byte else None)
