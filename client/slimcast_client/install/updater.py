"""An update, from asking the store to cleaning up. It may be killed between any two lines."""

from __future__ import annotations

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Literal, Optional, Sequence

from msgspec.structs import replace

from slimcast_client.errors import FailedBeforeError, MissingError, UnhealthyError
from slimcast_client.identity import device_identity
from slimcast_client.install import contents, failures
from slimcast_client.install.channel import Subscription
from slimcast_client.install.contents import Slot
from slimcast_client.install.fetching import Fetcher
from slimcast_client.install.folder import ModelFolder
from slimcast_client.install.health import HealthCheck, judge_trial
from slimcast_client.install.on_switch import Announcer, OnSwitch
from slimcast_client.install.state import Failure, Installed, State
from slimcast_client.runtimes import Prepared, prepare
from slimcast_client.stores.download import Downloader, Progress
from slimcast_codec.encryption import Secret
from slimcast_codec.errors import SlimcastError, UnsupportedVersionError
from slimcast_codec.package import FORMAT_VERSION
from slimcast_codec.records import SOLE, Record, Release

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
    label: Optional[str] = None
    in_rollout: bool = False  # the channel names a release that not every device has yet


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
    secrets: Sequence[Secret] = ()
    on_switch: Optional[OnSwitch] = None  # by default the last one given

    def update(self, *, retry: bool = False, verify: bool = True) -> Update:
        """`retry` takes a held or failed release again; `verify` hashes the active model first."""
        if not self.folder.path.is_dir():  # so that a mistyped name leaves nothing behind
            self.subscription.require_published()
        with failures.noted_in(self.folder, self.subscription.channel), self.folder.updating():
            announcer = Announcer(self.folder)
            if self.on_switch:
                announcer.remember(self.on_switch)
            serves = self._mend_active(verify)
            self._follow_up(announcer)  # whatever an earlier run left unfinished
            record = self.subscription.verified_record(self.folder)
            release = self._choose_release(record, retry)
            self.folder.clean_up()

            failure = self.folder.state().failure_of(release.id)
            downloader = self._downloader(failure)
            fetcher = Fetcher(self.folder, release, downloader, self.secrets)
            outcome = self._reason_to_stay(release, serves)
            if outcome is None:
                try:
                    self._install(release, failure, fetcher)
                    self._follow_up(announcer)
                    self.folder.clean_up()
                    outcome = "installed"
                except _Postponed:
                    outcome = "postponed"
            self.folder.settle_links()
            announcer.require_success()

            active = self.folder.state().active
            return Update(
                name=record.name,
                channel=record.channel,
                sequence=record.sequence,
                outcome=outcome,
                release=active.id if active else None,
                runtime=active.prepared.runtime if active else None,
                path=self.folder.served_path(active) if active else None,
                downloaded_bytes=downloader.received,
                patched=outcome == "installed" and fetcher.patched,
                label=active.label if active else None,
                in_rollout=release != record.stable,
            )

    def _install(self, release: Release, failure: Optional[Failure], fetcher: Fetcher) -> None:
        self._require_known_format(release)
        self._require_allowed(failure)
        with failures.counted_against(self.folder, release.id):
            parcels = fetcher.parcels()
        fetcher.require_room(parcels)
        with failures.counted_against(self.folder, release.id):
            installed = self._self_test(release, fetcher.obtain(parcels))
        self._require_allowed(failure)
        was_here = not (fetcher.cost or fetcher.patched)  # an earlier update paid for it
        self._switch(installed, release.package.size if was_here else fetcher.cost)

    def _follow_up(self, announcer: Announcer) -> None:
        """Tell applications of a switch, then judge their health, and tell them if it is undone."""
        with suppress(OSError):  # an update may be what frees the disk
            self.folder.settle_links()
        announcer.announce()
        try:
            judge_trial(self.folder, self.health)
        except UnhealthyError:
            announcer.announce()
            raise

    def _mend_active(self, verify: bool) -> bool:
        """Whether what is active now can be served. If not, it gives way to the previous one."""
        state = self.folder.state()
        if not state.active or not (verify or state.damaged):
            return True
        if contents.mend(self.folder, state.active):
            whole = all(s.has_content() for s in contents.slots_of(self.folder, state.active))
            self.folder.change(lambda now: now.mended() if whole else replace(now, damaged=True))
            return True
        log.warning("The active release of %s is damaged beyond repair.", self.folder.name)
        if state.fallback and contents.mend(self.folder, state.fallback):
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
            state = replace(state.wanting(release), device_id=given)
            return state.forgiving(release.id) if retry else state

        self.folder.change(want)
        return release

    def _reason_to_stay(self, release: Release, serves: bool) -> Optional[Outcome]:
        state = self.folder.state()
        if serves and state.active:
            runtimes = (prepared.runtime for prepared in state.active.runtimes.values())
            suits = all(self.runtime in ("auto", runtime) for runtime in runtimes)
            if state.active.id == release.id and suits and not state.damaged:
                return "current"
            if state.held == release.id:
                return "held"
        failure = state.failure_of(release.id)
        if failure and failure.final:
            raise FailedBeforeError(
                f"Release {release.title} failed on this device and is tried again only by "
                f"`update --retry`: {failure.cause}"
            )
        return None

    def _require_known_format(self, release: Release) -> None:
        if release.package_format > FORMAT_VERSION:
            raise UnsupportedVersionError(
                f"Release {release.title} is in package format {release.package_format} and "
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

    def _self_test(self, release: Release, slots: Sequence[Slot]) -> Installed:
        """Prepare and test each model in turn, so that only one is in memory at a time."""
        active = self.folder.state().active
        serving = active.runtimes if active else {}
        parts = {
            slot.member.name: self._prepare(slot, serving.get(slot.member.name))
            for slot in slots
            if slot.member.model
        }
        members, first = tuple(slot.member for slot in slots), next(iter(parts.values()))
        if SOLE in parts:
            return Installed(release.id, members[0].served, first, release.label, release.note)
        return Installed(
            release.id, release.model, first, release.label, release.note, members, parts
        )

    def _prepare(self, slot: Slot, serving: Optional[Prepared]) -> Prepared:
        previous = serving.runtime if serving else None
        try:
            return prepare(
                slot.place, runtime=self.runtime, cache=self.folder.cache, previous=previous
            )
        except SlimcastError as error:
            if slot.member.name == SOLE:
                raise
            raise type(error)(f"Part {slot.member.name}: {error}") from error

    def _switch(self, installed: Installed, cost: int) -> None:
        def switch(state: State) -> State:
            if state.held == installed.id and not state.damaged:  # rolled back a moment ago
                raise _Postponed
            saved = max(0, installed.model.size - cost)
            return state.switched_to(installed, on_trial=bool(self.health), saved_bytes=saved)

        self.folder.change(switch)
