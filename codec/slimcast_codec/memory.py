"""Knowing that memory ran out, which most libraries say only in the words of another error."""

from __future__ import annotations

import re
from contextlib import contextmanager
from typing import Iterator

OUT_OF_MEMORY = re.compile(
    r"bad_alloc|out ?of ?memory|(failed to|cannot|can't) allocate|alloc_failed"
    r"|insufficient.{0,12}memory|memory is insufficient|not enough memory"
    r"|failed to map segment|can't start new thread",  # no room for a library, or for a stack
    re.IGNORECASE,
)


@contextmanager
def as_memory_error(*kinds: type[Exception]) -> Iterator[None]:
    """Raise `MemoryError` for an error of these `kinds` that is one, so that no file is blamed."""
    try:
        yield
    except kinds as error:
        if OUT_OF_MEMORY.search(str(error)):
            raise MemoryError(str(error)) from error
        raise
