"""A copy of a package's manifest, so that damage to the package never stops a whole model."""

from __future__ import annotations

from pathlib import Path

import msgspec
import zstandard

from slimcast_client.release_files import PACKAGE_FILE, SPARE_FILE
from slimcast_codec.errors import PackageError
from slimcast_codec.files import atomic_write
from slimcast_codec.limits import MANIFEST_BYTES
from slimcast_codec.manifest import Manifest
from slimcast_codec.package import Package


def write_spare(release: Path, manifest: Manifest) -> None:
    compressor = zstandard.ZstdCompressor(write_checksum=True)
    with atomic_write(release / SPARE_FILE) as out:
        out.write(compressor.compress(msgspec.json.encode(manifest)))


def read_manifest(release: Path) -> Manifest:
    """From the package, or else the copy. If both are damaged, the error is the package's."""
    try:
        with Package(release / PACKAGE_FILE) as package:
            return package.manifest
    except (OSError, PackageError) as error:
        try:
            with zstandard.open(release / SPARE_FILE) as spare:
                manifest = msgspec.json.decode(spare.read(MANIFEST_BYTES), type=Manifest)
            manifest.validate()
            return manifest
        except (OSError, zstandard.ZstdError, msgspec.DecodeError, PackageError):
            raise error from None
