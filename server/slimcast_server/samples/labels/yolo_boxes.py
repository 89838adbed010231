"""Boxes from YOLO's text files, whose lines are boxes, outlines or poses."""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath

import numpy as np

from slimcast_codec.packages.description import Head
from slimcast_server.errors import SamplesError
from slimcast_server.samples.files import SampleFiles
from slimcast_server.samples.footage import is_frame
from slimcast_server.samples.labels.class_lists import ClassList, box_classes
from slimcast_server.samples.labels.class_numbers import class_numbers, real_classes
from slimcast_server.samples.labels.classes import read_text
from slimcast_server.samples.labels.true_boxes import (
    Pose,
    Shapes,
    TrueBoxes,
    keypoint_count,
    outlined,
)
from slimcast_server.samples.labels.unused_labels import warn_of_unmatched

log = logging.getLogger(__name__)

OVERHANG = 0.5  # of the image's side; a place that is further outside is in pixels
FEWEST_OF_AN_OUTLINE = 6  # values, for three points
VISIBILITIES = {0, 1, 2}


@dataclass(frozen=True)
class _Line:
    path: Path
    number: int
    label: int
    values: tuple[float, ...]  # in shares of the image's sides


def yolo_boxes(
    files: SampleFiles,
    texts: Mapping[str, Path],
    sizes: Mapping[str, tuple[int, int]],
    names: Sequence[str],
    classes: int,
    head: Head,
) -> dict[str, TrueBoxes]:
    """Read the images in `sizes`. Those that follow one list of classes are read as one set."""
    warn_of_unmatched(files, texts)
    found = {name: TrueBoxes.of([], []) for name in _empty(files, texts) if name in sizes}
    list_in = cache(box_classes)
    sets: dict[Path | None, list[str]] = defaultdict(list)
    for name in filter(texts.__contains__, sizes):
        listed = list_in(texts[name].parent)
        sets[listed.path if listed else None].append(name)
    for images in sets.values():
        listed = list_in(texts[images[0]].parent)
        lines = {name: list(_lines(texts[name])) for name in images}
        every = [line for each in lines.values() for line in each]
        numbers = _numbers(every, listed, names, classes)
        poses = bool(listed and listed.poses) or _are_poses(every, head)
        for name, each in lines.items():
            sides = np.tile(sizes[name], 2)
            rows = [(*_corners(line, poses) * sides, numbers[line.label], 0) for line in each]
            shapes = [
                _pose(line, head, sizes[name]) if poses else _outline(line, sizes[name])
                for line in each
            ]
            found[name] = TrueBoxes.of(rows, shapes)
    return found


def _empty(files: SampleFiles, texts: Mapping[str, Path]) -> list[str]:
    """An image with no file has no objects, unless most in its folder have none yet.

    A video's frames can have no file, so they are never taken for empty.
    """
    folders = {name: PurePosixPath(name).parent for name in files.names if not is_frame(name)}
    images, labelled = Counter(folders.values()), Counter(folders[name] for name in texts)
    rest = [name for name in folders if name not in texts]
    empty = [name for name in rest if 2 * labelled[folders[name]] >= images[folders[name]]]
    if rest:
        log.info(
            "%d of %d images have labels. Of the rest, %d count as empty and %d as unlabelled.",
            *(len(texts), len(folders), len(empty), len(rest) - len(empty)),
        )
    return empty


def _lines(path: Path) -> Iterator[_Line]:
    """A line that is repeated counts once, as it does for Ultralytics."""
    seen = set()
    for number, text in enumerate(read_text(path).splitlines(), 1):
        try:
            row = tuple(map(float, text.split()))
        except ValueError:
            raise _not_a_box(path, number) from None
        if row and row not in seen:
            if len(row) < 5 or not row[0].is_integer():
                raise _not_a_box(path, number)
            seen.add(row)
            yield _Line(path, number, int(row[0]), row[1:])


def _numbers(
    lines: Sequence[_Line], listed: ClassList | None, names: Sequence[str], classes: int
) -> dict[int, int]:
    numbers, used = {index: index for index in range(classes)}, {line.label for line in lines}
    real = real_classes(names)
    # A label on a number that the model skips shows that the labels count with no gaps.
    if len(real) < len(names) and used - set(real) and max(used) < len(real):
        numbers = dict(enumerate(real))
    if listed:
        return class_numbers(listed.path, listed.names, used, names, numbers)
    if odd := next((line for line in lines if line.label not in numbers), None):
        raise SamplesError(
            f"Line {odd.number} of {odd.path} has class {odd.label}, and must have a class under "
            f"{classes}; correct it, or name the labels' classes in a classes.txt beside it."
        )
    return numbers


def _are_poses(lines: Sequence[_Line], head: Head) -> bool:
    """Poses have the model's own count of values, or a visibility after each point."""
    long = [line.values for line in lines if len(line.values) >= FEWEST_OF_AN_OUTLINE]
    own = 4 + keypoint_count(head) * head.keypoint_values
    return all(len(values) == own for values in long) or all(
        values[6:]
        and VISIBILITIES.issuperset(values[6::3])
        and (len(values) % 3 == 1 or 2 in values[6::3])
        for values in long
    )


def _corners(line: _Line, poses: bool) -> np.ndarray:
    """A last odd value, such as the number of CVAT's track, is no part of a box or an outline."""
    values = np.array(line.values)
    if poses or len(values) < FEWEST_OF_AN_OUTLINE:
        values = values[:4]
        points = values[:2] + np.outer([-0.5, 0.5], values[2:])
        negative = min(values[2:]) < 0
    else:
        points = values = values[: len(values) // 2 * 2].reshape(-1, 2)
        negative = False
    if negative or not np.all((values >= -OVERHANG) & (values <= 1 + OVERHANG)):
        raise _not_a_box(line.path, line.number)
    return np.concatenate([points.min(0), points.max(0)])


def _outline(line: _Line, size: tuple[int, int]) -> Shapes:
    if (count := len(line.values) // 2 * 2) < FEWEST_OF_AN_OUTLINE:
        return {}
    return outlined([np.reshape(line.values[:count], (-1, 2))], size)


def _pose(line: _Line, head: Head, size: tuple[int, int]) -> Shapes:
    """Labels may have visibilities where the model has no scores, and the other way round."""
    values = line.values[4:]
    if not head.keypoint_values or len(values) < 2:
        return {}
    each = 3 if values[2:] and VISIBILITIES.issuperset(values[2::3]) else 2
    if len(values) == keypoint_count(head) * head.keypoint_values:
        each = head.keypoint_values
    points = np.reshape(values[: len(values) // each * each], (-1, each))
    places = points[:, :2]
    # With no visibilities, a point that was not labelled is written as -1, -1 or as 0, 0.
    labelled = points[:, 2] > 0 if each == 3 else ~(places < 0).any(1) & places.any(1)
    if not np.all(np.abs(places[labelled] - 0.5) <= 0.5 + OVERHANG):
        raise SamplesError(
            f"Line {line.number} of {line.path} has a keypoint that is not in normalised "
            "coordinates (0 to 1); correct it."
        )
    return {"keypoint": Pose(places * size, np.asarray(labelled))}


def _not_a_box(path: Path, number: int) -> SamplesError:
    return SamplesError(
        f"Line {number} of {path} is not a class number and then a box in normalised coordinates, "
        'as in "3 0.5 0.5 0.2 0.1"; correct it.'
    )
