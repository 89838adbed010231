"""A copy of a package's manifest, so that damage to the package never stops a whole model."""

from __future__ import annotations

from pathlib import Path

import msgspec
import zstandard

from slimcast_client.runtimes.release_files import MANIFEST_COPY, PACKAGE_FILE
from slimcast_codec.errors import PackageError
from slimcast_codec.files import atomic_write
from slimcast_codec.limits import MANIFEST_BYTES
from slimcast_codec.packages.manifest import Manifest
from slimcast_codec.packages.package import Package


def write_manifest_copy(release: Path, manifest: Manifest) -> None:
    compressor = zstandard.ZstdCompressor(write_checksum=True)
    with atomic_write(release / MANIFEST_COPY) as out:
        out.write(compressor.compress(msgspec.json.encode(manifest)))


def read_manifest(release: Path) -> Manifest:
    """From the package, or else the copy. If both are damaged, the error is the package's."""
    try:
        with Package(release / PACKAGE_FILE) as package:
            return package.manifest
    except (OSError, PackageError) as error:
        try:
            with zstandard.open(release / MANIFEST_COPY) as copy:
                manifest = msgspec.json.decode(copy.read(MANIFEST_BYTES), type=Manifest)
            manifest.validate()
            return manifest
        except (OSError, zstandard.ZstdError, msgspec.DecodeError, PackageError):
            raise error from None
