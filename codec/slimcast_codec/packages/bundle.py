"""Bundles: packages and plain files that make one release. See docs/reference/package-format.md."""

from __future__ import annotations

import hashlib
import unicodedata
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO, Iterator, Sequence, Tuple

from msgspec import Struct

from slimcast_codec import limits
from slimcast_codec.errors import ChecksumError, LimitError, MalformedError
from slimcast_codec.packages import container
from slimcast_codec.packages.container import Container
from slimcast_codec.releases.records import NAME, SOLE, Member

BUNDLE_FORMAT = 2  # the first package format that has bundles, and encryption
VARIANTS_FORMAT = 3
MAX_MEMBERS = 256
MAX_FILE_BYTES = 256 << 20  # an application holds a whole file in memory
MAX_NAME_BYTES = 200  # file systems allow 255


class BundleManifest(Struct, frozen=True):
    members: Tuple[Member, ...]


def validate_members(members: Sequence[Member]) -> None:
    """Check that a bundle's members can lie side by side in one folder, on any file system.

    Variants share a name, since a device holds only one of them. Those of a lone model have none.
    """
    if len(members) > MAX_MEMBERS:
        raise LimitError(f"it has {len(members)} parts and files, and the limit is {MAX_MEMBERS}")
    if not any(member.model for member in members):
        raise MalformedError("it has no model")
    taken: set[str] = set()
    for name, variants in variants_of(members).items():
        member, targets = variants[0], {each.target for each in variants}
        if len(targets) < len(variants) or (None in targets and len(targets) > 1):
            raise MalformedError(f"it has the name {name!r} twice, in some letter case")
        for each in variants:
            _validate_member(each, is_alone=len(variants) == len(members))
        names = {_folded(member.name), _folded(member.file_name)}
        if names & taken:
            raise MalformedError(f"it has the name {member.name!r} twice, in some letter case")
        taken |= names


def variants_of(members: Sequence[Member]) -> dict[str, list[Member]]:
    """Group the members by name. One that is the same for every device is a list of one."""
    named: dict[str, list[Member]] = {}
    for member in members:
        named.setdefault(member.name, []).append(member)
    return named


def format_of(members: Sequence[Member]) -> int:
    """Return the oldest format that holds a bundle of these members, their own formats aside."""
    return VARIANTS_FORMAT if any(member.target for member in members) else BUNDLE_FORMAT


def _validate_member(member: Member, is_alone: bool) -> None:
    if member.target and not member.model:
        raise MalformedError(f"the file {member.name[:80]!r} has a target, as only a model may")
    name = "model" if member.name == SOLE and member.target and is_alone else member.name
    if member.model and not NAME.fullmatch(name):
        raise MalformedError(
            f"the part name {name[:80]!r} is not up to 64 letters, digits, dots, dashes and "
            "underscores"
        )
    plain = name.isprintable() and name[:1] not in ("", ".") and not set(name) & set("/\\")
    if not plain or len(name.encode()) > MAX_NAME_BYTES:
        raise MalformedError(
            f"the file name {name[:80]!r} is hidden, has a slash or a control character, or is "
            f"over {MAX_NAME_BYTES} bytes"
        )
    limit = limits.MODEL_BYTES if member.model else MAX_FILE_BYTES
    if max(member.content.size, member.served.size) > limit:
        raise LimitError(f"{name!r} is over its limit of {limit:,} bytes")


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def starts_as_bundle(path: Path) -> bool:
    magic = container.MAGIC["bundle"]
    with path.open("rb") as file:
        return file.read(len(magic)) == magic


class Bundle(Container):
    """An open bundle, to be used in a `with` block. It reads one frame at a time."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "bundle")
        with self._opening():
            self.members = self.read_manifest(BundleManifest).members
            validate_members(self.members)
            frames = [_frame_lengths(member) for member in self.members]
            if [n for each in frames for n in each] != list(self.block_lengths):
                raise MalformedError("its frames do not match its manifest")
        self._starts = dict(zip(self.members, accumulate(map(len, frames), initial=0)))

    def extract(self, member: Member, out: BinaryIO) -> None:
        """Write a member's content. If this raises, what was written must be thrown away."""
        digest = hashlib.sha256()
        for index, _ in enumerate(_frame_lengths(member), self._starts[member]):
            digest.update(frame := self.encoded_block(index))
            out.write(frame)
        if digest.hexdigest() != member.content.sha256:
            with self.naming_errors():
                raise ChecksumError(f"{member.name!r} does not have the hash that it names")


def write_bundle(out: BinaryIO, sources: Sequence[Tuple[Member, Path]]) -> None:
    """Write the bundle of these members, each read from its path."""

    def frames() -> Iterator[bytes]:
        for member, path in sources:
            digest = hashlib.sha256()
            with path.open("rb") as file:
                for length in _frame_lengths(member):
                    digest.update(frame := file.read(length))
                    yield frame
            if digest.hexdigest() != member.content.sha256:
                raise ChecksumError(f"{path} changed while it was being read; bundle it again.")

    members = tuple(member for member, _ in sources)
    lengths = [length for member in members for length in _frame_lengths(member)]
    manifest = BundleManifest(members)
    out.writelines(container.encode("bundle", format_of(members), manifest, lengths, frames()))


def _frame_lengths(member: Member) -> list[int]:
    size = member.content.size
    return [min(limits.BLOCK_BYTES, size - at) for at in range(0, size, limits.BLOCK_BYTES)]
