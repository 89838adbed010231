"""Choosing one variant of each of a release's models, and the next when that one fails."""

from __future__ import annotations

from typing import Dict, List, Optional, Sequence, Tuple

from slimcast_client.errors import NoVariantError
from slimcast_client.install.state import PassedOver
from slimcast_codec.packages.parcels import Parcel
from slimcast_codec.releases.records import Member, Release
from slimcast_codec.releases.targets import Target, listed, suiting


class Choice:
    """The parcels that a device may install, in its order of preference for each name.

    A member that is the same for every device is the only one of its name.
    """

    def __init__(
        self, release: Release, parcels: Sequence[Parcel], targets: Sequence[Target]
    ) -> None:
        offered: Dict[str, Dict[Optional[Target], Parcel]] = {}
        for parcel in parcels:
            offered.setdefault(parcel.member.name, {})[parcel.member.target] = parcel
        self._left = {name: _ranked(release, each, targets) for name, each in offered.items()}
        self.passed_over: Tuple[PassedOver, ...] = ()

    @property
    def parcels(self) -> List[Parcel]:
        """The best that is left of each name."""
        return [left[0] for left in self._left.values()]

    def has_next(self, member: Member) -> bool:
        return len(self._left[member.name]) > 1

    def pass_over(self, member: Member, cause: str) -> None:
        del self._left[member.name][0]
        variant = f"{member.name} {member.target}".strip()
        self.passed_over += (PassedOver(variant, cause),)


def _ranked(
    release: Release, variants: Dict[Optional[Target], Parcel], targets: Sequence[Target]
) -> List[Parcel]:
    if None in variants:
        return [variants[None]]
    offered = [target for target in variants if target]
    distinct: Dict[str, Parcel] = {}  # two targets may have the very same package
    for parcel in (variants[each] for target in targets for each in suiting(offered, target)):
        distinct.setdefault(parcel.member.content.sha256, parcel)
    if distinct:
        return list(distinct.values())
    name = variants[offered[0]].member.name
    subject = f"Part {name} of release" if name else "Release"
    device = f"is {listed(targets)}" if targets else "has no working runtime for its hardware"
    raise NoVariantError(
        f"{subject} {release.title} has variants for {listed(offered)[:200]}, and this device "
        f"{device}; publish one for it, or name a target that it can run with --target."
    )
