"""Storing a history as a chain of pages, so that a change writes a page and not the whole."""

from __future__ import annotations

import logging
from typing import ClassVar

from slimcast_client import AlteredError, MissingError
from slimcast_codec.releases.documents import Document, decode
from slimcast_codec.releases.records import Blob, Record
from slimcast_server.publishing.channels.history import ChannelHistory, Item
from slimcast_server.publishing.errors import PublishError
from slimcast_server.publishing.store.blobs import Blobs

PAGE_ITEMS = 16  # a change writes about 8 kB, and reading 1,000 releases takes 63 requests
MAX_HISTORY_BYTES = 100_000_000  # about 100,000 releases

log = logging.getLogger(__name__)


class Page(Document, frozen=True):
    """Some of a history's items, newest first. In format 1, one page holds them all."""

    NEWEST_FORMAT: ClassVar[int] = 2

    items: tuple[Item, ...] = ()
    earlier: Blob | None = None


def read_history(blobs: Blobs, record: Record) -> tuple[ChannelHistory, tuple[Blob, ...]]:
    """Return the history and its pages. If one is lost, so are all earlier, and none is listed."""
    subject = f"The history of {record.name}/{record.channel}"
    items: list[Item] = []
    pages: list[Blob] = []
    blob, size = record.history, 0
    while blob:
        size += blob.size
        if size > MAX_HISTORY_BYTES:
            raise PublishError(f"{subject} is too large; use a new channel.")
        try:
            page = decode(blobs.get(blob).read_bytes(), Page, subject)
        except (AlteredError, MissingError):
            log.warning(
                "%s is lost, in whole or in part; only its newest releases are known.", subject
            )
            return ChannelHistory.salvaged(record, items), ()
        items += page.items
        pages.append(blob)
        blob = page.earlier
    return ChannelHistory.stored(record, items), tuple(pages)


def write_history(blobs: Blobs, history: ChannelHistory, stored: tuple[Blob, ...]) -> Blob | None:
    """Upload the pages that are not among `stored`, and return the newest.

    Pages are cut from the oldest item on, so a new release leaves the full ones as they are.
    """
    blob = None
    for end in range(len(history.items), 0, -PAGE_ITEMS):
        items = history.items[max(0, end - PAGE_ITEMS) : end]
        blob = blobs.seal_document(Page(items, blob, format=Page.NEWEST_FORMAT))
        if blob not in stored:
            blobs.put(blob)
    return blob
