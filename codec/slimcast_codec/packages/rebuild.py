"""From a package back to the ONNX file, a few blocks at a time and with no ONNX library."""

from __future__ import annotations

import hashlib
from itertools import cycle
from typing import Any, BinaryIO, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from slimcast_codec.errors import ChecksumError
from slimcast_codec.packages.package import Package
from slimcast_codec.packages.parallel import cores, in_order
from slimcast_codec.weights.blocks import Exact

# Handing work to another thread costs about as much as hashing a twentieth of this.
BATCH_BYTES = 2 << 20


def rebuild(package: Package, out: BinaryIO) -> None:
    """Write the model. If this raises, what was written must be thrown away.

    A second core hashes and writes. Decoding stays on one, since its numpy calls are so short that
    threads would only wait for the interpreter's lock.
    """
    digest = hashlib.sha256()

    def take(batch: memoryview) -> None:
        digest.update(batch)
        out.write(batch)

    arrays = pieces(package)
    batches = _batches(arrays) if cores() > 1 else (array.data for array in arrays)
    for _ in in_order(take, batches, most=1):
        pass
    if digest.hexdigest() != package.model_sha256:
        with package.naming_errors():
            raise ChecksumError("the rebuilt model does not have the hash that it names")


def pieces(package: Package) -> Iterator[NDArray[Any]]:
    """Yield the graph's bytes, with each tensor's put back in its hole. They are not verified."""
    graph, unread = _bytes(package, 0, "uint8"), np.empty(0, np.uint8)
    for part, tensor in enumerate(package.manifest.tensors, 1):
        gap = tensor.gap
        while gap > len(unread):
            yield unread
            gap, unread = gap - len(unread), next(graph)
        yield unread[:gap]
        unread = unread[gap:]
        yield from _bytes(package, part, tensor.dtype)
    yield unread
    yield from graph


def _bytes(package: Package, part: int, dtype: str) -> Iterator[NDArray[Any]]:
    for block in map(package.block, package.indices(part)):
        if isinstance(block, Exact):
            yield block.data
            continue
        with package.naming_errors():
            for chunk in block.chunks(dtype):
                yield chunk.reshape(-1).view(np.uint8)


def _batches(arrays: Iterable[NDArray[Any]]) -> Iterator[memoryview]:
    """Gather small arrays in buffers that take turns, since fresh memory is slow.

    One fills while `in_order` holds at most two.
    """
    buffers = cycle(np.empty((3, BATCH_BYTES), np.uint8))
    buffer, used = next(buffers), 0
    for array in arrays:
        if used and used + len(array) > BATCH_BYTES:
            yield buffer[:used].data
            buffer, used = next(buffers), 0
        if len(array) > BATCH_BYTES:
            yield array.data
        else:
            buffer[used : used + len(array)] = array
            used += len(array)
    yield buffer[:used].data
