"""The paths that users give, in arguments and in configuration files."""

from __future__ import annotations

import os
from pathlib import Path

from slimcast_codec.redaction import refuse_secret


def local_path(given: str | Path) -> Path:
    """Return the path with `~` expanded as a shell does, or refuse a secret in its place."""
    refuse_secret(str(given))
    return Path(os.path.expanduser(given))  # noqa: PTH111 (pathlib's raises for an unknown user)
