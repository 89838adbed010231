"""Choosing the one reading of a detector's outputs that the samples bear out, or refusing."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast, get_args

import numpy as np
from msgspec.structs import replace

from slimcast_client.vision import same_class_overlaps
from slimcast_codec.packages.description import Head, HeadName
from slimcast_server.errors import OptionError
from slimcast_server.fidelity.recognising.heads.classes import Named, class_count, with_class_names
from slimcast_server.fidelity.recognising.heads.evidence import FEWEST, Evidence
from slimcast_server.fidelity.recognising.heads.proof import NO_BOX, Proof, nonsense, prove
from slimcast_server.fidelity.recognising.heads.readings import (
    columns_hold,
    needs_nms,
    placements,
    readings,
    with_extras,
)
from slimcast_server.fidelity.recognising.heads.stated import (
    StatedHead,
    as_option,
    named_heads,
)
from slimcast_server.graphs import read_notes

log = logging.getLogger(__name__)

MOST_READINGS = 64  # a model with more has so many outputs that they must be named
LISTED = 4  # readings in a refusal
CLEARLY_WORSE = 0.2  # in the share of boxes that moved rightly
SAME_BOX, SAME_ANSWERS = 0.7, 0.8  # the IoU, and the share of boxes, of two readings that are one
# What exporters call the outputs of boxes, of scores and of classes.
OUTPUT_NAMES = ("box|det", "score|conf|logit", "class|label")
OTHERWISE = "or pack it with --task other and decode its outputs yourself"


@dataclass(frozen=True)
class _Reading:
    name: str | None  # of the named head, or None for a user's own
    stated: StatedHead
    head: Head
    fault: str | None
    proof: Proof

    def __str__(self) -> str:
        return f"{self.name or 'described'} ({self.head}, in {self.head.boxes.output!r})"


def read_head(evidence: Evidence, wanted: str | StatedHead | None, known: Head | None) -> Named:
    """Return the head that is `wanted`, or else any that fits, and the class names that go with it.

    A head that is `known` from an earlier release stands for as long as the samples bear it out.
    """
    if known and wanted == known.kind and (head := _still_right(evidence, known)):
        return with_class_names(evidence, head, None)
    if not evidence.real and not _is_enough(wanted):
        raise OptionError(
            "The layout of this detector's outputs can be found only by running it on samples; "
            "give --data, or a --head that states the whole layout, such as a family's name or a "
            "FILE.toml with box and units."
        )
    tried = list(_tried(evidence, wanted))
    if not (chosen := _chosen(evidence, tried, _is_enough(wanted))):
        raise _refusal(evidence, wanted, tried)
    return _announced(evidence, chosen)


def find_head(evidence: Evidence) -> Named | None:
    """Take a model for a detector if a reading passes.

    With a YOLO's very grids, it is one whether or not: a reading need only not fail, and if all do,
    it is refused.
    """
    tried = list(_tried(evidence, None))
    tables = (evidence.table(each.head, each.head.boxes) for each in tried)
    on_grids = [r for r, t in zip(tried, tables, strict=True) if t and evidence.has_yolo_grid(t)]
    if on_grids or any(r.proof.passed and sum(r.proof.moved) >= FEWEST for r in tried):
        if chosen := _chosen(evidence, tried, vouched=False):
            return _announced(evidence, chosen)
        if all(r.fault == NO_BOX for r in on_grids) or any(r.proof.failed for r in on_grids):
            raise _refusal(evidence, None, tried)
    if tried:
        log.info(
            "The outputs are taken as plain numbers, since no layout of them as boxes passed the "
            "checks; if the model is a detector, give --task detector to see why."
        )
    return None


def _still_right(evidence: Evidence, known: Head) -> Head | None:
    """Return the head, with the masks and skeleton that an earlier version did not note."""
    poses = evidence.keypoint_values in (0, known.keypoint_values)
    if not (poses and bool(known.angle) >= evidence.rotated and columns_hold(evidence, known)):
        return None
    head = next(with_extras(evidence, known), None)
    if not head or not evidence.real:
        return head
    proved = (
        read_notes(evidence.seen.model).head_columns == known
    )  # by the run that wrote the model
    fault = nonsense(evidence, head, counted=class_count(head) == evidence.classes)
    if proved:
        return None if fault == NO_BOX else head
    return None if fault or prove(evidence, head).failed else head


def _is_enough(wanted: str | StatedHead | None) -> bool:
    """Say whether synthetic inputs can show the rest. Finished rows may have no box on those."""
    return wanted.is_whole if isinstance(wanted, StatedHead) else wanted not in (None, "boxes")


def _tried(evidence: Evidence, wanted: str | StatedHead | None) -> Iterator[_Reading]:
    layouts: list[tuple[str | None, StatedHead]]
    if isinstance(wanted, StatedHead):
        layouts = [(None, wanted)]
    elif wanted:
        if wanted not in named_heads():
            raise OptionError(f"The model's metadata names no known head ({wanted[:40]!r}).")
        layouts = [(wanted, stated) for stated in named_heads()[wanted]]
    else:
        layouts = [(name, stated) for name, each in named_heads().items() for stated in each]
    done: set[Head] = set()
    for name, stated in layouts:
        if not wanted and name == "yolox" and not stated.strides:
            continue  # with its grids decoded, it is a YOLOv5 in all but name
        kind = cast(HeadName, name) if name in get_args(HeadName) else None
        for head in readings(evidence, stated, kind):
            if name == "ssd" and not head.scores.start:
                continue  # with no background, it is a YOLO-NAS, whose NMS is gentler
            if (unnamed := replace(head, kind="boxes")) in done:
                continue
            done.add(unnamed)
            if len(done) > MOST_READINGS:
                raise OptionError(
                    f"The outputs can be read in over {MOST_READINGS} ways; name them in --head "
                    f"FILE.toml, {OTHERWISE}."
                )
            fault, proof = None, Proof()
            if evidence.real and stated.prove:
                counted = bool(wanted) and (not name or class_count(head) == evidence.classes)
                if not (fault := nonsense(evidence, head, counted)):
                    proof = prove(evidence, head)
                    fault = f"does not follow a shift: only {proof}" if proof.failed else None
            yield _Reading(name, stated, head, fault, proof)


def _chosen(evidence: Evidence, tried: Sequence[_Reading], vouched: bool) -> _Reading | None:
    """Return the best reading that passed or, if no box could be followed, the likeliest.

    That is a guess at the form of its boxes, unless somebody has `vouched` for the head.
    """
    left = [each for each in tried if each.proof.passed]
    if not left:
        # Keypoints that nobody stated, and y before x, are believed only when they are proved.
        plain = [
            r for r in tried if _are_keypoints_stated(evidence, r) or not r.head.keypoint_values
        ]
        forms = {r.head.box_form: r for r in reversed(plain) if not r.fault}
        if len(forms) > 1 and not vouched:
            raise _ambiguity([r for r in plain if r in forms.values()], tried)
        usual = [r for r in plain if r.stated.box or not r.head.y_first]
        firsts = {replace(r.head, corners=False): r for r in reversed(usual)}.values()
        left = [each for each in usual if each in firsts and not each.fault]
    if not left:
        return None
    best_share = max(each.proof.share for each in left)
    left = [each for each in left if each.proof.share > best_share - CLEARLY_WORSE]
    ranks = [_rank(evidence, each.head) for each in left]
    best, *others = (r for r, rank in zip(left, ranks, strict=True) if rank == max(ranks))
    if evidence.real and (rivals := [r for r in others if not _agree(evidence, best.head, r.head)]):
        raise _ambiguity([best, *rivals], tried)
    return best


def _ambiguity(rivals: Sequence[_Reading], tried: Sequence[_Reading]) -> OptionError:
    ways = "; or ".join(_how_to_ask(each, tried) for each in rivals[:LISTED])
    return OptionError(f"The outputs can be read in more than one way; say which. Give {ways}.")


def _are_keypoints_stated(evidence: Evidence, reading: _Reading) -> bool:
    return bool(evidence.keypoint_values) or "keypoints" in reading.stated.words


def _rank(evidence: Evidence, head: Head) -> tuple[int, ...]:
    """Prefer the reading that accounts for the most, among those that a shift cannot tell apart."""
    parts = zip(OUTPUT_NAMES, (head.boxes, head.scores, head.labels), strict=True)
    return (
        head.labels is not None,
        class_count(head) == evidence.classes,
        bool(head.overlap) == needs_nms(evidence, head),
        head.keypoint_values,
        sum(bool(part and re.search(name, part.output, re.IGNORECASE)) for name, part in parts),
    )


def _agree(evidence: Evidence, first: Head, second: Head) -> bool:
    """Say whether two readings give the same objects, as a main and an auxiliary output do."""
    if bool(first.angle) != bool(second.angle):
        return False
    matched = []
    second = replace(second, overlap=first.overlap)
    for one, other in zip(evidence.images(first), evidence.images(second), strict=True):
        same = same_class_overlaps(one.boxes(), other.boxes()) > SAME_BOX
        matched += [same.any(0), same.any(1)]
    return bool(np.concatenate(matched).mean() >= SAME_ANSWERS)


def _announced(evidence: Evidence, reading: _Reading) -> Named:
    head, names = with_class_names(evidence, reading.head, reading.stated)
    proved = f"on shifted samples, {reading.proof}" if reading.proof.passed else "not proved"
    if not reading.proof.passed and reading.stated.prove:
        proved += ", as too few objects have room to move" if evidence.real else " with no --data"
    log.info("Head: %s, %s; %s.", reading.name or "as described", head, proved)
    read = evidence.reader(head).outputs
    if unread := [
        name for name, a in evidence.outputs[0].items() if name not in read and a.ndim == 4
    ]:
        log.warning(
            "`detect` gives nothing from %s; to get the raw output, call the model on the result "
            "of `prepare`.",
            ", ".join(map(repr, unread[:LISTED])),
        )
    return head, names


def _how_to_ask(reading: _Reading, tried: Sequence[_Reading]) -> str:
    """Give a head's name if that leads to this reading alone, and else the lines of a file."""
    if reading.name and sum(r.name == reading.name and not r.fault for r in tried) == 1:
        return f"--head {reading.name} for {reading.head}"
    return as_option(reading.head)


def _unmet(evidence: Evidence, wanted: str | StatedHead | None) -> str:
    if not isinstance(wanted, StatedHead):
        return f"a {wanted or 'known'} head"
    if not any(placements(evidence, wanted)):
        return "the described head. No output has the number of columns or the name that it gives"
    return (
        "the described head. They have its columns, but not its values: scores must be from 0 to "
        "1 unless it has an activation, class numbers must be whole, and boxes must be in its "
        "units"
    )


def _refusal(
    evidence: Evidence, wanted: str | StatedHead | None, tried: Sequence[_Reading]
) -> OptionError:
    """Say what was tried, and what would pass if the head that was wanted is the wrong one."""
    if tried:
        faults = (
            f"as {r}, the model {r.fault or 'has no box that can be shifted'}"
            for r in sorted(tried, key=lambda r: r.fault == NO_BOX)  # which tells the least
        )
        cause = f"Read {'; '.join(list(dict.fromkeys(faults))[:LISTED])}."
    else:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in evidence.outputs[0].items())
        cause = f"The outputs ({shapes}) do not show {_unmet(evidence, wanted)}."
    if wanted and evidence.real:
        loosely = [replace(wanted, box=None, units=None)] if isinstance(wanted, StatedHead) else []
        for other in (*(each for each in loosely if each.prove), None):
            others = list(_tried(evidence, other))
            if passed := [each for each in others if each.proof.passed]:
                best = max(passed, key=lambda r: (_rank(evidence, r.head), r.proof.share))
                return OptionError(
                    f"{cause} Another reading passes: give {_how_to_ask(best, others)}."
                )
    if any(each.fault == NO_BOX for each in tried) and not any(r.proof.failed for r in tried):
        cause += " Most likely --preprocess is wrong, or the samples show none of its classes."
    elif any(each.proof.failed for each in tried):
        cause += (
            " Check --preprocess. If you are sure of the layout, describe it in a head file with "
            "prove = false."
        )
    return OptionError(f"{cause} Otherwise describe the head in --head FILE.toml, {OTHERWISE}.")
