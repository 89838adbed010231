"""Keeping a model's usage small: recent calls in short periods, and older ones in longer."""

from __future__ import annotations

from typing import Sequence

from msgspec.structs import replace

from slimcast_client.usage.figures import MAX_SECONDS, Period, Tally, Usage

MOST_PERIODS = 16
MOST_CLASSES = 1_000
KEPT_SECONDS = 2 * 86_400  # before the last call, so that there is a whole day to compare with
RECENT_SECONDS = 60  # within this of the last call, all moments matter alike


def extended(usage: Usage, period: Period) -> Usage:
    """Add a period's calls, and their classes."""
    brief = replace(period, tally=_tidied(period.tally, classes=0))
    total = _tidied(usage.total + period.tally, MOST_CLASSES)
    return Usage(total, _thinned((brief, *usage.periods), MOST_PERIODS))


def combined(one: Usage, other: Usage) -> Usage:
    total = _tidied(one.total + other.total, MOST_CLASSES)
    return Usage(total, _thinned((*one.periods, *other.periods), MOST_PERIODS))


def shortened(usage: Usage, periods: int, classes: int) -> Usage:
    """Return the same calls in at most this many periods, with only the commonest classes."""
    return Usage(_tidied(usage.total, classes), _thinned(usage.periods, periods))


def aged(usage: Usage, seconds: int) -> Usage:
    older = (replace(each, age=min(each.age + seconds, MAX_SECONDS)) for each in usage.periods)
    return Usage(usage.total, tuple(older))


def joined(one: Period, other: Period) -> Period:
    age = min(one.age, other.age)
    return Period(age, max(_start(one), _start(other)) - age, one.tally + other.tally)


def _thinned(periods: Sequence[Period], most: int) -> tuple[Period, ...]:
    """Join the neighbours that are shortest for their age, until few enough are left."""
    if not (periods and most):
        return ()
    last_call = min(each.age for each in periods)
    recent = (each for each in periods if each.age - last_call <= KEPT_SECONDS)
    kept = sorted(recent, key=lambda each: (each.age, each.seconds))

    def blur(at: int) -> float:
        length = max(map(_start, kept[at : at + 2])) - kept[at].age
        return length / (kept[at].age - last_call + RECENT_SECONDS)

    while len(kept) > most:
        at = min(range(len(kept) - 1), key=blur)
        both = joined(kept[at], kept[at + 1])
        kept[at : at + 2] = [replace(both, tally=_tidied(both.tally, classes=0))]
    return tuple(kept)


def _start(period: Period) -> int:
    return period.age + period.seconds


def _tidied(tally: Tally, classes: int) -> Tally:
    """Round the scores. A period may have the answer to a call that the one before it counted."""
    return replace(
        tally,
        calls=max(tally.calls, tally.decoded, tally.errors),
        score_sum=round(tally.score_sum, 3),
        classes=tuple(replace(c, score_sum=round(c.score_sum, 3)) for c in tally.classes[:classes]),
    )
