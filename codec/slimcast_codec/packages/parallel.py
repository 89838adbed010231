"""Work on several cores, whose results come in order and so never depend on how many there are."""

from __future__ import annotations

import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Callable, Iterable, Iterator, TypeVar

T = TypeVar("T")
R = TypeVar("R")

# Each thread holds an item's memory, and more would only wait for the interpreter's lock.
MOST_THREADS = 8


def cores() -> int:
    """How many this process may use, which `taskset` or a container can make fewer."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def in_order(
    function: Callable[[T], R], items: Iterable[T], most: int = MOST_THREADS
) -> Iterator[R]:
    """Map on up to `most` other threads. The caller's takes the items, only so many ahead.

    It does the work too where no other can be had: at a limit on threads, or once the program's
    main thread has ended.
    """
    rest = iter(items)
    if cores() > 1:
        yield from _while_threads_last(function, rest, min(cores(), most))
    yield from map(function, rest)


def _while_threads_last(
    function: Callable[[T], R], items: Iterator[T], threads: int
) -> Iterator[R]:
    waiting: deque[Future[R]] = deque()
    refused = None
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            job = lru_cache(None)(partial(function, item))  # a pool may run a job that it refused
            try:
                waiting.append(pool.submit(job))
            except RuntimeError:
                refused = job
                break
            if len(waiting) > threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    if refused:
        yield refused()
