"""What a device tells its store. Reports are not signed, so a reader takes them as hearsay."""

from __future__ import annotations

from importlib.metadata import version
from typing import Optional

from slimcast_client.device import Standing, Status
from slimcast_codec.documents import Document
from slimcast_codec.records import MAX_LABEL

MAX_REPORT_BYTES = 8_000
MAX_ERROR_CHARACTERS = 1_000  # at most 6 bytes each in JSON


class Report(Document, frozen=True, kw_only=True):
    """The device, the model and the time are not in it: the store's key and clock give those."""

    client: str
    standing: Standing
    channel: Optional[str] = None
    sequence: Optional[int] = None
    release: Optional[str] = None
    runtime: Optional[str] = None
    error: Optional[str] = None
    saved_bytes: int = 0
    label: Optional[str] = None
    link_trouble: bool = False  # the error is the network's, and says nothing of the release

    def __post_init__(self) -> None:
        if not 0 <= self.saved_bytes < 2**53:
            raise ValueError("saved_bytes is out of range")

    @classmethod
    def of(
        cls, status: Optional[Status], error: Optional[str], link_trouble: bool = False
    ) -> Report:
        """Describe a model, which has no `status` until the store has been seen to hold it.

        `error` is the agent's own, which a full or read-only disk keeps out of the state.
        """
        error = error or (status.error if status else None)
        client, error = version("slimcast"), error and error[:MAX_ERROR_CHARACTERS]
        if status is None:
            return cls(client=client, standing="failed", error=error)
        return cls(
            client=client,
            standing="failed" if error else status.standing,
            channel=status.channel,
            sequence=status.sequence,
            release=status.release,
            runtime=status.runtime,
            error=error,
            saved_bytes=status.saved_bytes,
            label=status.label and status.label[:MAX_LABEL],
            link_trouble=link_trouble,
        )
