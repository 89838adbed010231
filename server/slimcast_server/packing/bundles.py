"""`bundle`, and `unpack` and `inspect` for bundles. A file of variants is a bundle too."""

from __future__ import annotations

import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from slimcast_client.system import (
    OutputError,
    check_destination,
    local_path,
    opening,
    refuse_inputs,
)
from slimcast_codec.errors import PackageError
from slimcast_codec.files import (
    TEMPORARY_SUFFIX,
    atomic_write,
    file_sha256,
    has_contents,
    sync_folder,
)
from slimcast_codec.packages.bundle import (
    MAX_FILE_BYTES,
    MAX_MEMBERS,
    Bundle,
    starts_as_bundle,
    validate_members,
    variants_of,
    write_bundle,
)
from slimcast_codec.packages.container import MAGIC
from slimcast_codec.packages.package import Package
from slimcast_codec.redaction import has_private_key, refuse_secret
from slimcast_codec.releases.records import SOLE, Blob, Member
from slimcast_codec.releases.targets import Target, parse_targets, suiting
from slimcast_server.errors import OptionError
from slimcast_server.packing import inspection
from slimcast_server.packing.inspection import Inspection, Unpacked

T = TypeVar("T")


@dataclass(frozen=True)
class BundledFile:
    name: str
    bytes: int
    sha256: str
    target: str | None = None  # of a variant


@dataclass(frozen=True)
class Bundled:
    """A bundle, or the folder that it was unpacked to. A part's file is its rebuilt model."""

    path: Path
    bytes: int
    parts: tuple[BundledFile, ...]
    files: tuple[BundledFile, ...]


@dataclass(frozen=True)
class BundleInspection:
    format_version: int
    bytes: int
    parts: dict[str, Inspection]  # those that are the same for every device
    files: tuple[BundledFile, ...]
    # By target, as in "jetpack5", or by part and target, as in "detector/jetpack5".
    variants: dict[str, Inspection] = field(default_factory=dict)


def is_bundle(path: str | Path) -> bool:
    """Say whether a `.slim` file is a bundle, and not one model's package or variants."""
    return starts_as_bundle(path := local_path(path)) and not has_variants(path)


def has_variants(path: str | Path) -> bool:
    """Say whether a `.slim` file holds one model's variants, as `pack --for` writes them."""
    if starts_as_bundle(path := local_path(path)):
        with suppress(PackageError), Bundle(path) as opened:
            return opened.members[0].name == SOLE
    return False


def is_one_model(path: Path) -> bool:
    return opening(path).startswith(MAGIC["package"]) or has_variants(path)


@contextmanager
def packages_of(path: str | Path) -> Iterator[dict[Target | None, Path]]:
    """Yield each of a model's variants as an ordinary package, for as long as the block lasts.

    A package with no variants is yielded itself, under None.
    """
    if not starts_as_bundle(path := local_path(path)):
        yield {None: path}
        return
    with Bundle(path) as opened, ExitStack() as stack:
        if opened.members[0].name != SOLE:
            Package(path)  # which refuses a bundle
        yield {m.target: stack.enter_context(_extracted(opened, m)) for m in opened.members}


def variant_for(target: Target | None, offered: Mapping[Target | None, T]) -> T | None:
    """Return what a device of this target has of a release: its own variant, or the nearest."""
    nearest = suiting([*filter(None, offered)], target) if target else []
    return next((offered[each] for each in (target, *nearest, None) if each in offered), None)


def write_variants(packages: Mapping[Target, Path], output: Path) -> None:
    with atomic_write(output) as out:
        write_bundle(out, [(_part(SOLE, path, target), path) for target, path in packages.items()])


def bundle(
    parts: Mapping[str, str | Path],
    output: str | Path,
    *,
    files: Iterable[str | Path] = (),
    force: bool = False,
) -> Bundled:
    """Combine packages, given by part name, and plain files into one `.slim` release.

    A file keeps its name but not its folder. The same inputs give the same bytes in any order.
    """
    output = local_path(output)
    paths = [files] if isinstance(files, (str, Path)) else list(files)
    if len(parts) + len(paths) > MAX_MEMBERS:
        raise OptionError(f"A bundle has up to {MAX_MEMBERS} parts and files; give fewer.")
    packages = {name: local_path(path) for name, path in sorted(parts.items())}
    plain = sorted(map(local_path, paths), key=lambda path: path.name)
    refuse_inputs(output, (*packages.values(), *plain))
    check_destination(output, is_bundle, force)
    for path in plain:
        _require_shippable(path)
    if SOLE in packages:
        raise OptionError("A part has no name; give each one as PART=A.slim.")
    with ExitStack() as stack:
        sources = [
            (_part(name, package, target), package)
            for name, path in packages.items()
            for target, package in stack.enter_context(packages_of(path)).items()
        ]
        sources += [(Member(path.name, _blob(path)), path) for path in plain]
        members = [member for member, _ in sources]
        try:
            validate_members(members)
        except PackageError as error:
            raise OptionError(f"The bundle cannot be made: {error}; correct that.") from error
        _require_same_devices(members)
        with atomic_write(output) as out:
            write_bundle(out, sources)
    return _summary(output, output.stat().st_size, members)


def _require_same_devices(members: Sequence[Member]) -> None:
    """A device takes all of a release or none, so a part that leaves it out shuts it out."""
    for name, variants in variants_of(members).items():
        offered = {each.target: each for each in variants}
        if other := next((m for m in members if not _serves(offered, m.target)), None):
            raise OptionError(
                f"The part {other.name} has a variant for {other.target}, but {name} has none that "
                "those devices can run; pack both for the same targets."
            )


def _serves(offered: Mapping[Target | None, Member], target: Target | None) -> bool:
    return target is None or variant_for(target, offered) is not None


def _part(name: str, path: Path, target: Target | None) -> Member:
    refuse_secret(name)
    with Package(path) as package:
        model = Blob(package.model_sha256, package.model_bytes)
    return Member(name, _blob(path), model, target)


def _blob(path: Path) -> Blob:
    return Blob(file_sha256(path), path.stat().st_size)


def _require_shippable(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise OptionError(f"{path} is not a plain file; name each file that the bundle needs.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise OptionError(f"{path} is over its limit of {MAX_FILE_BYTES:,} bytes; split it.")
    start = opening(path)
    if start[:4] in MAGIC.values() and start[5:6] == b"\0":
        raise OptionError(
            f"{path} is a Slimcast file, not a plain one; give a package as a part, as PART={path}."
        )
    if has_private_key(start.replace(b"\0", b"").decode("latin-1")):  # UTF-16 has the zeros
        raise OptionError(f"{path} holds a private key or a secret, so it is not shipped; omit it.")


def unpack(
    package: str | Path, output: str | Path, *, target: str | None = None, force: bool = False
) -> Unpacked:
    """Rebuild a package's ONNX file, or that of its variant for `target`, as a device does.

    An existing file with other contents could be the original model, so it is overwritten only with
    `force`.
    """
    refuse_inputs(output := local_path(output), [local_path(package)])
    with packages_of(package) as packages:
        return inspection.unpack(packages[named_target(target, packages, package)], output, force)


def inspect(package: str | Path, *, target: str | None = None) -> Inspection:
    """Describe a package, or its variant for `target`, without rebuilding the model."""
    with packages_of(package) as packages:
        return inspection.inspect(packages[named_target(target, packages, package)])


def named_target(
    text: str | None, offered: Iterable[Target | None], path: str | Path
) -> Target | None:
    """Find the target that a user names. Its name alone serves where only one variant has it."""
    targets = [*dict.fromkeys(filter(None, offered))]
    if text is None:
        found = targets
    elif not targets:
        raise OptionError(
            f"{path} has no variants, and is the same for every device; leave out --for."
        )
    elif len(named := parse_targets(text)) > 1:
        raise OptionError("Give --for one target here.")
    else:
        alike = [each for each in targets if each.name == named[0].name and ":" not in text]
        found = [each for each in targets if each in named] or alike
    if targets and len(found) != 1:
        listed = ", ".join(map(str, targets))
        raise OptionError(f"{path} has variants for {listed}; name one of those with --for.")
    return found[0] if found else None


def unpack_bundle(
    path: str | Path, output: str | Path, *, target: str | None = None, force: bool = False
) -> Bundled:
    """Write a bundle's models and files into a folder, as a device has them under `current`.

    Nothing there changes until all of them are ready. Replacing a different file takes `force`.
    """
    path, output = local_path(path), local_path(output)
    if output.exists() and not output.is_dir():
        raise OutputError(f"{output} is a file, and a bundle unpacks to a folder; give another.")
    with Bundle(path) as opened:
        chosen = named_target(target, (member.target for member in opened.members), path)
        offers = ({m.target: m for m in each} for each in variants_of(opened.members).values())
        members = [member for offered in offers if (member := variant_for(chosen, offered))]
        if output.exists():
            for member in members:
                refuse_inputs(output / member.file_name, [path])
                check_destination(output / member.file_name, _is(member), force)
        with _staged(output) as stage:
            for member in members:
                if member.model:
                    with _extracted(opened, member) as package:
                        unpack(package, stage / member.file_name)
                else:
                    with atomic_write(stage / member.file_name) as out:
                        opened.extract(member, out)
    return _summary(output, sum(member.served.size for member in members), members)


def inspect_bundle(path: str | Path) -> BundleInspection:
    """Say what a bundle holds, and what each of its packages does."""
    parts, variants = dict[str, Inspection](), dict[str, Inspection]()
    with Bundle(path := local_path(path)) as opened:
        for member in opened.members:
            if member.model:
                with _extracted(opened, member) as package:
                    found = inspection.inspect(package)
                if member.target:
                    variants[f"{member.name}/{member.target}".removeprefix("/")] = found
                else:
                    parts[member.name] = found
    files = _summary(path, opened.size, opened.members).files
    return BundleInspection(opened.version, opened.size, parts, files, variants)


def _is(member: Member) -> Callable[[Path], bool]:
    return lambda path: has_contents(path, member.served.sha256, member.served.size)


@contextmanager
def _extracted(opened: Bundle, member: Member) -> Iterator[Path]:
    with TemporaryDirectory(prefix="slimcast-") as folder:
        with (package := Path(folder, f"{member.name or 'variant'}.slim")).open("wb") as out:
            opened.extract(member, out)
        yield package


@contextmanager
def _staged(output: Path) -> Iterator[Path]:
    """Yield a folder whose files move to `output` only if the block ends without an error."""
    existed = output.exists()
    if not existed:
        check_destination(output, lambda _: False, False)
    stage = (output if existed else output.parent) / f".{secrets.token_hex(8)}{TEMPORARY_SUFFIX}"
    stage.mkdir()
    try:
        yield stage
        if existed:
            for file in list(stage.iterdir()):
                file.replace(output / file.name)
        else:
            stage.replace(output)
        sync_folder(stage.parent)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _summary(path: Path, size: int, members: Iterable[Member]) -> Bundled:
    listed = {
        m: BundledFile(m.name, m.served.size, m.served.sha256, str(m.target) if m.target else None)
        for m in members
    }
    parts = tuple(file for member, file in listed.items() if member.model)
    return Bundled(path, size, parts, tuple(file for m, file in listed.items() if not m.model))
