"""Who runs what, and how the newest release does beside the last on each target.

Every device has the same weight, however many calls it claims. Names that come from reports are
limited in number, so the result is small whatever the devices say.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import TypeVar

from slimcast_client.agent import DeviceReport
from slimcast_client.usage import Figures, FrameCheck, Tally, bucket_start_ms
from slimcast_codec.releases.records import MAX_LABEL, NAME, SHA256, short
from slimcast_codec.releases.targets import TARGETS
from slimcast_server.publishing.channels.history import ChannelHistory, Role
from slimcast_server.publishing.fleets.reports import Sighting

MOST_CHANNELS = 8
MOST_RELEASES = 6  # in a channel
MOST_PARTS = 6  # of a bundle, on one target
MOST_CLASSES = 20
OTHER, UNKNOWN = "other", "unknown"

Histories = Mapping[str, ChannelHistory]  # by channel
Value = TypeVar("Value", int, float)

_KINDS_OF_DEVICE = {*TARGETS, *(target.runtime for target in TARGETS.values())}


@dataclass(frozen=True)
class Named:
    release: str  # its id, or OTHER for the rarest together, or "" for none
    label: str | None
    role: Role | None  # None if the store does not know it


@dataclass(frozen=True)
class Share(Named):
    channel: str
    target: str
    state: str  # a report's `standing`, or "unreadable"
    devices: int


@dataclass(frozen=True)
class Cohort(Named):
    """The devices that have called a release. A figure is the median of their own figures."""

    devices: int
    devices_with_errors: int
    calls: int | None
    decoded: int | None  # the calls whose answers were counted
    latency_p50_ms: float | None
    latency_p99_ms: float | None
    answers_per_call: float | None
    mean_score: float | None
    empty_share: float | None  # of the calls
    # These two are means of the devices' own shares.
    latency_shares: tuple[tuple[float, float], ...]  # of the calls, by a bucket's start in ms
    class_shares: tuple[tuple[int, float], ...]  # of the answers, commonest class first


@dataclass(frozen=True)
class Comparison:
    channel: str
    target: str
    part: str  # of a bundle, or else ""
    this: Cohort
    last: Cohort | None  # on devices that stayed behind, and on the others before they moved


@dataclass(frozen=True)
class Checked(Named):
    """The devices that have tried a release on their own frames. The two shares are medians."""

    channel: str
    target: str
    devices: int
    refused: int
    unchecked: int  # their frames allowed no verdict
    agreement: float | None  # of the runtime's answers with the CPU's
    kept: float | None  # of the objects that the release before was sure of


def cohorts(
    sightings: Sequence[Sighting], histories: Histories
) -> tuple[tuple[Share, ...], tuple[Comparison, ...], tuple[Checked, ...]]:
    reports = [each.report for each in sightings if each.report]
    shares: list[Share] = []
    comparisons: list[Comparison] = []
    checks: list[Checked] = []
    for channel, members in _by_channel(reports).items():
        history = histories.get(channel, ChannelHistory())
        releases = _newest_first(members, history)
        checks += _checks(channel, members, releases, history)
        shares += _shares(channel, members, releases)
        comparisons += _comparisons(channel, members, releases)
    if unreadable := len(sightings) - len(reports):
        shares.append(Share("", None, None, UNKNOWN, UNKNOWN, "unreadable", unreadable))
    comparisons.sort(key=lambda each: -each.this.devices - (each.last.devices if each.last else 0))
    return tuple(shares), tuple(comparisons), tuple(checks)


def middle(values: Iterable[Value | None]) -> Value | None:
    """Return the median of those that are known. Of two it is the lower, and not their mean."""
    known = [value for value in values if value is not None]
    return median_low(known) if known else None


def _by_channel(reports: Sequence[DeviceReport]) -> dict[str, list[DeviceReport]]:
    """Put the channel of the most devices first."""
    names = [each.channel if NAME.fullmatch(each.channel or "") else None for each in reports]
    commonest = Counter(name or UNKNOWN for name in names).most_common(MOST_CHANNELS)
    members: dict[str, list[DeviceReport]] = {name: [] for name, _ in commonest}
    for name, report in zip(names, reports, strict=True):
        name = name or UNKNOWN
        members.setdefault(name if name in members else OTHER, []).append(report)
    return members


def _newest_first(reports: Sequence[DeviceReport], history: ChannelHistory) -> dict[str, Named]:
    """Order the releases that devices run or have left: as the store does, or else as they do."""
    running = Counter(each.release or "" for each in reports)
    left = Counter(each.previous_figures.release for each in reports if each.previous_figures)
    items = {item.release.id: (place, item) for place, item in enumerate(history.items)}
    labels = Counter((each.release, each.label) for each in reports)
    labels.update((f.release, f.label) for r in reports if (f := r.previous_figures))
    reported = dict(pair for pair, _ in reversed(labels.most_common()))  # the commonest stays

    def age(release: str) -> tuple[float, ...]:
        if release in items:
            place, item = items[release]
            return 0, item.role not in ("candidate", "stable"), place
        devices = running[release] + left[release]
        on_one_devices_word = devices == 1 and len(reports) > 2
        return 1, on_one_devices_word, left[release] / devices, -devices

    def named(release: str) -> Named:
        if release not in items:
            return Named(release, (reported.get(release) or "")[:MAX_LABEL] or None, None)
        item = items[release][1]
        return Named(release, item.release.label, item.role)

    ordered = sorted(filter(SHA256.fullmatch, running + left), key=age)
    commonest = sorted(ordered[2:], key=lambda release: -running[release])[: MOST_RELEASES - 2]
    return {each: named(each) for each in (*ordered[:2], *sorted(commonest, key=age))}


def _target(report: DeviceReport) -> str:
    return report.target if report.target and report.target in _KINDS_OF_DEVICE else UNKNOWN


def _shares(
    channel: str, reports: Sequence[DeviceReport], releases: Mapping[str, Named]
) -> list[Share]:
    known = {**releases, OTHER: Named(OTHER, None, None), "": Named("", None, None)}
    counts = Counter(
        (known.get(each.release or "", known[OTHER]), _target(each), each.standing)
        for each in reports
    )
    return [
        Share(named.release, named.label, named.role, channel, target, state, devices)
        for named in known.values()
        for (counted, target, state), devices in counts.most_common()
        if counted is named
    ]


def _comparisons(
    channel: str, reports: Sequence[DeviceReport], releases: Mapping[str, Named]
) -> list[Comparison]:
    """Take each target's two newest releases that have been called."""
    tallies: dict[tuple[str, str], dict[str, list[Tally]]] = defaultdict(lambda: defaultdict(list))
    for report in reports:
        for figures in _figures(report):
            for part, usage in figures.parts.items() if figures.release in releases else ():
                if usage.total.calls:
                    tallies[_target(report), part[:MAX_LABEL]][figures.release].append(usage.total)
    found: list[Comparison] = []
    parts: Counter[str] = Counter()
    devices = Counter({key: max(map(len, called.values())) for key, called in tallies.items()})
    on_target = Counter(map(_target, reports))
    for (target, part), count in devices.most_common():
        parts[target] += 1
        on_one_devices_word = count == 1 and on_target[target] > 2 and parts[target] > 1
        if parts[target] <= MOST_PARTS and not on_one_devices_word:
            called = tallies[target, part]
            newest = [named for release, named in releases.items() if release in called][:2]
            this, *last = (_cohort(named, called[named.release]) for named in newest)
            found.append(Comparison(channel, target, part, this, last[0] if last else None))
    return found


def _checks(
    channel: str,
    reports: Sequence[DeviceReport],
    releases: Mapping[str, Named],
    history: ChannelHistory,
) -> list[Checked]:
    """The newest release counts too, since no device runs one that all have refused."""
    newest = [Named(item.release.id, item.release.label, item.role) for item in history.items[:2]]
    known = {short(named.release): named for named in (*newest, *releases.values())}
    groups: dict[str, dict[str, list[FrameCheck]]] = {release: {} for release in known}
    for report in reports:
        if (check := report.frame_check) and check.release in known:
            groups[check.release].setdefault(_target(report), []).append(check)
    return [
        Checked(
            named.release,
            named.label,
            named.role,
            channel,
            target,
            devices=len(checks),
            refused=sum(each.refused for each in checks),
            unchecked=sum(each.verdict == "unchecked" for each in checks),
            agreement=middle(each.agreement for each in checks),
            kept=middle(each.kept for each in checks),
        )
        for release, named in known.items()
        for target, checks in sorted(groups[release].items())
    ]


def _figures(report: DeviceReport) -> Iterable[Figures]:
    """A device that has changed only its variant has one release twice, and counts once."""
    both = (report.previous_figures, report.figures)
    return {each.release: each for each in both if each}.values()


def _cohort(named: Named, tallies: Sequence[Tally]) -> Cohort:
    buckets = _mean_shares(dict(enumerate(t.latency.counts, t.latency.first)) for t in tallies)
    classes = _mean_shares(map(_answers_by_class, tallies))
    classes.pop(-1, None)
    return Cohort(
        named.release,
        named.label,
        named.role,
        devices=len(tallies),
        devices_with_errors=sum(each.errors > 0 for each in tallies),
        calls=middle(each.calls for each in tallies),
        decoded=middle(each.decoded for each in tallies),
        latency_p50_ms=middle(each.latency.quantile_ms(0.5) for each in tallies),
        latency_p99_ms=middle(each.latency.quantile_ms(0.99) for each in tallies),
        answers_per_call=middle(each.answers_per_call for each in tallies),
        mean_score=middle(each.mean_score for each in tallies),
        empty_share=middle(each.empty / each.decoded for each in tallies if each.decoded),
        latency_shares=tuple((bucket_start_ms(b), buckets[b]) for b in sorted(buckets)),
        class_shares=tuple(sorted(classes.items(), key=lambda each: -each[1])[:MOST_CLASSES]),
    )


def _answers_by_class(tally: Tally) -> dict[int, int]:
    """Those of the classes that a report leaves out are under -1."""
    counts = {each.index: each.answers for each in tally.classes}
    return {**counts, -1: max(0, tally.answers - sum(counts.values()))} if counts else {}


def _mean_shares(histograms: Iterable[Mapping[int, int]]) -> dict[int, float]:
    sums: dict[int, float] = defaultdict(float)
    devices = 0
    for histogram in histograms:
        if total := sum(histogram.values()):
            devices += 1
            for key, count in histogram.items():
                sums[key] += count / total
    return {key: each / devices for key, each in sums.items() if each}
