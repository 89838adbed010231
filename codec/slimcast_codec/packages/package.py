"""Reading and writing `.slim` packages. The format is in docs/reference/package-format.md."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Iterable, Iterator

import numpy as np

from slimcast_codec.errors import MalformedError
from slimcast_codec.packages import container
from slimcast_codec.packages.container import Container
from slimcast_codec.packages.description import Description
from slimcast_codec.packages.manifest import Manifest, Tensor, exact_layouts, validate_tensor
from slimcast_codec.packages.parallel import in_order
from slimcast_codec.weights import blocks
from slimcast_codec.weights.blocks import Block, Exact, ExactLayout, Grid, Layout
from slimcast_codec.weights.quantised import Quantised


class Package(Container):
    """An open package, to be used in a `with` block. Opening checks all but the blocks' insides.

    Its contents come in parts: part 0 is the graph, and part `i + 1` is `manifest.tensors[i]`.
    """

    def __init__(self, path: Path | str) -> None:
        super().__init__(path, "package")
        with self._opening():
            self.manifest = self.read_manifest(Manifest)
            self.manifest.validate()
            parts = self.manifest.layouts()
            self.layouts = [layout for part in parts for layout in part]
            if len(self.layouts) != len(self.block_lengths):
                raise MalformedError("its frames do not match its manifest")
        self._starts = list(accumulate(map(len, parts), initial=0))
        self.description = self.manifest.description
        self.model_sha256 = self.manifest.model_sha256
        self.model_bytes = self.manifest.model_bytes

    def indices(self, part: int) -> range:
        """The numbers of a part's blocks."""
        return range(self._starts[part], self._starts[part + 1])

    def block(self, index: int) -> Block:
        with self.naming_errors():
            return blocks.decode(self.encoded_block(index), self.layouts[index])

    def stored_bytes(self, part: int) -> int:
        return sum(self.block_lengths[index] for index in self.indices(part))


@dataclass(frozen=True)
class Hole:
    """Where a tensor's bytes lie in a serialised model, and the form that gives them back."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int
    width: int
    quantised: Quantised | None = None  # None keeps the bytes exactly


def encode_package(
    sections: Iterable[tuple[bytes, Iterable[Hole]]], description: Description
) -> list[bytes]:
    """The package, in pieces, that rebuilds to the sections' bytes laid end to end.

    A section's holes are in order, do not overlap, and count their offsets from its start.
    """
    digest, graph, tensors = hashlib.sha256(), bytearray(), []

    def tensor_blocks() -> Iterator[Block]:
        last = 0  # the graph's length at the last hole
        for data, holes in sections:
            digest.update(data)
            end = 0
            for hole in holes:
                graph.extend(data[end : hole.offset])
                tensors.append(tensor := _entry(hole, len(graph) - last))
                validate_tensor(tensor)
                end, last = hole.offset + hole.size, len(graph)
                exact = Exact(np.frombuffer(data, np.uint8)[hole.offset : end], hole.width)
                yield from _cut(hole.quantised or exact, tensor.layouts())
            graph.extend(data[end:])

    encoded = list(in_order(blocks.encode, tensor_blocks()))
    manifest = Manifest(description, digest.hexdigest(), len(graph), tuple(tensors))
    manifest.validate()
    first = _cut(Exact(np.frombuffer(graph, np.uint8), 1), exact_layouts(len(graph), 1))
    frames = [*in_order(blocks.encode, first), *encoded]
    lengths = list(map(len, frames))
    return list(container.encode("package", description.format_version, manifest, lengths, frames))


def _entry(hole: Hole, gap: int) -> Tensor:
    grid = None
    if hole.quantised:
        rows, columns, bases = hole.quantised.coefficients.shape
        grid = Grid(rows, columns, hole.quantised.bases.shape[1], bases)
    return Tensor(hole.name, hole.dtype, hole.shape, gap, hole.size, hole.width, grid)


def _cut(whole: Block, layouts: Iterator[Layout]) -> Iterator[Block]:
    start = 0
    for layout in layouts:
        stop = start + (layout.size if isinstance(layout, ExactLayout) else layout.rows)
        yield whole.part(start, stop)
        start = stop
