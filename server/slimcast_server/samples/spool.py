"""Tensors kept in a temporary file, so that memory does not grow with the number of samples."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import IO, overload

import numpy as np

from slimcast_server.graphs import Tensors

_Entry = tuple[int, tuple[str, ...]]  # where it starts, and its tensors' names


class Spool(Sequence[Tensors]):
    """Several spools can share one file."""

    def __init__(self, file: IO[bytes], entries: Iterable[_Entry] = ()) -> None:
        self._file, self._entries = file, list(entries)

    def append(self, tensors: Tensors) -> None:
        self._entries.append((self._file.seek(0, os.SEEK_END), tuple(tensors)))
        for array in tensors.values():
            np.save(self._file, array, allow_pickle=False)

    def __len__(self) -> int:
        return len(self._entries)

    def __add__(self, other: Spool) -> Spool:
        return Spool(self._file, self._entries + other._entries)

    @overload
    def __getitem__(self, index: int) -> Tensors: ...
    @overload
    def __getitem__(self, index: slice) -> Spool: ...
    def __getitem__(self, index: int | slice) -> Tensors | Spool:
        if isinstance(index, slice):
            return Spool(self._file, self._entries[index])
        offset, names = self._entries[index]
        self._file.seek(offset)
        return {name: np.load(self._file, allow_pickle=False) for name in names}
