"""What pip has installed, read without importing it, since a broken runtime can crash on import."""

from __future__ import annotations

from importlib import metadata

SHADOWED = (
    "The CPU package onnxruntime and onnxruntime-gpu share one folder, and overwrite each other"
)
UNSHADOW = "run `pip uninstall onnxruntime onnxruntime-gpu`, then install only the GPU build"


def version(*packages: str) -> str | None:
    """Return the version of the first of these packages that is installed."""
    found = (each for name in packages for each in metadata.distributions(name=name))
    return next((each.version for each in found), None)


def gpu_build_is_shadowed() -> bool:
    return bool(version("onnxruntime-gpu") and version("onnxruntime"))
