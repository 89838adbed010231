"""The limits on a TensorRT engine that the environment may set.

An update records the variables that it ran with, in the release's folder. An application
that does not set them then asks for the engine that the update built, and not for another.
"""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Dict

import msgspec

from slimcast_client.runtimes.errors import RuntimeUnavailableError
from slimcast_codec.files import atomic_write

MAX_BATCH = "SLIMCAST_MAX_BATCH"
WORKSPACE_MIB = "SLIMCAST_WORKSPACE_MIB"
_RECORD = "engine-limits.json"


def read_limits(release: Path) -> dict[str, int]:
    """Return the limits that are set, by variable: in this process, or else by the update."""
    limits: dict[str, int] = {}
    with suppress(OSError, msgspec.DecodeError):
        limits = msgspec.json.decode((release / _RECORD).read_bytes(), type=Dict[str, int])
    for name in (MAX_BATCH, WORKSPACE_MIB):
        if text := os.environ.get(name):
            if not text.isdecimal() or not 0 < int(text) < 1 << 31:
                raise RuntimeUnavailableError(
                    f"{name} is {text!r}; set it to a positive whole number."
                )
            limits[name] = int(text)
    return limits


def record_limits(release: Path) -> None:
    """Keep the limits that the release's engine was just built with, for all who load it."""
    if limits := read_limits(release):
        with atomic_write(release / _RECORD) as out:
            out.write(msgspec.json.encode(limits))
