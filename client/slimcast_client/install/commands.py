"""Running a user's own command, and telling it which release is active."""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Dict, Mapping, Optional, Sequence

from slimcast_client.errors import SettingError
from slimcast_client.install.folder import ModelFolder
from slimcast_client.install.state import Installed
from slimcast_codec.redaction import refuse_secret

MAX_SECONDS = 86_400
_STDERR = 2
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


def variables_for(folder: ModelFolder, active: Optional[Installed]) -> Dict[str, str]:
    """Return a command's environment. With no active release, those that describe it are empty."""
    return {
        "SLIMCAST_DIR": str(folder.device),
        "SLIMCAST_NAME": folder.name,
        "SLIMCAST_CURRENT": str(folder.current),
        "SLIMCAST_MODEL": str(folder.served_path(active)) if active else "",
        "SLIMCAST_RELEASE": active.id if active else "",
        "SLIMCAST_LABEL": (active.label or "").replace("\0", "") if active else "",
    }


def run(
    command: Sequence[str], timeout: float, variables: Mapping[str, str], cwd: Optional[str] = None
) -> Optional[str]:
    """Run a command with no shell, and say how it failed. Its output goes to stderr alone."""
    try:
        process = subprocess.Popen(
            command,
            cwd=cwd,
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=_STDERR,
            start_new_session=True,
        )
    except OSError as error:
        return f"could not be started ({error.strerror})"
    try:
        code = process.wait(timeout)
    except subprocess.TimeoutExpired:
        return f"did not finish in {timeout:g} seconds"
    finally:
        if process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return f"ended with code {code}" if code else None
