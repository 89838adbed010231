"""Choosing varied samples from images and videos, in a way that is repeatable."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, islice

from PIL.Image import Image

from slimcast_server.errors import SamplesError
from slimcast_server.progress import Progress, silent
from slimcast_server.samples.files import SampleFiles, shuffled
from slimcast_server.samples.footage import Footage
from slimcast_server.samples.looks import CELLS, Look
from slimcast_server.samples.scenes import SceneFinder
from slimcast_server.samples.unreadable import ImageReader

log = logging.getLogger(__name__)

LOOKED_AT = 4  # samples for each that is wanted, where some are alike
# Of all videos together. A thousand frames of 1080p take about half a minute to find and decode.
FRAMES, TRAINING_FRAMES = 1024, 4096
FRAMES_SHARE = 0.25  # of the samples are kept for frames, however many images there are


@dataclass(frozen=True)
class _Candidate:
    name: str
    scene: int
    novelty: float  # how unlike the earlier ones of its scene it is
    in_video: bool


def choose_samples(
    files: SampleFiles, most: int | None = None, progress: Progress = silent
) -> SampleFiles:
    """Return the files with `names` of up to `most` images and frames, and their `scenes`.

    Near copies and what cannot be read are left out. Files that were chosen stay as they are.
    """
    if files.scenes or not files.are_images:
        return files
    order, survey = shuffled(files.names), _Survey(files)
    frames = TRAINING_FRAMES if most is None else min(LOOKED_AT * most, max(FRAMES, most))
    expected = len(order[:most]) + (frames if files.videos else 0)
    looks = chain(survey.images(order, most or len(order)), survey.frames(frames))
    for name, look in progress(looks, "Choosing samples", expected):
        survey.add(name, look)
    if not survey.found:
        raise SamplesError(f"Nothing can be read: {survey.reader.listed()}")
    survey.reader.report()
    chosen = survey.found if most is None else _most_varied(survey.found, order, most)
    if survey.copies:
        log.info("Skipped %d near-duplicates.", survey.copies)
    if filmed := sum(each.in_video for each in chosen):
        log.info("Chose %d frames of video and %d images.", filmed, len(chosen) - filmed)
    scenes = {each.name: each.scene for each in chosen}
    return replace(files, names=tuple(scenes), videos=(), scenes=scenes)


class _Survey:
    """Looks at samples, and looks further where those that were added prove to be alike."""

    def __init__(self, files: SampleFiles) -> None:
        self.found, self.copies = list[_Candidate](), 0
        self.reader = ImageReader(files.root, len(files.videos))
        self._files, self._finder = files, SceneFinder()
        self._places = {name: place for place, name in enumerate(files.names)}

    def add(self, name: str, look: Look) -> None:
        if placed := self._finder.add_picture(look, folder=name.rpartition("/")[0]):
            self.found.append(_Candidate(name, *placed, look.in_video))
        else:
            self.copies += 1

    def images(self, order: list[str], most: int) -> Iterator[tuple[str, Look]]:
        yield from self._images(order[:most])
        if self.copies or len({each.scene for each in self.found}) < len(self.found):
            yield from self._images(order[most : LOOKED_AT * most])
        else:  # make up for those that were unreadable
            spares = chain.from_iterable(self._images([name]) for name in order[most:])
            yield from islice(spares, most - len(self.found))

    def frames(self, count: int) -> Iterator[tuple[str, Look]]:
        """Give each video an even share. Small ones go first, and leave the rest what they lack."""
        videos = sorted(shuffled(self._files.videos)[:count], key=self._size)
        for done, video in enumerate(videos):
            for name, image in self._frames(video, count // (len(videos) - done)):
                count = max(count - 1, len(videos) - done - 1)
                yield name, Look.of_image(image, in_video=True)

    def _images(self, names: list[str]) -> Iterator[tuple[str, Look]]:
        self.reader.total += len(names)
        for name in sorted(names, key=self._places.__getitem__):
            if image := self.reader.read(name, least=2 * CELLS):
                yield name, Look.of_image(image)

    def _frames(self, video: str, share: int) -> Iterator[tuple[str, Image]]:
        found, copies = len(self.found), self.copies
        with self.reader.passing_over(video), closing(Footage(self._files.root, video)) as footage:
            yield from footage.spread(share)
            # What repeats in step with the keyframes, as a looped clip does, varies between them.
            found, copies = len(self.found) - found, self.copies - copies
            if found + copies > share // 4 and copies > LOOKED_AT * found:
                yield from footage.opening(share // 2)

    def _size(self, name: str) -> int:
        path = self._files.root / name
        return path.stat().st_size if path.exists() else 0


def _most_varied(found: list[_Candidate], order: list[str], most: int) -> list[_Candidate]:
    """Let the scenes take turns, each with its most novel sample. Images come before frames."""
    names = chain(order, shuffled([each.name for each in found if each.in_video]))
    lots = {name: lot for lot, name in enumerate(names)}
    turns, taken = {}, Counter[int]()
    for each in sorted(found, key=lambda each: -each.novelty):
        turns[each.name] = taken[each.scene], lots[each.name]
        taken[each.scene] += 1
    ranked = sorted(found, key=lambda each: turns[each.name])
    frames = [each for each in ranked if each.in_video]
    for_images = most - min(len(frames), int(FRAMES_SHARE * most))
    images = [each for each in ranked if not each.in_video][:for_images]
    chosen = {*images, *frames[: most - len(images)]}
    return [each for each in found if each in chosen]
