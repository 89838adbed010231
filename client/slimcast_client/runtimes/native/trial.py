"""A trial build: the device's own build steps, taken by TensorRT for RTX, which needs no GPU.

It shows that a graph parses and builds. The engine is thrown away, and nothing is ever run.
"""

from __future__ import annotations

import io
import logging
import re
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Iterator, Optional, Tuple

import msgspec
from msgspec import Struct

from slimcast_client.runtimes.child import in_child
from slimcast_client.runtimes.choice import Verdict
from slimcast_client.runtimes.engines.options import EngineOptions
from slimcast_client.runtimes.errors import RuntimeUnavailableError, brief
from slimcast_client.runtimes.interface import ModelFiles
from slimcast_client.runtimes.release_files import model_file
from slimcast_codec.errors import SlimcastError
from slimcast_codec.packages.description import Description

_MODULE = "tensorrt_rtx"
_KERNEL = re.compile(
    r"^Name: .*?, LayerType: (\w+), Inputs: (.*?), Constants: .*, Metadata: (.*)$", re.MULTILINE
)
_TYPE = re.compile(r"Datatype: (\w+)")
_NODE = re.compile(r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f]|$)")


class Kernel(Struct, frozen=True):
    """One step of an engine, in the builder's words."""

    kind: str  # such as "correlation", which is a convolution, or "gemm"
    reads: Tuple[str, ...]  # the type of each input that is no constant, such as "Int8" or "Half"
    nodes: Tuple[str, ...]  # the names of the ONNX nodes that were fused into it


class Plan(Struct, frozen=True):
    builder: str  # its name and version
    kernels: Tuple[Kernel, ...]


def plan_on_trial(model: bytes, description: Description) -> Plan:
    """Build the ONNX model in a child process, for the shapes that a device would choose.

    Raises `RuntimeUnavailableError` if there is no builder, and otherwise as a device would.
    """
    if not find_spec(_MODULE):
        raise RuntimeUnavailableError(
            "TensorRT for RTX is not installed; Slimcast's [rtx] extra has it, for x86-64 Linux."
        )
    with TemporaryDirectory(prefix="slimcast-") as folder:
        model_file(Path(folder)).write_bytes(model)
        described = msgspec.json.encode(description).decode()
        (reply,) = in_child(f"{__name__}:build", _Reply, folder=folder, described=described)
    if reply.failure:
        raise reply.failure.error()
    assert reply.plan
    return reply.plan


class _Reply(Struct, frozen=True):
    plan: Optional[Plan] = None
    failure: Optional[Verdict] = None


def build(folder: str, described: str) -> Iterator[_Reply]:
    """This runs in a child, so no other process ever takes the RTX module for TensorRT."""
    place, description = Path(folder), msgspec.json.decode(described, type=Description)
    try:
        yield _Reply(plan=_plan(ModelFiles(place, "", description, place, place)))
    except SlimcastError as error:
        yield _Reply(failure=Verdict.of(_MODULE, error))


def _plan(source: ModelFiles) -> Plan:
    try:
        sys.modules["tensorrt"] = import_module(_MODULE)
    except (ImportError, OSError) as error:
        raise RuntimeUnavailableError(
            f"TensorRT for RTX cannot be imported ({brief(error)}); reinstall the [rtx] extra."
        ) from error
    from slimcast_client.runtimes.native.bindings import NAME, log
    from slimcast_client.runtimes.native.building import build_plan

    # Only a GPU can open an engine to inspect it, but the builder's log lists the kernels too.
    log.addHandler(logging.StreamHandler(text := io.StringIO()))
    log.setLevel(logging.DEBUG)
    build_plan(source.onnx, EngineOptions.of(source), None)
    kernels = (
        Kernel(kind, tuple(_TYPE.findall(inputs)), tuple(_NODE.findall(origin)))
        for kind, inputs, origin in _KERNEL.findall(text.getvalue())
    )
    return Plan(NAME, tuple(kernels))
