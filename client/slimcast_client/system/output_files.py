"""Finding out, before any work, whether a result can be written without losing something else."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Callable, Iterable, Optional

from slimcast_codec.errors import SlimcastError

OPENING_BYTES = 4096


class OutputError(SlimcastError):
    """The result cannot be written where it was asked for."""


def check_destination(output: Path, is_own: Callable[[Path], bool], force: bool) -> None:
    """Without `force`, replace only a file that is empty or `is_own`: of the command's own kind."""
    if output.exists() and not output.is_file():
        raise OutputError(f"{output} is not a plain file; give a file's name.")
    if not output.parent.is_dir() or not os.access(output.parent, os.W_OK):
        raise OutputError(f"{output.parent} is not a folder that can be written; give another.")
    foreign = output.is_symlink() or (
        output.exists() and output.stat().st_size and not is_own(output)
    )
    if foreign and not force:
        raise OutputError(
            f"{output} exists, and is not an earlier output of this command, so it would be lost; "
            "give another name, or --force to replace it."
        )


def refuse_inputs(output: Path, inputs: Iterable[Optional[Path]]) -> None:
    """Refuse to write over an input, even by force."""
    if output.exists() and any(each and each.exists() and output.samefile(each) for each in inputs):
        raise OutputError(f"{output} is an input, which would be lost; give another name.")


def opening(path: Path) -> bytes:
    """Return the first bytes of a file, by which its kind is known."""
    with path.open("rb") as file:
        return file.read(OPENING_BYTES)
