"""An update, from asking the store to cleaning up. It may be killed between any two lines."""

from __future__ import annotations

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Literal, Optional, Sequence

from msgspec.structs import replace

from slimcast_client.errors import FailedBeforeError, MissingError
from slimcast_client.install import contents, failures
from slimcast_client.install.channel import Subscription
from slimcast_client.install.contents import Slot
from slimcast_client.install.fetching import Fetcher
from slimcast_client.install.folder import ModelFolder
from slimcast_client.install.health import HealthCheck, Judge
from slimcast_client.install.on_switch import Announcer, OnSwitch
from slimcast_client.install.state import Failure, Installed, State
from slimcast_client.runtimes import Prepared, prepare
from slimcast_client.stores.download import Downloader, OnBytes
from slimcast_client.system.identity import device_identity
from slimcast_codec.errors import SlimcastError, UnsupportedVersionError
from slimcast_codec.packages.container import FORMAT_VERSION
from slimcast_codec.releases.encryption import Secret
from slimcast_codec.releases.records import SOLE, Record, Release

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
    health: Optional[HealthCheck] = None  # by default none, but to finish a trial
    progress: Optional[OnBytes] = None
    # Asked all through an install, with how the release has failed before, if it has, and whether
    # it is to replace a withdrawn one.
    allowed: Callable[[Optional[Failure], bool], bool] = lambda failure, urgent: True
    secrets: Sequence[Secret] = ()
    on_switch: Optional[OnSwitch] = None  # by default the last one given

    def update(self, *, retry: bool = False, verify: bool = True) -> Update:
        """`retry` takes a held or failed release again; `verify` hashes the active model first."""
        if not self.folder.path.is_dir():  # so that a mistyped name leaves nothing behind
            self.subscription.require_published()
        with failures.noted_in(self.folder, self.subscription.channel), self.folder.updating():
            announcer, judge = self._commands()
            serves = None
            try:
                # The channel comes first, so that nothing falls back on what it has withdrawn.
                record = self.subscription.verified_record(self.folder)
                release = self._choose_release(record, retry)
                serves = self._mend_active(verify)
                if not self.folder.state().serves_withdrawn:
                    self._follow_up(announcer, judge)  # whatever an earlier run left unfinished
                outcome, fetcher = self._move_to(release, serves)
            except (SlimcastError, OSError, MemoryError):
                if serves is None:
                    self._mend_active(verify)
                self._follow_up(announcer, judge)
                judge.require_success()
                raise
            self._follow_up(announcer, judge)
            if outcome == "installed":
                self.folder.clean_up()
            self.folder.settle_links()
            judge.require_success()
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
                downloaded_bytes=fetcher.received,
                patched=outcome == "installed" and fetcher.patched,
                label=active.label if active else None,
                in_rollout=release != record.stable,
            )

    def _commands(self) -> tuple[Announcer, Judge]:
        announcer = Announcer(self.folder)
        judge = Judge(self.folder, announcer)
        if self.on_switch:
            announcer.remember(self.on_switch)
        if self.health:
            judge.remember(self.health)
        return announcer, judge

    def _move_to(self, release: Release, serves: bool) -> tuple[Outcome, Fetcher]:
        self.folder.clean_up()
        state = self.folder.state()
        failure = state.failure_on(release.id, self.runtime)

        def require_allowed() -> None:
            if not self.allowed(failure, state.serves_withdrawn):
                raise _Postponed

        fetcher = Fetcher(self.folder, release, self._downloader(require_allowed), self.secrets)
        if outcome := self._reason_to_stay(release, serves):
            return outcome, fetcher
        try:
            self._install(release, fetcher, require_allowed)
        except _Postponed:
            return "postponed", fetcher
        return "installed", fetcher

    def _install(
        self, release: Release, fetcher: Fetcher, require_allowed: Callable[[], None]
    ) -> None:
        self._require_known_format(release)
        require_allowed()
        with failures.counted_against(self.folder, release.id):
            parcels = fetcher.parcels()
        fetcher.require_room(parcels)
        with failures.counted_against(self.folder, release.id):
            slots = fetcher.obtain(parcels)
        with failures.counted_against(self.folder, release.id, self.runtime):
            installed = self._self_test(release, slots)
        require_allowed()
        was_here = not (fetcher.cost or fetcher.patched)  # an earlier update paid for it
        cost = release.package.size if was_here else fetcher.cost
        cost += release.shipment.index.size if release.shipment else 0
        self._switch(installed, max(0, sum(slot.original_bytes for slot in slots) - cost))

    def _follow_up(self, announcer: Announcer, judge: Judge) -> None:
        """Do what needs no store: leave a withdrawn release, end a trial, and tell applications."""
        self._leave_withdrawn()
        with suppress(OSError):  # an update may be what frees the disk
            self.folder.settle_links()
        judge.judge()
        announcer.announce()

    def _leave_withdrawn(self) -> None:
        """While the channel's release cannot be had, an earlier one replaces a withdrawn one."""
        state = self.folder.state()
        if not state.serves_withdrawn:
            return
        sound = (
            each
            for each in state.ways_back
            if not any(state.failure_on(each.id, r) for r in ("auto", each.prepared.runtime))
        )
        if earlier := contents.first_whole(self.folder, sound):
            log.warning("%s leaves its withdrawn release for %s.", self.folder.name, earlier.title)
            self._fall_back(state, earlier)

    def _mend_active(self, verify: bool) -> bool:
        """Whether what is active now can be served. If not, it gives way to an earlier one."""
        state = self.folder.state()
        if not state.active or not (verify or state.damaged):
            return True
        if contents.mend(self.folder, state.active):
            whole = all(s.has_content() for s in contents.slots_of(self.folder, state.active))
            self.folder.change(lambda now: now.mended() if whole else replace(now, damaged=True))
            return True
        log.warning("The active release of %s is damaged beyond repair.", self.folder.name)
        if earlier := contents.first_whole(self.folder, state.fallbacks):
            self._fall_back(state, earlier)
            return True
        self.folder.change(lambda now: replace(now, damaged=True))
        return False

    def _fall_back(self, state: State, earlier: Installed) -> None:
        """Leave the release that is active in `state`, unless a rollback has just done so."""
        self.folder.change(
            lambda now: now.falling_back(earlier) if now.active == state.active else now
        )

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
            state = replace(state.wanting(release, record.stable), device_id=given)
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
        if (state.serves_withdrawn or state.damaged) and release.id in (r.id for r in state.kept):
            return None  # it has served here, and is needed too much to be given up on
        failure = state.failure_on(release.id, self.runtime)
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

    def _downloader(self, require_allowed: Callable[[], None]) -> Downloader:
        def progress(done: int, size: int) -> None:
            require_allowed()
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

    def _switch(self, installed: Installed, saved: int) -> None:
        def switch(state: State) -> State:
            if state.held == installed.id and not state.damaged:  # rolled back a moment ago
                raise _Postponed
            return state.switched_to(installed, on_trial=bool(self.health), saved_bytes=saved)

        self.folder.change(switch)
