"""Keeping `gc` and publishers apart, without a lock that a killed process would leave shut.

Each side writes its lease and only then looks for the other's, so at least one sees the other.
Publishers do not exclude each other: the channel's compare-and-swap orders them.
"""

from __future__ import annotations

import logging
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from slimcast_client import StoreError
from slimcast_client.stores import leases_prefix
from slimcast_server.publishing.errors import BusyError
from slimcast_server.publishing.store.writable import Entry, WritableStore, unsafe_store

RENEW_SECONDS = 20
GIVE_UP_SECONDS = 120  # a holder that could not renew for this long stops work,
EXPIRY_SECONDS = 600  # well before others take it for dead, even with a request still retrying
WAIT_SECONDS = 1.0

log = logging.getLogger(__name__)


class Lease:
    def __init__(self, store: WritableStore, name: str, role: Literal["publish", "gc"]) -> None:
        self._store, self._prefix = store, leases_prefix(name)
        self.key = f"{self._prefix}{role}-{secrets.token_hex(8)}"
        self._renewed = time.time()  # not the monotonic clock, which stops while a laptop sleeps
        self._done = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)

    def __enter__(self) -> Lease:
        self._store.write(self.key, b"{}")
        self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._renewer.join()
        with suppress(StoreError, OSError):  # it expires by itself
            self._store.delete(self.key)

    @property
    def lapsed(self) -> bool:
        return time.time() - self._renewed > GIVE_UP_SECONDS

    def require_held(self) -> None:
        if self.lapsed:
            raise BusyError(f"Contact with {self._store} was lost for too long; run it again.")

    def others(self, role: str) -> tuple[list[Entry], list[Entry]]:
        """The live and the expired leases of a role, by the store's own clock.

        A holder keeps dating its lease anew, so one that is far in the future is dead as well.
        """
        entries = {entry.key: entry for entry in self._store.entries(self._prefix)}
        if self.key not in entries:
            raise BusyError(f"{self._store} does not list a file just written; run it again.")
        now = entries.pop(self.key).modified
        found = [entry for key, entry in entries.items() if key.startswith(self._prefix + role)]
        live = [entry for entry in found if abs(entry.modified - now) < EXPIRY_SECONDS]
        return live, [entry for entry in found if entry not in live]

    def _keep_renewing(self) -> None:
        while not self._done.wait(RENEW_SECONDS):
            with suppress(StoreError, OSError):
                began = time.time()
                self._store.write(self.key, b"{}")
                if not self.lapsed:
                    self._renewed = began


@contextmanager
def publishing(store: WritableStore, name: str) -> Iterator[Lease]:
    """No blob of `name` is removed during the block. The store's conditions are tested first."""
    with Lease(store, name, "publish") as lease:
        if any(store.swap(lease.key, b"{}", tag) for tag in (None, f'"{"0" * 32}"')):
            raise unsafe_store(store)
        if lease.others("gc")[0]:
            log.info("Waiting for `slimcast gc` to finish.")
            while lease.others("gc")[0]:
                time.sleep(WAIT_SECONDS)
        yield lease


@contextmanager
def collecting(store: WritableStore, name: str) -> Iterator[Lease]:
    """No channel of `name` changes during the block."""
    with Lease(store, name, "gc") as lease:
        live, expired = lease.others("publish")
        if live:
            raise BusyError(
                f"A publish of {name} is in progress, or was killed in the last "
                f"{EXPIRY_SECONDS // 60} minutes, so nothing was removed; run gc again later."
            )
        for entry in (*expired, *lease.others("gc")[1]):
            store.delete(entry.key)
        yield lease
