"""How a new release relates to the ones before it: its interface, and the patches from them."""

from __future__ import annotations

import logging
import os

from slimcast_client.errors import AlteredError, MissingError
from slimcast_codec.description import Description, Port
from slimcast_codec.errors import PackageError
from slimcast_codec.package import Package
from slimcast_codec.patch import apply_patch, make_patch
from slimcast_codec.rebuild import rebuild
from slimcast_codec.records import Patch, Release, short
from slimcast_server.publishing.blobs import Blobs
from slimcast_server.publishing.errors import InterfaceError
from slimcast_server.publishing.history import History

PATCH_BASES = 3  # the newest releases, besides the stable one, that get a patch
PATCH_PAYS = 0.8  # of the package's size; above it, a patch is not worth a second way to fail

_UNREADABLE = (AlteredError, MissingError, PackageError)
_OVERRIDE = "pass --allow-interface-change if its applications are ready"

log = logging.getLogger(__name__)


def require_rebuilds(package: Package) -> None:
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        rebuild(package, nowhere)


def require_same_interface(blobs: Blobs, old: Release, new: Release) -> None:
    try:
        before = _description(blobs, old)
    except _UNREADABLE as error:
        raise InterfaceError(
            f"The channel's release {short(old.id)} cannot be read, to compare the new one with "
            f"it; {_OVERRIDE}."
        ) from error
    after = _description(blobs, new)
    for aspect, was, now in (
        ("inputs", _ports(before.inputs), _ports(after.inputs)),
        ("outputs", _ports(before.outputs), _ports(after.outputs)),
        ("class names", before.class_names, after.class_names),
    ):
        if was != now:
            pairs = zip((*was, "nothing"), (*now, "nothing"), strict=False)
            first, second = next((pair for pair in pairs if pair[0] != pair[1]), ("more", "fewer"))
            raise InterfaceError(
                f"The release's {aspect} differ from the channel's ({first[:100]} became "
                f"{second[:100]}); {_OVERRIDE}."
            )
    # A release may say more than the one before, but applications rely on all that was said.
    for aspect, said, says in (
        ("task", None if before.task == "other" else before.task, after.task),
        ("preprocessing", before.preprocessing, after.preprocessing),
        ("head", before.head, after.head),
        ("maps", before.maps, after.maps),
    ):
        if said and said != says:
            raise InterfaceError(
                f"The release has {'another' if says else 'no'} {aspect}, unlike the channel's; "
                f"pack it with --base, or {_OVERRIDE}."
            )


def _description(blobs: Blobs, release: Release) -> Description:
    with Package(blobs.get(release.package)) as package:
        return package.description


def _ports(ports: tuple[Port, ...]) -> tuple[str, ...]:
    """What a caller relies on, which the name of a dynamic axis is not."""

    def shape(port: Port) -> str:
        if port.shape is None:
            return "any shape"
        return ", ".join(str(side) if isinstance(side, int) else "?" for side in port.shape)

    return tuple(f"{port.name} {port.dtype}[{shape(port)}]" for port in ports)


class Patcher:
    """Makes, proves and uploads the patches to one release, each at most once."""

    def __init__(self, blobs: Blobs, release: Release) -> None:
        self._blobs, self._release = blobs, release
        self._patches: dict[str, Patch | None] = {}

    def patches(self, history: History) -> tuple[Patch, ...]:
        recent = [item.release for item in history.items if item.release.id != self._release.id]
        bases = [
            base for rank, base in enumerate(recent) if rank < PATCH_BASES or base == history.stable
        ]
        for base in bases:
            if base.id not in self._patches:
                try:
                    self._patches[base.id] = self._make(base)
                except _UNREADABLE as error:
                    log.warning("There will be no patch from %s. %s", short(base.id), error)
                    self._patches[base.id] = None
        return tuple(patch for base in bases if (patch := self._patches[base.id]))

    def _make(self, base: Release) -> Patch | None:
        blobs, new = self._blobs, self._release
        with Package(blobs.get(base.package)) as old, Package(blobs.get(new.package)) as package:
            with blobs.draft.open("wb") as out:
                make_patch(old, package, out)
            patch = blobs.seal()
            if patch.size > PATCH_PAYS * new.package.size:
                return None
            with blobs.draft.open("wb") as out:
                apply_patch(old, blobs.get(patch), out)
        with Package(blobs.draft) as patched:
            require_rebuilds(patched)
        return Patch(base.id, blobs.put(patch))
