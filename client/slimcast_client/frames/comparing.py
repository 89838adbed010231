"""Judging a release by its answers. The limits come from docs/explanation/release-checks.md.

A share refuses only if even the top of its confidence interval is under its limit, so little
evidence never refuses anything.
"""

from __future__ import annotations

import math
from typing import Iterator, Optional, Sequence, Tuple

import numpy as np
from msgspec.structs import replace

from slimcast_client.frames.answers import Answer
from slimcast_client.frames.sampling import thumbnail
from slimcast_client.usage.frame_check import BROKEN, FINDS_LESS, PASSED, STRAYS, FrameCheck
from slimcast_client.vision.boxes import Array, Boxes, overlaps
from slimcast_client.vision.images import Frame
from slimcast_client.vision.inputs import image_port
from slimcast_client.vision.matching import paired, same_class_overlaps
from slimcast_client.vision.retention import SAME_OBJECT, Retention, boxes_of, renumbered
from slimcast_codec.packages.description import Description

Answers = Sequence[Optional[Answer]]
Run = Tuple[Description, Answers]

LEAST_AGREEMENT, LEAST_KEPT = 0.85, 0.5
LEAST_EVIDENCE = 8  # answers, objects or frames
STANDARD_ERRORS = 2

# Two runtimes give the same answer if it differs by no more than these.
SAME_BOX, SAME_SCORE, SAME_SHAPE = 0.7, 0.2, 0.15
SAME_VALUES = 0.25  # relative error, for a model of no known task
LEAST_FOREGROUND = 0.01  # of a frame, for its mask to count
MOST_FAILURES = 1  # frames that the runtime cannot answer for, and the CPU can

SURE = 0.5  # in an empty scene, even a model's best answers are doubtful
SAME_SCENE = 0.8  # the correlation of two thumbnails
# A release fires everywhere if it gives this many answers in a frame, and so many times as many.
FLOOD, FLOOD_GROWTH = 100, 20


def judged(check: FrameCheck, own: Answers) -> FrameCheck:
    """Count the release's answers, and refuse it if it has none for most frames but errors."""
    failed = sum(answer is None for answer in own)
    check = replace(check, frames=len(own), answers=_count(own))
    return (
        replace(check, verdict=BROKEN) if _is_under(1 - failed / len(own), len(own), 0.5) else check
    )


def with_agreement(check: FrameCheck, own: Answers, cpu: Answers) -> FrameCheck:
    """Add how far the runtime gives the CPU's answers. If it strays, that is the verdict."""
    pairs = [(mine, theirs) for mine, theirs in zip(own, cpu) if theirs]
    if not pairs:
        return check.lacking("no CPU")
    agreed = [share for mine, theirs in pairs for share in _agreed(mine, theirs)]
    agreement = float(np.mean(agreed)) if agreed else None
    check = replace(check, agreement=agreement and round(agreement, 3))
    failures = sum(mine is None for mine, _ in pairs)
    if failures > MOST_FAILURES or _is_under(agreement or 0, len(agreed), LEAST_AGREEMENT):
        return replace(check, verdict=STRAYS)
    return _passing(check) if len(agreed) >= LEAST_EVIDENCE else check.lacking("few answers")


def _agreed(own: Optional[Answer], cpu: Answer) -> Iterator[float]:
    """Yield a share from 0 to 1 for each object that either shows, or one for the frame."""
    if own is None:
        yield from [0.0] * max(1, len(cpu.shown.scores))
    elif own.mask is not None and cpu.mask is not None:
        either = (own.mask > 0) | (cpu.mask > 0)
        if either.mean() >= LEAST_FOREGROUND:
            yield float((own.mask == cpu.mask)[either].mean())
    elif own.summaries is not None and cpu.summaries is not None:
        errors, sizes = (
            np.linalg.norm(each, axis=1) for each in (own.summaries - cpu.summaries, cpu.summaries)
        )
        if sizes.any():
            yield float((errors <= SAME_VALUES * sizes).all())
    else:
        first, second = len(own.shown.scores), len(cpu.shown.scores)
        partners = paired(_alike(own.boxes, cpu.boxes), SAME_BOX)
        shown = [p for row, p in enumerate(partners.tolist()) if row < first or 0 <= p < second]
        yield from (float(partner >= 0) for partner in shown)
        yield from [0.0] * len({*range(second)} - {*shown})


def _alike(own: Boxes, cpu: Boxes) -> Array:
    """Return the overlaps of the boxes that have the same class, score and shape, or else 0."""
    alike = same_class_overlaps(own, cpu) * (np.abs(own.scores[:, None] - cpu.scores) <= SAME_SCORE)
    rows, columns = np.nonzero(alike)
    if len(rows) and own.extra.shape[1]:
        alike[rows, columns] *= np.abs(own.extra[rows] - cpu.extra[columns]).mean(1) <= SAME_SHAPE
    return np.asarray(alike)


def comparable(live: Description, new: Description) -> bool:
    """Say whether both do one task, with classes that can be lined up by name or by number."""
    if live.task != new.task or not (live.preprocessing and image_port(live.inputs)):
        return False
    if live.class_names and new.class_names:
        return bool({*live.class_names} & {*new.class_names})
    return _class_count(live) == _class_count(new)


def _class_count(described: Description) -> object:
    if described.head:
        return described.head.scores.count - (described.head.activation == "softmax")
    return described.maps.count if described.maps else (described.outputs[0].shape or ())[1:]


def with_retention(check: FrameCheck, frames: Sequence[Frame], live: Run, new: Run) -> FrameCheck:
    """Add how much of what the serving release is sure of the new one still finds."""
    (was, before), (now, after) = live, new
    if not any(before):
        return check.lacking("serving failed")
    shown = ([each.shown if each else boxes_of([]) for each in run] for run in (before, after))
    pairs = [_lined_up(was, theirs, now, mine) for theirs, mine in zip(*shown)]
    found = Retention.of(pairs)
    sure = found.confident & ((found.scores >= SURE) | (was.task == "segmenter"))
    boxes = boxes_of([row for theirs, _ in pairs for row in _rows(theirs)])[sure]
    same = same_class_overlaps(boxes, boxes) >= SAME_OBJECT
    if was.task != "detector":  # their boxes are much alike in any frame
        images = found.images[sure]
        same &= _same_scenes(frames)[np.ix_(images, images)]
    check = replace(check, serving_answers=_count(before))
    if not sure.any():
        return check.lacking("few objects")
    # What stays in one place counts once, or a fixed camera's one false answer would outvote all.
    weights = 1 / same.sum(1).clip(1)
    kept, objects = float(np.average(found.found[sure], weights=weights)), round(weights.sum())
    check = replace(check, kept=round(kept, 3), objects=objects)
    if objects < LEAST_EVIDENCE:
        return check.lacking("few objects")
    if check.verdict == BROKEN or found.new_answers > max(
        FLOOD * len(pairs), FLOOD_GROWTH * _count(before)
    ):
        return replace(check, verdict=BROKEN)
    return (
        replace(check, verdict=FINDS_LESS)
        if _is_under(kept, objects, LEAST_KEPT)
        else _passing(check)
    )


def _lined_up(
    was: Description, theirs: Boxes, now: Description, mine: Boxes
) -> tuple[Boxes, Boxes]:
    """Leave out what the new release has dropped on purpose, or gives a class that is new."""
    named = was.class_names and now.class_names
    wanted = renumbered(theirs, was.class_names, now.class_names).classes
    still = np.isin(wanted, now.kept_classes or wanted) & ((wanted >= 0) | (not named))
    mine = renumbered(mine, now.class_names, was.class_names)
    renamed = (overlaps(theirs.corners, mine.corners[mine.classes < 0]) >= SAME_OBJECT).any(1)
    return theirs[still & ~renamed], mine


def _rows(boxes: Boxes) -> Array:
    return np.column_stack([boxes.corners, boxes.scores, boxes.classes])


def _same_scenes(frames: Sequence[Frame]) -> Array:
    return np.atleast_2d(np.corrcoef([thumbnail(frame).ravel() for frame in frames])) >= SAME_SCENE


def _count(answers: Answers) -> int:
    return sum(len(answer.shown.scores) for answer in answers if answer)


def _passing(check: FrameCheck) -> FrameCheck:
    return check if check.refused else replace(check, verdict=PASSED)


def _is_under(share: float, count: int, limit: float) -> bool:
    """Say whether the share is surely under the limit, by the score test (Wilson, 1927)."""
    if count < LEAST_EVIDENCE:
        return False
    return share < limit - STANDARD_ERRORS * math.sqrt(limit * (1 - limit) / count)
