"""ONNX Runtime, held to the provider that was asked for."""

from __future__ import annotations

import re
from typing import Any, Mapping, Optional

from numpy.typing import NDArray

from slimcast_client.runtimes import installed
from slimcast_client.runtimes.errors import (
    InferenceError,
    ReleaseRejectedError,
    RuntimeUnavailableError,
    brief,
    explain,
)
from slimcast_client.runtimes.interface import ModelFiles, Tensors
from slimcast_client.system.hardware import saturates_int8
from slimcast_codec.errors import SlimcastError
from slimcast_codec.packages.description import Description

PROVIDERS = {
    "ort-tensorrt": "TensorrtExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "cpu": "CPUExecutionProvider",
}
_CUDA_OPTIONS = {
    # Doubling the arena each time wastes memory that a Jetson's CPU needs too.
    "arena_extend_strategy": "kSameAsRequested",
}
_ONLY_FATAL = 4  # every error is raised as well as logged


class OnnxRuntimeSession:
    def __init__(self, session: Any) -> None:
        self._session = session
        self._outputs = [output.name for output in session.get_outputs()]

    def run(self, feeds: Mapping[str, NDArray[Any]]) -> Tensors:
        try:
            return dict(zip(self._outputs, self._session.run(self._outputs, feeds)))
        except Exception as error:  # its errors have no narrower base
            raise explain(
                InferenceError, "ONNX Runtime failed", error, "check the inputs' sizes and values"
            ) from error

    def close(self) -> None:
        self._session = None


def require(runtime: str) -> Any:
    """Return the onnxruntime module, if it has this runtime's provider."""
    try:
        import onnxruntime

        available = onnxruntime.get_available_providers()
    except (ImportError, AttributeError) as error:  # half an uninstall leaves an empty package
        raise RuntimeUnavailableError(
            f"ONNX Runtime cannot be imported ({brief(error)}); install NVIDIA's build on a "
            "Jetson, or Slimcast's [cpu] extra elsewhere."
        ) from error
    if PROVIDERS[runtime] not in available:
        if installed.gpu_build_is_shadowed():
            raise RuntimeUnavailableError(f"{installed.SHADOWED}; {installed.UNSHADOW}.")
        raise RuntimeUnavailableError(
            f"ONNX Runtime {onnxruntime.__version__} has no {PROVIDERS[runtime]}; "
            "if you need this runtime, install onnxruntime-gpu in its place (NVIDIA's build on a "
            "Jetson)."
        )
    return onnxruntime


def open_session(
    runtime: str, source: ModelFiles, tensorrt_options: Optional[Mapping[str, str]] = None
) -> OnnxRuntimeSession:
    onnxruntime = require(runtime)
    # Each provider leaves the layers that it lacks to the next.
    chain = list(PROVIDERS)[list(PROVIDERS).index(runtime) :]
    options = {"ort-tensorrt": tensorrt_options, "cuda": _CUDA_OPTIONS, "cpu": {}}
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = _ONLY_FATAL
    keep_integers_exact(settings, source.description, runtime)
    try:
        session = _without_fallback(onnxruntime.InferenceSession)(
            str(source.onnx),
            settings,
            providers=[(PROVIDERS[name], options[name]) for name in chain],
            enable_fallback=0,
        )
    except Exception as error:
        raise _refusal(error, runtime, onnxruntime.__version__, source) from error
    session.disable_fallback()
    if session.get_providers()[0] != PROVIDERS[runtime]:
        raise _cannot_start(runtime, "it gave no reason")
    return OnnxRuntimeSession(session)


def keep_integers_exact(settings: Any, described: Description, runtime: str = "cpu") -> None:
    """Ask for kernels that cannot overflow, only where needed: they halve the speed, or worse."""
    if not (described.int8_layers and saturates_int8()):
        return
    if described.int8_guard == "unsigned":
        settings.add_session_config_entry("session.x64quantprecision", "1")
    elif described.int8_guard == "unfused" and runtime == "cpu":  # TensorRT needs the Q and DQ
        settings.add_session_config_entry("session.disable_quant_qdq", "1")
    elif described.int8_guard == "refuse":
        raise ReleaseRejectedError(
            "The model's int8 weights would overflow on this processor, which has no VNNI; "
            "pack it without --lossless."
        )


def _without_fallback(session_class: Any) -> Any:
    """Return a subclass whose constructor raises a provider's error instead of printing it.

    ONNX Runtime 1.19 and 1.20, as built for JetPack, ignore `enable_fallback=0`. They set this
    attribute in the constructor, and then try again without the provider.
    """
    always_off = property(lambda self: False, lambda self, value: None)
    return type(session_class.__name__, (session_class,), {"_enable_fallback": always_off})


def _cannot_start(runtime: str, cause: object) -> SlimcastError:
    return explain(
        RuntimeUnavailableError,
        f"ONNX Runtime lists {PROVIDERS[runtime]} but cannot start it",
        cause,
        "install the build that matches this machine's CUDA, cuDNN and TensorRT",
    )


def _refusal(error: Exception, runtime: str, version: str, source: ModelFiles) -> SlimcastError:
    """Say why no session was made. A model's faults come in ONNX Runtime's own error classes."""
    if runtime != "cpu" and isinstance(error, RuntimeError):
        return _cannot_start(runtime, error)
    if highest := re.search(r"max supported IR version: (\d+)", str(error)):
        return ReleaseRejectedError(
            f"The model has IR version {source.description.ir_version}, and ONNX Runtime {version} "
            f"reads up to {highest[1]}; export it with an older IR version, or upgrade the runtime."
        )
    return explain(
        ReleaseRejectedError,
        f"ONNX Runtime {version} cannot load the model",
        error,
        "export it with an opset and operators that this version has",
    )
