"""A folder of images, divided into those to train on, to validate on and to test on."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from slimcast_client.system import local_path
from slimcast_server.samples import SPLIT_NAMES, SampleFiles, class_labels, find_samples, plain
from slimcast_server.training.data.downloads import cache_folder, downloaded
from slimcast_server.training.errors import DataError

# What decides whether an image is held out. No seed does, so a run that starts from another is
# never tested on images that the first one trained on. Torch runs up to 0.2.0 went by names, so
# their resumptions and successors must too.
HoldOut = Literal["contents", "names"]

HELD_OUT_SHARE = 0.1
FEWEST_HELD_OUT, MOST_HELD_OUT = 8, 1024
# Enough to measure accuracy within a point. Further images do more good in training.
MOST_VALIDATION_IMAGES = 2000
KEYED_BYTES = 1 << 16  # of each file stand for its contents


@dataclass(frozen=True)
class Splits:
    """Validation images choose the best epoch. Test images only judge the finished model."""

    train: SampleFiles
    validation: SampleFiles  # may be empty, until `validating`
    test: SampleFiles
    flip: bool  # whether a mirror image is taken to be of the same class
    hold_out: HoldOut

    def validating(self) -> "Splits":
        """Return splits that have validation images, if need be from among the training ones."""
        if self.validation.names:
            return self
        share = min(HELD_OUT_SHARE, MOST_VALIDATION_IMAGES / len(self.train.names))
        train, validation = _share_of_each_folder(self.train, share, self.hold_out)
        return replace(self, train=train, validation=validation)

    @property
    def _has_test_folder(self) -> bool:
        return all(_role(name) in ("test", "validation") for name in self.test.names)

    @cached_property
    def labels(self) -> dict[str, str]:
        """Each image's class, if it has one. A folder beside train/ and test/ is no class."""
        names = [*self.train.names, *self.validation.names, *self.test.names]
        if self._has_test_folder and not self.train.labels:
            names = list(filter(_role, names))
        return class_labels(_only(self.train, names))

    @cached_property
    def classes(self) -> tuple[str, ...]:
        """The labels in alphabetical order, or by value if all are numbers."""
        names = self.train.names if self._has_test_folder else self.labels
        found = sorted({self.labels[name] for name in names if name in self.labels})
        return tuple(sorted(found, key=int if all(map(str.isdecimal, found)) else plain))

    @cached_property
    def targets(self) -> dict[str, int]:
        """Each image's place in `classes`. Letter case matters only where it tells two apart."""
        places = {plain(name): index for index, name in enumerate(self.classes)}
        places |= {name: index for index, name in enumerate(self.classes)}
        for label in sorted({*self.labels.values()}):
            if label != label.encode(errors="replace").decode():
                raise DataError(f"The class {label!a} is not UTF-8 text; rename it.")
            if places.setdefault(label, places.get(plain(label), -1)) < 0:
                raise DataError(
                    f"The class {label} has no training images; add some, or remove it."
                )
        return {name: places[label] for name, label in self.labels.items()}


def load_splits(
    data: Path | str, labels: Path | None = None, hold_out: HoldOut = "contents"
) -> Splits:
    """Read a folder, or else the data set of that name.

    Beside a train/ folder, test/ is the test set, or else val/, whose score people compare.
    Otherwise a tenth of the images are.
    """
    folder, flip = (local_path(data), True) if local_path(data).exists() else downloaded(data)
    files = find_samples(folder, labels)
    if not files.are_images:
        raise DataError(f"{folder} holds tensors; training alters its samples, so give images.")
    roles: defaultdict[str | None, list[str]] = defaultdict(list)
    for name in files.names:
        roles[_role(name)].append(name)
    validation = _only(files, roles["validation"] if roles["train"] and roles["test"] else ())
    if roles["train"] and (held := roles["test"] or roles["validation"]):
        train = _only(files, (name for name in files.names if _role(name) in ("train", None)))
        test = _only(files, held)
    elif hold_out == "names":
        train, test = _share_of_each_folder(files, HELD_OUT_SHARE, hold_out)
    else:
        train, test = _tenth(files)
    if len(train.names) < FEWEST_HELD_OUT:
        raise DataError(
            f"{folder} has too few different images to train and to test on; give at least "
            f"{2 * FEWEST_HELD_OUT}, and for a good result thousands."
        )
    return Splits(train, validation, test, flip, hold_out)


def _role(name: str) -> str | None:
    """Say which split's folder an image is in. The outermost counts: test/train/ holds trains."""
    return next(filter(None, (SPLIT_NAMES.get(plain(part)) for part in name.split("/")[:-1])), None)


def _tenth(files: SampleFiles) -> tuple[SampleFiles, SampleFiles]:
    """Hold out by contents alone, so that a copy is never on both sides."""
    keys = {name: _contents(files.root / name) for name in files.names}
    ranked = sorted(set(keys.values()))
    wanted = min(max(round(HELD_OUT_SHARE * len(ranked)), FEWEST_HELD_OUT), MOST_HELD_OUT)
    last = ranked[:wanted][-1]
    return (
        _only(files, (name for name, key in keys.items() if key > last)),
        _only(files, (name for name, key in keys.items() if key <= last)),
    )


def _share_of_each_folder(
    files: SampleFiles, share: float, by: HoldOut
) -> tuple[SampleFiles, SampleFiles]:
    in_split = all(_role(name.partition("/")[0] + "/") for name in files.names)
    inner = {name: name.partition("/")[2] if in_split else name for name in files.names}
    numbered = files.root.parent == cache_folder()  # a download's images go by their numbers

    def key(name: str) -> bytes:
        if by == "contents":
            return _contents(files.root / name)
        return hashlib.sha256(ascii(Path(name).stem if numbered else inner[name]).encode()).digest()

    folders = defaultdict(list)
    for name in sorted(files.names, key=key):
        folders[inner[name].partition("/")[0] if "/" in inner[name] else None].append(name)
    kept, held = [], []
    for members in folders.values():
        count = min(max(1, round(share * len(members))), len(members) - 1)
        held += members[:count]
        kept += members[count:]
    if not held:
        raise DataError(f"Each folder in {files.root} has only one image to train on; add more.")
    return _only(files, kept), _only(files, held)


def _contents(path: Path) -> bytes:
    """Hash a file's middle. Uncompressed frames may all begin alike, as with black bars."""
    try:
        with path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - KEYED_BYTES, 0) // 2)
            return hashlib.sha256(file.read(KEYED_BYTES)).digest()
    except OSError:  # it is counted among the unreadable when its turn comes
        return b"\xff"


def _only(files: SampleFiles, names: Iterable[str]) -> SampleFiles:
    return replace(files, names=tuple(names))
