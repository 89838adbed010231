"""Finding which targets this device is, from its hardware and the runtimes that it has."""

from __future__ import annotations

import re
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from typing import Iterator, Optional, Tuple

from msgspec import Struct
from msgspec.structs import replace

from slimcast_client.runtimes import ReleaseRejectedError, in_child
from slimcast_client.system.hardware import this_machine
from slimcast_codec.redaction import refuse_secret
from slimcast_codec.releases.targets import TARGETS, Target, parse_targets, target_of

AUTO = "auto"

Version = Tuple[int, ...]


class Survey(Struct, frozen=True):
    """What a machine has. A runtime that is missing or broken has no version."""

    gpu: bool = False
    jetpack: Optional[int] = None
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
    """Look at this machine from a child process, since a broken runtime can crash on import."""
    found = Survey()
    with suppress(ReleaseRejectedError):  # what came before the crash stands
        for found in in_child(f"{__name__}:look", Survey):  # noqa: B007
            pass
    return found


def look() -> Iterator[Survey]:
    """Yield all that is known so far, before each step that could crash."""
    machine = this_machine()
    yield (found := Survey(bool(machine.gpu or machine.l4t), machine.jetpack))
    with suppress(Exception):
        yield (found := replace(found, tensorrt=_version(import_module("tensorrt").__version__)))
    with suppress(Exception):
        ort = import_module("onnxruntime")
        cuda = "CUDAExecutionProvider" in ort.get_available_providers()
        yield replace(found, onnx_runtime=_version(ort.__version__), cuda=cuda)


def _version(text: str) -> Version:
    return tuple(map(int, re.findall(r"\d+", text)[:2]))
