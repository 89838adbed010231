"""Small JSON documents that say which version of their format they are in."""

from __future__ import annotations

from typing import ClassVar, Type, TypeVar

import msgspec

from slimcast_codec.errors import SlimcastError

FIRST_FORMAT = 1  # also that of a document which states none

T = TypeVar("T")


class DocumentError(SlimcastError):
    """A record, a key list, a state file or a report cannot be read."""


class NewerDocumentError(DocumentError):
    """The document is in a format that this release of Slimcast does not know."""


class Document(msgspec.Struct, frozen=True, kw_only=True):
    """A JSON document. Each kind counts its own formats, and opens all up to its `NEWEST_FORMAT`.

    Readers ignore unknown fields. A writer states a higher `format` to make older readers refuse.
    """

    NEWEST_FORMAT: ClassVar[int] = FIRST_FORMAT

    format: int = FIRST_FORMAT


def decode(data: bytes, kind: Type[T], subject: str) -> T:
    """Parse and validate `data`. `subject` names it in errors, as in "The key list"."""
    newest = kind.NEWEST_FORMAT if issubclass(kind, Document) else FIRST_FORMAT
    try:
        version = msgspec.json.decode(data, type=Document).format
        if version > newest:
            raise NewerDocumentError(
                f"{subject} is in format {version} and this Slimcast reads up to format {newest}; "
                "upgrade Slimcast."
            )
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DocumentError(
            f"{subject} is damaged ({str(error)[:120]}); restore it from a good copy."
        ) from error
