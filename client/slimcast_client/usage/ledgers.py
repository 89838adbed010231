"""The files in which a device keeps its models' usage: one for each release, part and user.

Applications seldom run as the agent's user, so anyone may write in the folder, as in /tmp. Nothing
in it is trusted to be a plain file, to be small or to make sense.
"""

from __future__ import annotations

import fcntl
import os
import re
import stat
import time
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Collection, Dict, Iterator, Optional

import msgspec

from slimcast_client.usage.figures import MAX_SECONDS, Period, Usage
from slimcast_client.usage.history import aged, combined, extended
from slimcast_codec.files import TEMPORARY_SUFFIX, atomic_write, sync_folder
from slimcast_codec.releases.documents import Document, DocumentError, decode

MAX_FILE_BYTES = 256_000
MAX_FILES = 2_000
LOCK_PATIENCE = 2.0  # seconds
_LEDGER = re.compile(r"(?P<place>[0-9a-f-]+)\.\d+\.(?P<part>.*)\.ledger")
_LEFTOVER = re.compile(rf"\.[0-9a-f]{{16}}{re.escape(TEMPORARY_SUFFIX)}")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def uptime() -> int:
    """Return whole seconds by a clock that nobody sets, and that all processes share."""
    return int(time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)))


class Moment(msgspec.Struct, frozen=True):
    boot: str
    uptime: int
    date: int  # by the device's own clock, which may be decades out

    @classmethod
    def now(cls) -> Moment:
        boot = ""
        with suppress(OSError):
            boot = _BOOT_ID.read_text().strip()
        return cls(boot, uptime(), int(time.time()))

    def since(self, earlier: Moment) -> int:
        """Return the seconds between. Only across a reboot does the date have a say."""
        if self.boot == earlier.boot and self.uptime >= earlier.uptime:
            return self.uptime - earlier.uptime
        return min(max(self.uptime, self.date - earlier.date), MAX_SECONDS)


class Ledger(Document, frozen=True):
    written: Moment  # which the periods' ages count from
    usage: Usage


class UsageFolder:
    """A release goes by its `place`, the name of its folder."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def make(self) -> None:
        """Make the folder. One that is there keeps the mode that its owner has given it."""
        if not self.path.is_dir():
            draft = self.path.with_name(f".{self.path.name}")
            draft.mkdir(exist_ok=True)
            draft.chmod(0o1777)
            draft.rename(self.path)
            sync_folder(self.path.parent)

    def add(self, place: str, part: str, period: Period, counted_at: int) -> None:
        """Add calls to this user's ledger. The period's age counts from that `uptime`."""
        path = self.path / f"{place}.{os.geteuid()}.{part}.ledger"
        with self._locked():
            now = Moment.now()
            period = msgspec.structs.replace(period, age=period.age + now.uptime - counted_at)
            ledger = Ledger(now, extended(_read(path, now) or Usage(), period))
            with atomic_write(path) as out:
                os.fchmod(out.fileno(), 0o644)  # whatever the application's umask
                out.write(msgspec.json.encode(ledger))

    def read(self, place: str) -> Dict[str, Usage]:
        """Return the usage of each part that has been called. A damaged ledger is left out."""
        parts: Dict[str, Usage] = {}
        now = Moment.now()
        for name in self.names():
            found = _LEDGER.fullmatch(name)
            if found and found["place"] == place and (usage := _read(self.path / name, now)):
                other = parts.get(found["part"])
                with suppress(ValueError):
                    parts[found["part"]] = combined(other, usage) if other else usage
        return parts

    def keep_only(self, places: Collection[str]) -> None:
        """Remove other releases' ledgers, and what killed writers have left."""

        def is_stale(name: str) -> bool:
            found = _LEDGER.fullmatch(name)
            return found["place"] not in places if found else bool(_LEFTOVER.fullmatch(name))

        if stale := list(filter(is_stale, self.names())):
            with suppress(OSError), self._locked():
                for name in stale:
                    with suppress(OSError):
                        (self.path / name).unlink()

    def names(self) -> list[str]:
        with suppress(OSError), os.scandir(self.path) as entries:
            return sorted(entry.name for entry in islice(entries, MAX_FILES))
        return []

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Lock the folder itself, which every user can do, or raise `BlockingIOError`."""
        self.make()
        folder, deadline = os.open(self.path, os.O_RDONLY), time.monotonic() + LOCK_PATIENCE
        try:
            while True:
                try:
                    fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(0.01)
            yield
        finally:
            fcntl.flock(folder, fcntl.LOCK_UN)  # closing is not enough if the process has forked
            os.close(folder)


def read_small_file(path: Path) -> bytes:
    """Read a plain file, without following a link or waiting for a pipe."""
    flags = os.O_NOFOLLOW | os.O_NONBLOCK
    with open(path, "rb", opener=lambda name, usual: os.open(name, usual | flags)) as file:
        found = os.fstat(file.fileno())
        if not stat.S_ISREG(found.st_mode) or found.st_size > MAX_FILE_BYTES:
            raise DocumentError(f"It is not a plain file of up to {MAX_FILE_BYTES} bytes.")
        return file.read(MAX_FILE_BYTES)


def _read(path: Path, now: Moment) -> Optional[Usage]:
    with suppress(OSError, DocumentError):
        ledger = decode(read_small_file(path), Ledger, path.name)
        return aged(ledger.usage, now.since(ledger.written))
    return None
