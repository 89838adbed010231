"""Where data sets keep the file that labels each image, such as its boxes or its mask."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path, PurePosixPath

from slimcast_server.samples.folders import plain

IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages")
LABEL_FOLDERS = ("labels", "masks", "annotations", "segmentationclass")


def label_files(
    root: Path, images: Sequence[str], given: Path | None, suffix: str
) -> dict[str, Path]:
    """Find, for each image, the file of the same stem and this suffix.

    It is in the `given` folder, or in a `labels/` beside `images/` or beside the image. A text
    file may also lie beside the image itself.
    """

    @cache
    def by_stem(inside: PurePosixPath) -> dict[str, Path]:
        folders = [given, given / inside] if given else list(_label_folders(real(root / inside)))
        folders = [root / inside] * (suffix == ".txt" and not given) + folders
        paths = (path for folder in folders if folder.is_dir() for path in real(folder).iterdir())
        return {plain(path.stem): path for path in paths if path.suffix.lower() == suffix}

    paths = {name: PurePosixPath(name) for name in images}
    found = {name: by_stem(path.parent).get(plain(path.stem)) for name, path in paths.items()}
    return {name: path for name, path in found.items() if path}


def real(path: Path) -> Path:
    """Return the absolute path, without following links, which data sets are often made of."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def named_folders(parent: Path) -> list[Path]:
    """List the folders in `parent` that have a name for labels."""
    children = parent.iterdir() if os.access(parent, os.R_OK) else ()
    return sorted(child for child in children if plain(child.name) in LABEL_FOLDERS)


def _label_folders(folder: Path) -> Iterator[Path]:
    yield from named_folders(folder)
    for images in (folder, *folder.parents):
        if plain(images.name) in IMAGE_FOLDERS:
            yield from (each / folder.relative_to(images) for each in named_folders(images.parent))
            return
