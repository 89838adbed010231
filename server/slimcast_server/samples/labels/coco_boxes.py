"""Boxes from COCO's JSON, as COCO, Roboflow, CVAT and Label Studio write it."""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path, PurePosixPath

import msgspec
import numpy as np

from slimcast_codec.packages.description import Head
from slimcast_server.errors import SamplesError, gist
from slimcast_server.samples.files import SampleFiles
from slimcast_server.samples.folders import plain
from slimcast_server.samples.label_places import files_in, named_folders, real, set_folders
from slimcast_server.samples.labels.class_numbers import class_numbers
from slimcast_server.samples.labels.classes import read_text
from slimcast_server.samples.labels.coco_shapes import pose, segmentation
from slimcast_server.samples.labels.true_boxes import Shapes, TrueBoxes

log = logging.getLogger(__name__)

MOST_JSON_FILES = 32  # more are notes on each frame, not a data set's labels
UNCOUNTED = 2**15  # the classes of a model that gives finished boxes and has no names

_Folder = tuple[str, ...]
_ABSENT = msgspec.Raw(b"null")


class _Image(msgspec.Struct):
    id: int | str
    file_name: str
    width: float | None = None  # Label Studio writes null for an image that it could not open
    height: float | None = None


class _Annotation(msgspec.Struct):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: int | bool | None = None
    # These are most of the file, so they are decoded only for a head and an image that need them.
    segmentation: msgspec.Raw = _ABSENT
    keypoints: msgspec.Raw = _ABSENT
    area: msgspec.Raw = _ABSENT


class _Category(msgspec.Struct):
    id: int
    name: str | int | None = None
    supercategory: str | int | None = None


class _Coco(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


def coco_files(files: SampleFiles) -> list[Path]:
    """List the given file, or else COCO's files among the images and in the folders around them."""
    if files.labels and not files.labels.is_dir():
        return [files.labels]
    root = real(files.root)
    if files.labels:
        paths, around = [], files_in(files.labels, (".json",))
    else:
        paths = [root / name for name in files.others if name.lower().endswith(".json")]
        above = set_folders(root)[1:]
        folders = [*above, *(f for each in (root.parent, *above) for f in named_folders(each))]
        around = [
            path for folder in dict.fromkeys(folders) for path in files_in(folder, (".json",))
        ]
    paths += [path for path in around if plain(root.name) in plain(path.stem)] or around
    stems = {PurePosixPath(name).stem for name in files.names}
    paths = [path for path in paths if path.stem not in stems]
    return list(filter(_has_boxes, paths)) if len(paths) <= MOST_JSON_FILES else []


def coco_boxes(
    files: SampleFiles,
    paths: Sequence[Path],
    sizes: Mapping[str, tuple[int, int]],
    names: Sequence[str],
    classes: int,
    head: Head,
) -> dict[str, TrueBoxes]:
    """Read the boxes of the images in `sizes`, from the files that list them."""
    found: dict[str, TrueBoxes] = {}
    sources: dict[str, Path] = {}
    for path in paths:
        coco = _read(path)
        by_image = _by_image(path, coco)
        images = dict(_matched(path, coco, files, by_image))
        if twice := [name for name in images if sources.setdefault(name, path) != path]:
            raise SamplesError(
                f"Two files, {sources[twice[0]]} and {path}, have boxes for {twice[0]}; name one "
                "with --labels."
            )
        used = {each.category_id for image in images.values() for each in by_image[str(image.id)]}
        numbers = _numbers(path, coco, used, names, classes)
        for name in images.keys() & sizes.keys():
            zoom, objects = _zoom(path, images[name], sizes[name]), by_image[str(images[name].id)]
            rows = [
                [*zoom * (x, y, x + w, y + h), numbers[each.category_id], each.iscrowd or 0]
                for each in objects
                for x, y, w, h in [each.bbox]
            ]
            shapes = [_shapes(path, each, head, sizes[name], zoom[:2]) for each in objects]
            found[name] = TrueBoxes.of(rows, shapes)
    if rest := sources and [name for name in files.names if name not in sources]:
        log.warning(
            "%d images, such as %s, are not in COCO's JSON, so have no labels.", len(rest), rest[0]
        )
    return found


def _shapes(
    path: Path, annotation: _Annotation, head: Head, size: tuple[int, int], zoom: np.ndarray
) -> Shapes:
    shapes: Shapes = {}
    try:
        if head.prototypes or head.angle:
            shapes |= segmentation(annotation.segmentation, size, zoom)
        if head.keypoint_values:
            shapes |= pose(annotation.keypoints, annotation.area, zoom)
    except (ValueError, msgspec.DecodeError) as error:
        raise SamplesError(
            f"{path} has a faulty annotation for the image with id {annotation.image_id} "
            f"({gist(error)}); correct it."
        ) from error
    return shapes


def _has_boxes(path: Path) -> bool:
    """Tell COCO's boxes, even damaged ones, from its captions and from other JSON."""
    try:
        text = read_text(path)
    except SamplesError as error:
        log.warning("Skipping a file that may hold labels. %s", error)
        return False
    return (
        all(f'"{key}"' in text for key in ("file_name", "image_id", "bbox"))
        and '"segments_info"' not in text
    )


def _read(path: Path) -> _Coco:
    try:
        coco = msgspec.json.decode(read_text(path), type=_Coco, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise SamplesError(f"{path} is not COCO's JSON of boxes ({gist(error)}).") from error
    if not np.isfinite([each.bbox for each in coco.annotations]).all():
        raise SamplesError(f"{path} has a box that is not finite; correct it.")
    return coco


def _by_image(path: Path, coco: _Coco) -> dict[str, list[_Annotation]]:
    images: dict[str, _Image] = {}
    for image in coco.images:
        if images.setdefault(str(image.id), image).file_name != image.file_name:
            raise SamplesError(f"{path} gives two images the id {image.id}; correct it.")
    by_image = defaultdict(list)
    for annotation in coco.annotations:
        by_image[str(annotation.image_id)].append(annotation)
    if strays := sorted(by_image.keys() - images.keys()):
        log.warning("%s has boxes for the id %s, which none of its images has.", path, strays[0])
    _require_sizes(path, [(a.bbox, images[i]) for i in images for a in by_image[i]])
    return by_image


def _require_sizes(path: Path, boxes: Sequence[tuple[Sequence[float], _Image]]) -> None:
    """Refuse boxes that all fit their images as two corners, where many do not as sizes."""
    rows = [(*box, i.width, i.height) for box, i in boxes if i.width and i.height]
    start, second, sides = np.array(rows).reshape(-1, 3, 2).swapaxes(0, 1)
    as_corners = (start <= second).all() and (second <= sides + 1).all()
    if as_corners and 4 * (start + second > 1.1 * sides).any(1).sum() > max(len(rows), 8):
        raise SamplesError(
            f"The boxes in {path} are given as two corners; write x, y, width and height."
        )


def _matched(
    path: Path, coco: _Coco, files: SampleFiles, by_image: Mapping[str, Sequence[_Annotation]]
) -> Iterator[tuple[str, _Image]]:
    """Pair the samples with the file's images of the same name, in the most alike folder."""
    listed: dict[str, list[tuple[_Folder, _Image]]] = defaultdict(list)
    for image in coco.images:
        *folder, name = _parts(image.file_name)
        listed[name].append((tuple(folder), image))
    root, home = _parts(str(real(files.root))), _parts(str(real(path).parent))
    samples = {name: (*root, *_parts(name)) for name in files.names}
    samples = {name: parts for name, parts in samples.items() if parts[-1] in listed}
    pairs = {(parts[:-1], f) for parts in samples.values() for f, _ in listed[parts[-1]]}
    likeness = {pair: _likeness(*pair, home, plain(path.stem)) for pair in pairs}
    best: dict[tuple[int, _Folder], tuple[bool, int, int, bool]] = {}
    for pair, value in likeness.items():
        best |= {side: max(value, best.get(side, value)) for side in enumerate(pair)}
    paired = {p for p, value in likeness.items() if all(best[s] == value for s in enumerate(p))}
    owners: dict[int | str, str] = {}
    for name, parts in samples.items():
        images = [image for folder, image in listed[parts[-1]] if (parts[:-1], folder) in paired]
        images = [i for i in images if i.file_name.endswith(Path(name).name)] or images
        if len({image.file_name for image in images}) == 1:  # Label Studio may repeat an image
            images = [*{i.id: i for i in images if by_image[str(i.id)]}.values()] or images[:1]
        if len(images) > 1:
            raise SamplesError(
                f"{path} lists both {images[0].file_name} and {images[1].file_name}, and either "
                f"could be {name}; keep one, or name the images' folders as it does."
            )
        for image in images:
            if owners.setdefault(image.id, name) != name:
                raise SamplesError(
                    f"{image.file_name} in {path} could be {owners[image.id]} or {name}; give "
                    "--data the one folder that it labels."
                )
            yield name, image


def _likeness(
    own: _Folder, listed: _Folder, home: _Folder, stem: str
) -> tuple[bool, int, int, bool]:
    """Rank how well a `listed` folder names a sample's `own`, for a file `stem` in `home`."""
    return (
        own == (*home, *listed),
        _shared(own[::-1], listed[::-1]),
        _shared(own, home),
        own[-1] in re.split(r"[_.-]", stem),  # as in instances_train.json
    )


def _shared(first: _Folder, second: _Folder) -> int:
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))


def _parts(name: str) -> _Folder:
    return tuple(part for part in re.split(r"[/\\]", plain(name).strip()) if part != ".") or ("",)


def _numbers(
    path: Path, coco: _Coco, used: set[int], names: Sequence[str], classes: int
) -> dict[int, int]:
    listed = {c.id: "" if c.name is None else str(c.name) for c in coco.categories}
    listed = dict(sorted(listed.items()))
    # Roboflow's category 0 is the project, which has no box and is the parent of all the others.
    parents = {c.supercategory for c in coco.categories if c.id != 0}
    if len(listed) != classes and 0 not in used and listed.get(0, 0) in parents:
        del listed[0]
    ids = list(listed) or sorted(used)
    by_place = {}
    if len(ids) == classes:
        by_place = {number: index for index, number in enumerate(ids)}
    elif ids and ids[0] >= 0 and ids[-1] < classes:
        # 1, 2, 3 may be some of the classes renumbered. Gaps, as in COCO's own ids, are meant.
        counted_off = ids[0] <= 1 and ids[-1] - ids[0] < len(ids)
        if not counted_off or classes in (ids[-1] + 1, UNCOUNTED):
            by_place = {number: number for number in ids}
    return class_numbers(path, listed, used, names, by_place)


def _zoom(path: Path, image: _Image, size: tuple[int, int]) -> np.ndarray:
    """The images may have been shrunk since they were labelled."""
    stated = image.width or size[0], image.height or size[1]
    if stated != size and stated == size[::-1]:
        raise SamplesError(
            f"{path} has {image.file_name} on its side, so it was labelled without its EXIF "
            "rotation; remove the rotation from the image, or label it upright."
        )
    return np.tile(np.divide(size, stated), 2)
