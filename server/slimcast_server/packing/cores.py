"""Sharing the cores between samples or layers, and the matrix products within each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import TypeVar

from threadpoolctl import ThreadpoolController

from slimcast_codec.packages.parallel import MOST_THREADS, cores, in_order

T = TypeVar("T")
R = TypeVar("R")

_libraries = cache(ThreadpoolController)


def on_every_core(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Map in order. BLAS gets the cores that are left, or its threads would fight with these."""
    with _libraries().limit(limits=max(cores() // MOST_THREADS, 1), user_api="blas"):
        yield from in_order(function, items)
