"""An update, from asking the store to cleaning up. It may be killed between any two lines."""

from __future__ import annotations

import logging
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Callable, Dict, Literal, Optional, Sequence, Tuple

from msgspec.structs import replace

from slimcast_client.errors import FailedBeforeError, MissingError, NoVariantError
from slimcast_client.install import contents, failures
from slimcast_client.install.channel import Subscription
from slimcast_client.install.fetching import Fetcher
from slimcast_client.install.folder import ModelFolder
from slimcast_client.install.health import HealthCheck, Judge
from slimcast_client.install.on_switch import Announcer, OnSwitch
from slimcast_client.install.preparing import FrameJudge, OnFrames, Preparer, VariantFailed
from slimcast_client.install.state import Failure, Installed, State
from slimcast_client.install.targets import survey, targets_of
from slimcast_client.install.variants import Choice
from slimcast_client.runtimes import Prepared, prepare
from slimcast_client.stores.download import Downloader, OnBytes
from slimcast_client.system.identity import device_identity
from slimcast_client.usage import FrameCheck
from slimcast_codec.errors import SlimcastError, UnsupportedVersionError
from slimcast_codec.packages.bundle import VARIANTS_FORMAT
from slimcast_codec.packages.container import FORMAT_VERSION
from slimcast_codec.releases.encryption import Secret
from slimcast_codec.releases.records import SOLE, Record, Release
from slimcast_codec.releases.targets import Target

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
    variant: Optional[str] = None
    channel_has_rollout: bool = False  # whether or not this device is in it
    frame_check: Optional[FrameCheck] = None  # if it installed a release, and was given frames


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
    targets: Optional[Tuple[Target, ...]] = None  # the same; with none, they are found
    on_frames: Optional[OnFrames] = None

    def update(self, *, retry: bool = False, verify: bool = True) -> Update:
        """`retry` takes a held or failed release again.

        `verify` hashes the active model first, and looks at the hardware anew.
        """
        if verify:
            survey.cache_clear()
        if not self.folder.path.is_dir():  # so that a mistyped name leaves nothing behind
            self.subscription.require_published()
        with failures.noted_in(self.folder, self.subscription.channel), self.folder.updating():
            announcer, judge = self._commands()
            serves = None
            try:
                # The channel comes first, so that nothing falls back on what it has withdrawn.
                record = self.subscription.verified_record(self.folder)
                release, may_find_less = self._choose_release(record, retry)
                self._note_targets(record)
                serves = self._mend_active(verify)
                if not self.folder.state().serves_withdrawn:
                    self._follow_up(announcer, judge)  # whatever an earlier run left unfinished
                outcome, fetcher = self._move_to(release, serves, retry, may_find_less)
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

            state = self.folder.state()
            active = state.active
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
                variant=active.variant if active else None,
                channel_has_rollout=record.candidate is not None,
                frame_check=state.frame_check if outcome == "installed" else None,
            )

    def _commands(self) -> tuple[Announcer, Judge]:
        announcer = Announcer(self.folder)
        judge = Judge(self.folder, announcer)
        if self.on_switch:
            announcer.remember(self.on_switch)
        if self.health:
            judge.remember(self.health)
        return announcer, judge

    def _move_to(
        self, release: Release, serves: bool, retry: bool, may_find_less: bool
    ) -> tuple[Outcome, Fetcher]:
        self.folder.clean_up()
        state = self.folder.state()
        failure = state.failure_on(release.id, self.runtime)

        def require_allowed() -> None:
            if not self.allowed(failure, state.serves_withdrawn):
                raise _Postponed

        fetcher = Fetcher(self.folder, release, self._downloader(require_allowed), self.secrets)
        copies = (each for each in state.kept if each.id == release.id and state.suits(each))
        here = next((each for each in copies if not (retry and each.passed_over)), None)
        if outcome := self._reason_to_stay(release, here, serves):
            return outcome, fetcher
        try:
            self._require_known_format(release)
            require_allowed()
            choice = self._choose_variants(release, fetcher, here, retry)
            self._install(release, choice, fetcher, require_allowed, may_find_less)
        except _Postponed:
            return "postponed", fetcher
        except NoVariantError:
            survey.cache_clear()  # a driver may be late to start, and a runtime may be repaired
            raise
        finally:
            self._note_spending(release, fetcher)
        return "installed", fetcher

    def _note_spending(self, release: Release, fetcher: Fetcher) -> None:
        """Remember what a try has fetched without a switch, for the one that succeeds."""
        if fetcher.received and not fetcher.accounted:
            with suppress(OSError):
                self.folder.change(lambda now: replace(now, spent={release.id: fetcher.spent()}))

    def _choose_variants(
        self, release: Release, fetcher: Fetcher, here: Optional[Installed], retry: bool
    ) -> Choice:
        with failures.counted_against(self.folder, release.id):
            parcels = fetcher.parcels(here)
        choice = Choice(release, parcels, self.folder.state().targets)
        if here and tuple(parcel.member for parcel in parcels) == here.members:
            choice.passed_over = here.passed_over
        if retry:
            variants = [each.member.content.sha256 for each in parcels if each.member.target]
            self.folder.change(lambda state: reduce(State.forgiving, variants, state))
        return choice

    def _install(
        self,
        release: Release,
        choice: Choice,
        fetcher: Fetcher,
        require_allowed: Callable[[], None],
        may_find_less: bool,
    ) -> None:
        self.folder.change(lambda state: replace(state, frame_check=None))
        on_frames = None
        if self.on_frames:
            on_frames = FrameJudge(
                self.folder, release.id, may_find_less, self.on_frames, fetcher.stopwatch
            )
        preparer, parts = Preparer(self.folder, self.runtime, choice, prepare, on_frames), None
        while not parts:
            preparer.skip_failed()
            fetcher.make_room(choice.parcels)
            with failures.counted_against(self.folder, release.id):
                slots = fetcher.obtain(choice.parcels)
            try:
                timed = fetcher.stopwatch.step("prepare")
                with failures.counted_against(self.folder, release.id, self.runtime), timed:
                    parts = preparer.self_test(slots)
            except VariantFailed as failed:
                fetcher.give_up(failed.slot, slots)
            require_allowed()
        cost = fetcher.cost
        if not (cost or fetcher.patched):  # it was here, and an earlier update paid for it
            cost = sum(slot.member.content.size for slot in slots) or release.package.size
        cost += release.shipment.index.size if release.shipment else 0
        spent = fetcher.spent(sum(slot.original_bytes for slot in slots))
        installed = self._installed(release, choice, parts)
        kept = (each.cost for each in self.folder.state().kept if each.place == installed.place)
        installed = replace(installed, cost=spent if spent.fetched_bytes else next(kept, spent))
        self._switch(installed, max(0, spent.onnx_bytes - cost))
        fetcher.accounted = True

    def _follow_up(self, announcer: Announcer, judge: Judge) -> None:
        """Do what needs no store: leave a withdrawn release, end a trial, and tell applications."""
        self._leave_withdrawn()
        with suppress(OSError):  # an update may be what frees the disk
            self.folder.settle_links()
        judge.judge()
        announcer.announce()
        self.folder.tend_usage()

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
            log.warning(
                "%s is leaving its withdrawn release, and going back to %s.",
                self.folder.name,
                earlier.title,
            )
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

    def _choose_release(self, record: Record, retry: bool) -> tuple[Release, bool]:
        """Return the release that the channel names, and whether it may find less than now."""
        given = self.device_id or self.folder.state().device_id
        identity = device_identity(given)
        release = record.release_for(identity)
        if release is None:
            raise MissingError(
                f"Channel {record.channel} of {record.name} has no release at present; publish one."
            )
        if record.candidate and not identity:
            log.warning(
                "This device has no id, so it takes no part in the rollout; give it one with "
                "--device-id."
            )

        may_find_less = release.may_find_less or self.folder.state().goes_back_to(release, record)

        def want(state: State) -> State:
            state = state.allowing_less() if may_find_less else state
            state = replace(state.wanting(release, record.stable), device_id=given)
            return state.forgiving(release.id) if retry else state

        self.folder.change(want)
        return release, may_find_less

    def _note_targets(self, record: Record) -> None:
        """Find what the device is if its channel may offer variants, for reports as well."""
        state = self.folder.state()
        stated, found = state.stated if self.targets is None else self.targets, state.found
        shipments = (release for release in record.offered if release.shipment)
        if not stated and any(each.package_format >= VARIANTS_FORMAT for each in shipments):
            serving = state.active.runtimes.values() if state.active else ()
            on_gpu = any(prepared.runtime != "cpu" for prepared in serving)
            found = targets_of(survey(), serves_on_gpu=on_gpu)
        self.folder.change(lambda now: now.targeting(stated, found))

    def _reason_to_stay(
        self, release: Release, here: Optional[Installed], serves: bool
    ) -> Optional[Outcome]:
        state = self.folder.state()
        if serves and state.active:
            runtimes = (prepared.runtime for prepared in state.active.runtimes.values())
            suits = all(self.runtime in ("auto", runtime) for runtime in runtimes)
            if state.active == here and suits and not state.damaged:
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

    def _installed(self, release: Release, choice: Choice, parts: Dict[str, Prepared]) -> Installed:
        members = tuple(parcel.member for parcel in choice.parcels)
        varied = any(member.target for member in members)
        installed = Installed(
            release.id,
            release.model,
            next(iter(parts.values())),
            release.label,
            release.note,
            chosen_for=self.folder.state().targets if varied else (),
            passed_over=choice.passed_over,
        )
        if SOLE in parts:
            return replace(installed, model=members[0].served, sole=members[0] if varied else None)
        return replace(installed, bundled=members, parts=parts)

    def _switch(self, installed: Installed, saved: int) -> None:
        def switch(state: State) -> State:
            if state.held == installed.id and not state.damaged:  # rolled back a moment ago
                raise _Postponed
            state = replace(state, spent={})
            return state.switched_to(installed, on_trial=bool(self.health), saved_bytes=saved)

        self.folder.change(switch)
