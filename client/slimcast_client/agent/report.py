"""What a device tells its store. Reports are not signed, so a reader takes them as hearsay."""

from __future__ import annotations

from contextlib import suppress
from importlib.metadata import version
from typing import Optional, Sequence

from msgspec.structs import replace

from slimcast_client.device import Standing, Status
from slimcast_client.errors import (
    DiskFullError,
    FailedBeforeError,
    OnSwitchError,
    StoreError,
    UnhealthyError,
)
from slimcast_client.runtimes import ReleaseRejectedError, ResourcesError, RuntimeUnavailableError
from slimcast_codec.errors import ChecksumError, PackageError, UnsupportedVersionError
from slimcast_codec.packages.parcels import MissingSecretError
from slimcast_codec.releases.documents import Document
from slimcast_codec.releases.encryption import Secret
from slimcast_codec.releases.records import MAX_LABEL
from slimcast_codec.releases.signing import SignatureError
from slimcast_codec.releases.trust import TrustError

MAX_REPORT_BYTES = 8_000
MAX_SAVED_BYTES = 2**53 - 1  # what any JSON reader holds exactly
MAX_ERROR_CHARACTERS = 1_000  # at most 6 bytes each in JSON

# These errors say only what the store itself shows. Any other may quote a release's insides, so
# for an encrypted model a report has fixed words in its place.
_PUBLIC = (
    DiskFullError,
    MissingSecretError,
    OnSwitchError,
    SignatureError,
    StoreError,
    TrustError,
    UnhealthyError,
)
_SUMMARIES = {
    FailedBeforeError: "The release has failed on this device before",
    ReleaseRejectedError: "The release failed its self-test, or the runtime rejected it",
    ResourcesError: "Memory, disk or time ran out",
    RuntimeUnavailableError: "The runtime is missing or broken",
    UnsupportedVersionError: "The release needs a newer Slimcast on the device",
    PackageError: "The release's files cannot be used",
    object: "The update failed",
}


class DeviceReport(Document, frozen=True, kw_only=True):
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
    encrypted_error: Optional[bytes] = None  # the whole of an `error` that is only a summary

    def __post_init__(self) -> None:
        if not 0 <= self.saved_bytes <= MAX_SAVED_BYTES:
            raise ValueError("saved_bytes is out of range")

    @classmethod
    def of(
        cls, status: Optional[Status], error: Optional[str], link_trouble: bool = False
    ) -> DeviceReport:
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
            saved_bytes=min(status.saved_bytes, MAX_SAVED_BYTES),
            label=status.label and status.label[:MAX_LABEL],
            link_trouble=link_trouble,
        )

    def concealed(self, cause: type, secret: str, secrets: Sequence[Secret]) -> DeviceReport:
        """Return the report for a model that is encrypted under the secret with this id.

        `cause` is the class of the agent's own error, or `Exception` if it has none.
        """
        if not self.error or issubclass(cause, _PUBLIC):
            return self
        summary = next(text for kind, text in _SUMMARIES.items() if issubclass(cause, kind))
        for each in secrets:
            if each.id == secret:
                whole = each.encrypted(self.error.encode(errors="replace"))
                advice = "`slimcast fleet --secret` shows the cause"
                return replace(self, error=f"{summary}; {advice}.", encrypted_error=whole)
        return replace(self, error=f"{summary}; the device's log has the cause.")

    def whole_error(self, secrets: Sequence[Secret]) -> Optional[str]:
        """Return the error in full if it is plain or one of `secrets` opens it, or its summary."""
        if self.encrypted_error:
            for secret in secrets:
                with suppress(ChecksumError):
                    return secret.decrypted(self.encrypted_error).decode(errors="replace")
        return self.error
