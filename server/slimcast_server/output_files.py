"""Finding out before minutes of work that the result could not be written."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from slimcast_codec.errors import SlimcastError


def check_destination(output: Path, *given: object) -> None:
    """Whichever of the `given` arguments are paths must not be overwritten."""
    spare(output, (Path(each) for each in given if isinstance(each, str | Path)))
    if output.exists() and not output.is_file():
        raise SlimcastError(f"{output} is not a plain file; give -o a file's name.")
    if not output.parent.is_dir() or not os.access(output.parent, os.W_OK):
        raise SlimcastError(
            f"{output.parent} is not a folder that can be written; give another -o."
        )


def spare(output: Path, inputs: Iterable[Path]) -> None:
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise SlimcastError(f"{output} is an input, which would be lost; give another -o.")
