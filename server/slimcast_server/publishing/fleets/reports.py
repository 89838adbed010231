"""What the devices say that they run. A report is unsigned text that anyone may have written."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime, timezone

from slimcast_client import LinkError, StoreError
from slimcast_client.agent import MAX_REPORT_BYTES, DeviceReport
from slimcast_client.stores import CONNECTIONS, REPORTS
from slimcast_codec.releases.documents import DocumentError, decode
from slimcast_codec.releases.records import NAME
from slimcast_server.publishing.store.writable import Entry, WritableStore

_REPORT_KEY = re.compile(rf"{REPORTS}{NAME.pattern}/({NAME.pattern})\.json")


@dataclass(frozen=True)
class Sighting:
    device: str
    last_contact: datetime  # by the store's clock, since a device's may be decades out
    report: DeviceReport | None  # None when it cannot be read
    problem: str | None  # the device's own error, or why its report cannot be read
    label: str | None = None  # of the release that it runs
    variant: str | None = None  # of that release, unless it is encrypted and no secret opens it
    # `fleet` fills these in, from all the calls of the release that it runs.
    calls: int | None = None
    errors: int | None = None
    latency_p50_ms: float | None = None
    latency_p99_ms: float | None = None
    answers_per_call: float | None = None
    mean_score: float | None = None


class ReportReader:
    """Reads reports, and on later calls only those that have changed."""

    def __init__(self, store: WritableStore) -> None:
        self._store = store
        self._by_md5: dict[str, bytes] = {}

    def read(
        self, name: str, wanted: Callable[[str], bool] = lambda device: True
    ) -> list[Sighting]:
        entries = list_reports(self._store).get(name, [])
        return self.sight([entry for entry in entries if wanted(_device(entry))])

    def sight(self, entries: Sequence[Entry]) -> list[Sighting]:
        known = self._by_md5
        self._by_md5 = {entry.etag: known[entry.etag] for entry in entries if entry.etag in known}
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            return sorted(pool.map(self._sight, entries), key=lambda sighting: sighting.device)

    def _sight(self, entry: Entry) -> Sighting:
        """Read one report. Where ETags are MD5s, bytes that many devices wrote are read once."""
        device, when = _device(entry), datetime.fromtimestamp(int(entry.modified), timezone.utc)
        try:
            data = (
                self._by_md5.get(entry.etag) or self._store.read(entry.key, MAX_REPORT_BYTES).data
            )
            self._by_md5[hashlib.md5(data, usedforsecurity=False).hexdigest()] = data
            report = decode(data, DeviceReport, "The report")
        except LinkError:
            raise
        except (DocumentError, StoreError, OSError) as error:
            return Sighting(device, when, None, f"Unreadable report: {error}")
        return Sighting(device, when, report, report.error, report.label)


def list_reports(store: WritableStore) -> dict[str, list[Entry]]:
    """List the reports by model, leaving out any file that no agent would write."""
    listed = defaultdict(list)
    for entry in store.entries(REPORTS):
        if found := _REPORT_KEY.fullmatch(entry.key):
            listed[found[1]].append(entry)
    return listed


def _device(entry: Entry) -> str:
    return entry.key.split("/")[1]
