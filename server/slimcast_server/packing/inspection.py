"""`unpack` and `inspect`, for one package."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

from slimcast_client.system import (
    check_destination,
    layer_precision,
    precision_name,
)
from slimcast_codec.files import atomic_write, has_contents
from slimcast_codec.packages.description import (
    Change,
    Drift,
    Head,
    Int8Form,
    Maps,
    Port,
    Precision,
    Preprocessing,
    TaskName,
)
from slimcast_codec.packages.manifest import Tensor
from slimcast_codec.packages.package import Package
from slimcast_codec.packages.rebuild import rebuild


@dataclass(frozen=True)
class Unpacked:
    path: Path
    bytes: int
    model_sha256: str


@dataclass(frozen=True)
class LayerSummary:
    name: str
    shape: tuple[int, ...]
    widths: tuple[int, int] | None  # before and after pruning
    dtype: str
    precision: str  # that it computes in: "fp32", "fp16" or "int8"
    exact: bool
    bases: int | None  # None for a tensor that is kept exactly or has no kernels
    taps: int | None  # the most bases that its kernels could have
    bytes: int
    bits_per_weight: float
    share: float  # of the package


@dataclass(frozen=True)
class Inspection:
    format_version: int
    bytes: int
    original_bytes: int
    ratio: float
    model_bytes: int
    model_sha256: str
    runs_in: str  # the next two in words, as every command names them
    precision: Precision  # of whatever is not in integers
    int8: Int8Form | None
    task: TaskName
    head: Head | None
    maps: Maps | None
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    preprocessing: Preprocessing | None
    class_names: tuple[str, ...]
    kept_classes: tuple[int, ...]  # empty unless the model was pruned to some of its classes
    drift: Drift | None
    changes: tuple[Change, ...]  # what the model had lost before it was packed
    layers: tuple[LayerSummary, ...]
    other_bytes: int  # the graph, vectors such as biases, and the description


def unpack(package: Path, output: Path, force: bool) -> Unpacked:
    with Package(package) as opened:
        contents = opened.model_sha256, opened.model_bytes
        check_destination(output, lambda path: has_contents(path, *contents), force)
        with atomic_write(output) as out:
            rebuild(opened, out)
    return Unpacked(output, opened.model_bytes, opened.model_sha256)


def inspect(package: Path) -> Inspection:
    """Say what a package holds, from its manifest alone."""
    with Package(package) as opened:
        layers = tuple(
            _summarise(tensor, opened.stored_bytes(part), opened)
            for part, tensor in enumerate(opened.manifest.tensors, 1)
            if len(tensor.shape) > 1
        )
    described = opened.description
    return Inspection(
        format_version=opened.version,
        bytes=opened.size,
        original_bytes=described.original_bytes,
        ratio=described.original_bytes / opened.size,
        model_bytes=opened.model_bytes,
        model_sha256=opened.model_sha256,
        runs_in=precision_name(opened.manifest),
        precision=described.precision,
        int8=described.int8,
        task=described.task,
        head=described.head,
        maps=described.maps,
        inputs=described.inputs,
        outputs=described.outputs,
        preprocessing=described.preprocessing,
        class_names=described.class_names,
        kept_classes=described.kept_classes,
        drift=described.drift,
        changes=described.changes,
        layers=layers,
        other_bytes=opened.size - sum(layer.bytes for layer in layers),
    )


def _summarise(tensor: Tensor, stored: int, package: Package) -> LayerSummary:
    kernels = tensor.grid if tensor.grid and tensor.grid.taps > 1 else None
    return LayerSummary(
        name=tensor.name,
        shape=tensor.shape,
        widths=package.description.widths.get(tensor.name),
        dtype=tensor.dtype,
        precision=layer_precision(tensor, package.description),
        exact=tensor.grid is None,
        bases=kernels.bases if kernels else None,
        taps=kernels.taps if kernels else None,
        bytes=stored,
        bits_per_weight=8 * stored / math.prod(tensor.shape),
        share=stored / package.size,
    )
