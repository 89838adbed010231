"""`bundle`, and `unpack` and `inspect` for bundles."""

from __future__ import annotations

import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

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
    write_bundle,
)
from slimcast_codec.packages.container import MAGIC
from slimcast_codec.packages.package import Package
from slimcast_codec.redaction import has_private_key, refuse_secret
from slimcast_codec.releases.records import Blob, Member
from slimcast_server.errors import OptionError
from slimcast_server.packing.inspection import Inspection, inspect, unpack


@dataclass(frozen=True)
class BundledFile:
    name: str
    bytes: int
    sha256: str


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
    parts: dict[str, Inspection]
    files: tuple[BundledFile, ...]


def is_bundle(path: str | Path) -> bool:
    """Say whether a `.slim` file is a bundle, and not one model's package."""
    return starts_as_bundle(local_path(path))


def bundle(
    parts: Mapping[str, str | Path],
    output: str | Path,
    *,
    files: Iterable[str | Path] = (),
    force: bool = False,
) -> Bundled:
    """Join packages, by their parts' names, and plain files into one release.

    A file keeps its name and loses its folder. The same inputs give the same bundle in any order.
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
    sources = [(_part(name, path), path) for name, path in packages.items()]
    sources += [(Member(path.name, _blob(path)), path) for path in plain]
    members = [member for member, _ in sources]
    try:
        validate_members(members)
    except PackageError as error:
        raise OptionError(f"The bundle cannot be made: {error}; correct that.") from error
    with atomic_write(output) as out:
        write_bundle(out, sources)
    return _summary(output, output.stat().st_size, members)


def _part(name: str, path: Path) -> Member:
    refuse_secret(name)
    with Package(path) as package:
        model = Blob(package.model_sha256, package.model_bytes)
    return Member(name, _blob(path), model)


def _blob(path: Path) -> Blob:
    return Blob(file_sha256(path), path.stat().st_size)


def _require_shippable(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise OptionError(f"{path} is not a plain file; name each file that the bundle needs.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise OptionError(f"{path} is over its limit of {MAX_FILE_BYTES:,} bytes; split it.")
    start = opening(path)
    if start[:4] in MAGIC.values() and start[5:6] == b"\0":
        raise OptionError(f"{path} is Slimcast's own; give a package as a part, as PART={path}.")
    if has_private_key(start.replace(b"\0", b"").decode("latin-1")):  # UTF-16 has the zeros
        raise OptionError(f"{path} holds a private key or a secret, so it is not shipped; omit it.")


def unpack_bundle(path: str | Path, output: str | Path, *, force: bool = False) -> Bundled:
    """Write a bundle's models and files into a folder, as a device has them under `current`.

    Nothing there changes until all of them are ready. Replacing a different file takes `force`.
    """
    path, output = local_path(path), local_path(output)
    if output.exists() and not output.is_dir():
        raise OutputError(f"{output} is a file, and a bundle unpacks to a folder; give another.")
    with Bundle(path) as opened:
        if output.exists():
            for member in opened.members:
                refuse_inputs(output / member.file_name, [path])
                check_destination(output / member.file_name, _is(member), force)
        with _staged(output) as stage:
            for member in opened.members:
                if member.model:
                    with _extracted(opened, member) as package:
                        unpack(package, stage / member.file_name)
                else:
                    with atomic_write(stage / member.file_name) as out:
                        opened.extract(member, out)
    return _summary(output, sum(member.served.size for member in opened.members), opened.members)


def inspect_bundle(path: str | Path) -> BundleInspection:
    """Say what a bundle holds, and what each of its packages does."""
    parts = {}
    with Bundle(path := local_path(path)) as opened:
        for member in opened.members:
            if member.model:
                with _extracted(opened, member) as package:
                    parts[member.name] = inspect(package)
    files = _summary(path, opened.size, opened.members).files
    return BundleInspection(opened.version, opened.size, parts, files)


def _is(member: Member) -> Callable[[Path], bool]:
    return lambda path: has_contents(path, member.served.sha256, member.served.size)


@contextmanager
def _extracted(opened: Bundle, member: Member) -> Iterator[Path]:
    with TemporaryDirectory(prefix="slimcast-") as folder:
        with (package := Path(folder, f"{member.name}.slim")).open("wb") as out:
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
    listed = {m: BundledFile(m.name, m.served.size, m.served.sha256) for m in members}
    parts = tuple(file for member, file in listed.items() if member.model)
    return Bundled(path, size, parts, tuple(file for m, file in listed.items() if not m.model))
