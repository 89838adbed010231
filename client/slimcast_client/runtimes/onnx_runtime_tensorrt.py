"""ONNX Runtime's TensorRT provider, which leaves the layers that TensorRT lacks to CUDA."""

from __future__ import annotations

import ctypes
import ctypes.util
from pathlib import Path
from typing import Any, Mapping

from numpy.typing import NDArray

from slimcast_client.hardware import first_gpu
from slimcast_client.runtimes import onnx_runtime
from slimcast_client.runtimes.engine_options import EngineOptions
from slimcast_client.runtimes.errors import ReleaseRejectedError, StaleEngineError, brief
from slimcast_client.runtimes.interface import Session, Source, Tensors

_FIRST_WITH_TIMING_CACHE_PATH = (1, 17)


class ProviderCompiler:
    """Builds and loads engines through ONNX Runtime's TensorRT provider.

    The provider's own cache key ignores the weights, so each model has a folder to itself.
    Its FP16 switch stays off: it would let TensorRT lower the layers that `pack` kept in FP32.
    """

    name = "ort-tensorrt"

    def __init__(self, source: Source) -> None:
        self._version = onnx_runtime.require(self.name).__version__
        self.source = source
        self.options = EngineOptions.of(source.description)

    def platform(self) -> str:
        library = ctypes.util.find_library("nvinfer")
        tensorrt = library and ctypes.CDLL(library).getInferLibVersion()
        return f"ONNX Runtime {self._version}, TensorRT {tensorrt}, {first_gpu()}"

    def build(self, engine: Path, timings: Path) -> None:
        settings = self._settings(engine)
        if tuple(map(int, self._version.split(".")[:2])) >= _FIRST_WITH_TIMING_CACHE_PATH:
            settings.update(trt_timing_cache_enable="True", trt_timing_cache_path=str(timings))
        onnx_runtime.open_session(self.name, self.source, settings).close()
        if not any(engine.glob("*.engine")):
            raise ReleaseRejectedError(
                "ONNX Runtime gave no part of the model to TensorRT; use the cuda runtime."
            )

    def load(self, engine: Path) -> Session:
        try:
            session = onnx_runtime.open_session(self.name, self.source, self._settings(engine))
        except ReleaseRejectedError as error:
            raise StaleEngineError(f"The engine does not load ({brief(error)}).") from error
        return _WithinProfiles(session, self.options)

    def _settings(self, engine: Path) -> dict[str, str]:
        settings = {
            "trt_engine_cache_enable": "True",
            "trt_engine_cache_path": str(engine),
            "trt_max_workspace_size": str(self.options.workspace_bytes),
        }
        for bound, field in (("min", "smallest"), ("opt", "usual"), ("max", "largest")):
            if self.options.profiles:
                settings[f"trt_profile_{bound}_shapes"] = ",".join(
                    f"{profile.name}:{'x'.join(map(str, getattr(profile, field)))}"
                    for profile in self.options.profiles
                )
        return settings


class _WithinProfiles:
    """A session that refuses other shapes, for which the provider would build a new engine."""

    def __init__(self, session: Session, options: EngineOptions) -> None:
        self._session, self._options = session, options

    def run(self, feeds: Mapping[str, NDArray[Any]]) -> Tensors:
        self._options.require_within_profiles(feeds)
        return self._session.run(feeds)

    def close(self) -> None:
        self._session.close()
