"""`run`."""

from __future__ import annotations

import logging
import os
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterator, Optional, Sequence

import click

from slimcast_client.cli.updating import dir_option
from slimcast_client.device import Device
from slimcast_client.runtimes import RUNTIME_NAMES
from slimcast_client.system.output_files import OutputError, check_destination
from slimcast_client.system.terminal import (
    echo_json,
    echo_table,
    force_option,
    json_option,
    printable,
)
from slimcast_codec.errors import SlimcastError

if TYPE_CHECKING:
    from PIL.Image import Image

    from slimcast_client.runtimes.interface import Tensors
    from slimcast_client.serving.model import Model
    from slimcast_client.serving.run_files import Answer

log = logging.getLogger(__name__)

PATH = click.Path(path_type=Path)


@click.command()
@click.argument("name")
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...", type=PATH)
@dir_option
@click.option("-o", "--output", type=PATH, metavar="OUT.npz", help="Save the outputs, by name.")
@click.option("--draw", type=PATH, metavar="FOLDER", help="Save each image with its boxes or mask.")
@force_option
@click.option("--runtime", type=click.Choice(RUNTIME_NAMES), default="auto", show_default=True)
@click.option(
    "--top", type=click.IntRange(1), default=5, show_default=True, help="Classes to print."
)
@click.option(
    "--threshold",
    type=click.FloatRange(0, 1),
    default=0.25,
    show_default=True,
    help="The score that a box needs.",
)
@json_option
def run(
    name: str,
    inputs: tuple[Path, ...],
    directory: Path,
    output: Optional[Path],
    draw: Optional[Path],
    force: bool,
    runtime: str,
    top: int,
    threshold: float,
    as_json: bool,
) -> None:
    """Run model NAME, or a bundle's NAME/PART, on images, or on tensors in .npy or .npz files.

    A file that cannot be used is named, the others are answered, and the exit code is 1.
    """
    from slimcast_client.serving.run_files import are_answers, run_file, save_answers
    from slimcast_client.vision.drawing import is_drawing

    device, drawings = Device(directory), _drawings(inputs, draw) if draw else {}
    kept: list[Answer] = []
    results: list[dict[str, Any]] = []
    failures = []
    with device.load(name, runtime) as model:
        written = [*drawings.values(), *([output] if output else [])]
        _refuse_overwrites(written, inputs, device.folder(name.partition("/")[0]).path)
        if output:
            check_destination(output, are_answers, force)
        if draw:
            if model.description.task not in ("detector", "segmenter"):
                raise click.UsageError("--draw is for a detector or a segmenter.")
            draw.mkdir(parents=True, exist_ok=True)
            for drawing in drawings.values():
                check_destination(drawing, is_drawing, force)
        for path in inputs:
            try:
                calls = list(run_file(model, path))
            except (SlimcastError, OSError) as error:
                cause = f"{path}: {error.strerror}." if isinstance(error, OSError) else str(error)
                log.error("%s", cause)
                failures.append({"input": path, "error": cause})
                continue
            for answer, image, batch in calls:
                if image and model.description.task in ("detector", "segmenter"):
                    results.append(_seen(model, path, image, batch, threshold, drawings.get(path)))
                else:
                    if draw:
                        log.warning("%s is not an image, so nothing is drawn for it.", path)
                    results += _results(model, answer, top)
                if output:
                    kept.append(answer)
    if output and kept:
        save_answers(kept, output)
    if as_json:
        echo_json(
            {"name": name, "runtime": model.runtime, "results": results, "failures": failures}
        )
    else:
        _echo_results(results)
    if failures:
        left_out = f", and {output} has only the others" if output and kept else ""
        raise SlimcastError(f"{len(failures)} of {len(inputs)} files have no answer{left_out}.")


def _drawings(inputs: Sequence[Path], folder: Path) -> dict[Path, Path]:
    """Name each input's drawing. Inputs of one name are told apart by their places."""
    counts, drawings = Counter(path.stem.casefold() for path in inputs), {}
    for place, path in enumerate(inputs, 1):
        stem = path.stem if counts[path.stem.casefold()] == 1 else f"{path.name}.{place}"
        drawings[path] = folder / f"{stem}.png"
    return drawings


def _refuse_overwrites(results: Sequence[Path], inputs: Sequence[Path], model: Path) -> None:
    """Refuse a result that would replace any input, one of the model's files or another result."""
    read = {_identity(path) for path in inputs}
    written = Counter(map(_identity, results))
    for path in results:
        if _identity(path) in read:
            raise OutputError(f"{path} is an input, which would be lost; give another name.")
        if written[_identity(path)] > 1:
            raise OutputError(f"Two results would be written to {path}; give another name.")
        if _real(model) in _real(path).parents:
            raise OutputError(f"{path} is in the model's own folder; give another name.")


def _identity(path: Path) -> object:
    """Return what all the names of one file have in common, whether or not it exists yet."""
    try:
        found = path.stat()
    except OSError:
        return _real(path)
    return found.st_dev, found.st_ino


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `resolve` raises at a loop of links


def _seen(
    model: Model,
    path: Path,
    image: Image,
    batch: Tensors,
    threshold: float,
    drawing: Optional[Path],
) -> dict[str, Any]:
    """Return a detector's or a segmenter's result for an image, and draw it if asked."""
    import numpy as np

    from slimcast_client.serving.answers import detections_in, mask_in
    from slimcast_client.vision.drawing import save_drawing, with_boxes, with_mask

    if model.description.head:
        found = detections_in(model.description, batch, image.size, threshold)
        if drawing:
            save_drawing(with_boxes(image, found), drawing)
        return {"input": path, "boxes": found}
    mask = mask_in(model.description, batch, image.size)
    if drawing:
        save_drawing(with_mask(image, mask), drawing)
    names, shares = dict(enumerate(model.description.class_names)), np.bincount(mask[mask >= 0])
    areas = [
        {"index": index, "name": names.get(index), "share": float(shares[index] / mask.size)}
        for index in np.argsort(-shares, kind="stable")[: np.count_nonzero(shares)].tolist()
    ]
    return {"input": path, "areas": areas}


def _results(model: Model, answer: Answer, top: int) -> Iterator[dict[str, Any]]:
    """Yield a result for each sample of a classifier, or one for the call of any other model."""
    from slimcast_client.serving.answers import top_classes

    if model.description.task == "classifier":
        (scores,) = answer.outputs.values()
        for row in scores:
            yield {"input": answer.path, "classes": top_classes(model.description, row, top)}
    else:
        outputs = [
            {"name": port.name, "dtype": port.dtype, "shape": _shape(answer.outputs[port.name])}
            for port in model.description.outputs
        ]
        yield {"input": answer.path, "outputs": outputs}


def _shape(output: Any) -> tuple[int, ...]:
    return (len(output),) if isinstance(output, (list, dict)) else tuple(output.shape)


def _echo_results(results: list[dict[str, Any]]) -> None:
    totals = Counter(result["input"] for result in results)
    seen = dict.fromkeys(totals, 0)
    for result in results:
        path = result["input"]
        click.echo(printable(f"{path}[{seen[path]}]" if totals[path] > 1 else str(path)))
        seen[path] += 1
        echo_table(_row(c.probability, c.index, c.name) for c in result.get("classes", ()))
        echo_table(_row(a["share"], a["index"], a["name"]) for a in result.get("areas", ()))
        echo_table(
            (*_row(b.score, b.index, b.name), *(f"{side:4.0f}" for side in b.box))
            for b in result.get("boxes", ())
        )
        echo_table(("", *output.values()) for output in result.get("outputs", ()))
        if result.get("boxes") == []:
            click.echo("  nothing found")


def _row(share: float, index: int, name: Optional[str]) -> tuple[str, ...]:
    return "", f"{share:6.1%}", name or f"class {index}"


COMMANDS = [run]
