"""Patches between packages. They work on decoded blocks, so zstd's exact bytes never matter."""

from __future__ import annotations

import io
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, Callable, Iterator, Literal, Tuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from slimcast_codec.errors import MalformedError, WrongBaseError
from slimcast_codec.packages import container
from slimcast_codec.packages.container import Container
from slimcast_codec.packages.manifest import Manifest
from slimcast_codec.packages.matching import fingerprints, forerunners
from slimcast_codec.packages.package import Package
from slimcast_codec.weights import blocks, frames
from slimcast_codec.weights.blocks import Block, Exact, Grid, Layout
from slimcast_codec.weights.quantised import Quantised

Kind = Literal["copy", "change", "refine", "coarsen", "whole"]

COARSENING_FORMAT = 3
PATCH_PAYS = 0.8  # of the whole's size; above it, a patch is not worth a second way to fail


class PatchStep(Struct, frozen=True, array_like=True):
    """How to get one block of the new package."""

    kind: Kind
    source: int = 0  # the base's block, to copy or to change


class PatchManifest(Struct, frozen=True, omit_defaults=True):
    base_model_sha256: str
    manifest: Manifest
    steps: Tuple[PatchStep, ...]
    package_version: int = 0  # where it is not the patch's own


def make_patch(base: Package, new: Package, out: BinaryIO, *, coarsening: bool = True) -> None:
    """Any two packages have a patch. It is small when `new` was packed on `base`'s grids.

    Without `coarsening` it may be larger, but every device that reads `new` can apply it.
    """
    steps, encoded = [], []
    for index, source in enumerate(_sources(base, new)):
        step, frame = PatchStep("whole"), new.encoded_block(index)
        if source is not None and base.encoded_block(source) == frame:
            step, frame = PatchStep("copy", source), b""
        elif source is not None:
            kind, change = encode_change(base.block(source), new.block(index), coarsening)
            if len(change) < len(frame):
                step, frame = PatchStep(kind, source), change
        steps.append(step)
        encoded.append(frame)
    coarsens = any(step.kind == "coarsen" for step in steps)
    version = max(new.version, COARSENING_FORMAT) if coarsens else new.version
    own_version = 0 if version == new.version else new.version
    manifest = PatchManifest(base.model_sha256, new.manifest, tuple(steps), own_version)
    container.write(out, "patch", version, manifest, encoded)


def update_bytes(base: Package, new: Package) -> int:
    """Return what a device on `base` fetches: the smaller patch if it pays, or else the package."""
    sizes = []
    for coarsening in (False, True):
        make_patch(base, new, patch := io.BytesIO(), coarsening=coarsening)
        sizes.append(patch.tell())
    return min(sizes) if min(sizes) <= PATCH_PAYS * new.size else new.size


def encode_change(old: Block, new: Block, coarsening: bool = True) -> tuple[Kind, bytes]:
    """Return the kind of step and the frame that lead from one block to another of its layout."""
    kind = _kind(old, new, coarsening)
    change = _combine(np.subtract, new, _expected(kind, old))
    if kind != "coarsen":
        return kind, blocks.encode(change)
    assert isinstance(old, Quantised) and isinstance(change, Quantised)
    # An odd integer lies halfway between two new ones. Which of them it takes is a coin toss, so
    # that is stored as a bare bit, and both count as no move.
    moves, odd = change.coefficients, (old.coefficients & 1).astype(bool)
    up = odd & (moves > 0)
    moves = moves - up
    tosses = np.packbits(up[odd & (moves == 0)]).tobytes()
    streams = blocks.encode_quantised(replace(change, coefficients=moves))
    return kind, frames.compress([frames.count(len(tosses)), tosses, *streams])


def apply_patch(base: Package, patch: Path, out: BinaryIO) -> None:
    """Write a package with the new one's contents, though not always with its bytes.

    It rebuilds to the same model, and the next patch applies to it.
    """
    with Container(patch, "patch") as source, source.naming_errors():
        header = source.read_manifest(PatchManifest)
        if header.base_model_sha256 != base.model_sha256:
            raise WrongBaseError("it is a patch for another package")
        header.manifest.validate()
        layouts = [layout for part in header.manifest.layouts() for layout in part]
        if not len(layouts) == len(header.steps) == len(source.block_lengths):
            raise MalformedError("its frames do not match its manifest")
        if not 0 <= header.package_version <= source.version:
            raise MalformedError("its package's version is not one that it can hold")
        encoded = [
            _apply(step, source.encoded_block(index), layout, base)
            for index, (step, layout) in enumerate(zip(header.steps, layouts))
        ]
    container.write(
        out, "package", header.package_version or source.version, header.manifest, encoded
    )


def _apply(step: PatchStep, frame: bytes, layout: Layout, base: Package) -> bytes:
    if step.kind == "whole":
        return frame
    if not 0 <= step.source < len(base.layouts) or base.layouts[step.source] != layout:
        raise WrongBaseError("it needs a block that the base does not have")
    old = base.encoded_block(step.source)
    if step.kind == "copy":
        return old
    before = blocks.decode(old, layout)
    change = (
        _with_tosses(frame, layout, before)
        if step.kind == "coarsen"
        else blocks.decode(frame, layout)
    )
    return blocks.encode(_combine(np.add, change, _expected(step.kind, before)))


def _with_tosses(frame: bytes, layout: Layout, old: Block) -> Quantised:
    """Decode a `coarsen` frame to each integer's move from half the old one, rounded down."""
    if not (isinstance(old, Quantised) and isinstance(layout, Grid)):
        raise MalformedError("it coarsens a block that has no grid")
    cursor = frames.Cursor(frame)
    tosses = cursor.take(cursor.count(old.coefficients.size))
    change = blocks.decode_quantised(cursor, layout)
    cursor.finish()
    moves, odd = change.coefficients, (old.coefficients & 1).astype(bool)
    up, tied = odd & (moves > 0), odd & (moves == 0)
    count = int(np.count_nonzero(tied))
    if len(tosses) != -(-count // 8):
        raise MalformedError("a block's bits do not match its base's odd integers")
    up[tied] = np.unpackbits(tosses, count=count)
    return replace(change, coefficients=moves + up)


def _kind(old: Block, new: Block, coarsening: bool) -> Kind:
    """Tell from the integers whether the grid's step has been halved, doubled or kept."""
    if isinstance(old, Exact) or isinstance(new, Exact):
        return "change"
    before, after = (each.coefficients.astype(np.float32).ravel() for each in (old, new))
    shared, energy = float(before @ after), float(before @ before)
    if shared > 2**0.5 * energy:
        return "refine"
    # Unrelated weights have no use for a newer format, whatever it might save them by chance.
    is_related = shared**2 > energy * float(after @ after) / 4
    return "coarsen" if coarsening and is_related and shared < energy / 2**0.5 else "change"


def _expected(kind: Kind, old: Block) -> Block:
    """An unchanged weight has twice its integer on a finer grid, and half on a coarser one."""
    if kind == "change" or isinstance(old, Exact):
        return old
    integers = old.coefficients.astype(np.int16)
    return replace(old, coefficients=integers << 1 if kind == "refine" else integers >> 1)


def _sources(base: Package, new: Package) -> Iterator[int | None]:
    """For each new block, the base's block of the same tensor and layout, if there is one."""
    places = forerunners(fingerprints(new), fingerprints(base))
    for part, old in enumerate([0, *(None if each is None else each + 1 for each in places)]):
        candidates = iter(() if old is None else base.indices(old))
        for index in new.indices(part):
            source = next(candidates, None)
            fits = source is not None and base.layouts[source] == new.layouts[index]
            yield source if fits else None


def _combine(operation: Callable[..., NDArray[Any]], first: Block, second: Block) -> Block:
    """Add or subtract the integers, which wrap around. All else is XORed, which undoes itself."""
    if isinstance(first, Exact):
        assert isinstance(second, Exact)
        return Exact(first.data ^ second.data, first.width)
    assert isinstance(second, Quantised)
    units = first.units
    if units and second.units:
        units = _xor(units[0], second.units[0]), _xor(units[1], second.units[1])
    return Quantised(
        first.bases ^ second.bases,
        _xor(first.row_factors, second.row_factors),
        _xor(first.column_factors, second.column_factors),
        operation(first.coefficients, second.coefficients),
        units,
    )


def _xor(first: NDArray[np.float32], second: NDArray[np.float32]) -> NDArray[np.float32]:
    return (first.view(np.uint32) ^ second.view(np.uint32)).view(np.float32)
