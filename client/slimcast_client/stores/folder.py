"""A store in a folder, such as a USB stick."""

from __future__ import annotations

import hashlib
import os
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Iterator, Optional

from slimcast_client.errors import AlteredError, MissingError, NoStoreError
from slimcast_client.stores.base import Body, Version, read_within
from slimcast_client.system.disk import make_folder
from slimcast_client.system.paths import local_path
from slimcast_codec.files import atomic_write


class FolderStore:
    def __init__(self, root: str | Path) -> None:
        self.root = local_path(root)

    def __str__(self) -> str:
        return str(self.root)

    def read(self, key: str, limit: int, known: Optional[Version] = None) -> Version:
        with self._file(key) as file:
            data = read_within(file.read, limit, f"{self}/{key}")
        return Version(data, hashlib.sha256(data).hexdigest())

    @contextmanager
    def open(self, key: str, start: int, size: int) -> Iterator[Body]:
        with self._file(key) as file:
            found = os.fstat(file.fileno()).st_size
            if found != size:
                raise AlteredError(
                    f"{self}/{key} has {found:,} bytes where {size:,} were signed; copy the store "
                    "or publish the release again."
                )
            file.seek(start)
            yield Body(start, file.read)

    def write(self, key: str, data: bytes) -> None:
        with self._replacing(key) as out:
            out.write(data)

    @contextmanager
    def _replacing(self, key: str) -> Iterator[BinaryIO]:
        self._require_root()  # an unmounted stick must not be recreated on the root disk
        path = self.root / key
        make_folder(path.parent)
        with atomic_write(path) as out:
            yield out

    def _file(self, key: str) -> BinaryIO:
        path = self.root / key
        if not path.is_file():
            self._require_root()
            raise MissingError(f"{self} has no {key}; check the address, or publish it again.")
        return path.open("rb")

    def _require_root(self) -> None:
        if not self.root.is_dir():
            raise NoStoreError(
                f"The store folder {self} does not exist; check the path, and that it is mounted."
            )
