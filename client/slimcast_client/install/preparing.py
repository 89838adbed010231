"""Passing each model's self-test on a runtime, and falling to its next variant if it cannot."""

from __future__ import annotations

import logging
from contextlib import suppress
from dataclasses import dataclass
from typing import Callable, Dict, Sequence

from slimcast_client.install import failures
from slimcast_client.install.contents import Slot
from slimcast_client.install.folder import ModelFolder
from slimcast_client.install.variants import Choice
from slimcast_client.runtimes import (
    Prepared,
    ReleaseRejectedError,
    ResourcesError,
    RuntimeUnavailableError,
)
from slimcast_codec.errors import SlimcastError
from slimcast_codec.releases.records import Member

log = logging.getLogger(__name__)


class VariantFailed(Exception):
    """The choice has moved on from the variant in this slot."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot


@dataclass(frozen=True)
class Preparer:
    """A variant's failures are kept under its package's hash, so they hold in any release."""

    folder: ModelFolder
    runtime: str  # the one that was asked for
    choice: Choice
    prepare: Callable[..., Prepared]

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
            log.warning("%s falls to its next variant. %s", self.folder.name, error)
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
        try:
            return self.prepare(
                slot.place, runtime=runtime, cache=self.folder.cache, previous=previous
            )
        except SlimcastError as error:
            subject = f"Part {member.name}" if member.name else ""
            if member.target:
                subject = f"{subject or 'The model'} for {member.target}"
            if not subject:
                raise
            raise type(error)(f"{subject}: {error}") from error
