"""The releases of a model, channel by channel."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from slimcast_codec.releases.records import Blob, Release
from slimcast_server.publishing.channels.channel import read_channel, read_channels, store_holding
from slimcast_server.publishing.channels.history import Role
from slimcast_server.publishing.store.blobs import open_blobs


@dataclass(frozen=True)
class Listed:
    channel: str
    sequence: int  # the channel's
    signer: str  # of the channel's record; a listing shows it, and does not judge it
    release: str
    role: Role
    percent: float  # of the channel's devices
    published: datetime
    package_bytes: int
    model_sha256: str | None  # None for a bundle, variants or an encrypted release
    patch_bytes: dict[str, int]  # by base release
    stored: bool  # False once `gc` has removed it
    label: str | None
    note: str | None
    bundle: bool
    secret: str | None  # the id of the one that it is encrypted with
    varied: bool  # whether it has variants
    targets: tuple[str, ...]  # theirs, unless it is encrypted


def releases(store: str | Path, name: str, *, channel: str | None = None) -> list[Listed]:
    """List every release that each of a model's channels has had, newest first."""
    with open_blobs(store_holding(store, name), name) as blobs:
        snapshots = [read_channel(blobs, channel)] if channel else read_channels(blobs)
        stored = set(blobs.stored())
    listing = []
    for snapshot in snapshots:
        record = snapshot.record
        share = record.candidate.percent if record.candidate else 0
        listing += [
            Listed(
                channel=record.channel,
                sequence=record.sequence,
                signer=snapshot.signer,
                release=item.release.id,
                role=item.role,
                percent={"stable": 100 - share, "candidate": share}.get(item.role, 0),
                published=item.published,
                package_bytes=item.release.package.size,
                model_sha256=None if item.release.shipment else item.release.model.sha256,
                patch_bytes=_patch_bytes(item.release, stored),
                stored=_first_blob(item.release).sha256 in stored,
                label=item.release.label,
                note=item.release.note,
                bundle=bool(item.release.shipment and item.release.shipment.bundle),
                secret=item.release.secret,
                varied=bool(item.release.shipment and item.release.shipment.varied),
                targets=item.release.shipment.targets if item.release.shipment else (),
            )
            for item in snapshot.history.items
        ]
    return listing


def _patch_bytes(release: Release, stored: set[str]) -> dict[str, int]:
    """Leave out a plain package's patches that `gc` took while another channel kept the package."""
    if release.shipment:
        return release.patch_bytes
    return {p.base: p.blob.size for p in release.every_patch if p.blob.sha256 in stored}


def _first_blob(release: Release) -> Blob:
    return release.shipment.inventory if release.shipment else release.package
