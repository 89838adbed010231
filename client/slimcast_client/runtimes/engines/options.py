"""What a TensorRT engine is built for: its input shapes and its scratch memory."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any, Mapping

from numpy.typing import NDArray

from slimcast_client.runtimes.engines.limits import MAX_BATCH, WORKSPACE_MIB, read_limits
from slimcast_client.runtimes.errors import InputError, ReleaseRejectedError
from slimcast_client.runtimes.interface import ModelFiles
from slimcast_client.system.hardware import memory_bytes
from slimcast_codec.packages.description import Description, Port

DEFAULT_MAX_BATCH = 8  # an engine reserves memory for its largest input, used or not
MAX_WORKSPACE_BYTES = 4 << 30


@dataclass(frozen=True)
class Profile:
    """The shapes of one dynamic input that an engine takes, and the one that it is tuned for."""

    name: str
    smallest: tuple[int, ...]
    usual: tuple[int, ...]
    largest: tuple[int, ...]


@dataclass(frozen=True)
class EngineOptions:
    profiles: tuple[Profile, ...]
    workspace_bytes: int
    tf32_override: str | None  # TensorRT needs the same setting when it builds and when it runs

    @classmethod
    def of(cls, source: ModelFiles) -> EngineOptions:
        description, limits = source.description, read_limits(source.release)
        max_batch = limits.get(MAX_BATCH, DEFAULT_MAX_BATCH)
        dynamic = [port for port in description.inputs if _dynamic_axes(port)]
        return cls(
            tuple(_profile(port, description, max_batch) for port in dynamic),
            limits.get(WORKSPACE_MIB, _default_workspace() >> 20) << 20,
            os.environ.get("NVIDIA_TF32_OVERRIDE"),
        )

    def require_within_profiles(self, feeds: Mapping[str, NDArray[Any]]) -> None:
        for profile in self.profiles:
            shape = feeds[profile.name].shape
            if not all(a <= b <= c for a, b, c in zip(profile.smallest, shape, profile.largest)):
                raise InputError(
                    f"Input {profile.name!r} has the shape {shape}, and the engine takes "
                    f"{profile.smallest} to {profile.largest}; raise SLIMCAST_MAX_BATCH, pack "
                    "with samples of this size, or use the cuda runtime."
                )


def _dynamic_axes(port: Port) -> set[int]:
    if port.shape is None:
        raise ReleaseRejectedError(
            f"TensorRT needs to know how many axes input {port.name!r} has; export it with a shape."
        )
    return {axis for axis, size in enumerate(port.shape) if not isinstance(size, int)}


def _profile(port: Port, description: Description, max_batch: int) -> Profile:
    """Return a profile that covers the shapes of the samples and of the self-test.

    A dynamic first axis is taken to be the batch, and so is any axis that has its name.
    """
    tested = [probe.shape for probe in description.self_test.probes if probe.name == port.name]
    seen = [
        shape
        for sizes in description.shape_ranges
        if sizes.name == port.name
        for shape in (sizes.smallest, sizes.largest)
    ]
    dynamic, known = _dynamic_axes(port), tested + seen
    if not known or (dynamic != {0} and not seen and description.preprocessing is None):
        raise ReleaseRejectedError(
            f"TensorRT needs to know which sizes input {port.name!r} takes; "
            "pack the model with samples of the smallest and the largest."
        )
    smallest, largest = ([pick(sizes) for sizes in zip(*known)] for pick in (min, max))
    batch = {each.shape[0] for each in description.inputs if each.shape} - {None}
    for axis in dynamic:
        if axis == 0 or (port.shape and port.shape[axis] in batch):
            smallest[axis], largest[axis] = min(smallest[axis], 1), max(largest[axis], max_batch)
    return Profile(port.name, tuple(smallest), known[0], tuple(largest))


def _default_workspace() -> int:
    """Return about a quarter of the machine's memory, in bytes.

    With no limit TensorRT may take all the GPU's memory, which on a Jetson is the application's
    too. The limit is a power of two, because the total differs a little from boot to boot.
    """
    quarter = memory_bytes() // 4
    return min(1 << (quarter.bit_length() - 1), MAX_WORKSPACE_BYTES)
