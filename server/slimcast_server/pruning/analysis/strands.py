"""Which channels must stay or go together.

Each channel that a layer makes is a strand, and so is each channel of a sum. Strands that are tied
form a unit: the least that can be cut.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from networkx.utils import UnionFind
from numpy.typing import NDArray

Indices = NDArray[np.intp]

# The ordinary reasons for a strand to be pinned. Any other names what was not understood.
INPUT, OUTPUT, BROADCAST = "the model's input", "the model's output", "broadcasting"


@dataclass(frozen=True, eq=False)
class Layout:
    """A tensor's channel axis: each strand in turn fills `span` places, as after a flatten."""

    strands: Indices
    spans: Indices
    axis: int = 1

    @property
    def width(self) -> int:
        return int(self.spans.sum())

    def widened(self, factor: int) -> "Layout":
        return replace(self, spans=self.spans * factor)

    def parts(self, sizes: Sequence[int]) -> list["Layout"] | None:
        """Divide the axis into stretches of these sizes. None if that would divide a strand."""
        edges, ends = np.cumsum([0, *self.spans]), np.cumsum(sizes)[:-1]
        if not np.isin(ends, edges).all():
            return None
        pieces = (np.split(each, edges.searchsorted(ends)) for each in (self.strands, self.spans))
        return [Layout(strands, spans, self.axis) for strands, spans in zip(*pieces, strict=True)]

    def matches(self, other: "Layout") -> bool:
        return np.array_equal(self.spans, other.spans)

    @staticmethod
    def joined(parts: list["Layout"]) -> "Layout":
        strands, spans = zip(*((part.strands, part.spans) for part in parts), strict=True)
        return Layout(np.concatenate(strands), np.concatenate(spans), parts[0].axis)


@dataclass(frozen=True)
class Sum:
    total: Indices
    first: Indices
    second: Indices


@dataclass
class Strands:
    count: int = 0
    sums: list[Sum] = field(default_factory=list)
    rigid: set[int] = field(default_factory=set)  # tied by more than sums, which could be padded
    pinned: dict[int, str] = field(default_factory=dict)  # and why each cannot be cut
    _ties: UnionFind = field(default_factory=UnionFind)

    def new(self, width: int, axis: int = 1) -> Layout:
        self.count += width
        return Layout(np.arange(self.count - width, self.count), np.ones(width, np.intp), axis)

    def pin(self, layout: Layout, reason: str) -> Layout:
        for strand in layout.strands.tolist():
            self.pinned.setdefault(strand, reason)
        return layout

    def tie(self, first: Layout, second: Layout, where: str) -> None:
        if not first.matches(second):
            self.pin(Layout.joined([first, second]), where)
            return
        self._unite(first, second)
        self.rigid.update(first.strands.tolist(), second.strands.tolist())

    def add(self, first: Layout, second: Layout, where: str) -> Layout:
        """The layout of a sum. If one side is wider, its last channels pass through."""
        narrow, wide = sorted((first, second), key=lambda side: side.width)
        shared = len(narrow.strands)
        if not np.array_equal(narrow.spans, wide.spans[:shared]):
            self.pin(narrow, where)
            return self.pin(wide, where)
        total = Layout(self.new(shared).strands, narrow.spans)
        self._unite(total, narrow)
        self._unite(total, wide)
        self.sums.append(Sum(total.strands, narrow.strands, wide.strands[:shared]))
        if shared < len(wide.strands):
            self.rigid.update(wide.strands.tolist())
            self.pin(Layout(narrow.strands[:2], narrow.spans[:2]), BROADCAST)  # as one alone would
        return Layout(np.append(total.strands, wide.strands[shared:]), wide.spans, wide.axis)

    def split(self, layout: Layout, count: int, where: str) -> list[Layout] | None:
        """Equal parts, tied place by place so that they stay equal. None if there are none."""
        parts = None if layout.width % count else layout.parts([layout.width // count] * count)
        if not parts or not all(parts[0].matches(part) for part in parts):
            return None
        for part in parts[1:]:
            self.tie(parts[0], part, where)
        return parts

    def bundle(self, layout: Layout, count: int, where: str) -> bool:
        """Make each of `count` equal parts stay or go as a whole. False if there are none."""
        parts = layout.parts([layout.width // count] * count)
        for part in parts or ():
            ones = np.ones_like(part.strands[1:])
            self.tie(Layout(part.strands[:-1], ones), Layout(part.strands[1:], ones), where)
        return parts is not None

    def units(self) -> Indices:
        """Each strand's unit. Units are numbered in the order of their first strands."""
        numbers: dict[int, int] = {}
        roots = (self._ties[strand] for strand in range(self.count))
        return np.array([numbers.setdefault(root, len(numbers)) for root in roots], np.intp)

    def _unite(self, first: Layout, second: Layout) -> None:
        for pair in zip(first.strands.tolist(), second.strands.tolist(), strict=False):
            self._ties.union(*pair)
