"""What a model shows of its head: its tables, the operators that end it, and its values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from slimcast_client.vision import THRESHOLD, Boxes, Candidates, grid_cells
from slimcast_codec.packages.description import Columns, Description, Head, Layout
from slimcast_server.fidelity.measures.detection import Reader
from slimcast_server.fidelity.measures.measure import Array
from slimcast_server.fidelity.recognising.shifting import Shifter
from slimcast_server.fidelity.recording import Recording
from slimcast_server.graphs import (
    LAYERS,
    SELECTING,
    Graph,
    Runner,
    Tensors,
    emulate_half,
    nested,
    operator,
    reads,
    walk,
)

HEAD_BATCHES = 64  # enough to see a head's form, and whether it finds anything
MOST_SHIFTED = 8  # batches, each of which is run once along each axis and once mirrored
FOLLOWED = 4  # of an image's best boxes
ENOUGH, FEWEST = 12, 3  # boxes that are followed one way: to stop at, and to show anything
TABLE_VALUES = 2_000_000  # of a table, show what its columns hold
TRACED_ROWS = 64  # of a table, show which operator made each column
YOLO_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32))
MOST_CLASSES = 2**15


@dataclass(frozen=True, eq=False)
class Table:
    """One way to see an output as rows, with those of several images together."""

    name: str
    rows: Array  # (rows, columns)
    columns_first: bool
    counts: tuple[int, ...]  # of each batch's rows
    integers: bool

    @property
    def width(self) -> int:
        return int(self.rows.shape[1])

    @cached_property
    def least(self) -> Array:
        return np.asarray(self.rows.min(0, initial=np.inf))

    @cached_property
    def most(self) -> Array:
        return np.asarray(self.rows.max(0, initial=-np.inf))

    @cached_property
    def whole(self) -> Array:
        return np.asarray((self.rows == np.rint(self.rows)).all(0) & (self.most < MOST_CLASSES))


@dataclass(frozen=True)
class Evidence:
    """A model's outputs on some samples, and what is already known of it."""

    seen: Recording
    described: Description
    size: tuple[int, int]  # the input's width and height
    layout: Layout
    real: bool  # the samples are the user's, and not synthetic
    keypoint_values: int = 0
    rotated: bool = False

    @property
    def classes(self) -> int | None:
        return len(self.described.class_names) or None

    @cached_property
    def outputs(self) -> Sequence[Tensors]:
        names = [port.name for port in self.described.outputs if port.name in self.seen.outputs[0]]
        return [{name: each[name] for name in names} for each in self.seen.outputs[:HEAD_BATCHES]]

    @cached_property
    def shifted(self) -> Shifter:
        return Shifter(self.seen, list(self.outputs[0]), self.layout)

    def reader(self, head: Head) -> Reader:
        return Reader(head, self.size, self.seen.batch)

    def images(self, head: Head) -> list[Candidates]:
        return [each for outputs in self.outputs for each in self.reader(head)(outputs)]

    def clearest(self, head: Head) -> Iterator[tuple[int, list[Boxes]]]:
        """Yield the batches with the clearest objects: each one's number, and its best boxes."""
        read = self.reader(head)
        best = [
            max(each.scores(each.over(THRESHOLD)).max(initial=0) for each in read(outputs))
            for outputs in self.outputs
        ]
        for batch in np.argsort(np.negative(best), kind="stable")[:MOST_SHIFTED].tolist():
            if best[batch] > THRESHOLD:
                yield batch, [each.boxes()[:FOLLOWED] for each in read(self.outputs[batch])]

    @cached_property
    def tables(self) -> list[Table]:
        """The outputs that have two axes, or one, beside the batch's. The largest come first."""
        found = [table for name in self.outputs[0] for table in self._tables_of(name)]
        return sorted(found, key=lambda each: (-sum(each.counts) * each.width, each.width))

    def table(self, head: Head, part: Columns) -> Table | None:
        """Find the table that a part lies in. One of a single column is alike both ways round."""
        named = (t for t in self.tables if (t.name, t.width) == (part.output, part.width))
        first = head.has_columns_first(part)
        return next((t for t in named if t.width == 1 or t.columns_first == first), None)

    def fits(self, head: Head) -> bool:
        return all(self.table(head, part) for part in head.parts)

    def rows_an_image(self, table: Table) -> float:
        return table.counts[0] / self.seen.batch

    def has_yolo_grid(self, table: Table) -> bool:
        """Say whether there is a row, or three, for each place in a YOLO's grids."""
        rows, cells = self.rows_an_image(table), (grid_cells(self.size, s) for s in YOLO_STRIDES)
        return any(len(each) and rows in (len(each), 3 * len(each)) for each in cells)

    def holds_classes(self, table: Table) -> Array:
        """Say of each column whether it is of class numbers, which may all be one number."""
        chosen = table.integers or not SELECTING.isdisjoint(self.ending)
        return np.asarray(table.whole & (chosen | (table.most > table.least)))

    def holds_probabilities(self, table: Table) -> Array:
        """A column of nothing but ones is a score, since class numbers would begin with zero."""
        numbers = self.holds_classes(table) & (table.least != 1)
        return np.asarray((table.least >= -1e-4) & (table.most <= 1.001) & ~numbers)

    def end_of_scores(self, table: Table, start: int) -> int:
        """Find where class scores end: where the graph's sigmoids do, or else the values' range."""
        scores = self.holds_probabilities(table)[start:]
        if scores[:1].any():
            scores = scores & self._made_by_sigmoids(table, start)
        return start + int(np.append(scores, False).argmin())

    @cached_property
    def ending(self) -> dict[str, list[str]]:
        """The tensors between the model's last layers and its outputs, by their operators."""
        found: dict[str, list[str]] = {}
        last = (value.producer() for value in Graph(self.seen.model).main.outputs)
        for node in walk(
            filter(None, last),
            lambda n: filter(None, (v.producer() for v in reads(n) if operator(n) not in LAYERS)),
        ):
            for inner in nested(node):
                found.setdefault(operator(inner), [])
            found[operator(node)].append(str(node.outputs[0].name))
        return found

    def _made_by_sigmoids(self, table: Table, start: int) -> Array | bool:
        """Say which columns from `start` on are a sigmoid's. If the first is not, all may be.

        Their values are looked up, so it does not matter which operators moved them to the table.
        """
        outputs, made = self._sigmoids
        if not len(made):
            return True
        output = outputs[table.name].swapaxes(-1, -2 if table.columns_first else -1)
        rows = output.reshape(-1, table.width)[:, start:].astype(np.float32)
        rows = rows[np.argsort(-rows[:, 0])[:TRACED_ROWS]]
        found = (made[np.searchsorted(made, rows).clip(max=len(made) - 1)] == rows).all(0)
        # Any sigmoid may give 0 or 1, so those alone show nothing.
        return found if found[0] and (rows[:, 0] % 1).any() else True

    @cached_property
    def _sigmoids(self) -> tuple[Tensors, Array]:
        """The first batch's outputs, and in order, what its last sigmoids and softmaxes give."""
        if not (names := [*self.ending.get("Sigmoid", ()), *self.ending.get("Softmax", ())]):
            return {}, np.zeros(0)
        run = Runner(emulate_half(self.seen.model), [*self.outputs[0], *names])
        tensors = run(self.seen.feeds[0])
        values = np.concatenate([tensors[name].ravel() for name in names])
        return tensors, np.sort(values.astype(np.float32))

    def _tables_of(self, name: str) -> Iterator[Table]:
        arrays, batch = [outputs[name] for outputs in self.outputs], self.seen.batch
        batched = all(a.ndim > 1 and len(a) == batch for a in arrays)
        sides = arrays[0].shape[1:] if batched else arrays[0].shape
        if len(sides) == 3 and sides[0] == 1:
            sides = sides[1:]
        if len(sides) not in (1, 2) or not (batched or batch == 1):
            return
        ways = {False: [a[..., None] for a in arrays] if len(sides) == 1 else arrays}
        if len(sides) == 2:
            ways[True] = [a.swapaxes(-1, -2) for a in arrays]
        elif batched and batch == 1:  # or it has no batch axis, and every image gave one row
            yield from _table(name, arrays, False)
        for columns_first, each in ways.items():
            yield from _table(name, each, columns_first)


def _table(name: str, arrays: Sequence[Array], columns_first: bool) -> Iterator[Table]:
    if len(widths := {a.shape[-1] for a in arrays}) == 1 and (width := widths.pop()):
        some = arrays[: 1 + TABLE_VALUES // max(arrays[0].size, 1)]
        rows = np.concatenate([a.reshape(-1, width) for a in some]).astype(np.float32)
        counts = tuple(a.size // width for a in arrays)
        yield Table(name, rows, columns_first, counts, arrays[0].dtype.kind != "f")
