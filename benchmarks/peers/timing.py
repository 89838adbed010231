"""CPU time over all threads, which other work on the machine disturbs less than the clock."""

import statistics
import time

TURNS = 7


def timed(function):
    started = time.process_time()
    return function(), time.process_time() - started


def decode_times(decoders):
    """Return each one's median. They take turns, so that a busy moment slows them all alike."""
    turns = [[timed(decode)[1] for decode in decoders] for _ in range(TURNS)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]
