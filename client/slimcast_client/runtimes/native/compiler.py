"""The tensorrt runtime: it builds an engine for this machine's GPU, and loads it."""

from __future__ import annotations

from pathlib import Path

from slimcast_client.runtimes.engines.options import EngineOptions
from slimcast_client.runtimes.errors import RuntimeUnavailableError
from slimcast_client.runtimes.interface import ModelFiles, Session
from slimcast_client.runtimes.names import ENGINE_FILE
from slimcast_client.runtimes.native.bindings import FOR_RTX, NAME
from slimcast_client.runtimes.native.building import build_plan
from slimcast_client.runtimes.native.memory import describe_gpu
from slimcast_client.runtimes.native.session import TensorRtSession

TIMINGS = "timing.cache"


class NativeCompiler:
    name = "tensorrt"

    def __init__(self, source: ModelFiles) -> None:
        if FOR_RTX:
            raise RuntimeUnavailableError(
                f"The module `tensorrt` is {NAME}, which Slimcast uses only for trial builds; "
                "install TensorRT itself."
            )
        self._gpu = describe_gpu()
        self.source = source
        self.options = EngineOptions.of(source)

    def platform(self) -> str:
        return f"{NAME}, {self._gpu}"

    def build(self, engine: Path, timings: Path) -> None:
        plan = build_plan(self.source.onnx, self.options, timings / TIMINGS)
        (engine / ENGINE_FILE).write_bytes(plan)

    def load(self, engine: Path) -> Session:
        return TensorRtSession(
            (engine / ENGINE_FILE).read_bytes(), self.source.description, self.options
        )
