"""Remembering and running a user's own command, which is told the active release."""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Dict, NamedTuple, Optional, Sequence, Tuple

import msgspec

from slimcast_client.errors import SettingError
from slimcast_client.install.folder import ModelFolder
from slimcast_client.install.state import Installed
from slimcast_client.system.disk import replace_or_overwrite
from slimcast_codec.redaction import refuse_secret
from slimcast_codec.releases.documents import Document, DocumentError, decode

MAX_SECONDS = 86_400
_STDERR = 2
_SPARE_BYTES = 100  # into which a command's file can grow on a full disk
_SHEBANG_BYTES = 256  # as much of a script's first line as Linux reads


def require_runnable(command: Sequence[str], timeout: float, role: str) -> None:
    if isinstance(command, str) or not command or not 0 < timeout <= MAX_SECONDS:
        raise SettingError(
            f"The {role} command is a list of a program and its arguments, with a time-out of up "
            "to a day."
        )
    refuse_secret(str(command[0]))
    if not (program := shutil.which(command[0])):
        raise SettingError(
            f"The {role} command {command[0]} is not a program that can be run; check its path "
            "and permissions."
        )
    if _has_windows_line_ends(program):
        raise SettingError(
            f"The {role} command {command[0]} has Windows line ends, so it cannot be started; "
            "save it with Unix ones."
        )


def _has_windows_line_ends(program: str) -> bool:
    """Say whether a script's `#!` line ends in a return, which Linux takes as part of the name."""
    with suppress(OSError), Path(program).open("rb") as file:
        return bool(re.fullmatch(rb"#! *(\S*/env +)?\S+\r\n", file.readline(_SHEBANG_BYTES)))
    return False


def _variables_for(folder: ModelFolder, active: Optional[Installed]) -> Dict[str, str]:
    """Return a command's environment. With no active release, those that describe it are empty."""
    return {
        "SLIMCAST_DIR": str(folder.device),
        "SLIMCAST_NAME": folder.name,
        "SLIMCAST_CURRENT": str(folder.current),
        "SLIMCAST_MODEL": str(folder.served_path(active)) if active else "",
        "SLIMCAST_RELEASE": active.id if active else "",
        "SLIMCAST_VARIANT": (active.variant or "").replace("\0", "") if active else "",
        "SLIMCAST_LABEL": (active.label or "").replace("\0", "") if active else "",
    }


class Complaint(NamedTuple):
    text: str  # completes "The command ..."
    ran: bool = True


class Remembered(Document, frozen=True):
    """A command with the working folder in which it was given."""

    command: Tuple[bytes, ...]  # bytes, since a path may not be UTF-8
    cwd: bytes
    timeout: float
    told: str = ""  # the last switch that an on-switch command ran to its end for

    @classmethod
    def of(cls, command: Sequence[str], timeout: float, told: str = "") -> Remembered:
        return cls(tuple(map(os.fsencode, command)), os.fsencode(Path.cwd()), timeout, told)

    def run(
        self, folder: ModelFolder, active: Optional[Installed], **variables: str
    ) -> Optional[Complaint]:
        """Run it with no shell, and say how it failed. Its output goes to stderr alone."""
        cwd = Path(os.fsdecode(self.cwd))
        try:
            process = subprocess.Popen(
                list(map(os.fsdecode, self.command)),
                cwd=cwd if cwd.is_dir() else None,
                env={**os.environ, **_variables_for(folder, active), **variables},
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,
                start_new_session=True,
            )
        except OSError as error:
            return Complaint(f"could not be started ({error.strerror})", ran=False)
        try:
            code = process.wait(self.timeout)
        except subprocess.TimeoutExpired:
            return Complaint(f"did not finish in {self.timeout:g} seconds")
        finally:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        return Complaint(f"ended with code {code}") if code else None


class CommandFile:
    """Where a model's folder keeps a command. Its arguments may be secret, so it has mode 600."""

    def __init__(self, folder: ModelFolder, name: str) -> None:
        self._folder, self.path = folder, folder.path / name

    def read(self) -> Optional[Remembered]:
        """Read the file if it is this user's, so that root never runs what the agent wrote."""
        with suppress(OSError, DocumentError), self.path.open("rb") as file:
            if os.fstat(file.fileno()).st_uid == os.geteuid():
                return decode(file.read(), Remembered, str(self.path))
        return None

    def write(self, command: Remembered) -> None:
        if command != self.read():
            with self._folder.changing():
                replace_or_overwrite(self.path, msgspec.json.encode(command), _SPARE_BYTES, 0o600)
