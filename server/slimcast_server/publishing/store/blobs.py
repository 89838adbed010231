"""One model's blobs in a store, with a scratch folder for the ones that are being worked on."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from slimcast_client.stores import Downloader, blobs_prefix
from slimcast_codec.files import TEMPORARY_SUFFIX, file_sha256
from slimcast_codec.releases.documents import Document
from slimcast_codec.releases.records import SHA256, Blob
from slimcast_server.publishing.store.writable import LINK, Entry, WritableStore


class Blobs:
    def __init__(self, store: WritableStore, name: str, scratch: Path) -> None:
        self.store, self.name = store, name
        self.draft = scratch / "draft"  # write a new blob here, then call `seal`
        self._scratch = scratch
        self._uploaded: set[Blob] = set()

    def key(self, blob: Blob) -> str:
        return blobs_prefix(self.name) + blob.sha256

    def local(self, blob: Blob) -> Path:
        """Where a blob that has been sealed or fetched lies."""
        return self._scratch / blob.sha256

    def get(self, blob: Blob) -> Path:
        """A verified local copy, which is downloaded at most once."""
        path = self.local(blob)
        Downloader(self.store, self.name, LINK).fetch(blob, path)
        return path

    def seal(self) -> Blob:
        blob = Blob(file_sha256(self.draft), self.draft.stat().st_size)
        self.draft.replace(self.local(blob))
        return blob

    def seal_document(self, document: Document) -> Blob:
        self.draft.write_bytes(msgspec.json.encode(document))
        return self.seal()

    def put(self, blob: Blob) -> Blob:
        """Upload a sealed blob even if the store has one of its name, which mends a damaged one."""
        if blob not in self._uploaded:
            self.store.upload(self.key(blob), self.local(blob))
            self._uploaded.add(blob)
        return blob

    def stored(self) -> dict[str, Entry]:
        """List the store's blobs, and what a killed upload left, by name.

        Any other file is someone's, and is left out so that nothing removes it.
        """
        prefix = blobs_prefix(self.name)
        entries = {entry.key.removeprefix(prefix): entry for entry in self.store.entries(prefix)}
        return {
            file: entry
            for file, entry in entries.items()
            if SHA256.fullmatch(file) or (file.startswith(".") and file.endswith(TEMPORARY_SUFFIX))
        }

    def all_but(self, needed: Iterable[Blob]) -> list[Entry]:
        kept = {blob.sha256 for blob in needed}
        return [entry for file, entry in self.stored().items() if file not in kept]


@contextmanager
def open_blobs(store: WritableStore, name: str) -> Iterator[Blobs]:
    with TemporaryDirectory(prefix="slimcast-") as scratch:
        yield Blobs(store, name, Path(scratch))
