"""The user's own names for releases. In all of a model's channels, a label names one content."""

from __future__ import annotations

import hashlib
import unicodedata

import msgspec

from slimcast_client.stores import model_prefix
from slimcast_codec.redaction import refuse_private_key
from slimcast_codec.releases.documents import Document, decode
from slimcast_codec.releases.records import MAX_LABEL, MAX_NOTE, Release, short
from slimcast_server.publishing.channels.history import ChannelHistory
from slimcast_server.publishing.errors import BusyError, LabelError
from slimcast_server.publishing.store.writable import WritableStore, read_if_there, replace_version


class Claim(Document, frozen=True):
    """A label's file, created once and never changed. It is unsigned, so it only ever refuses."""

    label: str
    release: str


def checked_label(label: str | None) -> str | None:
    """Return the label in one spelling, whichever way its accents were typed."""
    if label is None:
        return None
    refuse_private_key(label)
    label = unicodedata.normalize("NFC", label)
    if not (0 < len(label) <= MAX_LABEL and label.isprintable() and label == label.strip()):
        raise LabelError(
            f"{label[:80]!r} is not a valid label; use 1 to {MAX_LABEL} printable characters, with "
            "no space at either end."
        )
    return label


def checked_note(note: str | None) -> str | None:
    if not note:
        return None
    refuse_private_key(note)
    if len(note) > MAX_NOTE or note.encode(errors="ignore").decode() != note:
        raise LabelError(f"A note is up to {MAX_NOTE:,} characters of UTF-8 text; shorten it.")
    return note


def require_free(
    store: WritableStore, name: str, release: Release, history: ChannelHistory
) -> None:
    """Check that the release's label, if it has one, names nothing else."""
    if release.label is None:
        return
    owners = [item.release.id for item in history.items if release.label in item.labels]
    if version := read_if_there(store, _key(name, release.label)):
        owners.append(decode(version.data, Claim, f"The claim on label {release.label}").release)
    for owner in owners:
        if owner != release.id:
            raise LabelError(
                f"The label {release.label} of {name} already names release {short(owner)}, which "
                "has other contents; give a new label."
            )


def claim(store: WritableStore, name: str, release: Release) -> None:
    """Take the label for good. Of two publishers on different channels, only one can."""
    if release.label is not None:
        data = msgspec.json.encode(Claim(release.label, release.id))
        if not replace_version(store, _key(name, release.label), data, None):
            require_free(store, name, release, ChannelHistory())
            raise BusyError(f"Someone else is claiming label {release.label}; run it again.")


def _key(name: str, label: str) -> str:
    return f"{model_prefix(name)}labels/{hashlib.sha256(label.encode()).hexdigest()}.json"
