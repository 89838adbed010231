"""Finding which targets this device is, from its hardware and the runtimes that it has."""

from __future__ import annotations

import re
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from typing import Iterator, Optional, Tuple

from msgspec import Struct
from msgspec.structs import astuple

from slimcast_client.runtimes import ReleaseRejectedError, in_child
from slimcast_client.system.hardware import this_machine
from slimcast_codec.redaction import refuse_secret
from slimcast_codec.releases.targets import TARGETS, Target, parse_targets, target_of

AUTO = "auto"

Version = Tuple[int, ...]


class Survey(Struct, frozen=True):
    """What a machine has. A runtime that is missing or broken has no version."""

    gpu: bool = False
    jetpack: int = 0  # its major version, on a Jetson
    onnx_runtime: Version = ()
    cuda: bool = False  # whether ONNX Runtime has that provider
    tensorrt: Version = ()


def stated_targets(given: Optional[str]) -> Optional[Tuple[Target, ...]]:
    """Read a `--target`. None keeps the one that is remembered, and "auto" states none."""
    if given is None:
        return None
    refuse_secret(str(given))
    return () if str(given).strip().lower() == AUTO else parse_targets(given)


def targets_of(machine: Survey, *, serves_on_gpu: bool = False) -> Tuple[Target, ...]:
    """Return a machine's targets, best first. One with a GPU is never the target "cpu".

    That holds while the driver is down too, for a Jetson and for whatever `serves_on_gpu`.
    """
    if not (machine.gpu or serves_on_gpu):
        versions = {"cpu": machine.onnx_runtime}
    else:
        shipped = TARGETS.get(f"jetpack{machine.jetpack}")  # ONNX Runtime may reach its TensorRT
        versions = {
            "tensorrt": machine.tensorrt or (shipped.oldest if shipped else ()),
            "cuda": machine.onnx_runtime if machine.cuda else (),
        }
    return tuple(target_of(runtime, version) for runtime, version in versions.items() if version)


@lru_cache(maxsize=None)
def survey() -> Survey:
    """Look at this machine from child processes, since a broken runtime can crash on import."""
    found = Survey()
    for job in ("look_at_hardware_and_tensorrt", "look_at_onnx_runtime"):
        with suppress(ReleaseRejectedError):  # it is missing or broken, and what came before stands
            for facts in in_child(f"{__name__}:{job}", Survey):
                found = Survey(*map(max, astuple(found), astuple(facts)))
    return found


def look_at_hardware_and_tensorrt() -> Iterator[Survey]:
    machine = this_machine()
    yield Survey(bool(machine.gpu or machine.l4t), machine.jetpack or 0)
    yield Survey(tensorrt=_version(import_module("tensorrt").__version__))


def look_at_onnx_runtime() -> Iterator[Survey]:
    ort = import_module("onnxruntime")
    cuda = "CUDAExecutionProvider" in ort.get_available_providers()
    yield Survey(onnx_runtime=_version(ort.__version__), cuda=cuda)


def _version(text: str) -> Version:
    return tuple(map(int, re.findall(r"\d+", text)[:2]))
