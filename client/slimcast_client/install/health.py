"""The user's own verdict on a release, once the on-switch command has put it into service."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Optional, Sequence

from slimcast_client.errors import UnhealthyError
from slimcast_client.install import commands, contents
from slimcast_client.install.folder import ModelFolder
from slimcast_client.install.on_switch import Announcer
from slimcast_client.install.state import Fault, Installed, State

MAX_TRIAL_RUNS = 3  # a release that takes the device down, or fails on-switch, gets no more

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HealthCheck:
    """A command that decides whether a new release works: exit code 0 keeps the release.

    `command` is a program and its arguments, and runs without a shell. If it fails, or runs for
    over `timeout` seconds, the device reverts to its previous release.
    """

    command: Sequence[str]
    timeout: float = 300

    def __post_init__(self) -> None:
        commands.require_runnable(self.command, self.timeout, "health")


class Judge:
    """Ends the active release's trial with the health command that was given last.

    One judge serves one update, in which it runs the command at most once for each switch.
    """

    def __init__(self, folder: ModelFolder, announcer: Announcer) -> None:
        self._folder, self._announcer = folder, announcer
        self._file = commands.CommandFile(folder, "health.json")
        self._judged_at: Optional[int] = None  # the count of switches
        self._objection: Optional[str] = None  # to the release that the channel names

    def remember(self, given: HealthCheck) -> None:
        """Keep the command, so that any later update can finish a trial that was cut short."""
        self._file.write(commands.Remembered.of(given.command, given.timeout))

    def judge(self) -> None:
        """Put a release that is on trial into service, and keep it only if it is healthy there."""
        state = self._folder.state()
        release = state.active
        if not state.trial or not release or state.damaged or self._judged_at == state.switches:
            return
        self._judged_at, self._objection = state.switches, None
        if state.trial.runs >= MAX_TRIAL_RUNS:
            self._take_back(release, f"was cut short {MAX_TRIAL_RUNS} times", "release")
            return
        runs = state.trial.runs + 1
        self._folder.change(lambda now: now.with_trial_runs(runs))
        self._announcer.announce()
        if self._announcer.failed:  # which it reports itself
            if not state.ways_back:
                self._wait(release, None)
            elif runs == MAX_TRIAL_RUNS:  # the release may be what stops the application
                self._take_back(release, "was held up by a failing on-switch command", "release")
        elif not self._announcer.finished:
            self._wait(release, "the on-switch command has not run yet; update again")
        elif not (command := self._file.read()):
            self._wait(release, "this user has not given a health command; update with --health")
        elif complaint := command.run(self._folder, release, SLIMCAST_FIGURES="0"):
            self._take_back(release, complaint.text, "release" if complaint.ran else "resources")
        else:
            self._folder.change(State.passing_its_trial)

    def require_success(self) -> None:
        if self._objection:
            raise UnhealthyError(self._objection)

    def _wait(self, release: Installed, reason: Optional[str]) -> None:
        self._folder.change(lambda state: state.with_trial_runs(0))
        if reason:
            self._object(
                release, f"Release {release.title} has yet to pass its health check, as {reason}."
            )

    def _take_back(self, release: Installed, complaint: str, fault: Fault) -> None:
        """Return to an earlier release. If none may serve, this one stays on trial."""
        state = self._folder.state()
        earlier = contents.first_whole(self._folder, state.ways_back)
        stays = state.trial is not None and state.previous is not None and earlier is None
        verdict = (
            f"but release {release.title} stays, as no earlier one can take its place"
            if stays
            else f"so release {release.title} was taken back"
        )
        cause = f"The health command {complaint}, {verdict}; see its output in the device's log."

        if stays:
            self._folder.change(lambda now: now.with_trial_runs(0))
        else:
            self._folder.change(
                lambda now: now.failing_its_trial(earlier).failing(release.id, cause, fault)
            )
        self._object(release, cause)

    def _object(self, release: Installed, cause: str) -> None:
        """A release that the channel has moved on from does not fail the update to the next."""
        if release.id == self._folder.state().wanted:
            self._objection = cause
        else:
            log.warning("%s", cause)
