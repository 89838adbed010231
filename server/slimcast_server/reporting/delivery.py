"""The time from "update available" to the first answer."""

import logging
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from slimcast_client import Device
from slimcast_server import packing, publishing
from slimcast_server.graphs import open_session
from slimcast_server.reporting.links import Connection
from slimcast_server.reporting.subjects import Subject
from slimcast_server.reporting.throttling import throttled

log = logging.getLogger(__name__)

NAME = "model"
TURNS = 3
LONGEST_MEASURED = 900  # seconds


@dataclass(frozen=True)
class Wait:
    """In seconds. The download is computed, and the other two are measured on this machine."""

    download: float
    rebuild: float
    load: float  # with the first answer, and for a package with the device's checks and self-test
    total: float


@dataclass(frozen=True)
class Delivery:
    link: Connection
    original: Wait
    package: Wait
    measured_seconds: float | None  # the package's total, with the client on a throttled link


@dataclass(frozen=True)
class Deliveries:
    links: tuple[Delivery, ...]
    break_even_megabits: float | None  # above it, the original arrives first; None if it never does


def deliveries(
    original: Subject,
    rebuilt: Subject,
    package: Path,
    links: Sequence[Connection],
    time_links: bool,
    scratch: Path,
) -> Deliveries:
    keys, store = publishing.keygen(scratch / "key"), scratch / "store"
    _publish_quietly(package, store, keys.private)

    def update(address: str | Path) -> float:
        with TemporaryDirectory(dir=scratch) as folder:
            started, device = time.perf_counter(), Device(folder)
            device.update(address, NAME, trust=keys.public, runtime="cpu")
            with device.load(NAME) as model:
                model.run(rebuilt.example)
                return time.perf_counter() - started

    def really(link: Connection, expected: float) -> float | None:
        if expected > LONGEST_MEASURED:
            log.warning("Not measuring %s, which would take over 15 minutes.", link.name)
            return None
        log.info("Updating over %s, for about %.0f s.", link.name, expected)
        with throttled(store, link) as address:
            return update(address)

    def load_original() -> None:
        open_session(original.model.SerializeToString()).run(None, original.example)

    local = statistics.median(update(store) for _ in range(TURNS))
    rebuild = min(local, _seconds(lambda: packing.unpack(package, scratch / "timed.onnx")))
    plain, size = _seconds(load_original), package.stat().st_size
    results = []
    for link in links:
        before = _wait(link.download_seconds(original.bytes), 0.0, plain)
        after = _wait(link.download_seconds(size), rebuild, local - rebuild)
        results.append(
            Delivery(link, before, after, really(link, after.total) if time_links else None)
        )
    saved_megabits = 8 * max(0, original.bytes - size) / 1e6
    return Deliveries(tuple(results), saved_megabits / (local - plain) if local > plain else None)


def _publish_quietly(package: Path, store: Path, key: Path) -> None:
    """The store is only scratch, so the news that it has begun would puzzle the user."""

    def is_of_another(record: logging.LogRecord) -> bool:
        return str(store) not in record.getMessage()

    publisher = logging.getLogger(publishing.publish.__module__)
    publisher.addFilter(is_of_another)
    try:
        publishing.publish(package, store, NAME, key=key)
    finally:
        publisher.removeFilter(is_of_another)


def _wait(download: float, rebuild: float, load: float) -> Wait:
    return Wait(download, rebuild, load, download + rebuild + load)


def _seconds(work: Callable[[], object]) -> float:
    def once() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return statistics.median(once() for _ in range(TURNS))
