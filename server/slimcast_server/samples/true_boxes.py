"""The boxes that people labelled, from YOLO's text files or COCO's JSON."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import msgspec
import numpy as np
from numpy.typing import NDArray

from slimcast_server.errors import SamplesError, gist
from slimcast_server.samples.files import Origin, SampleFiles
from slimcast_server.samples.folders import plain
from slimcast_server.samples.label_places import label_files, named_folders, real
from slimcast_server.samples.labels import read_text, spellings

log = logging.getLogger(__name__)

MOST_JSON_FILES = 32  # more are notes on each frame, not a data set's labels
LARGEST_SHARE = 1.5  # of the image's side; a larger number is in pixels


@dataclass(frozen=True)
class TrueBoxes:
    corners: NDArray[np.float64]  # (boxes, 4), in the image's own pixels
    classes: NDArray[np.intp]
    crowds: NDArray[np.bool_]  # COCO's regions of many objects, in which no box counts

    @staticmethod
    def of(rows: Sequence[Sequence[float]]) -> TrueBoxes:
        table = np.array(rows, np.float64).reshape(-1, 6)
        return TrueBoxes(table[:, :4], table[:, 4].astype(np.intp), table[:, 5] > 0)

    def only(self, classes: Sequence[int]) -> TrueBoxes:
        rows = np.isin(self.classes, classes)
        return TrueBoxes(self.corners[rows], self.classes[rows], self.crowds[rows])


class _Image(msgspec.Struct):
    id: int | str
    file_name: str
    width: float = 0
    height: float = 0


class _Annotation(msgspec.Struct):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: int | bool = 0


class _Category(msgspec.Struct):
    id: int
    name: str = ""


class _Coco(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


def read_boxes(
    files: SampleFiles, origins: Sequence[Origin], names: Sequence[str], classes: int, extra: int
) -> dict[str, TrueBoxes]:
    """Return the boxes of each image that has labels. `extra` counts a pose's further columns."""
    sizes = {origin.name: origin.size for origin in origins if origin.size}
    found: dict[str, TrueBoxes] = {}
    texts = label_files(files.root, list(sizes), files.labels, ".txt")
    if texts:
        # In YOLO's format an image with no file has no objects, but a few files are a mere start.
        labelled = sizes if 2 * len(texts) >= len(sizes) else texts
        if len(texts) < len(sizes):
            others = "empty" if labelled is sizes else "unlabelled"
            log.info(
                "%d of %d images have labels; the rest count as %s.", len(texts), len(sizes), others
            )
        return {name: _yolo(texts.get(name), sizes[name], classes, extra) for name in labelled}
    for path, coco in _coco_files(files):
        boxes = _from_coco(coco, files.names, sizes, _class_numbers(path, coco, names, classes))
        if twice := sorted(boxes.keys() & found.keys()):
            raise SamplesError(f"Two files have boxes for {twice[0]}; name one with --labels.")
        found |= boxes
    if files.labels and not found:
        raise SamplesError(f"{files.labels} has boxes for none of the images; check --labels.")
    return found


def _yolo(path: Path | None, size: tuple[int, int], classes: int, extra: int) -> TrueBoxes:
    """A line is a class and then a centre and a size, or an outline, in shares of the sides."""
    rows = []
    for number, line in enumerate(read_text(path).splitlines() if path else (), 1):
        if not line.strip():
            continue
        try:
            index, *values = map(float, line.split())
        except ValueError:
            index, values = -1, []
        if len(values) < 4 or index not in range(classes) or not max(values[:4]) <= LARGEST_SHARE:
            raise SamplesError(
                f"Line {number} of {path} is not a class under {classes} and then a box in shares "
                "of the image; correct it."
            )
        if len(values) > 4 and len(values) % 2 == 0 and len(values) != 4 + extra:
            points = np.reshape(values, (-1, 2))
        else:
            points = np.array(values[:2]) + np.outer([-0.5, 0.5], values[2:4])
        rows.append([*points.min(0) * size, *points.max(0) * size, index, 0])
    return TrueBoxes.of(rows)


def _coco_files(files: SampleFiles) -> Iterator[tuple[Path, _Coco]]:
    """Yield the given file, or else those in the folder and in `annotations/` beside it."""
    root = real(files.root)
    beside = [path for folder in named_folders(root.parent) for path in folder.glob("*.json")]
    paths = [root / name for name in files.others if name.lower().endswith(".json")]
    paths += [path for path in beside if root.name in path.stem] or beside
    if files.labels:
        paths = sorted(files.labels.glob("*.json")) if files.labels.is_dir() else [files.labels]
    for path in paths if len(paths) <= MOST_JSON_FILES else ():
        try:
            yield path, msgspec.json.decode(read_text(path), type=_Coco, strict=False)
        except (msgspec.DecodeError, RecursionError, SamplesError) as error:
            if path == files.labels:
                raise SamplesError(
                    f"{path} is not COCO's JSON of boxes ({gist(error)})."
                ) from error
            log.info("Passed over %s, which is not COCO's JSON of boxes.", path)


def _class_numbers(path: Path, coco: _Coco, names: Sequence[str], classes: int) -> dict[int, int]:
    """Say which of the model's classes each category is: by name, by place, or by its number."""
    known = {plain(name): index for index, name in enumerate(names)}
    used = {annotation.category_id for annotation in coco.annotations}
    named = {c.id: known[plain(c.name)] for c in coco.categories if plain(c.name) in known}
    if used <= named.keys():
        return named
    for ids in (sorted(category.id for category in coco.categories), sorted(used)):
        if len(ids) == classes and used <= set(ids):
            return {number: index for index, number in enumerate(ids)}
    if 0 <= min(used) <= max(used) < classes:
        return {number: number for number in used}
    raise SamplesError(
        f"The categories in {path} are not the model's {classes} classes; give --class-names."
    )


def _from_coco(
    coco: _Coco, files: Sequence[str], sizes: dict[str, tuple[int, int]], numbers: dict[int, int]
) -> dict[str, TrueBoxes]:
    by_image, known, found = defaultdict(list), spellings(files, stems=False), {}
    for annotation in coco.annotations:
        by_image[annotation.image_id].append(annotation)
    for image in coco.images:
        path = PurePosixPath(plain(image.file_name).replace("\\", "/"))
        if (name := known.get(str(path), known.get(path.name, ""))) not in sizes:
            continue
        width, height = sizes[name]  # the files may have been shrunk since
        zoom = np.tile([width / (image.width or width), height / (image.height or height)], 2)
        found[name] = TrueBoxes.of(
            [
                [*zoom * (x, y, x + w, y + h), numbers[each.category_id], each.iscrowd]
                for each in by_image[image.id]
                for x, y, w, h in [each.bbox]
            ]
        )
    return found
