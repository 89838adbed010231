"""Finding the splits, classes and images in a data folder."""

import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

from slimcast_client.images import SUFFIXES
from slimcast_server.samples import SPLIT_NAMES, ImageReader, list_files, plain
from slimcast_server.training.data.splits import NO_LABEL, Sample, Splits, complete
from slimcast_server.training.errors import DataError

log = logging.getLogger(__name__)


def read_folder(root: Path) -> Splits:
    """Read `train/` with `test/` or `val/`, or a single set.

    A set is a folder per class, or images side by side, which have no labels.
    """
    images = [name for name in list_files(root) if Path(name).suffix.lower() in SUFFIXES]
    sets = _split_folders(_Folder(root, _readable(root, images)))
    classes = _class_names(sets["train"])
    found = {role: _samples(folder, classes) for role, folder in sets.items()}
    return complete(classes, found["train"], found.get("validation", ()), found.get("test", ()))


@dataclass(frozen=True)
class _Folder:
    path: Path
    images: list[str]  # at any depth, relative to the path

    def children(self) -> dict[str, "_Folder"]:
        """Return the folders in this one that hold images, by name."""
        found: dict[str, _Folder] = {}
        for name, _, rest in (image.partition("/") for image in self.images if "/" in image):
            if name not in found:
                found[name] = _Folder(self.path / name, [])
            found[name].images.append(rest)
        return found


def _readable(root: Path, names: list[str]) -> list[str]:
    """Try each image before any is held out, so that the splits are those of a clean folder."""
    reader, threads = ImageReader(root, len(names)), ThreadPoolExecutor(os.cpu_count())
    try:
        good = list(threads.map(lambda name: reader.read(name) is not None, names))
    finally:
        threads.shutdown(cancel_futures=True)
    reader.report()
    return list(compress(names, good))


def _split_folders(root: _Folder) -> dict[str, _Folder]:
    folders = root.children()
    named = [name for name in folders if plain(name) in SPLIT_NAMES]
    if len(named) == 1 < len(folders) and not folders[named[0]].children():
        named = []  # a class, like "train" beside "bus" and "car"
    sets = {SPLIT_NAMES[plain(name)]: folders[name] for name in named}
    if len(sets) < len(named):
        names = ", ".join(named)
        raise DataError(f"Two folders in {root.path} name the same split ({names}); keep one.")
    if sets and "train" not in sets:
        raise DataError(f"{root.path} has {named[0]}/ but no images in train/; add them.")
    for name in folders if sets else ():
        if name not in named:
            log.warning("Skipping %s, which is not train/, val/ or test/.", root.path / name)
    return sets or {"train": root}


def _class_names(folder: _Folder) -> list[str]:
    """List the classes in alphabetical order, or by value if all are numbers."""
    names = list(folder.children())
    if len(names) == 1:
        raise DataError(
            f"{folder.path} has only one folder of images, so there is nothing to tell apart; "
            f"add the other classes, or use {folder.path / names[0]} as the data."
        )
    for name in names:
        if name != name.encode(errors="replace").decode():
            raise DataError(f"The name of {folder.path / name} is not UTF-8 text; rename it.")
    if all(name.isdecimal() for name in names):
        return sorted(names, key=int)
    return sorted(names, key=plain)


def _samples(folder: _Folder, classes: Sequence[str]) -> list[Sample]:
    path, children = folder.path, folder.children()
    if not folder.images:
        raise DataError(f"{path} holds no images; give a folder with a folder for each class.")
    if bool(children) != bool(classes):
        raise DataError(
            f"{path} and the training images must both have a folder for each class, or neither; "
            "sort the images, or move the unsorted ones away."
        )
    if not classes:
        return [Sample(name, path / name, NO_LABEL) for name in folder.images]
    if loose := sum("/" not in name for name in folder.images):
        log.warning("Skipping %d images in %s that are in no class folder.", loose, path)
    labels = {name: _label(child.path, classes) for name, child in children.items()}
    return [
        Sample(name, path / name, labels[name.partition("/")[0]])
        for name in folder.images
        if "/" in name
    ]


def _label(folder: Path, classes: Sequence[str]) -> int:
    """Letter case matters only where it tells two classes apart."""
    if folder.name in classes:
        return classes.index(folder.name)
    alike = [i for i, name in enumerate(classes) if plain(name) == plain(folder.name)]
    if len(alike) != 1:
        raise DataError(f"The class of {folder} has no training images; add some, or remove it.")
    return alike[0]
