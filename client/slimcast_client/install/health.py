"""The user's own verdict on a release that has just become active."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping, Optional, Sequence

from msgspec.structs import replace

from slimcast_client.errors import UnhealthyError
from slimcast_client.install import commands
from slimcast_client.install.folder import ModelFolder

MAX_TRIAL_RUNS = 3  # a release that takes the device down during its health check gets no more


@dataclass(frozen=True)
class HealthCheck:
    """A program and its arguments, run without a shell. Exit code 0 keeps the release."""

    command: Sequence[str]
    timeout: float = 300

    def __post_init__(self) -> None:
        commands.require_runnable(self.command, self.timeout, "health")

    def complaint(self, variables: Mapping[str, str]) -> Optional[str]:
        """Run it, and say how it failed."""
        return commands.run(self.command, self.timeout, variables)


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
        complaint = health.complaint(commands.variables_for(folder, state.active))
    if complaint is None:
        folder.change(lambda state: replace(state, trial=None))
        return
    cause = (
        f"The health command {complaint}, so release {state.active.title} was taken back; "
        "see its output in the device's log."
    )
    folder.change(
        lambda state: (state.without_active() if state.trial else state).failing(
            release, cause, "release"
        )
    )
    raise UnhealthyError(cause)
