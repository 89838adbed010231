"""Passing each model's self-test and its check on frames, or else falling to its next variant."""

from __future__ import annotations

import logging
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Callable, Dict, Optional, Sequence, Union

from msgspec.structs import replace

from slimcast_client.install import failures
from slimcast_client.install.contents import Slot, slots_of
from slimcast_client.install.folder import ModelFolder
from slimcast_client.install.variants import Choice
from slimcast_client.runtimes import (
    FindsLessError,
    Prepared,
    ReleaseRejectedError,
    ResourcesError,
    RuntimeUnavailableError,
)
from slimcast_client.usage.frame_check import FINDS_LESS, PASSED, FrameCheck, Serving
from slimcast_client.usage.stopwatch import Stopwatch
from slimcast_codec.errors import SlimcastError
from slimcast_codec.releases.records import Member, short

# Checks the package in a folder, on a runtime, against a model or the reason that there is none.
OnFrames = Callable[[Path, str, Union[Serving, str]], FrameCheck]

log = logging.getLogger(__name__)


class VariantFailed(Exception):
    """The choice has moved on from the variant in this slot."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot


@dataclass(frozen=True)
class FrameJudge:
    """Checks one release's models on the device's frames, and keeps the figures in the state."""

    folder: ModelFolder
    release: str
    may_find_less: bool
    check: OnFrames
    stopwatch: Stopwatch
    _by_part: Dict[str, FrameCheck] = field(default_factory=dict)

    def require_sound(self, slot: Slot, runtime: str) -> None:
        if self.may_find_less and self._has_served(slot, runtime):
            return  # so that nothing delays a rollback or a repair, or stands in its way
        with self.stopwatch.step("frames"):
            found = self.check(slot.place, runtime, self._serving(slot.member.name))
        self._by_part[slot.member.name] = replace(found, release=short(self.release))
        worst = min(self._by_part.values(), key=_standing)
        self.folder.change(lambda state: replace(state, frame_check=worst))
        if found.refused:
            kind, advice = ReleaseRejectedError, "try another runtime or release"
            if found.verdict == FINDS_LESS:
                kind, advice = (
                    FindsLessError,
                    "if it finds less on purpose, publish with --allow-finding-less",
                )
            raise kind(f"The check on this device's frames refused the model ({found}); {advice}.")

    def _has_served(self, slot: Slot, runtime: str) -> bool:
        kept = (each for each in self.folder.state().kept if each.place == slot.release.name)
        return any(each.runtimes[slot.member.name].runtime == runtime for each in kept)

    def _serving(self, name: str) -> Union[Serving, str]:
        active = self.folder.state().active
        if not active or self.may_find_less:
            return "may find less" if active else "first install"
        for slot in slots_of(self.folder, active):
            if slot.member.name == name and slot.member.model:
                runtimes = active.runtimes
                return Serving(str(slot.place), runtimes[name].runtime, len(runtimes) > 1)
        return "other task"


def _standing(check: FrameCheck) -> tuple[bool, bool, float]:
    """Order a bundle's parts: a refused one, or else the weakest that was checked, comes first."""
    shares = (share for share in (check.agreement, check.kept) if share is not None)
    return not check.refused, check.verdict != PASSED, min(shares, default=1)


@dataclass(frozen=True)
class Preparer:
    """A variant's failures are kept under its package's hash, so they hold in any release."""

    folder: ModelFolder
    runtime: str  # the one that was asked for
    choice: Choice
    prepare: Callable[..., Prepared]
    on_frames: Optional[FrameJudge] = None

    def skip_failed(self) -> None:
        """Pass over the variants that have failed here for good, without fetching them again."""
        for member in (parcel.member for parcel in self.choice.parcels):
            failure = self.folder.state().failure_on(member.content.sha256, self.runtime)
            if failure and failure.final and self.choice.has_next(member):
                self.choice.pass_over(member, failure.cause)
                return self.skip_failed()

    def self_test(self, slots: Sequence[Slot]) -> Dict[str, Prepared]:
        """Prepare and test each model in turn, so that only one is in memory at a time."""
        return {slot.member.name: self._test(slot) for slot in slots if slot.member.model}

    def _test(self, slot: Slot) -> Prepared:
        member = slot.member
        if not (member.target and self.choice.has_next(member)):
            return self._on(self.runtime, slot)
        try:
            with failures.counted_against(self.folder, member.content.sha256, self.runtime):
                # If its own runtime rejects it, the next variant there beats a slower runtime.
                if self.runtime == "auto" and member.target.runtime != "cpu":
                    with suppress(RuntimeUnavailableError):
                        return self._on(member.target.runtime, slot)
                return self._on(self.runtime, slot)
        except (ReleaseRejectedError, ResourcesError, RuntimeUnavailableError) as error:
            if isinstance(error, ResourcesError) and self._is_worth_waiting_for(member):
                raise
            log.warning("%s falls back to its next variant. %s", self.folder.name, error)
            self.choice.pass_over(member, str(error))
            raise VariantFailed(slot) from error

    def _is_worth_waiting_for(self, variant: Member) -> bool:
        """Say whether the device serves this target now, and has tries left for it."""
        state = self.folder.state()
        serving = state.active.members if state.active else ()
        failure = state.failure_on(variant.content.sha256, self.runtime)
        same = any((each.name, each.target) == (variant.name, variant.target) for each in serving)
        return same and not (failure and failure.final)

    def _on(self, runtime: str, slot: Slot) -> Prepared:
        member, active = slot.member, self.folder.state().active
        serving = active.runtimes.get(member.name) if active else None
        may_leave_the_gpu = member.target and member.target.runtime == "cpu"
        previous = serving.runtime if serving and not may_leave_the_gpu else None
        check = partial(self.on_frames.require_sound, slot) if self.on_frames else lambda _: None
        try:
            return self.prepare(
                slot.place, runtime=runtime, cache=self.folder.cache, previous=previous, check=check
            )
        except SlimcastError as error:
            subject = f"Part {member.name}" if member.name else ""
            if member.target:
                subject = f"{subject or 'The model'} for {member.target}"
            if not subject:
                raise
            raise type(error)(f"{subject}: {error}") from error
