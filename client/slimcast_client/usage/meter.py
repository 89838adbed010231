"""Counting a model's calls in memory. One thread for the whole process writes the counts down."""

from __future__ import annotations

import atexit
import logging
import os
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Deque, Dict, List, Optional, Sequence, Set, Tuple
from weakref import WeakValueDictionary

from msgspec.structs import replace

from slimcast_client.usage.figures import (
    BUCKETS,
    MAX_CLASS,
    ClassCount,
    Latency,
    Period,
    Tally,
    bucket_of,
    by_class,
)
from slimcast_client.usage.history import MOST_CLASSES, joined
from slimcast_client.usage.ledgers import UsageFolder, uptime

SWITCH = "SLIMCAST_FIGURES"  # "0" in the environment turns counting off
FIRST_WAIT, LONGEST_WAIT = 1.0, 300.0  # seconds before a write; each is twice the last
EXIT_PATIENCE = 5.0  # seconds for which closing or exiting waits for the disk
# A call only queues its figures. Inference has just emptied the processor's caches, so adding them
# up one by one would cost several times as much.
BATCH = 64

Answers = Sequence[Tuple[int, float]]  # one call's, each a class and its score

log = logging.getLogger(__name__)


class _Counts:
    """The calls since the last write. Times are by `time.perf_counter`."""

    def __init__(self) -> None:
        self.first = time.perf_counter()
        self.calls = self.errors = self.decoded = self.empty = 0
        self.buckets = [0] * BUCKETS
        self.classes: Dict[int, List[float]] = {}  # the answers, and the sum of their scores

    def drain(self, times: Deque[float], answered: Deque[Answers]) -> None:
        """Take in what is queued. Answers go first, so that none is counted before its call."""
        classes = self.classes
        while answered:
            answers = answered.popleft()
            self.decoded += 1
            self.empty += not answers
            for index, score in answers:
                sums = classes.get(index) or classes.setdefault(index, [0, 0.0])
                sums[0] += 1
                sums[1] += score
        while times:
            self.buckets[bucket_of(1000 * times.popleft())] += 1
            self.calls += 1

    def period(self, last: float) -> Period:
        classes = by_class(
            ClassCount(index, int(answers), min(score_sum, answers) if score_sum > 0 else 0)
            for index, (answers, score_sum) in self.classes.items()
        )
        tally = Tally(
            self.calls,
            self.errors,
            self.decoded,
            self.empty,
            sum(each.answers for each in classes),
            sum(each.score_sum for each in classes),
            Latency.trimmed(self.buckets),
            tuple(each for each in classes if 0 <= each.index <= MAX_CLASS),
        )
        age = round(time.perf_counter() - last)
        return Period(age, max(round(last - self.first), 0), tally)


class Meter:
    """Counts for one part of one release. Counting never touches the disk, or waits for it."""

    def __init__(self, folder: UsageFolder, place: str, part: str) -> None:
        self._folder, self._place, self._part = folder, place, part
        self._complained = False
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()  # a signal handler may call the model too
        self._times: Deque[float] = deque()
        self._answers: Deque[Answers] = deque()
        self._last = 0.0  # when the last call ended
        self._counts: Optional[_Counts] = None  # None until the writer has been told of new calls
        self._unwritten: Optional[Tuple[Period, int]] = None  # with the uptime of its age

    def count_call(self, began: float, ended: float) -> None:
        self._times.append(ended - began)
        self._last = ended
        if self._counts is None or len(self._times) >= BATCH:
            self._add_up()

    def count_answers(self, answers: Answers) -> None:
        self._answers.append(answers)
        if self._counts is None or len(self._answers) > BATCH:
            self._add_up()

    def count_error(self, *, new_call: bool) -> None:
        with self._lock:
            counts = self._counts or self._begin()
            counts.calls += new_call
            counts.errors += 1
            self._last = time.perf_counter()

    def flush(self) -> None:
        """Have the counts written now, and wait a few seconds at most for that."""
        _writer.flush()

    def _add_up(self) -> None:
        with self._lock:
            (self._counts or self._begin()).drain(self._times, self._answers)

    def _begin(self) -> _Counts:
        counts = self._counts = _Counts()
        _writer.expect(self)
        return counts

    def write(self) -> bool:
        """Add the counts to the ledger, or keep them for the next try. Only the writer calls it."""
        with self._lock:
            counts, self._counts = self._counts, None
            if counts:
                counts.drain(self._times, self._answers)
        now, periods = uptime(), [counts.period(self._last)] if counts else []
        if self._unwritten:
            earlier, then = self._unwritten
            periods.append(replace(earlier, age=earlier.age + now - then))
        if not periods:
            return True
        period = joined(*periods) if len(periods) > 1 else periods[0]
        try:
            self._folder.add(self._place, self._part, period, now)
        except (OSError, ValueError) as error:
            tally = replace(period.tally, classes=period.tally.classes[:MOST_CLASSES])
            self._unwritten = replace(period, tally=tally), now
            if not self._complained:
                log.info("The figures cannot be kept in %s (%s).", self._folder.path, error)
            self._complained = True
            return False
        self._unwritten = None
        return True


class _Writer:
    """It holds each meter that has counts, so a model that is dropped loses none."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: Set[Meter] = set()
        self._wait = FIRST_WAIT
        self._asked = self._done = 0  # flushes
        self._thread: Optional[threading.Thread] = None

    def hurry(self) -> None:
        """Write soon again, since a rollout wants a new release's first figures early."""
        with self._changed:
            self._wait = FIRST_WAIT
            self._changed.notify_all()

    def expect(self, meter: Meter) -> None:
        with self._changed:
            self._waiting.add(meter)
            self._changed.notify_all()
            if self._thread is None:
                self._start()

    def flush(self) -> None:
        with self._changed:
            if self._thread:
                asked = self._asked = self._asked + 1
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._done >= asked, EXIT_PATIENCE)

    def _start(self) -> None:
        thread = threading.Thread(target=self._run, name="slimcast-figures", daemon=True)
        with suppress(RuntimeError):  # no more threads are allowed, or Python is exiting
            thread.start()
            self._thread = thread
        if util := sys.modules.get("multiprocessing.util"):  # its workers end without `atexit`
            util.Finalize(None, _flush, exitpriority=0)

    def _run(self) -> None:
        while True:
            self._write(*self._when_due())

    def _when_due(self) -> Tuple[Set[Meter], int]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._asked > self._done)
            began = time.monotonic()
            while self._asked == self._done and (left := began + self._wait - time.monotonic()) > 0:
                self._changed.wait(left)
            self._wait = min(2 * self._wait, LONGEST_WAIT)
            meters, self._waiting = self._waiting, set()
            return meters, self._asked

    def _write(self, meters: Set[Meter], asked: int) -> None:
        for meter in list(meters):
            with suppress(MemoryError):
                if meter.write():
                    meters.remove(meter)
        with self._changed:
            self._waiting |= meters
            self._done = asked
            self._changed.notify_all()


_writer = _Writer()
_meters: WeakValueDictionary[Tuple[Path, str, str], Meter] = WeakValueDictionary()


def meter_for(folder: UsageFolder, place: str, part: str) -> Optional[Meter]:
    """Return this process's meter for a part of a release, or None if counting is off."""
    if os.environ.get(SWITCH) == "0":
        return None
    new = Meter(folder, place, part)
    meter = _meters.setdefault((folder.path, place, part), new)
    if meter is new:
        _writer.hurry()
    return meter


def _flush() -> None:
    _writer.flush()


def _start_afresh() -> None:
    """A forked child has no writing thread, and what was counted before is its parent's."""
    global _writer
    _writer = _Writer()
    for meter in list(_meters.values()):
        meter.reset()


atexit.register(_flush)
os.register_at_fork(after_in_child=_start_afresh)
