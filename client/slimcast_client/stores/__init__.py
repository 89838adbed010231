"""Reading a store: a folder, an S3 bucket, or any web server in front of either."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Union

from slimcast_client.errors import SettingError
from slimcast_client.stores.base import Link, Store, Version
from slimcast_client.stores.layout import (
    KEY_LIST,
    MODELS,
    REPORTS,
    blobs_prefix,
    channel_key,
    channels_prefix,
    leases_prefix,
    model_prefix,
)
from slimcast_client.system.lazy_names import on_first_use
from slimcast_codec.redaction import refuse_private_key

if TYPE_CHECKING:
    from slimcast_client.stores.download import Downloader
    from slimcast_client.stores.folder import FolderStore
    from slimcast_client.stores.s3 import CONNECTIONS, S3Store, status_of

__all__ = [
    "CONNECTIONS",
    "KEY_LIST",
    "MODELS",
    "REPORTS",
    "Downloader",
    "FolderStore",
    "Link",
    "S3Store",
    "Store",
    "Version",
    "blobs_prefix",
    "channel_key",
    "channels_prefix",
    "leases_prefix",
    "model_prefix",
    "open_store",
    "scheme_of",
    "status_of",
]

# These import libraries that take longer than most commands need to start.
__getattr__ = on_first_use(__name__, __all__, ".folder", ".download", ".s3")

# URLs that would otherwise pass for folders: with a broken scheme, or none and a password or query.
_MISTYPED = re.compile(r"(s3|https?)(:|//)|[^/]*:.*@|.*\?\w+=")


def scheme_of(address: Union[str, Path]) -> str:
    """One of "s3", "http", "https" and "folder"."""
    refuse_private_key(str(address))
    scheme, separator, _ = str(address).lower().partition("://")
    if scheme and not separator and not _MISTYPED.match(scheme):
        return "folder"
    if scheme not in ("s3", "http", "https"):
        raise SettingError("A store must be s3://bucket/prefix, an http(s):// address or a folder.")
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
