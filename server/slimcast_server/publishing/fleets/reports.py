"""What the devices say that they run. A report is unsigned text that anyone may have written."""

from __future__ import annotations

import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from pathlib import Path

from slimcast_client import LinkError, MissingError, StoreError
from slimcast_client.agent import MAX_REPORT_BYTES, DeviceReport
from slimcast_client.stores import CONNECTIONS, REPORTS
from slimcast_client.system import KeyFiles, read_secrets
from slimcast_codec.errors import SlimcastError
from slimcast_codec.releases.documents import DocumentError, decode
from slimcast_codec.releases.encryption import Secret
from slimcast_codec.releases.records import NAME, check_name
from slimcast_server.publishing.channels.channel import channel_names, model_names, read_channels
from slimcast_server.publishing.store.blobs import open_blobs
from slimcast_server.publishing.store.writable import Entry, WritableStore, open_writable

_REPORT_KEY = re.compile(rf"{REPORTS}{NAME.pattern}/({NAME.pattern})\.json")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sighting:
    device: str
    last_contact: datetime  # by the store's clock, since a device's may be decades out
    report: DeviceReport | None  # None when it cannot be read
    problem: str | None  # the device's own error, or why its report cannot be read
    label: str | None = None  # of the release that it runs
    variant: str | None = None  # of that release, unless it is encrypted and no secret opens it


@dataclass(frozen=True)
class Fleet:
    name: str
    saved_bytes: int
    devices: tuple[Sighting, ...]


def fleet(store: str | Path, name: str, *, secrets: KeyFiles = ()) -> Fleet:
    """The last report of each device on model `name`. One bad report never hides the others.

    `secrets` open the whole errors and the variants of an encrypted model's devices.
    """
    opened, keyring = open_writable(store), read_secrets(secrets)
    sightings = ReportReader(opened).read(check_name(name, "model name"))
    if not sightings and not channel_names(opened, name):
        if model_names(opened):
            raise MissingError(f"{opened} has no model {name}; check the address and the name.")
        # A store that is only for reports looks like this until the first one comes.
        log.warning("%s has no model %s, and no report on it; check the address.", opened, name)
    return _fleet(opened, name, sightings, keyring)


def fleets(store: str | Path, *, secrets: KeyFiles = ()) -> list[Fleet]:
    """Return the fleet of every model that the store has, or that any device has reported on."""
    opened, keyring = open_writable(store), read_secrets(secrets)
    reader, listed = ReportReader(opened), _listed(opened)
    names = sorted({*listed, *model_names(opened)})
    return [_fleet(opened, name, reader.sight(listed.get(name, [])), keyring) for name in names]


class ReportReader:
    """Reads reports, and on later calls only those that have changed."""

    def __init__(self, store: WritableStore) -> None:
        self._store = store
        self._by_md5: dict[str, bytes] = {}

    def read(
        self, name: str, wanted: Callable[[str], bool] = lambda device: True
    ) -> list[Sighting]:
        entries = _listed(self._store).get(name, [])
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


def _listed(store: WritableStore) -> dict[str, list[Entry]]:
    """List the reports by model, leaving out any file that no agent would write."""
    listed = defaultdict(list)
    for entry in store.entries(REPORTS):
        if found := _REPORT_KEY.fullmatch(entry.key):
            listed[found[1]].append(entry)
    return listed


def _device(entry: Entry) -> str:
    return entry.key.split("/")[1]


def _fleet(
    store: WritableStore, name: str, sightings: Sequence[Sighting], secrets: Sequence[Secret]
) -> Fleet:
    """Sum a model's reports up. A client that predates labels gets its label from the store."""
    labels = _labels(store, name) if any(s.report and not s.label for s in sightings) else {}
    labelled = tuple(
        replace(
            each,
            label=each.label or labels.get(report.release),
            problem=report.whole_error(secrets),
            variant=report.open_variant(secrets),
        )
        if (report := each.report)
        else each
        for each in sightings
    )
    return Fleet(name, sum(each.report.saved_bytes for each in sightings if each.report), labelled)


def _labels(store: WritableStore, name: str) -> dict[str | None, str]:
    with suppress(SlimcastError), open_blobs(store, name) as blobs:
        releases = [item.release for each in read_channels(blobs) for item in each.history.items]
        return {release.id: release.label for release in releases if release.label}
    return {}
