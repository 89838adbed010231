"""ONNX Runtime's TensorRT provider, which leaves the layers that TensorRT lacks to CUDA."""

from __future__ import annotations

import ctypes
import ctypes.util
from contextlib import closing
from pathlib import Path
from typing import Any, Mapping

from numpy.typing import NDArray

from slimcast_client.runtimes import onnx_runtime
from slimcast_client.runtimes.engines.options import EngineOptions
from slimcast_client.runtimes.errors import ReleaseRejectedError, StaleEngineError, brief
from slimcast_client.runtimes.interface import ModelFiles, Session, Tensors
from slimcast_client.system.hardware import first_gpu
from slimcast_codec.packages import selftest

_FIRST_WITH_TIMING_CACHE_PATH = (1, 17)
_NO_PROFILE = "no associated shape profiles"  # the provider's words
_ADVICE = "use the cuda runtime"


class ProviderCompiler:
    """Builds and loads engines through ONNX Runtime's TensorRT provider.

    The provider's own cache key ignores the weights, so each model has a folder to itself.
    Its FP16 switch stays off: it would let TensorRT lower the layers that `pack` kept in FP32.
    """

    name = "ort-tensorrt"

    def __init__(self, source: ModelFiles) -> None:
        self._version = onnx_runtime.require(self.name).__version__
        self.source = source
        self.options = EngineOptions.of(source)
        _refuse_unreadable_names(self.options)

    def platform(self) -> str:
        library = ctypes.util.find_library("nvinfer")
        tensorrt = library and ctypes.CDLL(library).getInferLibVersion()
        return f"ONNX Runtime {self._version}, TensorRT {tensorrt}, {first_gpu()}"

    def build(self, engine: Path, timings: Path) -> None:
        settings = self._settings(engine)
        if tuple(map(int, self._version.split(".")[:2])) >= _FIRST_WITH_TIMING_CACHE_PATH:
            settings.update(trt_timing_cache_enable="True", trt_timing_cache_path=str(timings))
        try:
            onnx_runtime.open_session(self.name, self.source, settings).close()
        except ReleaseRejectedError as error:
            if _NO_PROFILE not in str(error.__cause__):
                raise
            raise ReleaseRejectedError(
                "ONNX Runtime splits the model between TensorRT and CUDA at a tensor of unknown "
                f"size; {_ADVICE}, or export the model with fixed input sizes."
            ) from error
        self._refuse_later_builds(engine)
        if not _engine_times(engine):
            raise ReleaseRejectedError(
                f"ONNX Runtime gave no part of the model to TensorRT; {_ADVICE}."
            )

    def load(self, engine: Path) -> Session:
        try:
            session = onnx_runtime.open_session(self.name, self.source, self._settings(engine))
        except ReleaseRejectedError as error:
            raise StaleEngineError(f"The engine does not load ({brief(error)}).") from error
        return _WithinProfiles(session, self.options)

    def _refuse_later_builds(self, engine: Path) -> None:
        """Load and run the model as an application will, and raise if that builds an engine.

        The provider builds inside `run` for a part whose input has no profile, as after NMS, and
        again whenever that input grows. It builds on every load for a part that reads only some
        of the dynamic inputs. Either would stall the application for minutes.
        """
        built = _engine_times(engine)
        with closing(self.load(engine)) as session:
            session.run(selftest.inputs(self.source.description.self_test))
        if _engine_times(engine) != built:
            raise ReleaseRejectedError(
                "ONNX Runtime splits the model so that TensorRT would build engines inside the "
                f"application; {_ADVICE}."
            )

    def _settings(self, engine: Path) -> dict[str, str]:
        settings = {
            "trt_engine_cache_enable": "True",
            "trt_engine_cache_path": str(engine),
            "trt_max_workspace_size": str(self.options.workspace_bytes),
        }
        if self.source.description.int8:
            settings["trt_int8_enable"] = "True"
        for bound, field in (("min", "smallest"), ("opt", "usual"), ("max", "largest")):
            if self.options.profiles:
                settings[f"trt_profile_{bound}_shapes"] = ",".join(
                    f"{profile.name}:{'x'.join(map(str, getattr(profile, field)))}"
                    for profile in self.options.profiles
                )
        return settings


def _refuse_unreadable_names(options: EngineOptions) -> None:
    """Raise if a dynamic input's name has a separator of the provider's "name:1x3,..." syntax."""
    for profile in options.profiles:
        if ":" in profile.name or "," in profile.name:
            raise ReleaseRejectedError(
                f"ONNX Runtime cannot pass the sizes of input {profile.name!r} to TensorRT, as its "
                f"name has a colon or a comma; {_ADVICE}, or rename the input."
            )


def _engine_times(engine: Path) -> dict[str, int]:
    return {path.name: path.stat().st_mtime_ns for path in engine.glob("*.engine")}


class _WithinProfiles:
    """A session that refuses other shapes, for which the provider would build a new engine."""

    def __init__(self, session: Session, options: EngineOptions) -> None:
        self._session, self._options = session, options

    def run(self, feeds: Mapping[str, NDArray[Any]]) -> Tensors:
        self._options.require_within_profiles(feeds)
        return self._session.run(feeds)

    def close(self) -> None:
        self._session.close()
