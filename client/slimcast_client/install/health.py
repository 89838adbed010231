"""The user's own verdict on a release that has just become active."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from typing import Mapping, Optional, Sequence

from msgspec.structs import replace

from slimcast_client.errors import SettingError, UnhealthyError
from slimcast_client.install.folder import ModelFolder
from slimcast_client.release_files import MODEL_FILE
from slimcast_codec.records import short
from slimcast_codec.redaction import refuse_secret

MAX_TRIAL_RUNS = 3  # a release that takes the device down during its health check gets no more
_STDERR = 2


@dataclass(frozen=True)
class HealthCheck:
    """A program and its arguments, run without a shell. Exit code 0 keeps the release."""

    command: Sequence[str]
    timeout: float = 300

    def __post_init__(self) -> None:
        if isinstance(self.command, str) or not self.command or not 0 < self.timeout <= 86_400:
            raise SettingError(
                "A health check is a list of a program and its arguments, with a time-out of up "
                "to a day."
            )
        refuse_secret(str(self.command[0]))
        if not shutil.which(self.command[0]):
            raise SettingError(
                f"The health command {self.command[0]} is not a program that can be run; check "
                "its path and permissions."
            )

    def complaint(self, variables: Mapping[str, str]) -> Optional[str]:
        """Run it, and say how it failed. Its output goes to stderr, and never into a report."""
        try:
            process = subprocess.Popen(
                self.command,
                env={**os.environ, **variables},
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,
                start_new_session=True,
            )
        except OSError as error:
            return f"could not be started ({error.strerror})"
        try:
            code = process.wait(self.timeout)
        except subprocess.TimeoutExpired:
            return f"did not finish in {self.timeout:g} seconds"
        finally:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        return f"ended with code {code}" if code else None


def judge_trial(folder: ModelFolder, health: Optional[HealthCheck]) -> None:
    """Keep the active release if the health command passes, and take it back if not."""
    state = folder.change(
        lambda state: replace(
            state, trial=state.trial and replace(state.trial, runs=state.trial.runs + 1)
        )
    )
    if not state.trial or not state.active:
        return
    release, complaint = state.active.id, None
    if state.trial.runs > MAX_TRIAL_RUNS:
        complaint = f"was cut short {MAX_TRIAL_RUNS} times"
    elif health:
        complaint = health.complaint(
            {
                "SLIMCAST_DIR": str(folder.device),
                "SLIMCAST_NAME": folder.name,
                "SLIMCAST_MODEL": str(folder.release(release) / MODEL_FILE),
            }
        )
    if complaint is None:
        folder.change(lambda state: replace(state, trial=None))
        return
    cause = (
        f"The health command {complaint}, so release {short(release)} was taken back; "
        "see its output in the device's log."
    )
    folder.change(
        lambda state: (state.without_active() if state.trial else state).failing(
            release, cause, "release"
        )
    )
    raise UnhealthyError(cause)
