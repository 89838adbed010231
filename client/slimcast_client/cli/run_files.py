"""`run` on images and tensors: all the answers as one result."""

from __future__ import annotations

import logging
from collections import Counter
from pathlib import Path
from typing import Any, Iterator, Optional, Sequence

import click

from slimcast_client.cli.destinations import drawings_in, refuse_overwrites, refuse_undrawable
from slimcast_client.serving import answers
from slimcast_client.serving.answers import TASKS
from slimcast_client.serving.model import Model
from slimcast_client.serving.run_files import Answer, are_answers, listed, run_file, save_answers
from slimcast_client.system.output_files import check_destination
from slimcast_client.system.terminal import echo_json, echo_table, printable
from slimcast_client.vision.drawing import is_drawing, save_drawing
from slimcast_codec.errors import SlimcastError

log = logging.getLogger(__name__)


def plan_files(
    model: Model,
    inputs: Sequence[Path],
    output: Optional[Path],
    draw: Optional[Path],
    own: Path,
    force: bool,
) -> dict[Path, Path]:
    """Check all that will be written, and return each input's drawing."""
    drawings = drawings_in(draw, inputs) if draw else {}
    refuse_overwrites([*drawings.values(), *([output] if output else [])], inputs, own)
    if output:
        check_destination(output, are_answers, force)
    if draw:
        refuse_undrawable(model)
        draw.mkdir(parents=True, exist_ok=True)
        for drawing in drawings.values():
            check_destination(drawing, is_drawing, force)
    return drawings


def run_on_files(
    name: str,
    model: Model,
    inputs: Sequence[Path],
    output: Optional[Path],
    drawings: dict[Path, Path],
    threshold: float,
    top: int,
    as_json: bool,
) -> None:
    described, failures = model.description, []
    kept: list[Answer] = []
    results: list[dict[str, Any]] = []
    for path in inputs:
        try:
            calls = list(run_file(model, path))
        except (SlimcastError, OSError) as error:
            cause = f"{path}: {error.strerror}." if isinstance(error, OSError) else str(error)
            log.error("%s", cause)
            failures.append({"input": path, "error": cause})
            continue
        for answer, image, batch in calls:
            if image and described.task in TASKS:
                seen = model.decode(batch, image.size, threshold, top)
                if drawings:
                    save_drawing(answers.drawn(described, image, seen), drawings[path])
                results.append({"input": path, **answers.as_json(described, seen)})
            else:
                if drawings:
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


def _results(model: Model, answer: Answer, top: int) -> Iterator[dict[str, Any]]:
    """Yield a result for each sample of a classifier, or one for the call of any other model."""
    described = model.description
    if described.task == "classifier":
        (scores,) = answer.outputs.values()
        for row in scores:
            best = answers.top_classes(described, row, top)
            yield {"input": answer.path, **answers.as_json(described, best)}
    else:
        yield {"input": answer.path, **listed(described, answer.outputs)}


def _echo_results(results: list[dict[str, Any]]) -> None:
    totals = Counter(result["input"] for result in results)
    seen = dict.fromkeys(totals, 0)
    for result in results:
        path = result["input"]
        click.echo(printable(f"{path}[{seen[path]}]" if totals[path] > 1 else str(path)))
        seen[path] += 1
        echo_table(_row(c, "probability") for c in result.get("classes", ()))
        echo_table(_row(a, "share") for a in result.get("areas", ()))
        echo_table(
            (*_row(b, "score"), *(f"{side:4.0f}" for side in b["box"]))
            for b in result.get("boxes", ())
        )
        echo_table(("", *output.values()) for output in result.get("outputs", ()))
        if result.get("boxes") == []:
            click.echo("  nothing found")


def _row(found: dict[str, Any], share: str) -> tuple[str, ...]:
    return "", f"{found[share]:6.1%}", found["name"] or f"class {found['index']}"
