"""Samples in `.npy` and `.npz` files, read one at a time."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slimcast_client.feeds import fits
from slimcast_client.runtimes import InputError
from slimcast_client.tensor_files import read_arrays
from slimcast_codec.description import Port
from slimcast_server.errors import SamplesError


class TensorFile:
    """Holds one sample with no batch axis, a batch of samples, or a stack of whole feeds."""

    def __init__(self, path: Path, ports: Sequence[Port]) -> None:
        self._path, self._ports = path, ports
        try:
            arrays = read_arrays(path, ports)
        except InputError as error:
            raise SamplesError(f"{path}: {error}") from error
        self._rows = {port.name: self._as_rows(port, arrays[port.name]) for port in ports}
        counts = {len(rows) for rows in self._rows.values()}
        if len(counts) > 1:
            raise SamplesError(
                f"The arrays in {path} differ in their number of samples; match them."
            )
        self._count = counts.pop()

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> dict[str, NDArray[Any]]:
        feed = {p.name: np.array(self._rows[p.name][index], p.dtype) for p in self._ports}
        if not all(np.isfinite(array).all() for array in feed.values()):
            raise SamplesError(f"Sample {index} of {self._path} is not finite; remove it.")
        return feed

    def _as_rows(self, port: Port, array: NDArray[Any]) -> NDArray[Any]:
        """Each row is a value for the port, with a batch of one if it is to be batched."""
        kinds = "f" if np.dtype(port.dtype).kind == "f" else "biu"
        if array.dtype.kind not in kinds:
            raise SamplesError(
                f"{self._path} holds {array.dtype} for input {port.name!r}; samples are fed as "
                f"they are, so preprocess them to {port.dtype}."
            )
        if port.shape is None:
            return np.atleast_1d(array)[:, None]
        extra = array.ndim - len(port.shape)
        if extra == 1 and fits(array.shape[1:], port.shape):
            return array
        if extra == 0 and port.shape and fits(array.shape[1:], port.shape[1:]):
            return array[:, None]
        if extra == -1 and fits(array.shape, port.shape[1:]):
            return array[None, None]
        if extra == 0 and not port.shape:
            return array[None]
        raise SamplesError(
            f"{self._path} has shape {array.shape} for input {port.name!r} of shape {port.shape}; "
            "stack the samples along the first axis."
        )
