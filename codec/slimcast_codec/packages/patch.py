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
from slimcast_codec.weights import blocks, prediction
from slimcast_codec.weights.blocks import Block, Exact, Grid, Layout
from slimcast_codec.weights.quantised import Quantised

Kind = Literal["copy", "change", "refine", "predict", "whole"]

PREDICTING_FORMAT = 3
FEW_BYTES = 0.01  # for each coefficient: no prediction beats so small a change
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


def make_patch(base: Package, new: Package, out: BinaryIO, *, predicting: bool = True) -> None:
    """Any two packages have a patch. It is smallest when `new` was packed with that `base`.

    Without `predicting` it may be far larger, but every device that reads `new` can apply it.
    """
    steps, encoded = [], []
    for index, source in enumerate(_sources(base, new)):
        step, frame = PatchStep("whole"), new.encoded_block(index)
        if source is not None and base.encoded_block(source) == frame:
            step, frame = PatchStep("copy", source), b""
        elif source is not None:
            kind, change = encode_change(base.block(source), new.block(index), predicting)
            if len(change) < len(frame):
                step, frame = PatchStep(kind, source), change
        steps.append(step)
        encoded.append(frame)
    predicts = any(step.kind == "predict" for step in steps)
    version = max(new.version, PREDICTING_FORMAT) if predicts else new.version
    own_version = 0 if version == new.version else new.version
    manifest = PatchManifest(base.model_sha256, new.manifest, tuple(steps), own_version)
    container.write(out, "patch", version, manifest, encoded)


def update_bytes(base: Package, new: Package) -> int:
    """Return what a device on `base` fetches: the smaller patch if it pays, or else the package."""
    sizes = []
    for predicting in (False, True):
        make_patch(base, new, patch := io.BytesIO(), predicting=predicting)
        sizes.append(patch.tell())
    return min(sizes) if min(sizes) <= PATCH_PAYS * new.size else new.size


def encode_change(old: Block, new: Block, predicting: bool = True) -> tuple[Kind, bytes]:
    """Return the kind of step and the frame that lead from one block to another of its shape."""
    ways: list[tuple[Kind, bytes]] = []
    if isinstance(old, Exact) or isinstance(new, Exact):
        return "change", blocks.encode(_combine(np.subtract, new, old))
    if len(old.bases) == len(new.bases):
        before, after = (each.coefficients.astype(np.float32).ravel() for each in (old, new))
        kind: Kind = "refine" if before @ after > 2**0.5 * (before @ before) else "change"
        ways.append((kind, blocks.encode(_combine(np.subtract, new, _expected(kind, old)))))
    if predicting and not (ways and len(ways[0][1]) < FEW_BYTES * new.coefficients.size):
        ways.append(("predict", prediction.encode(old, new)))
    return min(ways, key=lambda way: len(way[1])) if ways else ("whole", blocks.encode(new))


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
    has_source = 0 <= step.source < len(base.layouts)
    if step.kind == "predict" and has_source and _same_shape(base.layouts[step.source], layout):
        old = base.block(step.source)
        if isinstance(old, Quantised) and isinstance(layout, Grid):
            return blocks.encode(prediction.decode(frame, old, layout))
    if step.kind == "predict" or not has_source or base.layouts[step.source] != layout:
        raise MalformedError("it names a block that the base does not have")
    if step.kind == "copy":
        return base.encoded_block(step.source)
    expected = _expected(step.kind, base.block(step.source))
    return blocks.encode(_combine(np.add, blocks.decode(frame, layout), expected))


def _expected(kind: Kind, old: Block) -> Block:
    """On a grid of half the step, an unchanged weight has twice its integer."""
    if kind == "refine" and isinstance(old, Quantised):
        return replace(old, coefficients=old.coefficients.astype(np.int16) * np.int16(2))
    return old


def _sources(base: Package, new: Package) -> Iterator[int | None]:
    """For each new block, the base's block of the same tensor and shape, if there is one."""
    places = forerunners(fingerprints(new), fingerprints(base))
    for part, old in enumerate([0, *(None if each is None else each + 1 for each in places)]):
        candidates = iter(() if old is None else base.indices(old))
        for index in new.indices(part):
            source = next(candidates, None)
            fits = source is not None and _same_shape(base.layouts[source], new.layouts[index])
            yield source if fits else None


def _same_shape(old: Layout, new: Layout) -> bool:
    """Say whether two layouts differ in no more than their number of bases."""
    if isinstance(old, Grid) and isinstance(new, Grid):
        return replace(old, bases=new.bases) == new
    return old == new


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
