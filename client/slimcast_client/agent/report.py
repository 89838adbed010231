"""What a device tells its store. Reports are not signed, so a reader takes them as hearsay."""

from __future__ import annotations

import hashlib
import re
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from typing import Callable, Dict, Optional, Sequence

import msgspec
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
from slimcast_client.runtimes import (
    FindsLessError,
    ReleaseRejectedError,
    ResourcesError,
    RuntimeUnavailableError,
)
from slimcast_client.system.hardware import jetpack_of, l4t_version
from slimcast_client.usage import Figures, FrameCheck, Usage
from slimcast_client.usage.history import MOST_PERIODS, shortened
from slimcast_codec.errors import ChecksumError, PackageError, UnsupportedVersionError
from slimcast_codec.packages.parcels import MissingSecretError
from slimcast_codec.releases.documents import Document
from slimcast_codec.releases.encryption import Secret
from slimcast_codec.releases.records import MAX_LABEL, SOLE
from slimcast_codec.releases.signing import SignatureError
from slimcast_codec.releases.trust import TrustError

MAX_REPORT_BYTES = 8_000
MAX_SAVED_BYTES = 2**53 - 1  # what any JSON reader holds exactly
MAX_ERROR_CHARACTERS = 1_000  # at most 6 bytes each in JSON
MAX_VARIANT_BYTES = 64
# The periods and the classes that each part keeps. A report has the first pair that fits.
_DETAIL = ((MOST_PERIODS, 20), (10, 10), (6, 5), (4, 3), (2, 0), (0, 0))
_MOST_PARTS = 64  # about as many as a report can hold the totals of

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
    FindsLessError: "The release finds much less than the serving one in the device's frames",
    NoVariantError: "The release has no variant for this device",
    ReleaseRejectedError: "The release failed its self-test, or the runtime rejected it",
    ResourcesError: "Memory, disk or time ran out",
    RuntimeUnavailableError: "The runtime is missing or broken",
    UnsupportedVersionError: "The release needs a newer Slimcast on the device",
    PackageError: "The release's files cannot be used",
    object: "The update failed",
}

_Parts = Dict[str, Usage]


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
            target=_kind_of_device(status),
            variant=variant and variant[:MAX_VARIANT_BYTES],
            figures=status.figures,
            previous_figures=status.previous_figures,
            frame_check=status.frame_check,
        )

    def encoded(self) -> bytes:
        """Return the report's JSON, with as much of its figures as `MAX_REPORT_BYTES` holds."""
        report = self._with_parts(partial(_busiest, count=_MOST_PARTS))
        for periods, classes in _DETAIL:
            report = report._with_parts(partial(_in_brief, periods=periods, classes=classes))
            if len(text := msgspec.json.encode(report)) < MAX_REPORT_BYTES:
                return text
        for count in range(_MOST_PARTS, -1, -1):
            report = report._with_parts(partial(_busiest, count=count))
            if len(text := msgspec.json.encode(report)) < MAX_REPORT_BYTES:
                return text
        return msgspec.json.encode(self.without_figures())

    def without_figures(self) -> DeviceReport:
        return replace(self, figures=None, previous_figures=None)

    def _with_parts(self, change: Callable[[_Parts], _Parts]) -> DeviceReport:
        now, before = (
            each and replace(each, parts=change(each.parts))
            for each in (self.figures, self.previous_figures)
        )
        return replace(self, figures=now, previous_figures=before)

    def concealed(self, cause: type, secret: str, secrets: Sequence[Secret]) -> DeviceReport:
        """Return the report for a model that is encrypted under the secret with this id.

        `cause` is the class of the agent's own error, or `Exception` if it has none.
        """
        key = next((each for each in secrets if each.id == secret), None)
        report = replace(self, variant=None)._with_parts(partial(_anonymous, key=key))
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


def _kind_of_device(status: Status) -> Optional[str]:
    """A device that has never had to find its target goes by its JetPack, or else its runtime."""
    if status.target:
        return re.split("[,:]", status.target)[0]
    jetpack = jetpack_of(l4t_version())
    return f"jetpack{jetpack}" if jetpack else status.runtime


def _in_brief(parts: _Parts, periods: int, classes: int) -> _Parts:
    return {name: shortened(usage, periods, classes) for name, usage in parts.items()}


def _busiest(parts: _Parts, count: int) -> _Parts:
    return dict(sorted(parts.items(), key=lambda part: -part[1].total.calls)[:count])


def _anonymous(parts: _Parts, key: Optional[Secret]) -> _Parts:
    """Leave out the classes, and give each part a tag that is the same on every device."""
    tags = {SOLE: SOLE}
    for name in parts:
        if key and name != SOLE:
            tags[name] = "#" + hashlib.sha256(key.encrypted(name.encode())).hexdigest()[:8]
    plain = _in_brief(parts, MOST_PERIODS, classes=0)
    return dict(sorted((tags[name], plain[name]) for name in parts if name in tags))


def _opened(encrypted: Optional[bytes], secrets: Sequence[Secret]) -> Optional[str]:
    if encrypted:
        for secret in secrets:
            with suppress(ChecksumError):
                return secret.decrypted(encrypted).decode(errors="replace").rstrip()
    return None
