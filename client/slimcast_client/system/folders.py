"""The one folder scanner, so that every command sees the same files."""

from __future__ import annotations

import os
import unicodedata
from itertools import islice
from pathlib import Path
from typing import Iterator

from slimcast_codec.errors import SlimcastError

MAX_ENTRIES = 5_000_000  # four times ImageNet
# Beside hidden files, what archivers, NASes and desktops keep for themselves.
_NOT_SAMPLES = frozenset(
    """
    __macosx __pycache__ @eadir @recycle @recently-snapshot @__thumb @tmp #recycle #snapshot
    $recycle.bin recycler lost+found
    """.split()  # noqa: SIM905
) | {"system volume information", "network trash folder", "temporary items"}


def plain(name: str) -> str:
    """Return a name as it is compared: in one case, and however macOS or Windows spelled it."""
    return unicodedata.normalize("NFC", name).casefold()


def list_files(root: Path) -> list[str]:
    """List the files at any depth, relative to `root`, with each folder's entries in order."""
    entries = list(islice(_walk(root, "", ()), MAX_ENTRIES + 1))
    if len(entries) > MAX_ENTRIES:
        raise SlimcastError(f"{root} holds over {MAX_ENTRIES} files; give a smaller folder.")
    return [name for name in entries if not name.endswith("/")]


def _walk(folder: Path, prefix: str, above: tuple[Path, ...]) -> Iterator[str]:
    """Yield files, and folders with a slash. Links are followed, unless they lead back up."""
    real = folder.resolve()
    if any(real in (each, *each.parents) for each in above):
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if not entry.name.startswith(".") and plain(entry.name) not in _NOT_SAMPLES:
            if entry.is_dir():
                yield (name := f"{prefix}{entry.name}/")
                yield from _walk(Path(entry), name, (*above, real))
            else:
                yield prefix + entry.name
