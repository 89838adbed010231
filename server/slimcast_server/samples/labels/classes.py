"""Class names, and the labels of samples, from the text files in which people keep them."""

from __future__ import annotations

import csv
import io
import logging
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import msgspec

from slimcast_server.errors import SamplesError
from slimcast_server.samples.files import SampleFiles
from slimcast_server.samples.folders import SPLIT_NAMES, plain
from slimcast_server.samples.labels.class_numbers import classes_called
from slimcast_server.samples.labels.unused_labels import warn_of_unused

log = logging.getLogger(__name__)

TEXT_BYTES = 256 << 20  # five times the labels of all of ImageNet
LABEL_HEADINGS = ("label", "class", "target", "category", "class_id", "class_name")
NAME_A_COLUMN = 'give the column of labels the header "label"'


def read_class_names(path: Path) -> tuple[str, ...]:
    """Read one name a line, or a JSON list, in the order of the model's scores."""
    text = read_text(path)
    if path.suffix.lower() != ".json":
        return tuple(line.strip() for line in text.splitlines() if line.strip())
    try:
        return msgspec.json.decode(text, type=tuple[str, ...])
    except msgspec.DecodeError as error:
        raise SamplesError(f"{path} is not a JSON list of names ({error}); make it one.") from error


def class_labels(files: SampleFiles) -> dict[str, str]:
    """Return each image's label: from a table, or else the name of its topmost folder."""
    tables = (files.root / name for name in files.others if plain(name) == "labels.csv")
    if table := files.labels or next(tables, None):
        labels = read_labels(table, files.names)
        if missing := len(files.names) - len(labels):
            log.warning(
                "%d of the %d images have no label in %s.", missing, len(files.names), table
            )
        return labels
    paths = [name.split("/") for name in files.names if files.are_images]
    depth = 1 if all(plain(path[0]) in SPLIT_NAMES for path in paths) else 0  # as in train/cat/
    labels = {"/".join(path): path[depth] for path in paths if len(path) > depth + 1}
    if len(set(labels.values())) < 2:
        warn_of_unused(files, "a labels.csv among the images, or a table given with --labels")
    elif loose := len(paths) - len(labels):
        log.warning("%d of the %d images are in no class's folder.", loose, len(paths))
    return labels


def read_labels(path: Path, files: Sequence[str]) -> dict[str, str]:
    """Read each file's label, from rows of a file name and a label, in either order.

    Rows that name none of `files` (a title, a header, an image since deleted) are passed over.
    """
    text = read_text(path)

    def rows(stems: bool) -> list[tuple[str, str]]:
        known = _spellings(files, stems)
        return max((_rows(text, mark, known, stems) for mark in ",;\t|"), key=len)

    try:
        found = rows(stems=False) or rows(stems=True)
    except csv.Error as error:
        raise SamplesError(f"{path} cannot be read as labels: {error}.") from error
    if not found:
        raise SamplesError(f"No row of {path} has a sample's file name and a label; correct it.")
    labels: dict[str, str] = {}
    for file, label in found:
        if labels.setdefault(file, label) != label:
            raise SamplesError(f"{path} gives {file} two different labels; remove one.")
    return labels


def class_indices(labels: set[str], names: Sequence[str], classes: int) -> dict[str, int]:
    """Say which class each label means, or return nothing if that is unclear.

    A label that is the name of several classes, as ImageNet's "crane" is, is left out.
    """
    called = classes_called(labels, names)
    if all(called.values()):
        if shared := sorted(label for label, found in called.items() if len(found) > 1):
            log.warning("Leaving out the label %r, which is several classes' name.", shared[0])
        return {label: found[0] for label, found in called.items() if len(found) == 1}
    numbers = {label: label.replace(",", ".").partition(".") for label in labels}
    if all(
        w.isdecimal() and int(w) <= classes and not f.strip("0") for w, _, f in numbers.values()
    ):
        return {label: int(whole) for label, (whole, _, _) in numbers.items()}
    log.warning(
        "Top-1 is not measured: the labels, such as %r, are neither all class names nor all "
        "numbers up to %d.",
        min((label for label in labels if not called[label]), key=lambda s: (s.isdecimal(), s)),
        classes,
    )
    return {}


def _rows(text: str, separator: str, known: dict[str, str], stems: bool) -> list[tuple[str, str]]:
    found: list[tuple[str, str]] = []
    column = None
    for row in csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True):
        cells = [cell.strip() for cell in row]
        keys = [plain(cell).replace("\\", "/").removeprefix("./") for cell in cells]
        places = [i for i, key in enumerate(keys) if key in known and i != column]
        if stems and len(places) > 1:
            raise csv.Error(f"{cells[places[0]]} may be a file or a label; {NAME_A_COLUMN}")
        place = places[0] if places else None
        if place is None:
            if not found:
                headings = (i for i, key in enumerate(keys) if key in LABEL_HEADINGS)
                column = next(headings, column)
            continue
        others = [
            cell for i, cell in enumerate(cells) if cell and i != place and column in (None, i)
        ]
        if len(others) > 1:
            raise csv.Error(f"the row of {cells[place]} has several values; {NAME_A_COLUMN}")
        found += [(known[keys[place]], label) for label in others]
    return found


def _spellings(files: Sequence[str], stems: bool) -> dict[str, str]:
    """Map each way to name a file to it: its path or, if no other has them, its name and stem."""
    owners: dict[str, list[str]] = {}
    for file in files:
        path = PurePosixPath(plain(file))
        for name in (path.name, path.stem) if stems else (path.name,):
            owners.setdefault(name, []).append(file)
    by_name = {name: paths[0] for name, paths in owners.items() if len(paths) == 1}
    return by_name | {plain(file): file for file in files}


def read_text(path: Path) -> str:
    if path.stat().st_size > TEXT_BYTES:
        raise SamplesError(f"{path} is over the limit of {TEXT_BYTES >> 20} MiB; shorten it.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise SamplesError(f"{path} is not UTF-8 text; save it as UTF-8.") from error
