"""What every runtime is given, and what it offers."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Dict, Mapping, Protocol

from numpy.typing import NDArray

from slimcast_client.runtimes.manifest_copy import read_manifest
from slimcast_client.runtimes.release_files import model_file
from slimcast_codec.packages.description import Description

Tensors = Dict[str, NDArray[Any]]


@dataclass(frozen=True)
class ModelFiles:
    """A model on disk, and the folders for what is derived from it."""

    release: Path  # the folder of its package
    sha256: str
    description: Description
    engines: Path  # this model's own
    cache: Path  # shared by all models

    @classmethod
    def of(cls, release: Path, engines: Path, cache: Path) -> ModelFiles:
        manifest = read_manifest(release)
        return cls(release, manifest.model_sha256, manifest.description, engines, cache)

    @property
    def onnx(self) -> Path:
        return model_file(self.release)


class Session(Protocol):
    """A model loaded in a runtime. It needs no file, and may be called from several threads."""

    def run(self, feeds: Mapping[str, NDArray[Any]]) -> Tensors:
        """Return every output, in arrays that no later call touches."""

    def close(self) -> None: ...
