"""Images divided into training, validation and test sets."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from slimcast_server.training.errors import DataError

NO_LABEL = -1
HELD_OUT_SHARE = 0.1
# Enough to measure accuracy within a point. Further images do more good in training.
MOST_VALIDATION_IMAGES = 2000


@dataclass(frozen=True)
class Sample:
    name: str  # the same wherever the data is copied to
    image: Path | NDArray[Any]  # a file, or pixels of shape (height, width, 3)
    label: int


@dataclass(frozen=True)
class Splits:
    """Validation images choose the best epoch. Test images only score the finished model."""

    classes: tuple[str, ...]  # empty when the images have no labels
    train: Sequence[Sample]
    validation: Sequence[Sample]
    test: Sequence[Sample]
    flip: bool = True  # whether a mirror image is taken to be of the same class


def complete(
    classes: Sequence[str],
    train: Sequence[Sample],
    validation: Sequence[Sample] = (),
    test: Sequence[Sample] = (),
    flip: bool = True,
) -> Splits:
    """Hold out of `train` whichever other sets are missing.

    A lone validation set becomes the test set, as it is the one whose score people compare.
    """
    if not test:
        validation, test = (), validation
    if not test:
        train, test = _hold_out(train, HELD_OUT_SHARE)
    if not validation:
        share = min(HELD_OUT_SHARE, MOST_VALIDATION_IMAGES / len(train))
        train, validation = _hold_out(train, share)
    if not validation or not test or len(train) < 2:
        raise DataError(
            "There are too few images to train, validate and test on; give at least four a class."
        )
    return Splits(tuple(classes), train, validation, test, flip)


def _hold_out(samples: Sequence[Sample], share: float) -> tuple[list[Sample], list[Sample]]:
    """Take `share` of each class, by a hash of the names.

    No seed takes part, so a run that starts from another run is never tested on images that the
    first one trained on.
    """
    by_class = defaultdict(list)
    for sample in sorted(samples, key=lambda s: hashlib.sha256(ascii(s.name).encode()).digest()):
        by_class[sample.label].append(sample)
    kept, held = [], []
    for members in by_class.values():
        count = min(max(1, round(share * len(members))), len(members) - 1)
        held += members[:count]
        kept += members[count:]
    return kept, held
