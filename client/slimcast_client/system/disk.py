"""Folders that survive a power cut, and locks that a killed process lets go of."""

from __future__ import annotations

import errno
import fcntl
import logging
import os
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator, Optional

from slimcast_codec.files import atomic_write, sync_folder

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)

log = logging.getLogger(__name__)


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def replace_or_overwrite(path: Path, text: bytes, spare: int, mode: int = 0o666) -> None:
    """Replace a file with `text` and `spare` spaces, or on a full disk, write over it in place.

    That can be torn, so the file needs a checksum and a second copy.
    """
    try:
        with atomic_write(path, mode) as out:
            out.write(text + b" " * spare)
    except OSError as error:
        if error.errno not in NO_ROOM or not path.is_file():
            raise
        with path.open("r+b") as out:
            out.write(text.ljust(path.stat().st_size))
            out.flush()
            os.fsync(out.fileno())


@contextmanager
def locked(path: Path, waiting: Optional[str] = None) -> Iterator[None]:
    """Hold a lock file against other processes and threads. `waiting` is logged if one has it."""
    make_folder(path.parent)
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if waiting:
                log.info(waiting)
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


@contextmanager
def locked_if_free(path: Path) -> Iterator[bool]:
    """Take a lock file without waiting, and yield whether that worked."""
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            taken = True
        except BlockingIOError:
            taken = False
        yield taken
