"""Telling the user of labels that are there and go unused."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from itertools import chain, islice
from pathlib import Path, PurePosixPath

from slimcast_server.samples.files import SampleFiles
from slimcast_server.samples.folders import plain
from slimcast_server.samples.label_places import (
    LABEL_FOLDERS,
    TEXT_SUFFIXES,
    files_in,
    possible_labels,
    real,
)

log = logging.getLogger(__name__)

MOST_TABLES, TABLE_OPENING = 32, 1 << 16  # files, and bytes of each, searched for an image's name


def warn_of_unused(files: SampleFiles, wanted: str) -> None:
    """Where no labels were read, name a file that seems to hold some, and say what is `wanted`."""
    if not files.are_images:
        return
    images = [PurePosixPath(plain(name)) for name in files.names]
    stems, names = {image.stem for image in images}, {image.name for image in images}
    samples = {real(files.root / name) for name in files.names}
    suffixes = (*TEXT_SUFFIXES, ".png")
    inside = [real(files.root / name) for name in files.others if name.lower().endswith(suffixes)]
    paths = [
        p for p in (*inside, *possible_labels(files.root, files.names, None)) if p not in samples
    ]
    one_each = (
        path
        for path in paths
        if plain(path.stem).removesuffix("_mask") in stems
        or any(plain(folder) in LABEL_FOLDERS for folder in path.parts[-3:-1])
    )
    tables = (path for path in paths if path.suffix.lower() in (".csv", ".tsv", ".json", ".xml"))
    naming = (path for path in islice(tables, MOST_TABLES) if names & _words_in(path))
    if unused := next(chain(one_each, naming), None):
        log.warning("Labels such as %s are not used. This model's must be %s.", unused, wanted)


def warn_of_unmatched(files: SampleFiles, found: Mapping[str, Path]) -> None:
    """Images with no file, beside files with no image, suggest that some were renamed."""
    if len(found) == len(files.names):
        return
    used = {*found.values(), *(real(files.root / name) for name in files.names)}
    places = sorted({(path.parent, path.suffix.lower()) for path in found.values()})
    left = [
        path
        for folder, suffix in places
        for path in files_in(folder, (suffix,))
        if path not in used and (suffix == ".png" or _opening(path).lstrip()[:1].isdigit())
    ]
    if left:
        log.warning(
            "%d label files, such as %s, match no image, and %d images, such as %s, have none.",
            len(left),
            left[0],
            len(files.names) - len(found),
            next(name for name in files.names if name not in found),
        )


def _words_in(path: Path) -> set[str]:
    return {word.strip() for word in re.split(r"""[/\\"',;|<>\t\r\n]""", plain(_opening(path)))}


def _opening(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return file.read(TABLE_OPENING).decode("utf-8-sig", "replace")
