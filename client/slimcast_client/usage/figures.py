"""The figures that a device keeps of a release. They hold no frame, box or class name."""

from __future__ import annotations

import math
from bisect import bisect_left
from itertools import accumulate
from typing import Dict, Iterable, Optional, Tuple

from msgspec import Struct

BUCKETS_PER_DOUBLING = 8  # so each is 9% wider than the last
BUCKETS = 32 * BUCKETS_PER_DOUBLING  # from a microsecond to over an hour
MAX_COUNT = 2**53 - 1  # what any JSON reader holds exactly
MAX_SECONDS = 10**10
MAX_CLASS = 2**31 - 1


def bucket_of(milliseconds: float) -> int:
    doublings = math.log2(max(1000 * milliseconds, 1))
    return int(min(doublings * BUCKETS_PER_DOUBLING, BUCKETS - 1))


def bucket_start_ms(bucket: float) -> float:
    return math.pow(2, bucket / BUCKETS_PER_DOUBLING) / 1000


class Latency(Struct, frozen=True, array_like=True, gc=False):
    """A histogram of the times of calls. `counts[i]` is those in bucket `first + i`."""

    first: int = 0
    counts: Tuple[int, ...] = ()

    @classmethod
    def of(cls, milliseconds: Iterable[float]) -> Latency:
        counts = [0] * BUCKETS
        for each in milliseconds:
            counts[bucket_of(each)] += 1
        return cls.trimmed(counts)

    @classmethod
    def trimmed(cls, counts: list[int], first: int = 0) -> Latency:
        """Drop the empty buckets at both ends."""
        used = [index for index, count in enumerate(counts) if count]
        return cls(first + used[0], tuple(counts[used[0] : used[-1] + 1])) if used else cls()

    @classmethod
    def total(cls, histograms: Iterable[Latency]) -> Latency:
        counts = [0] * BUCKETS
        for each in histograms:
            for bucket, count in enumerate(each.counts, each.first):
                counts[bucket] += count
        return cls.trimmed(counts)

    def __sub__(self, earlier: Latency) -> Latency:
        before = dict(enumerate(earlier.counts, earlier.first))
        buckets = enumerate(self.counts, self.first)
        return self.trimmed([max(0, n - before.get(at, 0)) for at, n in buckets], self.first)

    @property
    def count(self) -> int:
        return sum(self.counts)

    def quantile_ms(self, share: float) -> Optional[float]:
        """Return the time within which this share of the calls ended, or None with no calls."""
        running = list(accumulate(self.counts))
        if not (running and running[-1]):
            return None
        rank = max(share * running[-1], 1e-9)
        index = min(bisect_left(running, rank), bisect_left(running, running[-1]))
        within = 1 - (running[index] - rank) / self.counts[index]
        return bucket_start_ms(self.first + index + within)

    @property
    def mean_ms(self) -> Optional[float]:
        buckets = enumerate(self.counts, self.first)
        total = sum(count * bucket_start_ms(bucket + 0.5) for bucket, count in buckets)
        return total / self.count if self.count else None


class ClassCount(Struct, frozen=True, array_like=True, gc=False):
    index: int
    answers: int
    score_sum: float


class Tally(Struct, frozen=True, array_like=True, gc=False):
    """What some calls came to. An answer is a box, an image's best class, or a class in a mask."""

    calls: int = 0
    errors: int = 0  # of those calls; they have no latency
    decoded: int = 0  # the calls whose answers were counted, which may be only a sample
    empty: int = 0  # of those, the ones with no answer
    answers: int = 0
    score_sum: float = 0  # over the answers, each from 0 to 1
    latency: Latency = Latency()
    classes: Tuple[ClassCount, ...] = ()  # commonest first; a report has only the first few

    @classmethod
    def total(cls, tallies: Iterable[Tally]) -> Tally:
        """Add many at once, which is far quicker than one by one."""
        tallies = list(tallies)
        return cls(
            sum(each.calls for each in tallies),
            sum(each.errors for each in tallies),
            sum(each.decoded for each in tallies),
            sum(each.empty for each in tallies),
            sum(each.answers for each in tallies),
            sum(each.score_sum for each in tallies),
            Latency.total(each.latency for each in tallies),
            by_class(count for each in tallies for count in each.classes),
        )

    def __add__(self, other: Tally) -> Tally:
        return self.total((self, other))

    def __sub__(self, earlier: Tally) -> Tally:
        """Return what has been added since. No count goes below 0."""
        taken = (ClassCount(c.index, -c.answers, -c.score_sum) for c in earlier.classes)
        return Tally(
            max(0, self.calls - earlier.calls),
            max(0, self.errors - earlier.errors),
            max(0, self.decoded - earlier.decoded),
            max(0, self.empty - earlier.empty),
            max(0, self.answers - earlier.answers),
            max(0, self.score_sum - earlier.score_sum),
            self.latency - earlier.latency,
            by_class((*self.classes, *taken)),
        )

    @property
    def answers_per_call(self) -> Optional[float]:
        return self.answers / self.decoded if self.decoded else None

    @property
    def mean_score(self) -> Optional[float]:
        return self.score_sum / self.answers if self.answers else None

    def check(self) -> None:
        """Raise ValueError unless one device could have counted this."""
        first, counts = self.latency.first, self.latency.counts
        if not (
            0 <= self.errors <= self.calls <= MAX_COUNT
            and 0 <= self.empty <= self.decoded <= self.calls
            and 0 <= self.score_sum <= self.answers <= MAX_COUNT
            and 0 <= first <= BUCKETS - len(counts)
            and (not counts or (min(counts) >= 0 and sum(counts) <= self.calls))
        ):
            raise ValueError("the counts are out of range, or contradict each other")
        for each in self.classes:
            if not (
                0 <= each.index <= MAX_CLASS and 0 <= each.score_sum <= each.answers <= self.answers
            ):
                raise ValueError("a class's counts are out of range")


def by_class(counts: Iterable[ClassCount]) -> Tuple[ClassCount, ...]:
    """Add up the counts of each class, and put the commonest first."""
    sums: Dict[int, Tuple[int, float]] = {}
    for each in counts:
        answers, score_sum = sums.get(each.index, (0, 0))
        sums[each.index] = answers + each.answers, score_sum + each.score_sum
    found = (ClassCount(index, n, max(0, score)) for index, (n, score) in sums.items() if n > 0)
    return tuple(sorted(found, key=lambda each: (-each.answers, each.index)))


class Period(Struct, frozen=True, array_like=True, gc=False):
    """The calls from `age + seconds` until `age` seconds ago. Its tally has no classes."""

    age: int
    seconds: int
    tally: Tally


class Usage(Struct, frozen=True, omit_defaults=True, gc=False):
    """How one model of a release has been used on one device."""

    total: Tally = Tally()
    periods: Tuple[Period, ...] = ()  # newest first; they lengthen with age, and the oldest go

    def __post_init__(self) -> None:
        self.total.check()
        for period in self.periods:
            period.tally.check()
            if not (0 <= period.age <= MAX_SECONDS and 0 <= period.seconds <= MAX_SECONDS):
                raise ValueError("a period's times are out of range")

    def between(self, oldest: float, newest: float = 0) -> Tally:
        """Add up the periods whose middles are from `oldest` to `newest` seconds old."""
        inside = (p for p in self.periods if newest <= p.age + p.seconds / 2 <= oldest)
        return Tally.total(period.tally for period in inside)


class UpdateCost(Struct, frozen=True, gc=False):
    """What it took to install a release, over all tries."""

    fetched_bytes: int  # as received, so with whatever was fetched in vain
    onnx_bytes: int  # of the files that were packed, which a plain download would have fetched
    seconds: Dict[str, float] = {}  # by step, in their order

    def __post_init__(self) -> None:
        if not (
            all(0 <= size <= MAX_COUNT for size in (self.fetched_bytes, self.onnx_bytes))
            and all(0 <= each <= MAX_SECONDS for each in self.seconds.values())
        ):
            raise ValueError("an update's cost is out of range")


class Figures(Struct, frozen=True, omit_defaults=True, gc=False):
    """One release on one device."""

    release: str
    label: Optional[str] = None
    runtime: Optional[str] = None
    update: Optional[UpdateCost] = None  # None if an older client installed it
    parts: Dict[str, Usage] = {}  # those that were called; a model that is no bundle is under ""
