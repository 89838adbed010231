"""Recognising secrets in text, so that none reaches a message, a log or a file's name."""

from __future__ import annotations

import re

from slimcast_codec.errors import SlimcastError

HIDDEN = "***"
SECRET_PREFIX = "SLIMCAST-SECRET-"  # begins the text of a .secret file

_PRIVATE_KEY = re.compile(
    r"-----BEGIN[A-Z\s]*PRIVATE\s+KEY-----.*?(?:-----END[A-Z\s]*-----|\Z)"
    r"|MC4CAQAwBQYDK2VwBCIEI\S*"  # the middle line of every Ed25519 key's PEM file
    rf"|{SECRET_PREFIX}\d+-\w+"
    r"|U0xJTUNBU1QtU0VDUkVU[\w+/=\s]*"  # a .secret file in base64
    r"|LS0tLS1CRUdJTiBQUklWQVRF[\w+/=\s]*",  # a whole PEM file in base64, as CI systems hold it
    re.DOTALL,
)
# A URL that has been through `Path` has one slash, and a password may have slashes of its own.
_SCHEME = r"(\w:/+)"
_USER = re.compile(_SCHEME + r"(?:[^\s/@]*:\S*|[^\s/]*)@")
_QUERY = re.compile(_SCHEME + r"([^\s?]*\?)[^\s'\")]+")
# A camera's password may hold spaces and quotes, and may lie in the path. Nothing shows where such
# an address ends, so the rest of the text goes with it. A host and a port alone may be shown.
_CAMERA = re.compile(r"(rtsp[sx]?:/+)(?:.*@|[^\s/]+[/?]).*", re.IGNORECASE | re.DOTALL)


class MisplacedSecretError(SlimcastError):
    """A secret was given where a path or a name belongs."""


def redacted(text: str) -> str:
    """Return `text` without private keys, and without the credentials and queries of URLs."""
    text = _CAMERA.sub(rf"\1{HIDDEN}", _PRIVATE_KEY.sub(HIDDEN, text))
    return _QUERY.sub(rf"\1\2{HIDDEN}", _USER.sub(rf"\1{HIDDEN}@", text))


def has_private_key(text: str) -> bool:
    return bool(_PRIVATE_KEY.search(text))


def refuse_private_key(text: str) -> None:
    if has_private_key(text):
        raise MisplacedSecretError(
            "The text of a private key was given in place of a path or a name; save the key in a "
            "file, and give that file's path."
        )


def refuse_secret(text: str) -> None:
    """Stop at a path or a name that holds a secret, since later errors would quote it."""
    refuse_private_key(text)
    if redacted(text) != text:
        raise MisplacedSecretError(
            "A URL with credentials or a query was given in place of a path or a name; check the "
            "order of the arguments."
        )
