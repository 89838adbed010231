"""`pack`, `unpack` and `inspect`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import click

from slimcast_client.system import (
    echo_json,
    echo_table,
    force_option,
    human_bytes,
    json_option,
    printable,
)
from slimcast_codec.packages.description import (
    MEASURES,
    Change,
    Drift,
    Int8Form,
    Port,
)
from slimcast_codec.releases.targets import TARGETS
from slimcast_server.cli import bundles
from slimcast_server.cli.model_options import PATH, choice, model_options, pop_image_options
from slimcast_server.cli.progress import progress_bar

if TYPE_CHECKING:
    from slimcast_server.fidelity import Fidelity
    from slimcast_server.packing import Inspection, Packed, PackedVariants

NOTABLE_SHARE = 0.005  # of the weights: left exact, they are a twentieth of a typical package
UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "ki": 2**10, "mi": 2**20, "gi": 2**30}

labels_option = click.option(
    "--labels",
    type=PATH,
    help="The samples' labels, if they are not stored with the samples: a CSV file, COCO's "
    "JSON, or a folder of YOLO text files or of masks.",
)


def byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?((?:[kmg]i?)?)b?", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 2MB, 1.5MiB or 800kB.")
    return round(float(match[1]) * UNITS[match[2]])


@click.command()
@click.argument("model", type=PATH)
@click.option("-o", "--output", type=PATH, required=True, help="The package to write.")
@click.option(
    "--data",
    type=PATH,
    help="Samples like the model's real inputs: a video, a folder of images and videos, or a "
    ".npy or .npz file. They need no labels.",
)
@labels_option
@click.option(
    "--max-drift",
    type=float,
    help="The largest drift to accept. Drift is how far the packed model's outputs are from "
    "the original's. With --ratio or --size, inf accepts any loss.  [default: depends on "
    "the task]",
)
@click.option("--ratio", type=float, help="Make the package this many times smaller than MODEL.")
@click.option(
    "--size",
    type=byte_count,
    metavar="SIZE",
    help="Make the package fit in this size, such as 2MB.",
)
@click.option(
    "--lossless", is_flag=True, help="Keep the model exactly as it is. This needs no samples."
)
@click.option(
    "--base",
    type=PATH,
    help="The previous release's package. The new one stays close to it, so that devices fetch "
    "a small patch.",
)
@click.option(
    "--for",
    "targets",
    metavar="TARGETS",
    help="Make a variant for each kind of device in this list, such as cpu,jetpack7:int8. The "
    f"targets are {', '.join(TARGETS)}. Add :int8, :fp16 or :fp32 to choose a target's precision.  "
    "[default: as in --base]",
)
@click.option(
    "--fp16/--fp32",
    default=None,
    help="Compute in FP16, and keep the inputs and outputs in FP32.  [default: as in --base, or "
    "else FP32]",
)
@click.option(
    "--int8",
    type=choice(Literal[Int8Form, "off"]),
    help="Compute in INT8 for faster inference: cpu for ONNX Runtime, or tensorrt for "
    "TensorRT.  [default: as in --base, or else off]",
)
@model_options
@force_option
@json_option
def pack(as_json: bool, **options: Any) -> None:
    """Compress an ONNX model into a package, and measure what that costs in accuracy."""
    from slimcast_server import packing

    images = pop_image_options(options)
    with progress_bar() as progress:
        packed = packing.pack(**options, preprocess=images, progress=progress)
    echo_json(packed) if as_json else echo_packed(packed)


@click.command()
@click.argument("package", type=PATH)
@click.option(
    "-o",
    "--output",
    type=PATH,
    required=True,
    help="The ONNX file to write, or the folder for a bundle.",
)
@click.option(
    "--for", "target", metavar="TARGET", help="The variant to rebuild, if the package has several."
)
@force_option
@json_option
def unpack(package: Path, output: Path, target: str | None, force: bool, as_json: bool) -> None:
    """Rebuild a package's ONNX model, or a bundle's files, exactly as a device does."""
    from slimcast_server import packing

    if packing.is_bundle(package):
        bundled = packing.unpack_bundle(package, output, target=target, force=force)
        return echo_json(bundled) if as_json else bundles.echo_bundled(bundled)
    unpacked = packing.unpack(package, output, target=target, force=force)
    if as_json:
        echo_json(unpacked)
    else:
        size = human_bytes(unpacked.bytes)
        click.echo(printable(f"Wrote {output}: {size}, SHA-256 {unpacked.model_sha256}."))


@click.command()
@click.argument("package", type=PATH)
@json_option
def inspect(package: Path, as_json: bool) -> None:
    """Show what a package or a bundle holds and where its bytes go, without rebuilding it."""
    from slimcast_server import packing

    if packing.is_bundle(package) or packing.has_variants(package):
        found = packing.inspect_bundle(package)
        return echo_json(found) if as_json else bundles.echo_bundle(found, echo_inspection)
    inspection = packing.inspect(package)
    echo_json(inspection) if as_json else echo_inspection(inspection)


def echo_packed(packed: Packed | PackedVariants) -> None:
    from slimcast_server.packing import PackedVariants

    if not isinstance(packed, PackedVariants):
        return echo_table([("package", packed.path), *_packed_rows(packed)])
    size = f"{human_bytes(packed.bytes)}, of which a device fetches only its own variant"
    echo_table([("package", packed.path), ("size", size)])
    for target, variant in packed.variants.items():
        click.echo()
        echo_table([("variant", target), *_packed_rows(variant)])


def _packed_rows(packed: Packed) -> list[tuple[str, object]]:
    rows: list[tuple[str, object]] = [
        ("size", _savings(packed)),
        ("task", packed.task),
        *change_rows(packed.changes),
        *([("scenes", packed.drift.scenes.count)] if packed.drift and packed.drift.scenes else []),
        ("drift", _drift(packed.drift)),
    ]
    for left in (each for each in packed.exact if each.share >= NOTABLE_SHARE):
        more = f" and {len(left.tensors) - 1} more" * (len(left.tensors) > 1)
        names = f"{left.tensors[0]}{more}"
        rows.append(("exact", f"{left.share:.1%} of the weights, {left.reason}: {names}"))
    layers = f": {len(packed.int8_layers)} layers in INT8" if packed.int8 else ""
    rows.append(("runs in", packed.runs_in + layers))
    if packed.built_by:
        rows.append(("trial build", f"passed in {packed.built_by} on this computer; not run"))
    if packed.fidelity:
        rows += _figure_rows(packed.fidelity, packed.task)
    if packed.patch_bytes == packed.bytes:
        rows.append(("patch", "none would pay, so devices fetch the whole package"))
    elif packed.patch_bytes is not None:
        share = packed.patch_bytes / packed.bytes
        rows.append(("patch", f"{human_bytes(packed.patch_bytes)}, {share:.1%} of the package"))
    return rows


def _figure_rows(found: Fidelity, task: str) -> Iterator[tuple[str, str]]:
    if boxes := found.boxes:
        yield "boxes", f"{boxes.kept} kept, {boxes.lost} lost, {boxes.added} added"
    if found.same_pixels:
        yield "pixels", f"{found.same_pixels.value:.1%} unchanged"
    if found.agreement and task == "classifier":
        yield "answers", f"{found.agreement.value:.1%} unchanged"
    elif found.agreement:
        figure = "mAP50-95" if task == "detector" else "mIoU"
        yield "agreement", f"{100 * found.agreement.value:.1f} ({figure} against the original)"
    for shape in found.shapes:
        against = f"({shape.kind} mAP50-95 against the original)"
        yield f"{shape.kind} agreement", f"{100 * shape.agreement.value:.1f} {against}"
    for score in filter(None, [found.score, *(shape.score for shape in found.shapes)]):
        yield score.name, f"{100 * score.rebuilt.value:.1f}, from {100 * score.original.value:.1f}"
    for top1 in found.accuracy[:1]:
        yield "top-1", f"{top1.rebuilt.value:.1%}, from {top1.original.value:.1%}"


def echo_inspection(found: Inspection) -> None:
    head = f" ({found.head})" if found.head else ""
    names = f", {len(found.class_names)} class names" if found.class_names else ""
    names += f", {len(found.kept_classes)} of the classes kept" if found.kept_classes else ""
    echo_table(
        [
            ("size", _savings(found)),
            *change_rows(found.changes),
            ("drift", _drift(found.drift)),
            ("model", f"{human_bytes(found.model_bytes)}, {found.runs_in}"),
            ("SHA-256", found.model_sha256),
            ("task", f"{found.task}{head}{names}"),
            *(("input", _port(port)) for port in found.inputs),
            *(("output", _port(port)) for port in found.outputs),
            *([("images", str(found.preprocessing))] if found.preprocessing else []),
            ("format", f"version {found.format_version}"),
        ]
    )
    rows = [("layer", "shape", "width", "runs in", "bases", "bits/weight", "size", "share")]
    for layer in found.layers:
        bases = f"{layer.bases} of {layer.taps}" if layer.bases else "exact" if layer.exact else "-"
        cost = (f"{layer.bits_per_weight:.2f}", human_bytes(layer.bytes), f"{layer.share:.1%}")
        width = "{1} of {0}".format(*layer.widths) if layer.widths else "-"
        shape = "x".join(map(str, layer.shape))
        rows.append((layer.name, shape, width, layer.precision.upper(), bases, *cost))
    rest = (human_bytes(found.other_bytes), f"{found.other_bytes / found.bytes:.1%}")
    rows.append(("(graph, biases, description)", "", "", "", "", "", *rest))
    pruned = any(layer.widths for layer in found.layers)
    click.echo()
    echo_table(rows if pruned else [(*row[:2], *row[3:]) for row in rows])


def change_rows(changes: Iterable[Change]) -> list[tuple[str, str]]:
    """Show what a model lost before it was packed, which its drift leaves out."""
    return [(f"cost of {change.step}", str(change)) for change in changes]


def _savings(result: Packed | Inspection) -> str:
    sizes = f"{human_bytes(result.bytes)}, from {human_bytes(result.original_bytes)}"
    return f"{sizes}: {result.ratio:.1f} times smaller"


def _drift(drift: Drift | None) -> str:
    if drift is None:
        return "none: lossless"
    return f"{drift.value:.3g} ({MEASURES[drift.measure]}) {drift.evidence}"


def _port(port: Port) -> str:
    sides = ["..."] if port.shape is None else ["?" if s is None else str(s) for s in port.shape]
    return f"{port.name}: {port.dtype} ({', '.join(sides)})"


COMMANDS = [pack, unpack, inspect]
