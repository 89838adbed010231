"""Matching the classes of a data set to those of a model."""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from slimcast_server.errors import SamplesError, some_of
from slimcast_server.graphs import UNUSED
from slimcast_server.samples.folders import plain

log = logging.getLogger(__name__)

LEFT_OUT = -1
NAMED = 6  # in one message


def class_numbers(
    source: Path,
    listed: Mapping[int, str],
    used: Collection[int],
    names: Sequence[str],
    by_place: Mapping[int, int],
) -> dict[int, int]:
    """Say which of the model's classes each `used` number is, given the names `listed` in `source`.

    Names decide. `by_place` is what the numbers would mean with no names. It serves where one
    side has none, and for a few other spellings among names that are all in their places.
    A class that the model surely lacks is `LEFT_OUT`. Anything in doubt raises `SamplesError`.
    """
    called, named = classes_called(listed.values(), names), {}
    for number, name in listed.items():
        if by_place.get(number) in called[name]:
            named[number] = by_place[number]
        elif len(called[name]) == 1:
            named[number] = called[name][0]
    if not (rest := sorted(set(used) - named.keys())):
        return named
    placed = all(number in by_place for number in rest)
    unnamed = _only_count(names) or _only_count(listed.values())
    if not named and (unnamed or len(names) == len(listed) == 1):
        if placed:
            return dict(by_place)
        raise SamplesError(
            f"It is not clear which of the model's classes those in {source} are; name the "
            "model's with pack's --class-names."
        )
    if unlisted := [number for number in rest if number not in listed]:
        raise SamplesError(f"{source} has no name for class {unlisted[0]}; correct it.")
    odd = some_of((repr(listed[number]) for number in rest), NAMED)
    if len(set(named.values())) == len(real_classes(names)):
        log.warning("Leaving out the labels of %s in %s, which the model lacks.", odd, source)
        return named | dict.fromkeys(rest, LEFT_OUT)
    in_place = all(by_place.get(number) == index for number, index in named.items())
    if placed and in_place and 2 * len(named) > len(listed):
        pairs = some_of((f"{listed[n]!r} for {names[by_place[n]]!r}" for n in rest), NAMED)
        log.warning("%s has the model's classes in its order, so taking %s.", source, pairs)
        return dict(by_place)
    free = some_of((repr(names[i]) for i in real_classes(names) if i not in named.values()), NAMED)
    raise SamplesError(
        f"{source} has {odd}, which the model lacks. The model's other classes are {free}. Use "
        "the same spellings in the labels, or rename the model's classes with pack's "
        "--class-names."
    )


def real_classes(names: Sequence[str]) -> list[int]:
    """List a model's class numbers, less those that it skips, as one with COCO's own ids does."""
    return [index for index, name in enumerate(names) if name != UNUSED]


def classes_called(labels: Iterable[str], names: Sequence[str]) -> dict[str, list[int]]:
    """List the classes that have each name. Spaces, hyphens and underscores only break a tie."""
    alike = defaultdict(list)
    for index, name in enumerate(names):
        alike[_letters(name)].append(index)
    found = {label: alike[_letters(label)] for label in labels}
    return {
        label: [index for index in indices if plain(names[index]) == plain(label)] or indices
        for label, indices in found.items()
    }


def _letters(name: str) -> str:
    return re.sub(r"[\s_-]+", "", plain(name))


def _only_count(names: Iterable[str]) -> bool:
    """Say whether these are no names at all, or stand-ins such as "class0" and "class1"."""
    numbers = [_letters(name).removeprefix("class").zfill(9) for name in names]
    return all(number.isdecimal() for number in numbers) and numbers == sorted(numbers)
