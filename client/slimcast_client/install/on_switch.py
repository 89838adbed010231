"""Telling the user's own programs that the served files have changed.

The state counts the switches. A file beside it holds the command, and the last switch that the
command ran to its end for. So a switch that a kill or a failure left untold is told later.
"""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Optional, Sequence

from msgspec.structs import replace

from slimcast_client.errors import OnSwitchError
from slimcast_client.install import commands
from slimcast_client.install.commands import CommandFile, Complaint, Remembered
from slimcast_client.install.folder import ModelFolder
from slimcast_client.install.state import State
from slimcast_client.system.disk import locked_if_free

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OnSwitch:
    """A command to run whenever the active release changes, such as one that reloads a program.

    `command` is a program and its arguments, and runs without a shell. It is repeated at each
    update until it succeeds, so it must be safe to run twice. An empty one clears the remembered
    command.
    """

    command: Sequence[str]
    timeout: float = 300

    def __post_init__(self) -> None:
        if self.command:
            commands.require_runnable(self.command, self.timeout, "on-switch")


class Announcer:
    """Runs the command that a model's folder remembers, whenever it is due."""

    def __init__(self, folder: ModelFolder) -> None:
        self._folder, self._file = folder, CommandFile(folder, "on-switch.json")
        self._failed_at: Optional[str] = None
        self._complaint = ""

    @property
    def failed(self) -> bool:
        """Whether the command has failed here on the newest switch."""
        return self._failed_at == _mark(self._folder.state())

    @property
    def finished(self) -> bool:
        """Whether the command, if there is one, has put the active release into service."""
        remembered = self._file.read()
        if remembered is None:
            return not self._file.path.exists()
        return remembered.told == _mark(self._folder.state())

    def remember(self, given: OnSwitch) -> None:
        """Keep the command for later updates, rollbacks and repairs."""
        exists = self._file.path.exists()
        if given.command:
            old = self._file.read()
            told = old.told if old else "" if exists else _mark(self._folder.state())
            self._file.write(Remembered.of(given.command, given.timeout, told))
        elif exists:
            self._file.path.unlink()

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
        if self._file.path.exists() and not self._file.read():
            log.warning(
                "The on-switch command of %s was given by another user, or its file is damaged, "
                "so it will run at the next update that passes --on-switch.",
                self._folder.name,
            )

    def require_success(self) -> None:
        if self.failed:
            state = self._folder.state()
            serving = f"release {state.active.title}" if state.active else "no release"
            raise OnSwitchError(
                f"{self._folder.name} has switched to {serving}, but the on-switch command "
                f"{self._complaint}; see its output, and update to run it again."
            )

    def _due(self) -> Optional[Remembered]:
        remembered = self._file.read()
        if remembered and _mark(self._folder.state()) not in (remembered.told, self._failed_at):
            return remembered
        return None

    def _run(self, remembered: Remembered) -> None:
        state = self._folder.state()
        try:
            self._folder.settle_links()
            complaint = remembered.run(self._folder, state.active)
        except OSError as error:
            text = f"was not run, as `current` could not be moved ({error.strerror})"
            complaint = Complaint(text, ran=False)
        if complaint:
            self._failed_at, self._complaint = _mark(state), complaint.text
        elif now := self._file.read():
            self._file.write(replace(now, told=_mark(state)))


def _mark(state: State) -> str:
    return f"{state.switches} {state.active.id if state.active else ''}"
