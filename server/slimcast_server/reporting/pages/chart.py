"""Laying out the plots, so that no label hides another and no stray figure squashes the rest."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from slimcast_client.usage import BUCKETS_PER_DOUBLING
from slimcast_server.publishing import Cohort

# In the units of size_plot.html, which draws the axes.
LEFT, RIGHT, TOP, BOTTOM = 90.0, 380.0, 35.0, 185.0  # of the points
ROOM = (52.0, 0.0, 420.0, 213.0)  # for labels: left, top, right, bottom
LETTER, LINE, POINT = 9.0, 16.0, 8.0  # a wide font's letter and line, and the largest point's reach
BESIDE = 17.0  # from a point to the middle of a label that needs no line to it

# In the units of the latency plot in fleet.html.
PLOT_LEFT, PLOT_WIDTH, PLOT_FOOT, PLOT_HEIGHT = 20, 400, 150, 115
FARTHEST = 8  # times the figure of the release that the most devices have called

Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class LatencyPlot:
    outlines: list[str]  # SVG paths, one for each release
    ticks: list[tuple[float, float]]  # a place, and its milliseconds


@dataclass(frozen=True)
class Point:
    name: str
    bytes: int
    loss: float
    stands_out: bool = False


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


def marks(plotted: Sequence[Point]) -> list[Mark]:
    """Sizes run along a logarithmic axis, and losses up a linear one."""
    least, worst = min(each.bytes for each in plotted), max(each.loss for each in plotted)
    span = math.log(max(each.bytes for each in plotted) / least)
    points = [
        (
            round(LEFT + (RIGHT - LEFT) * math.log(each.bytes / least) / (span or 1), 1),
            round(BOTTOM - (BOTTOM - TOP) * each.loss / (worst or 1), 1),
        )
        for each in plotted
    ]
    dots, placed = [_box(x, y, POINT, POINT) for x, y in points], list[Mark]()

    def faults(mark: Mark) -> tuple[bool, int]:
        taken = (*dots, *(each.label for each in placed))
        outside = mark.label[1] < ROOM[1] or mark.label[3] > ROOM[3]
        crossed = sum(_meet(mark.line, m.label) + _meet(m.line, mark.label) for m in placed)
        return outside or any(_meet(mark.label, box) for box in taken), crossed

    for each, (x, y) in zip(plotted, points, strict=True):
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


def bar_widths(values: Sequence[float | None], devices: Sequence[int]) -> list[float]:
    """Return shares of the full width. A bar far beyond that of the most devices is cut short."""
    known = [value or 0 for value in values]
    surest = known[devices.index(max(devices))]
    full = min(max(known), FARTHEST * surest) or max(known) or 1
    return [min(value / full, 1) for value in known]


def latency_plot(cohorts: Sequence[Cohort]) -> LatencyPlot | None:
    """The axis goes by the medians, and never by a stray device. Its ends hold what lies beyond."""
    timed = [(c.devices, c.latency_p50_ms, c.latency_p99_ms) for c in cohorts]
    spans = [(n, math.log2(p50), math.log2(p99)) for n, p50, p99 in timed if p50 and p99]
    if not spans:
        return None
    centre, reach = max(spans)[1], math.log2(FARTHEST)
    low = max(min(p50 for _, p50, _ in spans), centre - reach) - 1
    high = min(max(p99 for _, _, p99 in spans), centre + 2 * reach) + 0.5
    count = math.ceil(BUCKETS_PER_DOUBLING * (high - low))
    histograms = [[0.0] * count for _ in cohorts]
    for cohort, columns in zip(cohorts, histograms, strict=True):
        for ms, share in cohort.latency_shares:
            column = math.floor(BUCKETS_PER_DOUBLING * (math.log2(ms) - low) + 0.5)
            columns[min(max(column, 0), count - 1)] += share
    width, tallest = PLOT_WIDTH / count, max(map(max, histograms))

    def outline(columns: Sequence[float]) -> str:
        tops = (PLOT_FOOT - PLOT_HEIGHT * share / tallest for share in columns)
        steps = "".join(f"V{top:.1f}h{width:.2f}" for top in tops)
        return f"M{PLOT_LEFT} {PLOT_FOOT}{steps}V{PLOT_FOOT}"

    round_times = (digit * 10.0**power for power in range(-4, 8) for digit in (1, 2, 5))
    ticks = ((BUCKETS_PER_DOUBLING * (math.log2(ms) - low), ms) for ms in round_times)
    shown = [(round(PLOT_LEFT + at * width, 1), ms) for at, ms in ticks if 0 <= at <= count]
    return LatencyPlot([outline(columns) for columns in histograms], shown)
