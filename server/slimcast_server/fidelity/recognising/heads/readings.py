"""Each way to complete a stated head that a model's outputs allow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
from msgspec.structs import replace

from slimcast_client.vision import grid_cells, overlaps
from slimcast_codec.packages.description import Columns, Head, HeadName, Layout
from slimcast_server.fidelity.measures.measure import Array
from slimcast_server.fidelity.measures.probabilities import are_probabilities
from slimcast_server.fidelity.recognising.heads.evidence import ENOUGH, FEWEST, Evidence, Table
from slimcast_server.fidelity.recognising.heads.stated import EXTRAS, BoxForm, Field, StatedHead

LARGEST_NORMALISED = 2.0  # boxes with no larger number are fractions of the input's sides
NEAR = 0.1  # of the input's side: most boxes' centres lie this near to their own cells
NEARLY_ALL = 0.98
USUAL_OVERLAP = 0.45  # for NMS, if the head has no family whose own tools say
MOST_QUERIES = 1000  # a DETR has up to 900; more rows than this are places in grids
# COCO's limbs, by the keypoints' numbers from 0.
COCO_SKELETON = (
    *((15, 13), (13, 11), (16, 14), (14, 12), (11, 12), (5, 11), (6, 12), (5, 6), (5, 7), (6, 8)),
    *((7, 9), (8, 10), (1, 2), (0, 1), (0, 2), (1, 3), (2, 4), (3, 5), (4, 6)),
)
COCO_KEYPOINTS = 17

Parts = dict[str, Columns]


def readings(evidence: Evidence, stated: StatedHead, kind: HeadName | None) -> Iterator[Head]:
    """Yield the heads that fit what is stated and what each column holds, the likeliest first."""
    for parts, columns_first in placements(evidence, stated):
        extra = next((parts[word] for word in EXTRAS if word in parts), None)
        angle = parts.get("angle")
        if evidence.rotated and not angle:
            if not extra or extra.count > 1:
                continue
            angle, extra = extra, None
        head = Head(
            kind="boxes",
            boxes=parts["box"],
            scores=parts.get("scores") or parts["score"],
            objectness=parts.get("objectness"),
            labels=parts.get("class"),
            first_class=stated.first_class or 0,
            extra=extra,
            angle=angle,
            columns_first=columns_first,
            strides=stated.strides,
        )
        head = _with_activation(evidence, stated, head)
        if not columns_hold(evidence, head):
            continue
        for formed in _with_form(evidence, stated, head):
            formed = replace(formed, overlap=_overlap(evidence, stated, formed))
            formed = replace(formed, kind=kind or _kind(formed))
            if head.objectness and (values_of(evidence, head, head.objectness) == 1).all():
                formed = replace(formed, objectness=None)  # YOLOv6's
            yield from with_extras(evidence, formed, stated)


def values_of(evidence: Evidence, head: Head, part: Columns) -> Array:
    """Return some columns of the rows that hold a box, as (rows, columns)."""
    table, scores = evidence.table(head, part), evidence.table(head, head.scores)
    assert table and scores
    rows = table.rows[:, part.start : part.stop]
    if not head.labels:
        return rows
    count = min(len(rows), len(scores.rows))
    return rows[:count][scores.rows[:count, head.scores.start] > 0]  # the rest are padding


def columns_hold(evidence: Evidence, head: Head) -> bool:
    """Say whether the outputs have this head's tables, and each column what it is taken for."""
    tables = {part: table for part in head.parts if (table := evidence.table(head, part))}
    if len(tables) < len(head.parts) or tables[head.scores].integers:
        return False

    def are_classes(part: Columns) -> bool:
        return bool(evidence.holds_classes(tables[part])[part.start])

    def are_scores(part: Columns) -> bool:
        return bool(evidence.holds_probabilities(tables[part])[part.start : part.stop].all())

    scores, further = tables[head.scores], head.extra or head.angle
    if head.objectness and not are_scores(head.objectness):
        return False
    if head.strides and not _are_offsets(evidence, tables[head.boxes], head):
        return False
    if head.labels:  # rows that only fill a fixed count may score 0 or -1
        least, most = scores.least[head.scores.start], scores.most[head.scores.start]
        in_range = head.activation != "none" or (least >= -1 and most <= 1.001)
        numbers = scores.whole[head.scores.start] and most > 0
        return are_classes(head.labels) and bool(in_range and not numbers)
    if further and are_classes(further):  # then the column before it is each row's one score
        return False
    if head.activation != "none":
        return True
    if head.angle and head.angle.start == head.scores.stop and not evidence.rotated:
        return evidence.end_of_scores(scores, head.scores.start) == head.scores.stop  # no class
    return are_scores(head.scores)


def _are_offsets(evidence: Evidence, table: Table, head: Head) -> bool:
    """Offsets from cells are small, like normalised places, but do not grow across the image."""
    cells = grid_cells(evidence.size, head.strides)
    if len(cells) != evidence.rows_an_image(table):
        return False
    offsets = table.rows[: len(cells), head.boxes.start :][:, :2]
    places = (cells[:, :2] + 0.5) * cells[:, 2:] / evidence.size
    return bool(
        np.median(abs(offsets)) < LARGEST_NORMALISED and np.median(abs(offsets - places)) > NEAR
    )


def ends_with_no_object(logits: Array) -> bool:
    """Most rows find nothing, and only a softmax has a score for that."""
    wins = np.count_nonzero(logits.argmax(1) == logits.shape[1] - 1)
    return bool(logits.shape[1] > 1 and wins > len(logits) / 2 and logits[:, -1].mean() > 0)


def needs_nms(evidence: Evidence, head: Head) -> bool:
    """Say whether each object has several rows, from the graph or else from the boxes."""
    table = evidence.table(head, head.boxes)
    assert table
    if "NonMaxSuppression" in evidence.ending:
        return False
    many = evidence.has_yolo_grid(table) or evidence.rows_an_image(table) > MOST_QUERIES
    if many and "TopK" not in evidence.ending:
        return True
    repeats = [np.zeros(0, bool)]
    for each in evidence.images(replace(head, overlap=None)) if evidence.real else ():
        found = each.boxes()
        same = overlaps(found.corners, found.corners) > USUAL_OVERLAP
        repeats.append(np.tril(same & (found.classes[:, None] == found.classes), -1).any(1))
    return bool(2 * (repeated := np.concatenate(repeats)).sum() > len(repeated))


def with_extras(evidence: Evidence, head: Head, stated: StatedHead | None = None) -> Iterator[Head]:
    """Yield what the further columns may be: mask coefficients, keypoints, or only numbers."""
    words = stated.words if stated else ()
    values = (stated and stated.keypoint_values) or head.keypoint_values or evidence.keypoint_values
    if not head.extra:
        yield head
    elif "masks" in words or not (values or "keypoints" in words):
        named = (stated and stated.prototypes) or head.prototypes
        for name, layout in _prototypes(evidence, head.extra.count):
            if named in (None, name):
                yield replace(head, prototypes=name, prototype_layout=layout)
                return
        if "masks" not in words:
            if evidence.real and stated:  # only a shift shows keypoints that nobody stated
                yield from _with_keypoints(evidence, head, (3, 2), None)
            yield head
    else:
        yield from _with_keypoints(evidence, head, [values] if values else (3, 2), stated)


def placements(evidence: Evidence, stated: StatedHead) -> Iterator[tuple[Parts, bool]]:
    """Share the fields out among the tables. Each way has the columns, and the boxes' order."""
    choices = [
        [
            (table, spans)
            for table in evidence.tables
            if name in (None, table.name) and (spans := _spans(evidence, table, fields, stated))
        ]
        for name, fields in stated.tables
    ]
    for chosen in product(*choices):
        tables = [table for table, _ in chosen]
        if len({t.name for t in tables}) < len(tables) or len({t.counts for t in tables}) > 1:
            continue
        (first,) = (table.columns_first for table, spans in chosen if "box" in spans)
        parts = {  # a table of one column is the same both ways round
            word: Columns(t.name, t.width, *span, t.width > 1 and t.columns_first != first)
            for t, spans in chosen
            for word, span in spans.items()
        }
        yield parts, first


def _spans(
    evidence: Evidence, table: Table, fields: Sequence[Field], stated: StatedHead
) -> dict[str, tuple[int, int]] | None:
    """Find where each field starts and stops, if together they take the table's width."""
    spans, start = {}, 0
    for place, field in enumerate(fields):
        later = fields[place + 1 :]
        count = room = table.width - start - sum(each.count or 0 for each in later)
        if field.count:
            count = field.count
        elif any(each.count is None for each in later):
            if field.word != "scores":
                count = room - (evidence.classes or room)
            elif room > 0:
                count = _count_scores(evidence, table, start, room, stated)
        if count > room or count < (0 if field.word == "extra" else 1):
            return None
        if count:
            spans[field.word] = start, (start := start + count)
    spans.pop("skip", None)
    return spans if start == table.width else None


def _count_scores(
    evidence: Evidence, table: Table, start: int, room: int, stated: StatedHead
) -> int:
    """Count class scores that further columns may follow."""
    classes = evidence.classes or room
    further = evidence.keypoint_values or evidence.rotated or "extra" not in stated.words
    if evidence.classes == room or stated.has_logits:
        return classes
    if evidence.classes and (further or any(_prototypes(evidence, room - classes))):
        return classes
    count = min(evidence.end_of_scores(table, start) - start, room)
    return count if count == room else min(count, classes)


def _with_activation(evidence: Evidence, stated: StatedHead, head: Head) -> Head:
    """See whether the scores are logits, and whether one of them is no class's."""
    part, activation, background = head.scores, stated.activation, stated.background
    if not head.labels and part.count == part.width:
        scores = values_of(evidence, head, part)
        logits = not are_probabilities(scores)
        if logits and ends_with_no_object(scores):
            activation = activation or ("softmax" if background in (None, "last") else None)
        activation = activation or ("sigmoid" if logits and not head.objectness else "none")
        if not logits and part.count > 1 and np.allclose(scores.sum(1), 1, atol=0.01):
            winners = np.bincount(scores.argmax(1), minlength=part.count) > len(scores) / 2
            background = background or ("first" if winners[0] else "last" if winners[-1] else None)
    if activation != "softmax" and part.count > 1:
        start, stop = int(background == "first"), int(background == "last")
        part = replace(part, start=part.start + start, stop=part.stop - stop)
    return replace(head, scores=part, activation=activation or "none")


def _with_form(evidence: Evidence, stated: StatedHead, head: Head) -> Iterator[Head]:
    """Yield what the four numbers may be. Corners always lie in order, and sizes are positive."""
    if head.strides:
        yield head
        return
    boxes = values_of(evidence, head, head.boxes)
    seen = "normalised" if _are_normalised(boxes) else "pixels"
    if len(boxes) and stated.prove and stated.units not in (None, seen):
        return
    head = replace(head, normalised=(stated.units or seen) == "normalised")
    forms: list[BoxForm] = []
    if not len(boxes) or np.mean((boxes[:, 2:] >= boxes[:, :2]).all(1)) > NEARLY_ALL:
        forms += ["xyxy", "yxyx"]
    if not len(boxes) or np.mean((boxes[:, 2:] >= 0).all(1)) > NEARLY_ALL:
        # A DETR's queries may all be large, and so seem to be in order.
        forms.insert(0 if stated.units == "normalised" else len(forms), "cxcywh")
    if stated.box or head.angle:
        forms = [stated.box or "cxcywh"]
    for form in forms:
        formed = replace(head, corners=form in ("xyxy", "yxyx"), y_first=form == "yxyx")
        if form == "cxcywh" and not (stated.box or head.angle) and _is_top_left(evidence, head):
            form = "xywh"
        yield replace(formed, top_left=form == "xywh")


def _is_top_left(evidence: Evidence, head: Head) -> bool:
    """A corner shifts just as a centre does. Read as one, its mirror image is off by a width."""
    if not evidence.real:
        return False
    read, as_centres, as_corners = evidence.reader(head), 0, 0
    for batch, before in evidence.clearest(replace(head, overlap=USUAL_OVERLAP)):
        for boxes, after in zip(before, read(evidence.shifted(batch, "mirror")), strict=True):
            (x1, y1, x2, y2), found = boxes.corners.T, after.boxes().corners
            mirrored = np.stack([evidence.size[0] - x2, y1, evidence.size[0] - x1, y2], 1)
            beside = mirrored - np.outer(x2 - x1, [1, 0, 1, 0])
            as_centres += (overlaps(mirrored, found) > USUAL_OVERLAP).any(1).sum()
            as_corners += (overlaps(beside, found) > USUAL_OVERLAP).any(1).sum()
        if as_centres + as_corners >= ENOUGH:
            break
    return bool(as_corners >= max(FEWEST, 2 * as_centres))


def _are_normalised(places: Array) -> bool:
    return bool(places.size and np.percentile(places, 99) <= LARGEST_NORMALISED)


def _overlap(evidence: Evidence, stated: StatedHead, head: Head) -> float | None:
    if stated.nms is None:
        return USUAL_OVERLAP if needs_nms(evidence, head) else None
    return USUAL_OVERLAP if stated.nms is True else stated.nms or None


def _kind(head: Head) -> HeadName:
    """Name the nearest of the five families that every device knows."""
    if head.labels:
        return "boxes"
    if head.objectness:
        return "yolox" if head.strides else "yolov5"
    return "yolov8" if head.overlap else "detr"


def _prototypes(evidence: Evidence, count: int) -> Iterator[tuple[str, Layout]]:
    """Yield the outputs that have a map for each of `count` coefficients."""
    for layout in (evidence.layout, "nchw", "nhwc"):
        for name, array in evidence.outputs[0].items():
            if array.ndim == 4 and array.shape[1 if layout == "nchw" else 3] == count:
                yield name, layout


def _with_keypoints(
    evidence: Evidence, head: Head, sizes: Sequence[int], stated: StatedHead | None
) -> Iterator[Head]:
    assert head.extra
    extra, skeleton = values_of(evidence, head, head.extra), stated.skeleton if stated else None
    for size in (size for size in sizes if head.extra.count % size == 0):
        count = head.extra.count // size
        places = extra.reshape(-1, count, size)[..., :2]
        limbs = head.skeleton or (COCO_SKELETON if count == COCO_KEYPOINTS else ())
        if all(max(limb) < count for limb in skeleton or ()):
            yield replace(
                head,
                keypoint_values=size,
                normalised_keypoints=_are_normalised(places) if len(places) else head.normalised,
                skeleton=limbs if skeleton is None else skeleton,
            )
