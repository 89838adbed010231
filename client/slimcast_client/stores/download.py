"""Getting files over a bad link without fetching any part of them twice."""

from __future__ import annotations

import logging
import os
import random
import time
from contextlib import suppress
from pathlib import Path
from typing import Callable, Optional, TypeVar

from slimcast_client.errors import LinkError
from slimcast_client.stores.base import Link, Store
from slimcast_client.stores.layout import blobs_prefix
from slimcast_client.stores.replies import altered_error, link_error
from slimcast_codec.files import has_contents
from slimcast_codec.releases.records import Blob

CHUNK_BYTES = 8192  # a cut link loses the chunk in hand, so chunks are small
SYNC_BYTES = 1_000_000  # and a power cut loses what was not yet synced
FIRST_WAIT, LONGEST_WAIT = 0.1, 8.0  # seconds between tries

OnBytes = Callable[[int, int], None]  # the bytes that are here, and the bytes in all
T = TypeVar("T")

log = logging.getLogger(__name__)


def persevere(attempt: Callable[[], T], link: Link, gained: Callable[[], int] = lambda: 0) -> T:
    """Call `attempt` until it works, or has failed for `link.patience` with nothing `gained`."""
    best, wait = gained(), FIRST_WAIT
    deadline: Optional[float] = None
    while True:
        try:
            return attempt()
        except LinkError as error:
            if gained() > best:
                best, wait, deadline = gained(), FIRST_WAIT, None
            elif deadline is None:
                deadline = time.monotonic() + link.patience
                if link.patience:
                    log.info("Trying for another %g s: %s.", link.patience, _cause(error))
            if deadline is not None and time.monotonic() >= deadline:
                raise
        time.sleep(random.uniform(wait / 2, wait))
        wait = min(2 * wait, LONGEST_WAIT)


def _cause(error: LinkError) -> str:
    return str(error).rpartition("; ")[0]


class Downloader:
    """Fetches one model's blobs, and counts the bytes `received` for them."""

    def __init__(
        self, store: Store, name: str, link: Link, progress: OnBytes = lambda done, size: None
    ) -> None:
        self._store, self._link, self._progress = store, link, progress
        self._prefix = blobs_prefix(name)
        self.received = 0
        self._pieced = False  # whether the file in hand came in more than one reply

    def fetch(self, blob: Blob, path: Path) -> None:
        """Leave exactly `blob` at `path`, going on from whatever part of it is there.

        Raises `AlteredError`, and leaves nothing, if the store's bytes are not the signed ones.
        """
        if self._assemble(blob, path):
            return
        if self._pieced:  # a part may have been damaged on this disk
            log.warning("The parts of the download do not fit together; starting again.")
            if self._assemble(blob, path):
                return
        if self._pieced:  # the server may send the wrong bytes for a range
            with suppress(LinkError):
                if self._assemble(blob, path, ranges=False):
                    return
            path.unlink(missing_ok=True)
        raise altered_error(f"{self._store}/{self._prefix}{blob.sha256}", "hash")

    def _assemble(self, blob: Blob, path: Path, *, ranges: bool = True) -> bool:
        """Complete the file, and say whether it is the blob. A wrong one is removed."""
        path.touch()
        self._pieced = False
        persevere(lambda: self._extend(blob, path, ranges), self._link, lambda: path.stat().st_size)
        if not has_contents(path, blob.sha256, blob.size):
            path.unlink()
            return False
        with path.open("ab") as file:
            os.fsync(file.fileno())
        return True

    def _extend(self, blob: Blob, path: Path, ranges: bool) -> None:
        have = synced = path.stat().st_size
        self._pieced |= have > 0
        if have >= blob.size:
            return
        key = self._prefix + blob.sha256
        with self._store.open(key, have if ranges else 0, blob.size) as body, path.open(
            "ab"
        ) as out:
            position = body.start
            while position < blob.size:
                self._progress(max(have, position), blob.size)
                began = time.monotonic()
                chunk = body.read(min(CHUNK_BYTES, blob.size - position))
                if not chunk:
                    raise link_error(f"{self._store}/{key}", "the reply ended early")
                self.received += len(chunk)
                out.write(chunk[max(0, have - position) :])  # skip what a server sends again
                out.flush()
                position += len(chunk)
                if position >= synced + SYNC_BYTES:
                    os.fsync(out.fileno())
                    synced = position
                if self._link.max_rate:
                    time.sleep(max(0, began + len(chunk) / self._link.max_rate - time.monotonic()))
        self._progress(blob.size, blob.size)
