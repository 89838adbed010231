"""`fleet`: a model's devices, what they have saved, and how each release does on them."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from slimcast_client import MissingError
from slimcast_client.system import KeyFiles, read_secrets
from slimcast_client.usage import Tally
from slimcast_codec.errors import SlimcastError
from slimcast_codec.releases.encryption import Secret
from slimcast_codec.releases.records import check_name
from slimcast_server.publishing.channels.channel import channel_names, model_names, read_channels
from slimcast_server.publishing.fleets.cohorts import (
    Checked,
    Comparison,
    Histories,
    Share,
    cohorts,
    middle,
)
from slimcast_server.publishing.fleets.reports import ReportReader, Sighting, list_reports
from slimcast_server.publishing.fleets.savings import Savings, savings
from slimcast_server.publishing.store.blobs import open_blobs
from slimcast_server.publishing.store.writable import WritableStore, open_writable

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fleet:
    """What the devices' reports say about one model: who runs what, the savings and its health."""

    name: str
    saved_bytes: int  # over every update that the devices have made
    latency_p50_ms: float | None  # the median device's, whatever it is and runs
    latency_p99_ms: float | None
    latest_updates: Savings | None  # None if no device has said what its update cost
    doubted: tuple[str, ...]  # devices whose sizes are past belief, and are in no total
    shares: tuple[Share, ...]  # who runs what
    comparisons: tuple[Comparison, ...]  # those of the most devices first
    frame_checks: tuple[Checked, ...]
    devices: tuple[Sighting, ...]

    @property
    def problems(self) -> list[tuple[str, list[str]]]:
        """Each cause of failure with the devices that report it, commonest first."""
        devices = defaultdict(list)
        for sighting in self.devices:
            if sighting.problem:
                devices[sighting.problem].append(sighting.device)
        return sorted(devices.items(), key=lambda each: -len(each[1]))


def fleet(store: str | Path, name: str, *, secrets: KeyFiles = ()) -> Fleet:
    """Summarise every device's latest report on model `name`.

    An unreadable report is listed as a problem, and never hides the others. For an encrypted model,
    `secrets` decrypt the devices' full error messages and the names of their variants.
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
    reader, listed = ReportReader(opened), list_reports(opened)
    names = sorted({*listed, *model_names(opened)})
    return [_fleet(opened, name, reader.sight(listed.get(name, [])), keyring) for name in names]


def _fleet(
    store: WritableStore, name: str, sightings: Sequence[Sighting], secrets: Sequence[Secret]
) -> Fleet:
    histories = _histories(store, name) if sightings else {}
    labels = {
        item.release.id: item.release.label
        for history in histories.values()
        for item in history.items
        if item.release.label
    }
    devices = tuple(_completed(each, labels, secrets) for each in sightings)
    releases = sum(len(history.items) for history in histories.values())
    saved_bytes, latest_updates, doubted = savings(devices, releases)
    shares, comparisons, checks = cohorts(devices, histories)
    p50 = middle(each.latency_p50_ms for each in devices)
    p99 = middle(each.latency_p99_ms for each in devices)
    return Fleet(
        name, saved_bytes, p50, p99, latest_updates, doubted, shares, comparisons, checks, devices
    )


def _completed(sighting: Sighting, labels: dict[str, str], secrets: Sequence[Secret]) -> Sighting:
    """A client that predates labels gets its label from the store."""
    if not (report := sighting.report):
        return sighting
    tallies = [usage.total for usage in report.figures.parts.values()] if report.figures else []
    total = tallies[0] if len(tallies) == 1 else Tally.total(tallies)
    return replace(
        sighting,
        label=sighting.label or labels.get(report.release or ""),
        problem=report.whole_error(secrets),
        variant=report.open_variant(secrets),
        calls=total.calls if report.figures else None,
        errors=total.errors if report.figures else None,
        latency_p50_ms=total.latency.quantile_ms(0.5),
        latency_p99_ms=total.latency.quantile_ms(0.99),
        answers_per_call=total.answers_per_call,
        mean_score=total.mean_score,
    )


def _histories(store: WritableStore, name: str) -> Histories:
    with suppress(SlimcastError), open_blobs(store, name) as blobs:
        return {each.record.channel: each.history for each in read_channels(blobs)}
    return {}
