"""Choosing varied samples from images and videos, in a way that is repeatable."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from slimcast_server.errors import SamplesError
from slimcast_server.progress import Progress, silent
from slimcast_server.samples.files import SampleFiles, shuffled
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
    order = shuffled(files.names)
    reader = ImageReader(files.root, len(order[:most]) + len(files.videos))
    found, seen = _survey(files, order, reader, most, progress)
    if not found:
        raise SamplesError(f"Nothing can be read: {reader.listed()}")
    reader.report()
    chosen = found if most is None else _most_varied(found, order, most)
    if frames := sum(each.in_video for each in chosen):
        images = f", beside {len(chosen) - frames} images" if frames < len(chosen) else ""
        log.info("Chose %d frames of video%s.", frames, images)
    if len(found) < seen:
        log.info("Passed over %d near copies among %d samples.", seen - len(found), seen)
    scenes = {each.name: each.scene for each in chosen}
    return replace(files, names=tuple(scenes), videos=(), scenes=scenes)


def _survey(
    files: SampleFiles, order: list[str], reader: ImageReader, most: int | None, progress: Progress
) -> tuple[list[_Candidate], int]:
    """Return the samples that are not near copies, and how many were looked at."""
    finder, found, seen = SceneFinder(), list[_Candidate](), 0
    places = {name: place for place, name in enumerate(files.names)}

    def images(names: Sequence[str]) -> Iterator[tuple[str, Look]]:
        for name in sorted(names, key=places.__getitem__):
            if image := reader.read(name, least=2 * CELLS):
                yield name, Look.of_image(image)

    def further_images() -> Iterator[tuple[str, Look]]:
        if most is None:
            return
        if len({each.scene for each in found}) < seen:
            reader.total = len(order[: LOOKED_AT * most])
            yield from images(order[most : LOOKED_AT * most])
        else:
            for name in order[most:]:
                if seen >= most:  # those that were unreadable are made up for
                    break
                yield from images([name])

    frames = TRAINING_FRAMES if most is None else min(LOOKED_AT * most, max(FRAMES, most))
    looks = chain(images(order[:most]), further_images(), _frames(files, reader, frames))
    expected = len(order[:most]) + (frames if files.videos else 0)
    for name, look in progress(looks, "Choosing samples", expected):
        seen += 1
        if placed := finder.add_picture(look, name.rpartition("/")[0]):
            found.append(_Candidate(name, *placed, look.in_video))
    return found, seen


def _frames(files: SampleFiles, reader: ImageReader, count: int) -> Iterator[tuple[str, Look]]:
    """Give each video an even share. Small ones go first, and leave what they lack to the rest."""

    def size(name: str) -> int:
        return (files.root / name).stat().st_size if (files.root / name).exists() else 0

    videos = sorted(shuffled(files.videos)[:count], key=size)
    for done, video in enumerate(videos):
        for name, image in reader.frames(video, count // (len(videos) - done)):
            count -= 1
            yield name, Look.of_image(image, in_video=True)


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
