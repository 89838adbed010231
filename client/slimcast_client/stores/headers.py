"""The user's own HTTP headers. They hold tokens, so no message quotes any part of one."""

from __future__ import annotations

import re
from typing import Dict, Mapping

from slimcast_client.errors import SettingError

MAX_HEADER_BYTES = 16_000  # of all together; few servers take more
_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_VALUE = re.compile(r"[!-~]([ -~]*[!-~])?")
# A download's own, which say what part of which version it wants.
_RESERVED = ("range", "if-range", "if-none-match", "if-modified-since", "content-length")


def parse_headers(text: str) -> Dict[str, str]:
    """Read one "Name: value" a line."""
    lines = (line.partition(":") for line in text.splitlines() if line.strip())
    return {name.strip(): value.strip() for name, _, value in lines}


def check_headers(headers: Mapping[str, str]) -> None:
    if sum(len(name) + len(value) for name, value in headers.items()) > MAX_HEADER_BYTES:
        raise SettingError(f"The headers are over {MAX_HEADER_BYTES:,} bytes; give fewer.")
    for place, (name, value) in enumerate(headers.items(), 1):
        if not (_NAME.fullmatch(name) and _VALUE.fullmatch(value)):
            raise SettingError(
                f'Header {place} is not "Name: value" in printable ASCII on one line; correct it '
                "in SLIMCAST_HEADERS or the agent's `headers`."
            )
        if name.lower() in _RESERVED:
            raise SettingError(f"Slimcast sets the header {name} itself; leave it out.")
