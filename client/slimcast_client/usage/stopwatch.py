"""Timing the steps of an update."""

from __future__ import annotations

import time
from contextlib import contextmanager
from typing import Dict, Iterator, Mapping


class Stopwatch:
    def __init__(self, earlier: Mapping[str, float]) -> None:
        """`earlier` is the seconds that tries before this one took, by step."""
        self.seconds: Dict[str, float] = dict(earlier)

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        """Time a block, less any steps that are timed inside it."""
        began = time.monotonic() - sum(self.seconds.values())
        try:
            yield
        finally:
            own = max(0, time.monotonic() - sum(self.seconds.values()) - began)
            self.seconds[name] = round(self.seconds.get(name, 0) + own, 3)
