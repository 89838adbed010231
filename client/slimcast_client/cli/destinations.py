"""Where `run` writes, and where it must not."""

from __future__ import annotations

import os
from collections import Counter
from pathlib import Path
from typing import Sequence

import click

from slimcast_client.serving.answers import TASKS
from slimcast_client.serving.model import Model
from slimcast_client.system.output_files import OutputError


def drawings_in(folder: Path, inputs: Sequence[Path]) -> dict[Path, Path]:
    """Name each input's drawing. Inputs of one name are told apart by their places."""
    counts, drawings = Counter(path.stem.casefold() for path in inputs), {}
    for place, path in enumerate(inputs, 1):
        stem = path.stem if counts[path.stem.casefold()] == 1 else f"{path.name}.{place}"
        drawings[path] = folder / f"{stem}.png"
    return drawings


def refuse_undrawable(model: Model) -> None:
    if model.description.task not in TASKS:
        raise click.UsageError("--draw is for a classifier, a detector or a segmenter.")


def refuse_overwrites(results: Sequence[Path], inputs: Sequence[Path], model: Path) -> None:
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
