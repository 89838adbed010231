"""Patches between packages. They work on decoded blocks, so zstd's exact bytes never matter."""

from __future__ import annotations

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
from slimcast_codec.packages.package import Package
from slimcast_codec.weights import blocks
from slimcast_codec.weights.blocks import Block, Exact, Layout
from slimcast_codec.weights.quantised import Quantised


class PatchStep(Struct, frozen=True, array_like=True):
    """How to get one block of the new package."""

    kind: Literal["copy", "change", "refine", "whole"]
    source: int = 0  # the base's block, to copy or to change


class PatchManifest(Struct, frozen=True):
    base_model_sha256: str
    manifest: Manifest
    steps: Tuple[PatchStep, ...]


def make_patch(base: Package, new: Package, out: BinaryIO) -> None:
    """Any two packages have a patch. It is small when `new` was packed on `base`'s grids."""
    steps, frames = [], []
    for index, source in enumerate(_sources(base, new)):
        step, frame = PatchStep("whole"), new.encoded_block(index)
        if source is not None and base.encoded_block(source) == frame:
            step, frame = PatchStep("copy", source), b""
        elif source is not None:
            block, old = new.block(index), base.block(source)
            for way in (PatchStep("change", source), PatchStep("refine", source)):
                if way.kind == "change" or isinstance(old, Quantised):
                    change = blocks.encode(_combine(np.subtract, block, _expected(way, old)))
                    if len(change) < len(frame):
                        step, frame = way, change
        steps.append(step)
        frames.append(frame)
    manifest = PatchManifest(base.model_sha256, new.manifest, tuple(steps))
    container.write(out, "patch", new.version, manifest, frames)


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
        frames = [
            _apply(step, source.encoded_block(index), layout, base)
            for index, (step, layout) in enumerate(zip(header.steps, layouts))
        ]
    container.write(out, "package", source.version, header.manifest, frames)


def _apply(step: PatchStep, frame: bytes, layout: Layout, base: Package) -> bytes:
    if step.kind == "whole":
        return frame
    if not 0 <= step.source < len(base.layouts) or base.layouts[step.source] != layout:
        raise WrongBaseError("it needs a block that the base does not have")
    old = base.encoded_block(step.source)
    if step.kind == "copy":
        return old
    expected = _expected(step, blocks.decode(old, layout))
    return blocks.encode(_combine(np.add, blocks.decode(frame, layout), expected))


def _expected(step: PatchStep, old: Block) -> Block:
    """On a grid of half the step, an unchanged weight has twice its integer."""
    if step.kind == "refine" and isinstance(old, Quantised):
        return replace(old, coefficients=old.coefficients.astype(np.int16) * np.int16(2))
    return old


def _sources(base: Package, new: Package) -> Iterator[int | None]:
    """For each new block, the base's block of the same tensor and layout, if there is one."""
    parts = {tensor.name: part for part, tensor in enumerate(base.manifest.tensors, 1)}
    for part in range(len(new.manifest.tensors) + 1):
        old = parts.get(new.manifest.tensors[part - 1].name) if part else 0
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
