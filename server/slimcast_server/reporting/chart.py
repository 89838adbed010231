"""Laying out the page's chart of drift against size, so that no label hides another."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from slimcast_server.reporting.results import Download

# In the units of size_plot.html, which draws the axes.
LEFT, RIGHT, TOP, BOTTOM = 90.0, 380.0, 35.0, 185.0  # of the points
ROOM = (52.0, 0.0, 420.0, 213.0)  # for labels: left, top, right, bottom
LETTER, LINE, POINT = 9.0, 16.0, 8.0  # a wide font's letter and line, and the largest point's reach
BESIDE = 17.0  # from a point to the middle of a label that needs no line to it

Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class Mark:
    name: str
    x: float
    y: float
    label_x: float  # the middle of the label
    label_y: float

    @property
    def apart(self) -> bool:
        return abs(self.label_y - self.y) > BESIDE + 1

    @property
    def label(self) -> Box:
        return _box(self.label_x, self.label_y, LETTER * len(self.name) / 2, LINE / 2)

    @property
    def line(self) -> Box:
        """Where a line from the point to its label would run."""
        return self.x, min(self.y, self.label_y), self.x, max(self.y, self.label_y)


def marks(downloads: Sequence[Download]) -> list[Mark]:
    """Sizes run along a logarithmic axis, and drifts up a linear one."""
    least, worst = min(each.bytes for each in downloads), max(each.drift for each in downloads)
    span = math.log(max(each.bytes for each in downloads) / least)
    points = [
        (
            round(LEFT + (RIGHT - LEFT) * math.log(each.bytes / least) / (span or 1), 1),
            round(BOTTOM - (BOTTOM - TOP) * each.drift / (worst or 1), 1),
        )
        for each in downloads
    ]
    dots, placed = [_box(x, y, POINT, POINT) for x, y in points], list[Mark]()

    def faults(mark: Mark) -> tuple[bool, int]:
        taken = (*dots, *(each.label for each in placed))
        outside = mark.label[1] < ROOM[1] or mark.label[3] > ROOM[3]
        crossed = sum(_meet(mark.line, m.label) + _meet(m.line, mark.label) for m in placed)
        return outside or any(_meet(mark.label, box) for box in taken), crossed

    for each, (x, y) in zip(downloads, points, strict=True):
        half = LETTER * len(each.name) / 2
        options = (
            Mark(
                each.name, x, y, min(max(x + shift, ROOM[0] + half), ROOM[2] - half), y + way * rise
            )
            for rise in (BESIDE + (LINE + 1) * step for step in range(10))
            for way in (-1, 1)
            for shift in (0, POINT - half, half - POINT)
        )
        placed.append(min(options, key=faults))
    return placed


def _box(x: float, y: float, across: float, up: float) -> Box:
    return x - across, y - up, x + across, y + up


def _meet(one: Box, other: Box) -> bool:
    return one[0] < other[2] and other[0] < one[2] and one[1] < other[3] and other[1] < one[3]
