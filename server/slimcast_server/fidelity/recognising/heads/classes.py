"""Lining a head's class numbers up with the class names, which no shift can do."""

from __future__ import annotations

import numpy as np
from msgspec.structs import replace

from slimcast_client.vision import THRESHOLD
from slimcast_codec.packages.description import Head
from slimcast_server.errors import OptionError
from slimcast_server.fidelity.recognising.heads.evidence import Evidence
from slimcast_server.fidelity.recognising.heads.stated import StatedHead, as_option
from slimcast_server.graphs import UNUSED, rf_detr_notes
from slimcast_server.samples import plain

# COCO numbers its 80 classes from 1 to 90, and models that keep those numbers have 91 classes.
COCO_CLASSES, COCO_NUMBERS = 80, 91
COCO_UNUSED = (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
BACKGROUNDS = ("background", "__background__", UNUSED, "???")  # first in a list of names

Named = tuple[Head, tuple[str, ...]]


def class_count(head: Head) -> int | None:
    """Count the classes, unless the head gives only each row's own."""
    return None if head.labels else head.scores.count - (head.activation == "softmax")


def with_class_names(evidence: Evidence, head: Head, stated: StatedHead | None) -> Named:
    """Return the head and the names, such that a box's class is its name's place."""
    names, count = evidence.described.class_names, class_count(head)
    if not names or count == len(names):
        return head, names
    if count is None:
        return _with_first_class(evidence, head, stated)
    if (count, len(names)) == (COCO_NUMBERS, COCO_CLASSES):
        return head, _by_coco_numbers(names)
    if count > len(names) and rf_detr_notes(evidence.seen.model).class_names == names:
        return replace(head, scores=replace(head.scores, stop=len(names))), names  # by their places
    if count == len(names) + 1 and head.activation == "sigmoid":
        return _without_spare_score(evidence, head), names
    raise OptionError(
        f"There are {len(names)} class names for {count} classes; correct --class-names."
    )


def _by_coco_numbers(names: tuple[str, ...]) -> tuple[str, ...]:
    rest = iter(names)
    return tuple(UNUSED if n in COCO_UNUSED else next(rest) for n in range(COCO_NUMBERS))


def _without_spare_score(evidence: Evidence, head: Head) -> Head:
    """RF-DETR has one more score than classes. It never rises, and is the first or the last."""
    part, images = head.scores, evidence.images(head)
    first, last = np.max([each.class_scores().max(0)[[0, -1]] for each in images], 0)
    if not evidence.real or (first > THRESHOLD) == (last > THRESHOLD):
        raise OptionError(
            f"There are {part.count - 1} class names for {part.count} scores, and the samples do "
            "not show whether the spare score is the first or the last. Give --class-names with a "
            f'name for every score, or {as_option(head)} and `background = "first"` or `"last"`.'
        )
    spare_first = int(last > first)
    scores = replace(part, start=part.start + spare_first, stop=part.stop - 1 + spare_first)
    return replace(head, scores=scores)


def _with_first_class(evidence: Evidence, head: Head, stated: StatedHead | None) -> Named:
    """See whether classes count from 1, which shows only at the ends of the range.

    Those of TensorFlow and torchvision may, and both give boxes, scores and classes apart.
    """
    assert head.labels
    names, images = evidence.described.class_names, evidence.images(head)
    labels = np.concatenate([each[head.labels][each.over(0), 0] for each in images]).astype(float)
    least, most = labels.min(initial=np.inf), labels.max(initial=-1)
    if len(names) == COCO_CLASSES < most < COCO_NUMBERS and not np.isin(labels, COCO_UNUSED).any():
        return replace(head, first_class=0), _by_coco_numbers(names)
    if stated and stated.first_class is None and 0 < least <= most:
        apart = len({part.output for part in (head.boxes, head.scores, head.labels)}) == 3
        if most == len(names):
            head = replace(head, first_class=1)
        elif apart and plain(names[0]) not in map(plain, BACKGROUNDS):
            raise OptionError(
                "The samples do not show whether the model counts its classes from 0 or from 1. "
                f"Give {as_option(head)} and `first_class = 0` or `1`."
            )
    if len(labels) and not head.first_class <= least <= most < len(names) + head.first_class:
        raise OptionError(
            f"There are {len(names)} class names, but the model gives classes from {least:.0f} to "
            f"{most:.0f}; correct --class-names, or first_class in --head FILE.toml."
        )
    return head, names
