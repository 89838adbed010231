"""Telling the user's own programs that the served files have changed.

The state counts the switches. A file beside it holds the command, and the last switch that the
command ran to its end for. So a switch that a kill or a failure left untold is told later.
"""

from __future__ import annotations

import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Optional, Sequence, Tuple

import msgspec
from msgspec.structs import replace

from slimcast_client.disk import locked_if_free, replace_or_overwrite
from slimcast_client.errors import OnSwitchError
from slimcast_client.install import commands
from slimcast_client.install.folder import ModelFolder
from slimcast_client.install.state import State
from slimcast_codec.documents import Document, DocumentError, decode

_SPARE_BYTES = 100  # into which the file can grow on a full disk

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OnSwitch:
    """A program and its arguments, run without a shell after each switch. Empty means none."""

    command: Sequence[str]
    timeout: float = 300

    def __post_init__(self) -> None:
        if self.command:
            commands.require_runnable(self.command, self.timeout, "on-switch")


class _Remembered(Document, frozen=True):
    command: Tuple[bytes, ...]  # bytes, since a path may not be UTF-8
    cwd: bytes
    timeout: float
    told: str


class Announcer:
    """Runs the command that a model's folder remembers, whenever it is due."""

    def __init__(self, folder: ModelFolder) -> None:
        self._folder, self._file = folder, folder.path / "on-switch.json"
        self._failed_at: Optional[str] = None
        self._complaint = ""

    def remember(self, given: OnSwitch) -> None:
        """Keep the command for rollbacks and repairs. Its arguments may be secret, so mode 600."""
        if not given.command:
            if self._file.exists():
                self._file.unlink()
            return
        old = self._read()
        told = old.told if old else "" if self._file.exists() else _mark(self._folder.state())
        command = tuple(map(os.fsencode, given.command))
        new = _Remembered(command, os.fsencode(Path.cwd()), given.timeout, told)
        if new != old:
            self._write(new)

    def announce(self) -> None:
        """Run the command until it has seen the newest switch, or has failed on it.

        If another process is running it, that one sees the switch too, so nothing waits here.
        """
        while self._due():
            with locked_if_free(self._folder.path / "on-switch.lock") as taken:
                if not taken:
                    return
                if remembered := self._due():
                    self._run(remembered)
        if self._file.exists() and not self._read():
            log.warning(
                "The on-switch command of %s is another user's, or damaged, so it is left to the "
                "next update that gives it.",
                self._folder.name,
            )

    def require_success(self) -> None:
        state = self._folder.state()
        if self._failed_at == _mark(state):
            serving = f"release {state.active.title}" if state.active else "no release"
            raise OnSwitchError(
                f"{self._folder.name} has switched to {serving}, but the on-switch command "
                f"{self._complaint}; see its output, and update to run it again."
            )

    def _due(self) -> Optional[_Remembered]:
        remembered = self._read()
        if remembered and _mark(self._folder.state()) not in (remembered.told, self._failed_at):
            return remembered
        return None

    def _run(self, remembered: _Remembered) -> None:
        state = self._folder.state()
        cwd = os.fsdecode(remembered.cwd)
        try:
            self._folder.settle_links()
            complaint = commands.run(
                list(map(os.fsdecode, remembered.command)),
                remembered.timeout,
                commands.variables_for(self._folder, state.active),
                cwd if Path(cwd).is_dir() else None,
            )
        except OSError as error:
            complaint = f"was not run, as `current` could not be moved ({error.strerror})"
        if complaint:
            self._failed_at, self._complaint = _mark(state), complaint
        elif now := self._read():
            self._write(replace(now, told=_mark(state)))

    def _read(self) -> Optional[_Remembered]:
        """Read the file if it is this user's, so that root never runs what the agent wrote."""
        with suppress(OSError, DocumentError), self._file.open("rb") as file:
            if os.fstat(file.fileno()).st_uid == os.geteuid():
                return decode(file.read(), _Remembered, str(self._file))
        return None

    def _write(self, remembered: _Remembered) -> None:
        with self._folder.changing():
            replace_or_overwrite(self._file, msgspec.json.encode(remembered), _SPARE_BYTES, 0o600)


def _mark(state: State) -> str:
    return f"{state.switches} {state.active.id if state.active else ''}"
