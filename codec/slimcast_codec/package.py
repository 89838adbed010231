"""Reading and writing `.slim` packages. The format is in docs/package-format.md."""

from __future__ import annotations

import hashlib
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO, Iterator, Sequence

import numpy as np

from slimcast_codec import blocks, container
from slimcast_codec.blocks import Block, Exact, ExactLayout, Grid, Layout
from slimcast_codec.container import FORMAT_VERSION, Container
from slimcast_codec.description import Description
from slimcast_codec.errors import MalformedError
from slimcast_codec.manifest import Manifest, Tensor, exact_layouts
from slimcast_codec.quantised import Quantised

__all__ = ["FORMAT_VERSION", "Hole", "Package", "write_package"]


class Package:
    """An open package, to be used in a `with` block. Opening checks all but the blocks' insides.

    Its contents come in parts: part 0 is the graph, and part `i + 1` is `manifest.tensors[i]`.
    """

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        with ExitStack() as stack:
            self.container = Container(
                stack.enter_context(self.path.open("rb")), self.path, "package"
            )
            with self.container.naming_errors():
                self.manifest = self.container.manifest(Manifest)
                self.manifest.validate()
                parts = self.manifest.layouts()
                self.layouts = [layout for part in parts for layout in part]
                if len(self.layouts) != len(self.container.block_lengths):
                    raise MalformedError("its frames do not match its manifest")
            self._starts = list(accumulate(map(len, parts), initial=0))
            self._stack = stack.pop_all()
        self.description = self.manifest.description
        self.model_sha256 = self.manifest.model_sha256
        self.model_bytes = self.manifest.model_bytes
        self.size, self.version = self.container.size, self.container.version

    def __enter__(self) -> Package:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def indices(self, part: int) -> range:
        """The numbers of a part's blocks."""
        return range(self._starts[part], self._starts[part + 1])

    def block(self, index: int) -> Block:
        with self.container.naming_errors():
            return blocks.decode(self.container.block(index), self.layouts[index])

    def stored_bytes(self, part: int) -> int:
        return sum(self.container.block_lengths[index] for index in self.indices(part))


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


def write_package(
    out: BinaryIO, model: bytes, holes: Sequence[Hole], description: Description
) -> None:
    """Write the package that rebuilds to `model`. Holes are in order and do not overlap."""
    data = np.frombuffer(model, np.uint8)
    ends = [0, *(hole.offset + hole.size for hole in holes)]
    starts = [*(hole.offset for hole in holes), len(model)]
    graph = np.concatenate([data[end:start] for end, start in zip(ends, starts)])
    tensors = tuple(_entry(hole, hole.offset - end) for hole, end in zip(holes, ends))
    manifest = Manifest(description, hashlib.sha256(model).hexdigest(), len(graph), tensors)
    manifest.validate()
    encoded = list(_encode(Exact(graph, 1), exact_layouts(len(graph), 1)))
    for hole, tensor in zip(holes, tensors):
        whole = hole.quantised or Exact(data[hole.offset : hole.offset + hole.size], hole.width)
        encoded += _encode(whole, tensor.layouts())
    container.write(out, "package", description.format_version, manifest, encoded)


def _entry(hole: Hole, gap: int) -> Tensor:
    grid = None
    if hole.quantised:
        rows, columns, bases = hole.quantised.coefficients.shape
        grid = Grid(rows, columns, hole.quantised.bases.shape[1], bases)
    return Tensor(hole.name, hole.dtype, hole.shape, gap, hole.size, hole.width, grid)


def _encode(whole: Block, layouts: Iterator[Layout]) -> Iterator[bytes]:
    start = 0
    for layout in layouts:
        stop = start + (layout.size if isinstance(layout, ExactLayout) else layout.rows)
        yield blocks.encode(whole.part(start, stop))
        start = stop
