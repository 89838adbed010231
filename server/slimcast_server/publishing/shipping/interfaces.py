"""What applications rely on in a release, and whether the next one keeps all of that."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import starmap
from pathlib import Path

import msgspec
from msgspec import structs
from msgspec.structs import replace

from slimcast_client import AlteredError, MissingError
from slimcast_codec.errors import ChecksumError, PackageError
from slimcast_codec.files import file_sha256
from slimcast_codec.packages.description import Description, Head, Port, SelfTest
from slimcast_codec.packages.package import Package
from slimcast_codec.releases.documents import Document, decode
from slimcast_codec.releases.encryption import Secret
from slimcast_codec.releases.records import SOLE, Blob, Member, Release
from slimcast_codec.releases.targets import Target, listed
from slimcast_server.errors import some_of
from slimcast_server.publishing.errors import InterfaceError
from slimcast_server.publishing.shipping.library import Library
from slimcast_server.publishing.store.inventory import inventory_of

UNREADABLE = (AlteredError, MissingError, PackageError)
CLASSES_NAMED = 5
_NO_SELF_TEST = SelfTest(0, (), ())  # a real one tells of the weights
_OVERRIDE = "pass --allow-interface-change if your applications are ready"


class Interface(Document, frozen=True):
    models: dict[str, Description]  # by part, and of its first variant if it has several
    files: tuple[str, ...]
    contents: tuple[str, ...] = ()  # the members' hashes, to know one that is published plain
    variants: tuple[tuple[str, Target, Description], ...] = ()  # each with its part's name

    @classmethod
    def of(cls, contents: Iterable[tuple[Member, Path]]) -> Interface:
        models: dict[str, Description] = {}
        files, hashes, variants = [], [], []
        for member, path in contents:
            hashes.append(member.content.sha256)
            if member.model:
                with Package(path) as package:
                    described = replace(package.description, self_test=_NO_SELF_TEST)
                models.setdefault(member.name, described)
                if member.target:
                    variants.append((member.name, member.target, described))
            else:
                files.append(member.name)
        return cls(models, tuple(files), tuple(hashes), tuple(variants))

    def variants_of(self, part: str) -> dict[Target | None, Description]:
        varied: dict[Target | None, Description]
        varied = {target: described for name, target, described in self.variants if name == part}
        return varied or {None: self.models[part]}

    def encrypted(self, secret: Secret) -> bytes:
        return secret.encrypted(msgspec.json.encode(self))


def interface_of(library: Library, release: Release, own: Secret) -> Interface:
    """Read a published release's interface.

    Without the release's secret, its publisher can still read a copy under the signing key's `own`.
    So replacing a secret, or promoting without one, does not switch the check off.
    """
    try:
        if library.can_open(release):
            parcels = library.parcels(release)
            return Interface.of((each.member, library.content(release, each)) for each in parcels)
        copy = publishers_copy(library, release, own)
    except UNREADABLE as error:
        raise InterfaceError(
            f"Release {release.title} cannot be read, to compare the two; {_OVERRIDE}."
        ) from error
    if copy is None:
        raise InterfaceError(
            f"Release {release.title} is encrypted with secret {release.secret}, so the two cannot "
            f"be compared; name its .secret file with --secret, or {_OVERRIDE}."
        )
    return copy


def publishers_copy(library: Library, release: Release, own: Secret) -> Interface | None:
    """Read an encrypted release's interface, or return None if another key published it."""
    copy = inventory_of(library.blobs, release).interface
    try:
        plain = own.decrypted(copy)
    except ChecksumError:
        return None
    return decode(plain, Interface, f"The interface of release {release.title}")


def require_same_interface(*releases: Mapping[Target | None, Path]) -> None:
    """Check, as `publish` will, that one model's packages may follow those before them."""

    def member(target: Target | None, path: Path) -> tuple[Member, Path]:
        blob = Blob(file_sha256(path), path.stat().st_size)
        return Member(SOLE, blob, blob, target), path

    require_compatible(*(Interface.of(starmap(member, each.items())) for each in releases))


def require_compatible(before: Interface, after: Interface) -> None:
    """Check that all that applications use is still there. A release may gain parts and targets."""
    if (SOLE in before.models) != (SOLE in after.models):
        was, now = ("one model" if SOLE in each.models else "a bundle" for each in (before, after))
        raise InterfaceError(f"The release is {now}, and the channel's is {was}; {_OVERRIDE}.")
    for kind, old, new in (
        ("part", before.models, after.models),
        ("file", before.files, after.files),
    ):
        if lost := [name for name in old if name not in new]:
            raise InterfaceError(f"The release lacks the channel's {kind} {lost[0]}; {_OVERRIDE}.")
    for part, first in before.models.items():
        subject = f"Part {part}" if part else "The release"
        had, has = before.variants_of(part), after.variants_of(part)
        if dropped := listed(target for target in had if target not in has):
            left = f"variants only for {listed(has)}" if None not in has else "no variants"
            raise InterfaceError(
                f"{subject} has {left}, and the channel's has {listed(had)}; pack it --for "
                f"{dropped} too, or pass --allow-interface-change if your devices are ready."
            )
        for target, description in has.items():
            variant = f"{subject}'s {target} variant" if target else subject
            _require_same(variant, had.get(target, first), description)


def _require_same(subject: str, before: Description, after: Description) -> None:
    for aspect, was, now in (
        ("inputs", _ports(before.inputs), _ports(after.inputs)),
        ("outputs", _ports(before.outputs), _ports(after.outputs)),
        ("class names", before.class_names, after.class_names),
    ):
        if was != now:
            pairs = zip((*was, "nothing"), (*now, "nothing"), strict=False)
            first, second = next((pair for pair in pairs if pair[0] != pair[1]), ("more", "fewer"))
            raise InterfaceError(
                f"{subject}'s {aspect} differ from the channel's ({first[:100]} became "
                f"{second[:100]}); {_OVERRIDE}."
            )
    # A release may say more than the one before, but applications rely on all that was said.
    for aspect, said, says in (
        ("task", None if before.task == "other" else before.task, after.task),
        ("kind of scores", before.scores, after.scores),
        ("preprocessing", before.preprocessing, after.preprocessing),
        ("head", before.head, _as_far_as(before.head, after.head)),
        ("maps", before.maps, after.maps),
    ):
        if said and said != says:
            raise InterfaceError(
                f"{subject} has {'another' if says else 'no'} {aspect}, unlike the channel's; "
                f"pack it with --base, or {_OVERRIDE}."
            )
    if lost := lost_classes(before, after):
        raise InterfaceError(
            f"{subject} has been pruned to some classes, and no longer finds {lost}; {_OVERRIDE}."
        )


def _as_far_as(before: Head | None, after: Head | None) -> Head | None:
    """Leave out the skeleton, which is only drawn, and masks where there were none before."""
    if not (before and after):
        return after
    if not before.prototypes:
        after = structs.replace(after, prototypes=None, prototype_layout=before.prototype_layout)
    return structs.replace(after, skeleton=before.skeleton)


def lost_classes(before: Description, after: Description) -> str | None:
    """Name the classes that `before` can report and `after` cannot."""
    if not after.kept_classes:
        return None
    names = before.class_names
    had = before.kept_classes or range(len(names))
    if not had:  # all of them, and nothing says how many that is
        return "the others"
    lost = sorted({*had} - {*after.kept_classes})
    return some_of(
        (names[n][:100] if n < len(names) else f"class {n}" for n in lost), CLASSES_NAMED
    )


def _ports(ports: tuple[Port, ...]) -> tuple[str, ...]:
    """What a caller relies on, which the name of a dynamic axis is not."""

    def shape(port: Port) -> str:
        if port.shape is None:
            return "any shape"
        return ", ".join(str(side) if isinstance(side, int) else "?" for side in port.shape)

    return tuple(f"{port.name} {port.dtype}[{shape(port)}]" for port in ports)
