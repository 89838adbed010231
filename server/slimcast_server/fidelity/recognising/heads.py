"""Recognising a detector's head from its real outputs, and refusing one that makes no sense."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from slimcast_client.vision import THRESHOLD, grid_cells
from slimcast_codec.packages.description import Columns, Head, HeadName
from slimcast_server.errors import OptionError
from slimcast_server.fidelity.measures.detection import Reader
from slimcast_server.fidelity.measures.measure import Array
from slimcast_server.fidelity.measures.probabilities import are_probabilities
from slimcast_server.graphs import Tensors

# The overlap at which each family's own tools suppress a box.
OVERLAPS: dict[HeadName, float] = {"yolov8": 0.7, "yolov5": 0.45, "yolox": 0.45}
YOLOX_STRIDES = ((8, 16, 32), (8, 16, 32, 64))
LARGEST_SHARE = 2.0  # boxes with no larger number are in shares of the input's sides
# Where the box, the score and the class lie in a row of finished boxes: Ultralytics' order,
# YOLOv7's after the image's number, PaddleDetection's, and SSD's.
ROW_LAYOUTS = ((0, 4, 5), (1, 6, 5), (2, 1, 0), (3, 2, 1))
FEWEST_ROWS = 64  # of a head that nobody named; a smaller table could be anything
NEARLY_ALL = 0.98
NO_BOX = "finds no box in any sample"


@dataclass(frozen=True)
class _Table:
    """An output's rows, of all the images together."""

    name: str
    rows: Array
    columns_first: bool

    @property
    def width(self) -> int:
        return int(self.rows.shape[1])

    def columns(self, start: int, stop: int) -> Columns:
        return Columns(self.name, self.width, start, stop)

    def rest(self, start: int) -> Columns | None:
        return self.columns(start, self.width) if start < self.width else None


@dataclass(frozen=True)
class SeenOutputs:
    """Some batches of a model's outputs, and what else is known of it."""

    outputs: Sequence[Tensors]
    size: tuple[int, int]  # the input's width and height
    batch: int
    classes: int | None = None
    keypoint_values: int = 0
    narrowed: bool = False  # to some classes, so that an objectness also marks objects of none

    def fits(self, head: Head) -> bool:
        """Say whether the outputs have the tables that this head reads."""
        widths = {table.name: table.width for table in self._tables(head.columns_first)}
        return all(widths.get(part.output) == part.width for part in head.parts)

    def heads(self, kind: HeadName) -> Iterator[Head]:
        """Yield each way to read the outputs as this kind of head that their values allow."""
        if kind == "boxes":
            yield from self._finished(list(self._tables(False)))
        elif kind == "detr":
            yield from self._queries(list(self._tables(False)))
        else:
            tables = [*self._tables(True), *self._tables(False)]
            for table in sorted(tables, key=lambda table: (-table.rows.size, table.width)):
                yield from self._dense(kind, table)

    def nonsense(self, head: Head) -> str | None:
        """Say what is wrong with the boxes that this head gives on real images, if anything."""
        read = Reader(head, self.size, self.batch)
        images = [each for outputs in self.outputs for each in read(outputs)]
        corners = np.concatenate([each.boxes().corners for each in images])
        centres, sides = (corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]
        inside = ((centres >= 0) & (centres <= self.size) & (sides >= 1)).all(1)
        crowding = np.mean(
            [
                np.mean(c.scores(slice(None)).max(1) > THRESHOLD)
                for c in images
                if len(c[head.boxes])
            ]
            or [0]
        )
        if not len(corners):
            return NO_BOX
        # If a YOLOv8's first class is misread as an objectness, no class scores where that does.
        classed = [c.class_scores(c.over(THRESHOLD)).max(1) > THRESHOLD for c in images]
        if np.concatenate(classed).mean() < 0.5 and not self.narrowed:
            return "gives most of its objects no class"
        if inside.mean() < 0.5:
            return "puts most boxes outside the image"
        return "finds objects nearly everywhere" if head.overlap and crowding > 0.5 else None

    def rows(self, head: Head) -> int:
        """Count the head's candidates in the first image."""
        return len(next(Reader(head, self.size, self.batch)(self.outputs[0]))[head.boxes])

    def has_yolo_grid(self, head: Head) -> bool:
        """Say whether the head has a row, or three, for each place in a YOLO's grids."""
        rows = self.rows(head)
        return any(rows / len(grid_cells(self.size, s)) in (1, 3) for s in YOLOX_STRIDES)

    def _tables(self, columns_first: bool) -> Iterator[_Table]:
        """Yield the outputs that have two axes, or one, beside the batch's."""
        for name, first in self.outputs[0].items():
            batched = first.ndim > 1 and all(len(o[name]) == self.batch for o in self.outputs)
            rank = first.ndim - 1 if batched else first.ndim
            if rank == 3 and first.shape[1] == 1:
                rank = 2
            if (rank == 2 or (rank == 1 and not columns_first)) and (batched or self.batch == 1):
                arrays = [outputs[name].astype(np.float32) for outputs in self.outputs]
                arrays = [a[..., None] if rank == 1 else a for a in arrays]
                arrays = [a.swapaxes(-1, -2) if columns_first else a for a in arrays]
                if len(widths := {a.shape[-1] for a in arrays}) == 1 and (width := widths.pop()):
                    rows = np.concatenate([a.reshape(-1, width) for a in arrays])
                    yield _Table(name, rows, columns_first)

    def _dense(self, kind: HeadName, table: _Table) -> Iterator[Head]:
        """A row is a box, YOLOv5's and YOLOX's objectness, the classes, and anything else."""
        start, rows = 4 if kind == "yolov8" else 5, table.rows
        count = len(rows) / len(self.outputs) / self.batch
        if not start < table.width < count:  # there are more places than classes
            return
        probabilities = (rows[:, 4:].min(0) >= -1e-4) & (rows[:, 4:].max(0) <= 1.001)
        stop = 4 + int(np.append(probabilities, False).argmin())
        stop = min(stop, start + self.classes) if self.classes and stop < table.width else stop
        head = Head(
            kind=kind,
            boxes=table.columns(0, 4),
            objectness=table.columns(4, 5) if start == 5 else None,
            scores=table.columns(start, stop),
            extra=table.rest(stop),
            columns_first=table.columns_first,
            overlap=OVERLAPS[kind],
        )
        if stop > start and (rows[:, 2:4] >= 0).all() and rows[:, :2].std() > 0:
            yield self._with_form(head, rows[:, :4])
        if stop > start and kind == "yolox" and np.median(np.abs(rows[:, :2])) < LARGEST_SHARE:
            grids = (s for s in YOLOX_STRIDES if len(grid_cells(self.size, s)) == count)
            yield from (replace(head, strides=strides) for strides in grids)

    def _finished(self, tables: Sequence[_Table]) -> Iterator[Head]:
        """Rows of a box, a score and a class, in one output or in several."""
        for table in tables:
            for box, score, label in ROW_LAYOUTS:
                stop = max(box + 4, score + 1, label + 1)
                if (
                    stop <= table.width
                    and _is_score(table.rows[:, score])
                    and _is_label(table.rows[:, label])
                ):
                    head = Head(
                        kind="boxes",
                        boxes=table.columns(box, box + 4),
                        scores=table.columns(score, score + 1),
                        labels=table.columns(label, label + 1),
                        extra=table.rest(stop),
                    )
                    yield self._with_form(head, table.rows[table.rows[:, score] > 0, box : box + 4])
        for boxes in (table for table in tables if table.width in (4, 5)):
            singles = [t for t in tables if t.rows.shape == (len(boxes.rows), 1)]
            labels = [t for t in singles if _is_label(t.rows) and not _is_score(t.rows, True)]
            for scores in [boxes] if boxes.width == 5 else singles:
                column = scores.rows[:, -1]
                others = [table for table in labels if table is not scores]
                if others and _is_score(column, True):
                    head = Head(
                        kind="boxes",
                        boxes=boxes.columns(0, 4),
                        scores=scores.columns(scores.width - 1, scores.width),
                        labels=others[0].columns(0, 1),
                    )
                    # In shares, they may as well be TensorFlow's, which put y before x.
                    if not (found := self._with_form(head, boxes.rows[column > 0, :4])).normalised:
                        yield found

    def _queries(self, tables: Sequence[_Table]) -> Iterator[Head]:
        """DETR's boxes are in shares of the sides, beside their scores or in another output."""
        for boxes in (t for t in tables if t.width >= 4 and are_probabilities(t.rows[:, :4])):
            head = Head(
                kind="detr",
                boxes=boxes.columns(0, 4),
                scores=boxes.columns(4, boxes.width),
                normalised=True,
            )
            if boxes.width == 6 and _is_label(boxes.rows[:, 5]):
                yield replace(head, scores=boxes.columns(4, 5), labels=boxes.columns(5, 6))
            elif boxes.width > 4 and are_probabilities(boxes.rows):
                yield head
            for scores in (
                t
                for t in tables
                if boxes.width == 4 and t is not boxes and len(t.rows) == len(boxes.rows)
            ):
                head = replace(head, scores=scores.columns(0, scores.width))
                # Most queries find nothing, and only a softmax has a class for that.
                last_wins = (
                    scores.width > 1 and np.mean(scores.rows.argmax(1) == scores.width - 1) > 0.5
                )
                if last_wins and (scores.rows[:, -1].mean() > 0):
                    raw = not are_probabilities(scores.rows)
                    yield (
                        replace(head, activation="softmax")
                        if raw
                        else replace(head, scores=scores.columns(0, scores.width - 1))
                    )
                else:
                    yield (
                        head
                        if are_probabilities(scores.rows)
                        else replace(head, activation="sigmoid")
                    )

    def _with_form(self, head: Head, boxes: Array) -> Head:
        """See whether the boxes are corners, which always lie in order, and in which unit."""
        ordered = (boxes[:, 2:] >= boxes[:, :2]).all(1)
        return replace(
            head,
            corners=not len(boxes) or bool(ordered.mean() > NEARLY_ALL),
            normalised=bool(len(boxes) and np.percentile(boxes, 99) <= LARGEST_SHARE),
            keypoint_values=self.keypoint_values if head.extra else 0,
        )


def find_head(seen: SeenOutputs, kind: HeadName | None, real: bool) -> Head:
    """Return the head of this kind, or of any, that fits. Only `real` images show its boxes."""
    heads = possible_heads(seen, kind)
    if not heads or not (real or kind):
        shapes = ", ".join(f"{name} {array.shape}" for name, array in seen.outputs[0].items())
        raise OptionError(
            f"The outputs ({shapes}) do not show a {kind or 'known'} head; give the right --head, "
            "or --task other."
        )
    return sensible_head(seen, heads) if real else heads[0]


def possible_heads(seen: SeenOutputs, kind: HeadName | None) -> list[Head]:
    """List the ways to read the outputs, the likeliest first."""
    kinds: Sequence[HeadName] = [kind] if kind else ["boxes", "yolox", "yolov5", "yolov8", "detr"]
    heads = [head for each in kinds for head in seen.heads(each)]
    heads.sort(key=lambda head: not head.strides)
    if not kind:  # a YOLOX that decodes its own boxes is read as a YOLOv5
        heads = [head for head in heads if head.kind != "yolox" or head.strides]
    return heads


def sensible_head(seen: SeenOutputs, heads: Sequence[Head]) -> Head:
    """Return the first head whose boxes make sense, or raise with the first one's fault."""
    for head in heads:
        if seen.nonsense(head) is None:
            return head
    raise OptionError(
        f"Read as {heads[0].kind}, the model {seen.nonsense(heads[0])}; most likely --preprocess "
        "is wrong, or the samples show none of its classes. Otherwise give --head or --task other."
    )


def _is_score(values: Array, strictly: bool = False) -> bool:
    """Rows that only fill a fixed count may have -1. `strictly` rules out whole numbers alone."""
    return bool((np.abs(values) <= 1.001).all() and not (strictly and _is_label(values)))


def _is_label(values: Array) -> bool:
    return bool((values == np.rint(values)).all() and (np.abs(values) < 2**15).all())
