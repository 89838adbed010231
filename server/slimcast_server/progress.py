"""How long work reports its progress without printing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

# Takes the items of a stage and the stage's name, and yields the items, as `tqdm` does.
Progress = Callable[[Iterable[Any], str], Iterable[Any]]


def silent(items: Iterable[Any], stage: str) -> Iterable[Any]:
    return items


@dataclass(frozen=True)
class Counted:
    """Items that are still to be made, with their number, from which the time left follows."""

    items: Iterable[Any]
    count: int

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)

    def __len__(self) -> int:
        return self.count
