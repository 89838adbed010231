"""Tensors kept in a temporary file, so that memory does not grow with the number of samples."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Sequence
from typing import IO, Any, overload

import numpy as np
from numpy.typing import NDArray

from slimcast_server.graphs import Tensors

# Where it starts, and its tensors' types and shapes by name. In the file, as np.save would keep
# them, they would take longer to parse than a small tensor takes to read.
_Entry = tuple[int, dict[str, tuple[np.dtype[Any], tuple[int, ...]]]]


class Spool(Sequence[Tensors]):
    """Several spools can share one file."""

    def __init__(self, file: IO[bytes], entries: Iterable[_Entry] = ()) -> None:
        self._file, self._entries = file, list(entries)

    def append(self, tensors: Tensors) -> None:
        forms = {name: (array.dtype, array.shape) for name, array in tensors.items()}
        self._entries.append((self._file.seek(0, os.SEEK_END), forms))
        self._file.writelines(array.tobytes() for array in tensors.values())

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
        offset, forms = self._entries[index]
        self._file.seek(offset)
        return {name: self._read(*form) for name, form in forms.items()}

    def _read(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> NDArray[Any]:
        data = bytearray(self._file.read(dtype.itemsize * math.prod(shape)))  # so it is writable
        return np.frombuffer(data, dtype).reshape(shape)
