"""What every kind of store offers to a device."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Callable, ContextManager, Mapping, Optional, Protocol, Union

from slimcast_client.errors import SettingError, StoreError
from slimcast_client.stores.headers import check_headers, parse_headers

Read = Callable[[int], bytes]


@dataclass(frozen=True)
class Link:
    """Network settings for an update: timeouts, a rate limit, and credentials for the store."""

    stall: float = 15  # seconds of silence after which a connection is dropped and made again
    patience: float = 30  # seconds of failed tries, without a new byte, before giving up
    max_rate: Optional[float] = None  # bytes per second
    headers: Mapping[str, str] = field(default_factory=dict, repr=False, hash=False)  # for HTTP
    ca: Union[str, Path, None] = None  # this and the next two are PEM files
    client_cert: Union[str, Path, None] = None
    client_key: Union[str, Path, None] = None  # unless it is in the certificate's file

    def __post_init__(self) -> None:
        rate = 1 if self.max_rate is None else self.max_rate
        if not (0 < self.stall <= 3600 and 0 <= self.patience < math.inf and rate >= 1):
            raise SettingError(
                "The stall time-out must be above 0 and at most 3600 seconds, the patience 0 or "
                "more, and the rate at least 1 byte a second."
            )
        check_headers(self.headers)

    def with_environment(self) -> Link:
        """Fill in what was not given from SLIMCAST_HEADERS, SLIMCAST_CA and SLIMCAST_CLIENT_*."""
        headers = {**parse_headers(os.environ.get("SLIMCAST_HEADERS", "")), **self.headers}
        return replace(
            self,
            headers={name.lower(): value for name, value in headers.items()},
            ca=self.ca or os.environ.get("SLIMCAST_CA"),
            client_cert=self.client_cert or os.environ.get("SLIMCAST_CLIENT_CERT"),
            client_key=self.client_key or os.environ.get("SLIMCAST_CLIENT_KEY"),
        )


@dataclass(frozen=True)
class Version:
    """A small file's contents, and the store's tag for this version of it."""

    data: bytes
    tag: Optional[str]


@dataclass(frozen=True)
class Body:
    """A blob's bytes from `start` on, which may be earlier than was asked for."""

    start: int
    read: Read


class Store(Protocol):
    """Each method makes one try, and raises a `StoreError` that names the cause.

    `str(store)` is its address, without any credentials.
    """

    def read(self, key: str, limit: int, known: Optional[Version] = None) -> Version:
        """A file of at most `limit` bytes. If it is still `known`, it is not sent again."""

    def open(self, key: str, start: int, size: int) -> ContextManager[Body]:
        """A blob that should have `size` bytes, from `start` on if the store can do that."""

    def write(self, key: str, data: bytes) -> None:
        """Replace a small file, whole or not at all."""


def read_within(read: Read, limit: int, where: str, data: bytes = b"") -> bytes:
    """The whole of a file, of which `data` has been read already."""
    while len(data) <= limit:
        chunk = read(limit + 1 - len(data))
        if not chunk:
            return data
        data += chunk
    raise StoreError(f"{where} is over its limit of {limit:,} bytes; check that Slimcast wrote it.")
