"""How long work reports its progress without printing."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

# Takes the items of a stage and the stage's name, and yields the items, as `tqdm` does.
Progress = Callable[[Iterable[Any], str], Iterable[Any]]


def silent(items: Iterable[Any], stage: str) -> Iterable[Any]:
    return items
