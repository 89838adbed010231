"""From a package back to the ONNX file, a few blocks at a time and with no ONNX library."""

from __future__ import annotations

import hashlib
from itertools import islice
from typing import Any, BinaryIO, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from slimcast_codec.blocks import Block, Exact
from slimcast_codec.errors import ChecksumError
from slimcast_codec.package import Package


def rebuild(package: Package, out: BinaryIO) -> None:
    """Write the model. If this raises, what was written must be thrown away."""
    digest = hashlib.sha256()
    for piece in _pieces(package):
        digest.update(piece.data)
        out.write(piece.data)
    if digest.hexdigest() != package.model_sha256:
        with package.container.naming_errors():
            raise ChecksumError("the rebuilt model does not have the hash that it names")


def _pieces(package: Package) -> Iterator[NDArray[Any]]:
    """The graph's bytes, with each tensor's put back in its hole."""
    graph = _bytes(package, map(package.block, package.indices(0)), "uint8")
    # Later blocks are decoded on other cores, while this one multiplies out, hashes and writes.
    blocks = package.blocks(range(package.indices(0).stop, len(package.layouts)))
    unread = np.empty(0, np.uint8)
    for part, tensor in enumerate(package.manifest.tensors, 1):
        gap = tensor.gap
        while gap > len(unread):
            yield unread
            gap, unread = gap - len(unread), next(graph)
        yield unread[:gap]
        unread = unread[gap:]
        yield from _bytes(package, islice(blocks, len(package.indices(part))), tensor.dtype)
    yield unread
    yield from graph


def _bytes(package: Package, blocks: Iterable[Block], dtype: str) -> Iterator[NDArray[Any]]:
    for block in blocks:
        if isinstance(block, Exact):
            yield block.data
            continue
        with package.container.naming_errors():
            for chunk in block.chunks(dtype):
                yield chunk.reshape(-1).view(np.uint8)
