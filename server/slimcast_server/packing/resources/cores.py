"""Sharing the cores between samples or layers, and the matrix products within each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import TypeVar

from threadpoolctl import ThreadpoolController

from slimcast_codec.packages.parallel import MOST_THREADS, cores, in_order
from slimcast_server.packing.resources.paging import page_out, trim_heap

T = TypeVar("T")
R = TypeVar("R")

_libraries = cache(ThreadpoolController)


def on_every_core(
    function: Callable[[T], R], items: Iterable[T], most: int = MOST_THREADS
) -> Iterator[R]:
    """Map in order. BLAS gets the cores that are left, or its threads would fight with these."""
    blas = _libraries().select(user_api="blas")
    allowed = [each["num_threads"] for each in blas.info()]
    with blas.limit(limits=min([max(cores() // most, 1), *allowed])):
        for result in in_order(function, items, most):
            page_out()
            yield result
    trim_heap()
