"""The bytes and the time that a fleet has saved, added up so that no one report owns a total."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median_low

from slimcast_client.agent import DeviceReport
from slimcast_client.usage import UpdateCost
from slimcast_server.publishing.fleets.reports import Sighting

OUTLYING = 10  # times what the other devices say
MOST_BYTES = 10**12  # that one device is believed to have saved, with no other to compare it with
TIMED_BYTES = 50_000  # the time of a smaller download is round trips, and says nothing of the rate
MOST_STEPS = 6


@dataclass(frozen=True)
class Savings:
    """Each device's update to the release that it runs, against a download of the ONNX files."""

    devices: int
    fetched_bytes: int
    onnx_bytes: int
    saved_seconds: float | None  # an estimate; None if no download was large enough to time
    median_saved_seconds: float | None
    median_megabits: float | None  # a second, on the links that were timed
    median_seconds: dict[str, float]  # by step


def savings(
    sightings: Sequence[Sighting], releases: int
) -> tuple[int, Savings | None, tuple[str, ...]]:
    """Return the bytes ever saved, the latest updates' savings, and the devices left out of both.

    `releases` is how many the store has had, and so the most updates that a device can have made.
    """
    reports = {each.device: each.report for each in sightings if each.report}
    costs = {device: cost for device, report in reports.items() if (cost := _cost(report))}
    sizes = [cost.onnx_bytes for cost in costs.values()]
    most_size = min(OUTLYING * _high(sizes), MOST_BYTES)
    most_saved = OUTLYING * _high(report.saved_bytes for report in reports.values())
    if len(sizes) > 1:  # then an old device may be far ahead of all the others
        most_saved = max(most_saved, releases * median_low(sizes))
    doubted = {d for d, each in reports.items() if each.saved_bytes > min(most_saved, MOST_BYTES)}
    doubted |= {d for d, c in costs.items() if max(c.fetched_bytes, c.onnx_bytes) > most_size}
    believed = [report for device, report in reports.items() if device not in doubted]
    return sum(each.saved_bytes for each in believed), _latest(believed), tuple(sorted(doubted))


def _latest(reports: Sequence[DeviceReport]) -> Savings | None:
    updates = [(cost, _bytes_a_second(report)) for report in reports if (cost := _cost(report))]
    if not updates:
        return None
    costs, rates = [cost for cost, _ in updates], [rate for _, rate in updates if rate]
    usual = median_low(rates) if rates else None
    saved = [_saved_seconds(cost, rate or usual) for cost, rate in updates] if usual else []
    most = _high(map(abs, saved))
    steps = Counter(step for cost in costs for step in cost.seconds).most_common(MOST_STEPS)
    return Savings(
        devices=len(costs),
        fetched_bytes=sum(cost.fetched_bytes for cost in costs),
        onnx_bytes=sum(cost.onnx_bytes for cost in costs),
        saved_seconds=sum(max(-most, min(each, most)) for each in saved) if saved else None,
        median_saved_seconds=median_low(saved) if saved else None,
        median_megabits=usual and 8 * usual / 1e6,
        median_seconds={
            step: median_low(cost.seconds[step] for cost in costs if step in cost.seconds)
            for step, devices in steps
            if devices > 1 or len(costs) <= 2
        },
    )


def _cost(report: DeviceReport) -> UpdateCost | None:
    return report.figures.update if report.figures else None


def _bytes_a_second(report: DeviceReport) -> float | None:
    """Go by the faster of the device's last two downloads, which makes its saving the smaller."""
    costs = (each.update for each in (report.figures, report.previous_figures) if each)
    rates = (
        cost.fetched_bytes / max(cost.seconds["download"], 1e-6)
        for cost in costs
        if cost and cost.fetched_bytes >= TIMED_BYTES and "download" in cost.seconds
    )
    return max(rates, default=None)


def _saved_seconds(cost: UpdateCost, bytes_a_second: float) -> float:
    """A plain file needs no rebuild. Its engine would take as long to build as the package's."""
    return (cost.onnx_bytes - cost.fetched_bytes) / bytes_a_second - cost.seconds.get("rebuild", 0)


def _high(values: Iterable[float]) -> float:
    """Return the largest value above 0, but for the top hundredth and at least the top one."""
    ranked = sorted((value for value in values if value > 0), reverse=True)
    return ranked[max(1, len(ranked) // 100)] if len(ranked) > 1 else float("inf")
