"""Keys as they lie on disk."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import FrozenSet, Iterable, Tuple, Union

from slimcast_client.system.paths import local_path
from slimcast_codec.errors import BadKeyError
from slimcast_codec.releases.encryption import Secret
from slimcast_codec.releases.signing import MAX_KEY_BYTES, public_key_from_pem

KeyFiles = Union[str, Path, Iterable[Union[str, Path]]]

FROM_ENVIRONMENT = "env:"  # and the name of a variable that holds the text, in place of a path
_KEY_SUFFIXES = (".key", ".pub", ".pem", ".secret")


def read_pem(given: Union[str, Path]) -> bytes:
    """Read a key's file. What may be a key itself, in any encoding, is never quoted."""
    path = local_path(given)
    if isinstance(given, str) and given.startswith(FROM_ENVIRONMENT):
        if text := os.environ.get(given[len(FROM_ENVIRONMENT) :]):
            return os.fsencode(text)
        shown = given if re.fullmatch(r"env:[A-Z0-9_]+", given) else "A key"
        raise BadKeyError(f"{shown} names a variable that is unset or empty; put the key in it.")
    try:
        with path.open("rb") as file:
            return file.read(MAX_KEY_BYTES)
    except OSError as error:
        is_a_path = path.suffix in _KEY_SUFFIXES or os.path.lexists(path)
        subject = f"The key {path}" if is_a_path else "A key"
        raise BadKeyError(
            f"{subject} cannot be read ({error.strerror}); give the path of its file, and check "
            "the permissions."
        ) from None


def read_public_keys(files: KeyFiles) -> FrozenSet[str]:
    """The keys in one `.pub` file, or in several."""
    return frozenset(public_key_from_pem(read_pem(path), str(path)) for path in _each(files))


def read_secrets(files: KeyFiles) -> Tuple[Secret, ...]:
    """Read the secrets in one `.secret` file, or in several."""
    return tuple(Secret.from_text(read_pem(path), str(path)) for path in _each(files))


def _each(files: KeyFiles) -> Iterable[Union[str, Path]]:
    return [files] if isinstance(files, (str, os.PathLike)) else files
