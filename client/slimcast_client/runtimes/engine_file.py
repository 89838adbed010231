"""Finding a model's TensorRT engine, for a program that loads it by itself."""

from __future__ import annotations

from pathlib import Path
from typing import Iterator

from slimcast_client.runtimes.child import in_child
from slimcast_client.runtimes.choice import (
    ENGINES_FOLDER,
    Verdict,
    prepare_engine,
    writable_folders,
)
from slimcast_client.runtimes.engines.cache import engine_folder, is_intact
from slimcast_client.runtimes.errors import StaleEngineError
from slimcast_client.runtimes.interface import ModelFiles
from slimcast_client.runtimes.loading import try_runtime
from slimcast_client.runtimes.names import ENGINE_FILE

_RUNTIME = "tensorrt"  # ort-tensorrt's engines are pieces of a graph, which only it can use


def engine_file(release: Path, cache: Path) -> Path:
    """Return the sound engine for this machine's TensorRT and GPU, built first if need be."""
    (verdict,) = in_child(f"{__name__}:locate", Verdict, release=str(release))
    if verdict.outcome != "passed":
        raise verdict.error()
    folder = Path(verdict.reason)
    if not is_intact(folder):
        with writable_folders(release, cache) as (engines, _):
            if engines != folder.parent:
                raise StaleEngineError(
                    "There is no valid engine for this TensorRT and GPU; run `slimcast-device "
                    "path --engine` once as the folder's owner, which builds it."
                )
            prepare_engine(release, _RUNTIME, engines, cache)
    return folder / ENGINE_FILE


def locate(release: str) -> Iterator[Verdict]:
    """Yield a verdict whose reason is the engine's folder. This loads CUDA, so runs in a child."""

    def attempt(_: str) -> str:
        from slimcast_client.runtimes.native.compiler import NativeCompiler

        source = ModelFiles.of(Path(release), Path(release, ENGINES_FOLDER), Path(release))
        return str(engine_folder(NativeCompiler(source)))

    yield try_runtime(_RUNTIME, attempt)
