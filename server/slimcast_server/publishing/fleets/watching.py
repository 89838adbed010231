"""A rollout that widens while its devices are well, and withdraws itself when they are not.

The watch stores nothing. Where the rollout stands is in the channel's record, so it can be killed
and started again, and then only soaks the present step anew.
"""

from __future__ import annotations

import logging
import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from slimcast_client import LinkError
from slimcast_client.system import KeyFiles, printable
from slimcast_codec.releases.records import DEFAULT_CHANNEL, Record, Rollout, reach
from slimcast_server.publishing.channels.channel import (
    Signer,
    editing,
    read_channel,
    read_record,
    store_holding,
)
from slimcast_server.publishing.channels.history import ChannelHistory, Item
from slimcast_server.publishing.errors import BusyError, PublishError
from slimcast_server.publishing.fleets.census import Tally
from slimcast_server.publishing.fleets.comparing import Finding
from slimcast_server.publishing.fleets.policy import Policy
from slimcast_server.publishing.fleets.reports import ReportReader
from slimcast_server.publishing.fleets.verdicts import Judge, Verdict
from slimcast_server.publishing.store.writable import WritableStore

# "paused" has passed a last step under 100, and "waiting" has run out of time.
Outcome = Literal["complete", "withdrawn", "paused", "waiting"]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Watched:
    name: str
    channel: str
    release: str
    label: str | None
    outcome: Outcome
    percent: float
    tally: Tally | None  # the last one, if the rollout was still under way
    cause: str | None = None  # of a withdrawal by this watch
    findings: tuple[Finding, ...] = ()  # from the devices' figures, at the last look
    unchecked: tuple[str, ...] = ()  # what that look could not check, and why


def watch(
    store: str | Path,
    name: str,
    *,
    key: str | Path,
    channel: str = DEFAULT_CHANNEL,
    trust: KeyFiles = (),
    policy: Policy | None = None,
    interval: float = 30,
    timeout: float | None = None,
) -> Watched:
    """Widen a channel's rollout step by step, or withdraw it, according to the devices' reports.

    It reads the reports every `interval` seconds, and returns when the rollout has reached its last
    step, has been withdrawn, or has taken `timeout` seconds. The result's `outcome` says which. It
    keeps no state, so it may be interrupted and called again, even after the rollout has ended.
    """
    if not (0 < interval <= 86_400 and (timeout is None or timeout >= 0)):
        raise PublishError(
            "The interval must be above 0 and up to a day, and the time-out 0 or more."
        )
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    watcher = _Watcher(
        store_holding(store, name), name, channel, Signer.load(key, trust), policy or Policy()
    )
    while True:
        try:
            if watched := watcher.look():
                return watched
        except (LinkError, BusyError) as error:
            log.warning("The watch will try again. %s", error)
        if (left := deadline - time.monotonic()) <= 0:
            return watcher.result("waiting")
        time.sleep(min(interval, left))


class _Watcher:
    def __init__(
        self, store: WritableStore, name: str, channel: str, signer: Signer, policy: Policy
    ) -> None:
        self._store, self._name, self._channel = store, name, channel
        self._signer = signer
        history = self._history()
        if not history.items:
            raise PublishError(f"{name}/{channel} has no release; `publish --rollout` starts one.")
        self._item: Item = history.first("candidate") or history.items[0]
        self._percent = self._item.percent
        self._reader = ReportReader(store)
        self._judge = Judge(policy, self._item.published)
        self._verdict: Verdict | None = None
        self._warned: set[str] = set()

    def look(self) -> Watched | None:
        """Read the reports, and act on them. Return the result if the rollout has ended."""
        record = read_record(self._store, self._name, self._channel)[1]
        rollout = record.candidate
        if not rollout or rollout.release.id != self._item.release.id:
            item = self._history().find(self._item.release.id)
            if item and item.role == "candidate":  # it has been put back just now
                return None
            return self.result("withdrawn" if not item or item.role == "withdrawn" else "complete")
        verdict = self._judge.decide(record, self._reader.read(self._name))
        self._log(rollout, verdict)
        self._verdict, self._percent = verdict, rollout.percent
        if verdict.move is not None:
            return self._move(record, verdict.move)
        return self.result("paused") if verdict.passed else None

    def result(self, outcome: Outcome) -> Watched:
        release, last = self._item.release, self._verdict
        percent = {"complete": 100, "withdrawn": 0}.get(outcome, self._percent)
        ending = self._name, self._channel, release.id, release.label, outcome, percent
        if last is None:
            return Watched(*ending, None)
        cause = last.cause if outcome == "withdrawn" else None
        return Watched(*ending, last.tally, cause, last.findings, last.unchecked)

    def _log(self, rollout: Rollout, verdict: Verdict) -> None:
        """Say what has changed. The figures always have, so they wait for a change of state."""
        last = self._verdict or Verdict(Tally(), (), ())
        if not self._verdict or (verdict.tally, rollout.percent) != (last.tally, self._percent):
            log.info("%s at %s: %s.", rollout.release.title, reach(rollout.percent), verdict.tally)
        states = {(each.measure, each.part, each.target): each.state for each in last.findings}
        for each in verdict.findings:
            if each.state not in ("unchecked", states.get((each.measure, each.part, each.target))):
                log.info("  %s, %s.", each.state.capitalize(), printable(str(each)))
        is_settled = verdict.move or verdict.passed or verdict.tally.failed or not verdict.findings
        for text in verdict.unchecked:
            if text not in self._warned and is_settled:
                self._warned.add(text)
                log.warning("Not checked, %s.", printable(text))

    def _move(self, judged: Record, percent: float) -> Watched | None:
        """Change the rollout only if it is as it was judged, so that no step is ever skipped."""

        def change(history: ChannelHistory) -> ChannelHistory:
            item = history.first("candidate")
            if not item or history.rollout != judged.candidate:
                return history
            return history.moving(item, percent)

        with editing(self._store, self._name, self._signer) as editor:
            if not editor.edit(self._channel, change).changed:
                return None
        if 0 < percent < 100:
            log.info("Widened to %g%%.", percent)
            self._percent = percent
            return None
        return self.look()

    def _history(self) -> ChannelHistory:
        with editing(self._store, self._name, self._signer) as editor:
            snapshot = read_channel(editor.blobs, self._channel)
        return snapshot.require_signed_by(self._signer.trusted).history
