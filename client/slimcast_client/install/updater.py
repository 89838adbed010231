"""An update, from asking the store to cleaning up. It may be killed between any two lines."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Literal, Optional

from msgspec.structs import replace

from slimcast_client.errors import (
    FailedBeforeError,
    MissingError,
)
from slimcast_client.identity import device_identity
from slimcast_client.install import contents, failures
from slimcast_client.install.channel import Subscription
from slimcast_client.install.folder import ModelFolder
from slimcast_client.install.health import HealthCheck, judge_trial
from slimcast_client.install.state import Failure, Installed, State
from slimcast_client.release_files import MODEL_FILE
from slimcast_client.runtimes import prepare
from slimcast_client.stores.download import Downloader, Progress
from slimcast_codec.errors import UnsupportedVersionError
from slimcast_codec.package import FORMAT_VERSION
from slimcast_codec.records import Blob, Record, Release, short

Outcome = Literal["installed", "current", "held", "postponed"]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Update:
    """What an update did. `release`, `runtime` and `path` describe what is active afterwards."""

    name: str
    channel: str
    sequence: int
    outcome: Outcome
    release: Optional[str]
    runtime: Optional[str]
    path: Optional[Path]
    downloaded_bytes: int
    patched: bool


class _Postponed(Exception):
    """Installing is not allowed at the moment."""


@dataclass(frozen=True)
class Updater:
    folder: ModelFolder
    subscription: Subscription
    device_id: Optional[str] = None  # by default the last one given, or else the serial number
    runtime: str = "auto"
    health: Optional[HealthCheck] = None
    progress: Optional[Progress] = None
    # Asked all through an install, with how the release has failed before, if it has.
    allowed: Callable[[Optional[Failure]], bool] = lambda failure: True

    def update(self, *, retry: bool = False, verify: bool = True) -> Update:
        """`retry` takes a held or failed release again; `verify` hashes the active model first."""
        if not self.folder.path.is_dir():  # so that a mistyped name leaves nothing behind
            self.subscription.require_published()
        with failures.noted_in(self.folder, self.subscription.channel), self.folder.updating():
            serves = self._mend_active(verify)
            judge_trial(self.folder, self.health)  # one that an earlier run left unfinished
            record = self.subscription.verified_record(self.folder)
            release = self._choose_release(record, retry)
            self.folder.clean_up()

            failure = self.folder.state().failure_of(release.id)
            downloader = self._downloader(failure)
            outcome, source = self._reason_to_stay(release, serves), None
            if outcome is None:
                try:
                    outcome, source = "installed", self._install(release, failure, downloader)
                except _Postponed:
                    outcome = "postponed"

            active = self.folder.state().active
            return Update(
                name=record.name,
                channel=record.channel,
                sequence=record.sequence,
                outcome=outcome,
                release=active.id if active else None,
                runtime=active.prepared.runtime if active else None,
                path=self.folder.release(active.id) / MODEL_FILE if active else None,
                downloaded_bytes=downloader.received,
                patched=source not in (None, release.package),
            )

    def _install(
        self, release: Release, failure: Optional[Failure], downloader: Downloader
    ) -> Optional[Blob]:
        self._require_known_format(release)
        self._require_allowed(failure)
        patch = contents.choose_patch(self.folder, release)
        contents.require_room(self.folder.release(release.id), release, patch)
        with failures.counted_against(self.folder, release.id):
            source = contents.obtain(self.folder, release, patch, downloader)
            installed = self._self_test(release)
        self._require_allowed(failure)
        self._switch(installed, source or release.package)
        judge_trial(self.folder, self.health)
        self.folder.clean_up()
        return source

    def _mend_active(self, verify: bool) -> bool:
        """Whether what is active now can be served. If not, it gives way to the previous one."""
        state = self.folder.state()
        if not state.active or not (verify or state.damaged):
            return True
        if contents.mend(self.folder, state.active.id, state.active.model):
            whole = contents.has_package(self.folder.release(state.active.id), state.active.model)
            self.folder.change(lambda now: replace(now, damaged=not whole))
            return True
        log.warning("The active release of %s is damaged beyond repair.", self.folder.name)
        if state.fallback and contents.mend(self.folder, state.fallback.id, state.fallback.model):
            self.folder.change(lambda now: now.without_active() if now == state else now)
            return True
        self.folder.change(lambda now: replace(now, damaged=True))
        return False

    def _choose_release(self, record: Record, retry: bool) -> Release:
        given = self.device_id or self.folder.state().device_id
        identity = device_identity(given)
        release = record.release_for(identity)
        if release is None:
            raise MissingError(
                f"Channel {record.channel} of {record.name} has no release at present; publish one."
            )
        if record.candidate and not identity:
            log.warning("This device has no identity, so it takes no part in the rollout.")

        def want(state: State) -> State:
            state = replace(state.wanting(release.id), device_id=given)
            return state.forgiving(release.id) if retry else state

        self.folder.change(want)
        return release

    def _reason_to_stay(self, release: Release, serves: bool) -> Optional[Outcome]:
        state = self.folder.state()
        if serves and state.active:
            suits = self.runtime in ("auto", state.active.prepared.runtime)
            if state.active.id == release.id and suits and not state.damaged:
                return "current"
            if state.held == release.id:
                return "held"
        failure = state.failure_of(release.id)
        if failure and failure.final:
            raise FailedBeforeError(
                f"Release {short(release.id)} failed on this device and is tried again only by "
                f"`update --retry`: {failure.cause}"
            )
        return None

    def _require_known_format(self, release: Release) -> None:
        if release.package_format > FORMAT_VERSION:
            raise UnsupportedVersionError(
                f"Release {short(release.id)} is in package format {release.package_format} and "
                f"this client reads up to {FORMAT_VERSION}; upgrade Slimcast on the device."
            )

    def _require_allowed(self, failure: Optional[Failure]) -> None:
        if not self.allowed(failure):
            raise _Postponed

    def _downloader(self, failure: Optional[Failure]) -> Downloader:
        def progress(done: int, size: int) -> None:
            self._require_allowed(failure)
            if self.progress:
                self.progress(done, size)

        source = self.subscription
        return Downloader(source.store, source.name, source.link, progress)

    def _self_test(self, release: Release) -> Installed:
        active = self.folder.state().active
        prepared = prepare(
            self.folder.release(release.id),
            runtime=self.runtime,
            cache=self.folder.cache,
            previous=active.prepared.runtime if active else None,
        )
        return Installed(release.id, release.model, prepared)

    def _switch(self, installed: Installed, source: Blob) -> None:
        def switch(state: State) -> State:
            if state.held == installed.id and not state.damaged:  # rolled back a moment ago
                raise _Postponed
            saved = max(0, installed.model.size - source.size)
            return state.switched_to(installed, on_trial=bool(self.health), saved_bytes=saved)

        self.folder.change(switch)
