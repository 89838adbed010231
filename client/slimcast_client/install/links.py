"""`current`, the symbolic link through which any program can read the active release.

A second link stands ready for the previous release. Going back is then one rename, which a full
disk allows.
"""

from __future__ import annotations

import errno
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Optional

from slimcast_codec.files import sync_folder

CURRENT, _STANDBY = "current", ".standby"
_NO_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)  # as on FAT, which does without


def point_links(folder: Path, active: Optional[Path], previous: Optional[Path]) -> None:
    """Point `current` at `active`, atomically. The targets are relative to `folder`."""
    current, standby = folder / CURRENT, folder / _STANDBY
    if active is None:
        _point(current, None)
    elif _target(current) != active and _point(standby, active):
        if not current.is_symlink():
            _remove(current)
        standby.replace(current)
        sync_folder(folder)
    with suppress(OSError):
        _point(standby, previous)


def _point(link: Path, target: Optional[Path]) -> bool:
    """Make a link that nobody reads, and say whether the file system has links."""
    if target is None or _target(link) != target:
        _remove(link)
        try:
            if target:
                link.symlink_to(target, target_is_directory=True)
        except OSError as error:
            if error.errno not in _NO_LINKS:
                raise
            return False
    return True


def _target(link: Path) -> Optional[Path]:
    return Path(os.readlink(link)) if link.is_symlink() else None


def _remove(link: Path) -> None:
    """Remove a link, or the folder that a copying program made of it."""
    if link.is_dir() and not link.is_symlink():
        shutil.rmtree(link)
    elif os.path.lexists(link):
        link.unlink()
