"""What a device tells its store. Reports are not signed, so a reader takes them as hearsay."""

from __future__ import annotations

import re
from contextlib import suppress
from importlib.metadata import version
from typing import Optional, Sequence

from msgspec.structs import replace

from slimcast_client.device import Standing, Status
from slimcast_client.errors import (
    DiskFullError,
    FailedBeforeError,
    NoVariantError,
    OnSwitchError,
    StoreError,
    UnhealthyError,
)
from slimcast_client.runtimes import ReleaseRejectedError, ResourcesError, RuntimeUnavailableError
from slimcast_client.usage import Figures, FrameCheck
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
MAX_VARIANT_BYTES = 64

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
    NoVariantError: "The release has no variant for this device",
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
    target: Optional[str] = None  # the kind of device, by which a rollout counts it
    variant: Optional[str] = None  # of the release that it runs
    encrypted_variant: Optional[bytes] = None  # in its place, for an encrypted model
    figures: Optional[Figures] = None  # of the release that it runs
    previous_figures: Optional[Figures] = None  # of the one that it ran before
    frame_check: Optional[FrameCheck] = None  # of the last release that it checked on its frames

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
        variant = f"{status.variant} (fallback)" if status.passed_over else status.variant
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
            target=status.target and re.split("[,:]", status.target)[0],
            variant=variant and variant[:MAX_VARIANT_BYTES],
        )

    def concealed(self, cause: type, secret: str, secrets: Sequence[Secret]) -> DeviceReport:
        """Return the report for a model that is encrypted under the secret with this id.

        `cause` is the class of the agent's own error, or `Exception` if it has none.
        """
        key = next((each for each in secrets if each.id == secret), None)
        report = replace(self, variant=None)
        if key and self.variant:  # padded, or its length would name it
            padded = self.variant.encode(errors="replace").ljust(MAX_VARIANT_BYTES)
            report = replace(report, encrypted_variant=key.encrypted(padded))
        if not self.error or issubclass(cause, _PUBLIC):
            return report
        summary = next(text for kind, text in _SUMMARIES.items() if issubclass(cause, kind))
        if key is None:
            return replace(report, error=f"{summary}; the device's log has the cause.")
        whole = key.encrypted(self.error.encode(errors="replace"))
        advice = "`slimcast fleet --secret` shows the cause"
        return replace(report, error=f"{summary}; {advice}.", encrypted_error=whole)

    def whole_error(self, secrets: Sequence[Secret]) -> Optional[str]:
        """Return the error in full if it is plain or one of `secrets` opens it, or its summary."""
        return _opened(self.encrypted_error, secrets) or self.error

    def open_variant(self, secrets: Sequence[Secret]) -> Optional[str]:
        """Return the variant, if it is plain or one of `secrets` opens it."""
        return _opened(self.encrypted_variant, secrets) or self.variant


def _opened(encrypted: Optional[bytes], secrets: Sequence[Secret]) -> Optional[str]:
    if encrypted:
        for secret in secrets:
            with suppress(ChecksumError):
                return secret.decrypted(encrypted).decode(errors="replace").rstrip()
    return None
