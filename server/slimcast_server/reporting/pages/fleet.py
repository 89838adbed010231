"""The fleet's page. Every list in it is cut short, so its size does not grow with the fleet."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from slimcast_client.system import (
    check_destination,
    human_bytes,
    human_milliseconds,
    human_seconds,
    local_path,
    opening,
)
from slimcast_codec.files import atomic_write
from slimcast_codec.releases.records import short
from slimcast_server.errors import some_of
from slimcast_server.publishing import Checked, Cohort, Comparison, Fleet, Share, Sighting
from slimcast_server.reporting.pages.rendering import rendered
from slimcast_server.reporting.wording import Headline

TITLE = "Slimcast fleet: "
MOST_DEVICES = 25
SILENT_AFTER = timedelta(days=1)  # behind the newest report
MARKED = 1.25  # times slower, or fewer, at which a change is shown in red
NOISE = 0.03  # a change in a median that the latency histogram's buckets can cause


@dataclass(frozen=True)
class _Following:
    """The devices of one channel on one release."""

    first: Share  # which names both
    devices: int
    failing: int
    targets: Counter[str]


def fleet_page(fleets: Fleet | Iterable[Fleet], output: str | Path, *, force: bool = False) -> Path:
    """Write the page of what `publishing.fleet` or `publishing.fleets` returned."""
    page, found = local_path(output), [fleets] if isinstance(fleets, Fleet) else list(fleets)
    check_destination(page, lambda path: f"<title>{TITLE}".encode() in opening(path), force)
    text = rendered(
        "fleet.html",
        title=TITLE + (some_of((each.name for each in found), 3) or "no models"),
        views=[_View(each) for each in found],
        name=_name,
        change=_change,
        is_worse=_is_worse,
        some_of=some_of,
    )
    with atomic_write(page) as out:
        out.write(text)
    return page


class _View:
    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self.followings = _followings(fleet.shares)
        self.several_channels = len({s.channel for s in fleet.shares if s.release}) > 1
        self.newest = max((each.last_contact for each in fleet.devices), default=None)
        self.silent = [
            each.device
            for each in fleet.devices
            if self.newest and self.newest - each.last_contact > SILENT_AFTER
        ]
        self.uncounted = sum(not each.calls for each in fleet.devices)

    def headlines(self) -> list[Headline]:
        return [self._reach(), self._bytes(), self._time(), self._latency(), self._answers()]

    def where(self, comparison: Comparison) -> str:
        target = "other devices" if comparison.target == "unknown" else comparison.target
        channel = comparison.channel if self.several_channels else ""
        return ", ".join(filter(None, (target, comparison.part, channel)))

    def classes(self, comparison: Comparison) -> list[tuple[int, float | None, float | None]]:
        """List the commonest classes of either release, with their shares in this and the last."""
        cohorts = (comparison.this, comparison.last)
        this, last = (dict(each.class_shares) if each else {} for each in cohorts)
        ranked = sorted({*this, *last}, key=lambda c: (-max(this.get(c, 0), last.get(c, 0)), c))
        return [(index, this.get(index), last.get(index)) for index in ranked[:5]]

    def listed(self) -> Sequence[Sighting]:
        """Return all of a small fleet, or else the devices that are slowest for their target."""
        devices = self.fleet.devices
        if len(devices) <= MOST_DEVICES:
            return devices
        usual = {c.target: c.this.latency_p50_ms for c in self.fleet.comparisons[::-1]}

        def slowness(each: Sighting) -> float:
            median = usual.get((each.report and each.report.target) or "unknown")
            return each.latency_p50_ms / median if each.latency_p50_ms and median else 0

        return sorted(filter(slowness, devices), key=slowness, reverse=True)[:10]

    def _reach(self) -> Headline:
        first, count = self.followings[0], len(self.fleet.devices)
        failing = sum(each.failing for each in self.followings)
        state = f"{failing:,} with errors" if failing else "None with errors"
        state += f", {len(self.silent):,} silent for a day." if self.silent else "."
        topic, share = f"Devices on {_name(first.first)}", f"{first.devices:,} of {count:,}"
        if count < 100:
            return Headline(topic, share, state)
        return Headline(
            topic, f"{1000 * first.devices // count / 10:g}%", f"{share}; {state.lower()}"
        )

    def _bytes(self) -> Headline:
        detail = "In all updates, against downloading the ONNX files."
        if latest := self.fleet.latest_updates:
            fetched, onnx = map(human_bytes, (latest.fetched_bytes, latest.onnx_bytes))
            detail = f"In all updates. The latest fetched {fetched} for {onnx} of ONNX."
        return Headline("Download saved", human_bytes(self.fleet.saved_bytes), detail)

    def _time(self) -> Headline:
        latest = self.fleet.latest_updates
        if not latest or latest.saved_seconds is None or latest.median_saved_seconds is None:
            why = "No download was large enough to time." if latest else "No update was timed."
            return Headline("Time saved", "not known", why)
        each = human_seconds(abs(latest.median_saved_seconds))
        verb = "saved" if latest.median_saved_seconds >= 0 else "lost"
        return Headline(
            "Time saved" if latest.saved_seconds >= 0 else "Time lost",
            human_seconds(abs(latest.saved_seconds)),
            f"In the latest updates, estimated from each link's rate. A typical one {verb} {each}.",
        )

    def _latency(self) -> Headline:
        for each in self.fleet.comparisons:
            if now := each.this.latency_p50_ms:
                before = each.last.latency_p50_ms if each.last else None
                answer, topic = f"{human_milliseconds(now)} ms", f"Latency on {self.where(each)}"
                return Headline(topic, answer, _against(each, now, before, "longer", "shorter"))
        return Headline("Latency", "not known", "No device has reported a call.")

    def _answers(self) -> Headline:
        for each in self.fleet.comparisons:
            counts = {cohort.answers_per_call for cohort in (each.this, each.last) if cohort}
            if counts == {1} and (now := each.this.mean_score) is not None:  # as a classifier has
                before = each.last.mean_score if each.last else None
                answer, topic = f"{now:.2f}", f"Mean score on {self.where(each)}"
                return Headline(topic, answer, _against(each, now, before, "higher", "lower"))
            if (now := each.this.answers_per_call) is not None:
                before = each.last.answers_per_call if each.last else None
                answer, topic = f"{now:.3g} a call", f"Answers on {self.where(each)}"
                return Headline(topic, answer, _against(each, now, before, "more", "fewer"))
        return Headline("Answers", "not known", "No device has reported its answers.")


def _followings(shares: Sequence[Share]) -> list[_Following]:
    groups = defaultdict(list)
    for each in shares:
        groups[each.channel, each.release].append(each)
    found = []
    for group in groups.values():
        targets = Counter[str]()
        for each in group:
            targets[each.target] += each.devices
        failing = sum(s.devices for s in group if s.state in ("failed", "damaged", "unreadable"))
        found.append(_Following(group[0], targets.total(), failing, targets))
    return found


def _name(named: Share | Cohort | Checked) -> str:
    return named.label or short(named.release) or "no known release"


def _change(now: float | None, before: float | None) -> str:
    if now is None or not before or round(now / before, 2) == 1:
        return ""
    if now > 100 * before:
        return "over 100 times"
    return f"{now / before:.1f} times" if now >= 2 * before else f"{now / before - 1:+.0%}"


def _is_worse(field: str, now: float | None, before: float | None) -> bool:
    if now is None or before is None:
        return False
    return now > MARKED * before if field.startswith("latency") else before > MARKED * now


def _against(pair: Comparison, now: float, before: float | None, up: str, down: str) -> str:
    few = {1: " on one device", 2: " on two devices"}.get(pair.this.devices, "")
    this = _name(pair.this) + few
    if not pair.last or before is None:
        return f"With {this}. No other release has figures here."
    last = _name(pair.last)
    if abs(now - before) <= NOISE * before:
        return f"With {this}, about the same as with {last}."
    if now >= 2 * before:
        return f"With {this}, up from {human_milliseconds(before)} with {last}."
    return (
        f"With {this}, {abs(now / before - 1):.0%} {up if now > before else down} than with {last}."
    )
