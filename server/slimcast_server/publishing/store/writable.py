"""The stores that a publisher can write to: what a device reads, plus swapping and listing."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Protocol

import msgspec
from botocore.exceptions import ClientError
from botocore.utils import parse_timestamp

from slimcast_client import MissingError, SettingError
from slimcast_client.stores import (
    REPORTS,
    FolderStore,
    Link,
    S3Store,
    Store,
    Version,
    scheme_of,
    status_of,
)
from slimcast_client.system import locked, make_folder
from slimcast_codec.releases.records import MAX_RECORD_BYTES
from slimcast_server.publishing.errors import PublishError, UnsafeStoreError
from slimcast_server.publishing.store.shortcut import Shortcut

CACHE_FOR_EVER = "public, max-age=31536000, immutable"
LINK = Link(stall=60)


@dataclass(frozen=True)
class Entry:
    key: str
    size: int
    modified: float  # in seconds since 1970, by the store's clock
    etag: str = ""


class WritableStore(Store, Protocol):
    def swap(self, key: str, data: bytes, tag: str | None) -> bool:
        """Write only if the file still has `tag`, or with None, if it does not exist."""

    def upload(self, key: str, path: Path) -> None: ...

    def entries(self, prefix: str) -> Iterator[Entry]: ...

    def delete(self, key: str) -> None: ...


def open_writable(address: str | Path, *, create: bool = False) -> WritableStore:
    """`create` makes a missing folder. A bucket is never created."""
    scheme = scheme_of(address)
    if scheme == "s3":
        return WritableBucket(str(address), LINK)
    if scheme != "folder":
        raise SettingError(
            "HTTP is for devices only, since it cannot be written to; give the bucket or the "
            "folder behind it."
        )
    folder = WritableFolder(address)
    if create:
        folder.make_root()
    return folder


def read_if_there(store: Store, key: str) -> Version | None:
    try:
        return store.read(key, MAX_RECORD_BYTES)
    except MissingError:
        return None


def replace_version(store: WritableStore, key: str, data: bytes, old: Version | None) -> bool:
    """Whether `data` took the place of `old`. False means that someone else wrote first."""
    if store.swap(key, data, old.tag if old else None):
        return True
    now = read_if_there(store, key)  # a retry after a lost reply loses the race against itself
    return now is not None and now.data == data


class WritableFolder(FolderStore):
    def make_root(self) -> bool:
        """Make the folder if it is missing, and say so. A missing parent is a slip, or no mount."""
        root = self.root.absolute()
        if root.is_dir():
            return False
        if not root.parent.is_dir():
            raise PublishError(
                f"{self.root.parent} is not a folder; check the path, and that it is mounted."
            )
        make_folder(root)
        return True

    def swap(self, key: str, data: bytes, tag: str | None) -> bool:
        path = self.root / key
        with locked(self.root / ".lock"):
            current = read_if_there(self, key)
            if (current.tag if current else None) != tag:
                return False
            before = path.stat().st_mtime if current else 0
            with self._replacing(key) as out:
                out.write(data)
                out.flush()
                # Web servers tell versions apart by whole seconds of this time.
                if os.fstat(out.fileno()).st_mtime < before + 1:
                    os.utime(out.fileno(), (before + 1, before + 1))
            return True

    def upload(self, key: str, path: Path) -> None:
        with path.open("rb") as source, self._replacing(key) as out:
            shutil.copyfileobj(source, out)

    def entries(self, prefix: str) -> Iterator[Entry]:
        self._require_root()
        for folder, _, names in os.walk(self.root / prefix):
            for path in (Path(folder, name) for name in names):
                try:
                    found = path.stat()
                except FileNotFoundError:
                    continue
                yield Entry(path.relative_to(self.root).as_posix(), found.st_size, found.st_mtime)

    def delete(self, key: str) -> None:
        (self.root / key).unlink(missing_ok=True)


class WritableBucket(S3Store):
    attempts = 5

    def __init__(self, address: str, link: Link) -> None:
        super().__init__(address, link)
        self._shortcut = Shortcut(self._client)

    def read(self, key: str, limit: int, known: Version | None = None) -> Version:
        quick = self._shortcut.read(self._prefix + key, limit) if key.startswith(REPORTS) else None
        return quick or super().read(key, limit, known)

    def swap(self, key: str, data: bytes, tag: str | None) -> bool:
        with self._explaining(key):
            try:
                self._put_small(key, data, **({"IfMatch": tag} if tag else {"IfNoneMatch": "*"}))
            except ClientError as error:
                if status_of(error) == 501:
                    raise unsafe_store(self) from None
                if status_of(error) in (409, 412) or error.response["Error"]["Code"] == "NoSuchKey":
                    return False
                raise
        return True

    def upload(self, key: str, path: Path) -> None:
        with self._explaining(key), path.open("rb") as body:
            self._put(
                key, body, ContentType="application/octet-stream", CacheControl=CACHE_FOR_EVER
            )

    def entries(self, prefix: str) -> Iterator[Entry]:
        with self._explaining(prefix):
            paginator = self._client.get_paginator("list_objects_v2")
            for page in paginator.paginate(Bucket=self._bucket, Prefix=self._prefix + prefix):
                for item in page.get("Contents", ()):
                    key = item["Key"].removeprefix(self._prefix)
                    yield Entry(
                        key,
                        item["Size"],
                        _seconds(item["LastModified"]),
                        item.get("ETag", "").strip('"'),
                    )

    def delete(self, key: str) -> None:
        with self._explaining(key):
            self._client.delete_object(**self._object(key))


def _seconds(date: str) -> float:
    """Read a listing's date: quickly in RFC 3339, as S3 writes it, or else as boto3 would."""
    try:
        return msgspec.convert(date, datetime).timestamp()
    except msgspec.ValidationError:
        return float(parse_timestamp(date).timestamp())


def unsafe_store(store: Store) -> UnsafeStoreError:
    return UnsafeStoreError(
        f"{store} does not honour conditional writes, so two publishers could undo each other's "
        "releases; use a store that does, or publish to a folder and copy that."
    )
