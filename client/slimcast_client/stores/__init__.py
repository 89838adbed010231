"""Reading a store: a folder, an S3 bucket, or any web server in front of either."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Union

from slimcast_client.errors import SettingError
from slimcast_client.stores.base import Link, Store
from slimcast_codec.redaction import refuse_private_key

__all__ = ["Link", "Store", "open_store", "scheme_of"]

# URLs that would otherwise pass for folders: with a broken scheme, or none and a password or query.
_MISTYPED = re.compile(r"(s3|https?)(:|//)|[^/]*:.*@|.*\?\w+=")


def scheme_of(address: Union[str, Path]) -> str:
    """One of "s3", "http", "https" and "folder"."""
    refuse_private_key(str(address))
    scheme, separator, _ = str(address).lower().partition("://")
    if scheme and not separator and not _MISTYPED.match(scheme):
        return "folder"
    if scheme not in ("s3", "http", "https"):
        raise SettingError("A store is s3://bucket/prefix, an http(s):// address or a folder.")
    return scheme


def open_store(address: Union[str, Path], link: Link) -> Store:
    """Nothing is sent yet, and only the libraries of this kind of store are imported."""
    scheme = scheme_of(address)
    if scheme == "folder":
        from slimcast_client.stores.folder import FolderStore

        return FolderStore(address)
    if scheme == "s3":
        from slimcast_client.stores.s3 import S3Store

        return S3Store(str(address), link)
    from slimcast_client.stores.web import WebStore

    return WebStore(str(address), link)
