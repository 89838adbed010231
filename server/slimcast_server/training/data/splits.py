"""A folder of images, divided into those to train on, to validate on and to test on."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from slimcast_client.system import local_path
from slimcast_server.progress import Progress, silent
from slimcast_server.samples import (
    FEWEST_HELD_OUT,
    HELD_OUT_SHARE,
    SampleFiles,
    choose_samples,
    class_labels,
    content_key,
    find_samples,
    held_out_files,
    held_out_moments,
    held_out_scenes,
    in_test_folder,
    plain,
    role_of,
)
from slimcast_server.training.data.downloads import cache_folder, downloaded
from slimcast_server.training.errors import DataError

log = logging.getLogger(__name__)

# What is held out: whole scenes, or the last moments of each. Up to 0.2.0 it was single files, by
# their contents or their names, so those runs' resumptions and successors must go by those too.
HoldOut = Literal["scenes", "moments", "contents", "names"]

# Enough to measure accuracy within a point. Further images do more good in training.
MOST_VALIDATION_IMAGES = 2000
SURVEYED = 256  # images of a set that comes divided, to see whether it has only a few scenes
FEW_SCENES = 16  # under this, a divided set whose test images repeat them has no scene held out


@dataclass(frozen=True)
class Splits:
    """Validation images choose the best epoch. Test images only judge the finished model."""

    train: SampleFiles
    validation: SampleFiles  # may be empty, until `validating`
    test: SampleFiles
    flip: bool  # whether a mirror image is taken to be of the same class
    hold_out: HoldOut
    scenes: int | None  # in all the splits, if they were counted

    def validating(self) -> "Splits":
        """Return splits that have validation images, if need be from among the training ones."""
        if self.validation.names:
            return self
        share = min(HELD_OUT_SHARE, MOST_VALIDATION_IMAGES / len(self.train.names))
        train, validation = _share_of_each_folder(self.train, share, self.hold_out)
        return replace(self, train=train, validation=validation)

    @property
    def shares_scenes(self) -> bool:
        """Whether the test images are only other moments of the scenes that are trained on."""
        images = sum(len(each.names) for each in (self.train, self.validation, self.test))
        return self.hold_out == "moments" and (self.scenes or images) < images

    @property
    def _has_test_folder(self) -> bool:
        return all(role_of(name) in ("test", "validation") for name in self.test.names)

    @cached_property
    def labels(self) -> dict[str, str]:
        """Each image's class, if it has one. A folder beside train/ and test/ is no class."""
        names = [*self.train.names, *self.validation.names, *self.test.names]
        if self._has_test_folder and not self.train.labels:
            names = list(filter(role_of, names))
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
    data: Path | str,
    labels: Path | None = None,
    hold_out: HoldOut = "scenes",
    progress: Progress = silent,
    every_class: bool = False,
) -> Splits:
    """Read a folder or a video, or else the data set of that name.

    Unless folders say which images to test on, a tenth of the scenes are held out. Where that
    cannot be done, with `every_class` left to train on, the result's `hold_out` is "moments".
    """
    folder, flip = (local_path(data), True) if local_path(data).exists() else downloaded(data)
    files, scenes = find_samples(folder, labels), None
    if not files.are_images:
        raise DataError(f"{folder} holds tensors; training augments its samples, so give images.")
    if hold_out in ("contents", "names") and files.names:
        if files.videos:
            log.warning("Skipping the videos, to keep the test images of a run from 0.2.0.")
        files = replace(files, videos=())
    else:
        is_whole = bool(files.videos) or not in_test_folder(files.names)
        surveyed = choose_samples(files, None if is_whole else SURVEYED, progress)
        files, count = surveyed if is_whole else files, len(set(surveyed.scenes.values()))
        scenes = count if is_whole or count < FEW_SCENES else None
        apart = hold_out != "moments" and _keeps_scenes_apart(surveyed, every_class)
        hold_out = "scenes" if apart else "moments"
    held = set(divided := in_test_folder(files.names)) or set(_held_out(files, hold_out))
    others = [name for name in files.names if name not in held]
    train = [name for name in others if not divided or role_of(name) in ("train", None)]
    validation = [name for name in others if divided and role_of(name) == "validation"]
    if len(train) < FEWEST_HELD_OUT:
        raise DataError(
            f"{folder} has too few different images to train and to test on, as near-duplicates "
            f"count once; give at least {2 * FEWEST_HELD_OUT}, and for a good result thousands."
        )
    test = _only(files, filter(held.__contains__, files.names))
    return Splits(_only(files, train), _only(files, validation), test, flip, hold_out, scenes)


def _held_out(files: SampleFiles, by: HoldOut) -> Iterable[str]:
    if by == "names":
        return _share_of_each_folder(files, HELD_OUT_SHARE, by)[1].names
    rules = {"scenes": held_out_scenes, "moments": held_out_moments, "contents": held_out_files}
    return rules[by](files)


def _keeps_scenes_apart(files: SampleFiles, every_class: bool) -> bool:
    """Say whether scenes that are not trained on can be the test, or in a divided set, are."""
    scenes = files.scenes
    if not (tested := in_test_folder(files.names)):
        held = set(held_out_scenes(files))
        left = {_top_folder(name) for name in files.names if name not in held}
        emptied = any(_top_folder(name) not in left for name in held)
        return bool(held) and not (every_class and emptied)
    trained = {scene for name, scene in scenes.items() if role_of(name) == "train"}
    if 2 * sum(scenes[name] in trained for name in tested) <= len(tested):
        return True
    if many := len(set(scenes.values())) >= FEW_SCENES:
        log.warning(
            "Most of the test images show scenes that are trained on, so the figures will flatter "
            "the model. Put all the images in one folder, and whole scenes are held out."
        )
    return many


def _top_folder(name: str) -> str:
    return name.partition("/")[0] if "/" in name else ""


def _share_of_each_folder(
    files: SampleFiles, share: float, by: HoldOut
) -> tuple[SampleFiles, SampleFiles]:
    in_split = all(role_of(name.partition("/")[0] + "/") for name in files.names)
    inner = {name: name.partition("/")[2] if in_split else name for name in files.names}
    numbered = files.root.parent == cache_folder()  # a download's images go by their numbers

    def key(name: str) -> bytes:
        if by != "names":
            return content_key(files.root, name)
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


def _only(files: SampleFiles, names: Iterable[str]) -> SampleFiles:
    return replace(files, names=tuple(names))
