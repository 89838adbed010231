"""Engines on disk: each in a folder named for all that it depends on, with a list of checksums.

TensorRT may crash or answer wrongly with a damaged engine or timing cache, so it is never shown a
file whose checksum is not in the list. That also covers a build that was killed half-way.
"""

from __future__ import annotations

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from slimcast_client.runtimes.engines.options import EngineOptions
from slimcast_client.runtimes.errors import ReleaseRejectedError, StaleEngineError
from slimcast_client.runtimes.interface import ModelFiles, Session
from slimcast_client.system.disk import locked
from slimcast_codec.files import atomic_write, file_sha256

CHECKSUMS = "seal"  # the name that this file has on devices in the field


class Compiler(Protocol):
    """A runtime that turns a model into an engine before it can run it."""

    name: str
    source: ModelFiles
    options: EngineOptions

    def platform(self) -> str:
        """Describe the library versions and the GPU that this runtime's engines are tied to."""

    def build(self, engine: Path, timings: Path) -> None:
        """Fill the empty folder `engine`. The folder `timings` is kept between builds."""

    def load(self, engine: Path) -> Session:
        """Load what `build` left in `engine`. Raises `StaleEngineError` if TensorRT refuses it."""


def engine_folder(compiler: Compiler) -> Path:
    source = compiler.source
    key = (source.sha256, compiler.platform(), compiler.options)
    return source.engines / _named(compiler.name, *key)


def open_engine(compiler: Compiler, *, may_build: bool) -> Session:
    """Load the model's engine. If there is no sound one, build it or raise `StaleEngineError`."""
    source, platform = compiler.source, compiler.platform()
    engine = engine_folder(compiler)
    if not may_build:
        return _load(compiler, engine)
    timings = source.cache / _named(f"{compiler.name}-timings", platform)
    with locked(source.cache / "build.lock"):  # a small device has memory for one build at most
        with suppress(StaleEngineError):
            return _load(compiler, engine)
        if not is_intact(timings):
            _empty(timings)
        _empty(engine)
        compiler.build(engine, timings)
        _write_checksums(timings)
        _write_checksums(engine)
    try:
        return _load(compiler, engine)
    except StaleEngineError as error:
        raise ReleaseRejectedError(f"{error} It had only just been built.") from error


def _load(compiler: Compiler, engine: Path) -> Session:
    if not is_intact(engine):
        raise StaleEngineError("There is no valid engine for this TensorRT, GPU and options.")
    return compiler.load(engine)


def _named(prefix: str, *key: object) -> str:
    return f"{prefix}-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}"


def _checksums(folder: Path) -> bytes:
    files = sorted(path for path in folder.iterdir() if path.name != CHECKSUMS)
    return "".join(f"{file_sha256(path)}  {path.name}\n" for path in files).encode()


def is_intact(folder: Path) -> bool:
    try:
        return (folder / CHECKSUMS).read_bytes() == _checksums(folder)
    except OSError:
        return False


def _write_checksums(folder: Path) -> None:
    checksums = _checksums(folder)
    with atomic_write(folder / CHECKSUMS) as out:
        out.write(checksums)


def _empty(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for path in folder.iterdir():
        path.unlink()
