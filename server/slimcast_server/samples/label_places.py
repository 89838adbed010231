"""Where data sets keep the file that labels each image, such as its boxes or its mask."""

from __future__ import annotations

import filecmp
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path, PurePosixPath

from slimcast_server.errors import SamplesError
from slimcast_server.samples.folders import SPLIT_NAMES, plain

IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages")
LABEL_FOLDERS = ("labels", "masks", "annotations", "segmentationclass")
INSTANCE_FOLDER = "SegmentationObject"  # VOC's and CVAT's masks that number objects, not classes
TEXT_SUFFIXES = (".txt", ".json", ".csv", ".tsv", ".xml", ".yaml", ".yml", ".names", ".labels")
DEEPEST = 3  # folders, from a data set's `images/` or `labels/` down to its files
_INSIDE_A_SET = re.compile("|".join((*IMAGE_FOLDERS, *LABEL_FOLDERS, r"obj_\w+_data")))


def label_files(
    root: Path, images: Sequence[str], given: Path | None, suffix: str
) -> dict[str, Path]:
    """Find, for each image, the file of the same stem and this suffix.

    It is in the `given` folder, or in a `labels/` beside `images/` or beside the image. A text
    file, or a mask whose stem ends in `_mask`, may also lie beside the image itself.
    Raises `SamplesError` unless it is clear which file is whose.
    """
    found, owners = {}, dict[Path, str]()
    for name, (path, *others) in _candidates(root, images, given, suffix).items():
        if rivals := [each for each in others if not filecmp.cmp(path, each, shallow=False)]:
            raise SamplesError(
                f"Both {path} and {rivals[0]} label {name}; name the right folder with --labels."
            )
        if Path(owner := owners.setdefault(path, name)).parent != Path(name).parent:
            raise SamplesError(
                f"{path} could label {owner} or {name}; give the labels the images' subfolders."
            )
        found[name] = path
    return found


def without_masks(root: Path, pictures: Sequence[str], given: Path | None) -> list[str]:
    """Leave out the pictures that are other pictures' masks, or that lie among such masks."""
    masks = {path for each in _candidates(root, pictures, given, ".png").values() for path in each}
    folders = {PurePosixPath(name).parent for name in pictures}
    of_masks = {mask.parent for mask in masks}
    of_masks |= {each for inside in folders for each in _beside_images(real(root / inside))}
    # A folder that also holds images, such as a classifier's of face masks, is no folder of labels.
    of_masks -= {real(root / name).parent for name in pictures if not plain(name).endswith(".png")}
    of_masks -= {mask.parent for mask in masks if plain(mask.stem).endswith("_mask")} | {real(root)}
    of_masks |= {each.with_name(INSTANCE_FOLDER) for each in of_masks if each.name}
    if not masks and not of_masks:
        return list(pictures)
    paths = ((name, real(root / name)) for name in pictures)
    return [name for name, path in paths if path not in masks and path.parent not in of_masks]


def possible_labels(root: Path, images: Sequence[str], given: Path | None) -> Iterator[Path]:
    """Yield every file, from any place where labels are looked for, that could hold some."""
    of_labels = set(named_folders(real(root).parent)) | ({real(given)} if given else set())
    for inside in {PurePosixPath(name).parent for name in images}:
        of_labels.update(_label_folders(root, inside, given))
    around = {each for folder in (real(root), *of_labels) for each in set_folders(folder)}
    of_labels.update(each for folder in set_folders(real(root)) for each in named_folders(folder))
    for folder in sorted(of_labels | around):
        suffixes = (*TEXT_SUFFIXES, ".png") if folder in of_labels else TEXT_SUFFIXES
        yield from files_in(folder, suffixes)


def set_folders(folder: Path) -> list[Path]:
    """List `folder` and, where their names show a data set's layout, those up to the set's own."""
    folders = [folder, *folder.parents]
    top = next(
        (i + 1 for i, f in enumerate(folders[:DEEPEST]) if _INSIDE_A_SET.fullmatch(plain(f.name))),
        0,
    )
    if plain(folders[top].name) in SPLIT_NAMES:
        top += 1
    return folders[: top + 1]


def real(path: Path) -> Path:
    """Return the absolute path, without following links, which data sets are often made of."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def named_folders(parent: Path) -> list[Path]:
    """List the folders in `parent` that have a name for labels."""
    return [child for child in _children(parent) if plain(child.name) in LABEL_FOLDERS]


def files_in(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    named = (path for path in _children(folder) if path.name.lower().endswith(suffixes))
    return [path for path in named if not path.name.startswith(".") and not path.is_dir()]


def _children(folder: Path) -> list[Path]:
    readable = os.access(folder, os.R_OK) and folder.is_dir()
    return [folder / name for name in sorted(os.listdir(folder))] if readable else []  # noqa: PTH208


def _candidates(
    root: Path, images: Sequence[str], given: Path | None, suffix: str
) -> dict[str, list[Path]]:
    @cache
    def by_stem(folder: Path) -> dict[str, list[Path]]:
        paths = defaultdict(list)
        for path in files_in(folder, (suffix,)):
            paths[plain(path.stem)].append(path)
        return paths

    @cache
    def places(inside: PurePosixPath) -> list[Path]:
        beside = [] if given else [real(root / inside)]
        return [*beside, *_label_folders(root, inside, given)]

    found = {}
    for name in images:
        image, paths = PurePosixPath(name), list[Path]()
        for place, folder in enumerate(places(image.parent)):
            stems = [f"{image.stem}_mask"] if suffix == ".png" else []
            if suffix != ".png" or given or place > 0:  # an a.png beside a.jpg is just an image
                stems += [image.stem, image.name]
            alike = [path for stem in stems for path in by_stem(folder).get(plain(stem), ())]
            paths += [path for path in alike if path.stem in stems] or alike
        if paths := [path for path in paths if path != real(root / name)]:
            found[name] = [p for p in paths if p.parent == paths[0].parent] if given else paths
    return found


def _label_folders(root: Path, inside: PurePosixPath, given: Path | None) -> Iterator[Path]:
    """In the `given` folder, that which repeats the most of the images' own path comes first."""
    if given:
        yield from (real(given).joinpath(*inside.parts[i:]) for i in range(len(inside.parts) + 1))
        return
    folder = real(root / inside)
    yield from (*named_folders(folder), *_beside_images(folder))


def _beside_images(folder: Path) -> Iterator[Path]:
    for images in (folder, *folder.parents):
        if plain(images.name) in IMAGE_FOLDERS:
            yield from (each / folder.relative_to(images) for each in named_folders(images.parent))
            return
