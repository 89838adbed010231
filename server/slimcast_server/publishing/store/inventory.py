"""Which blobs a release is stored as. None of this needs the secret of an encrypted one."""

from __future__ import annotations

from slimcast_client import MissingError
from slimcast_codec.releases.documents import Document, decode
from slimcast_codec.releases.records import Blob, Release
from slimcast_server.publishing.errors import PublishError
from slimcast_server.publishing.store.blobs import Blobs

MAX_INVENTORY_BYTES = 200_000_000  # it holds the class names of all a bundle's models


class Inventory(Document, frozen=True):
    whole: tuple[Blob, ...]  # all that a new device fetches
    patches: tuple[Blob, ...]
    interface: bytes = b""  # of an encrypted release, under its publisher's own secret


def inventory_of(blobs: Blobs, release: Release) -> Inventory:
    if not release.shipment:
        return Inventory((release.package,), tuple(patch.blob for patch in release.every_patch))
    subject, blob = f"The inventory of release {release.title}", release.shipment.inventory
    if blob.size > MAX_INVENTORY_BYTES:
        raise PublishError(f"{subject} is over {MAX_INVENTORY_BYTES:,} bytes; publish it again.")
    return decode(blobs.get(blob).read_bytes(), Inventory, subject)


def blobs_of(blobs: Blobs, release: Release) -> set[Blob]:
    """Return all that a store holds of a release."""
    inventory = inventory_of(blobs, release)
    own = [release.shipment.inventory] if release.shipment else []
    return {*own, *inventory.whole, *inventory.patches}


def require_stored(blobs: Blobs, release: Release) -> None:
    """Check that all of the release is still in the store, and undamaged."""
    try:
        for blob in inventory_of(blobs, release).whole:
            blobs.get(blob)
    except MissingError as error:
        raise MissingError(
            f"Release {release.title} is no longer in the store, as after `gc`; publish it again."
        ) from error
