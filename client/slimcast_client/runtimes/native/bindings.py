"""TensorRT's package and its log. Importing this raises if the package is unusable."""

from __future__ import annotations

import logging
import re
from collections import deque
from typing import Any, Type

from slimcast_client.runtimes.errors import RuntimeUnavailableError, brief, explain
from slimcast_codec.errors import SlimcastError
from slimcast_codec.memory import OUT_OF_MEMORY

__all__ = ["FOR_RTX", "LOGGER", "NAME", "VERSION", "log", "plainly", "trt"]

log = logging.getLogger(__name__)

_NOISE = re.compile(
    # TensorRT for RTX adds this to some errors where there is no GPU, whatever their cause.
    r"\[checkMacros.*cudaError 35.*"
    r"| In \w+ at /\S+:\d+|\[\w+\.cpp:[^]]*\] |\bI[A-Z]\w+::\w+: "  # places in NVIDIA's code
)


def _repair_for(error: Exception) -> str:
    """Return the advice that suits this failure to import TensorRT."""
    if "libnvdla_compiler" in str(error):
        return (
            "on JetPack 6, run `sudo apt install nvidia-l4t-dla-compiler` on the host; on JetPack "
            "7, which lacks it, use JetPack's own TensorRT and not a container's"
        )
    if re.search(r"\.so\b", str(error)):
        return "install the library that it names, or give Docker `--runtime nvidia`"
    return (
        "on a Jetson, install python3-libnvinfer and make the virtual environment with "
        "--system-site-packages"
    )


try:
    import tensorrt as trt

    FOR_RTX = trt.__name__ == "tensorrt_rtx"  # its version 1 has the API of TensorRT 11
    NAME = f"TensorRT {'for RTX ' if FOR_RTX else ''}{trt.__version__}"
    VERSION = (11, 0) if FOR_RTX else tuple(int(part) for part in trt.__version__.split(".")[:2])
except (ImportError, AttributeError, OSError) as error:
    raise RuntimeUnavailableError(
        f"TensorRT cannot be imported ({brief(error)}); {_repair_for(error)}."
    ) from error

if VERSION < (8, 5):
    raise RuntimeUnavailableError(f"{NAME} is too old; install 8.5 or later, as in JetPack 5.1.")


def plainly(message: str) -> str:
    """Return one of TensorRT's messages without what only its own developers can use."""
    return " ".join(_NOISE.sub("", message).split())


class _Logger(trt.ILogger):  # type: ignore[misc]
    """A logger that keeps the last errors, since a failed call returns only False or None."""

    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self._errors: deque[str] = deque(maxlen=4)
        self._shortage = ""  # the last warning that a kernel was passed over for want of memory

    def log(self, severity: Any, msg: str) -> None:
        if severity in (trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR):
            self._errors.append(plainly(msg))
        elif severity == trt.ILogger.Severity.WARNING and OUT_OF_MEMORY.search(msg):
            self._shortage = msg
        log.debug("TensorRT: %s", msg)

    def forget(self) -> None:
        self._errors.clear()
        self._shortage = ""

    def failure(self, kind: Type[SlimcastError], what: str, advice: str) -> SlimcastError:
        """Return an error that quotes what TensorRT logged, and forget the log."""
        detail = " ".join(self._errors) or "it gave no reason"
        # Sound builds warn of shortages too, so one explains only a layer left with no kernel.
        if "could not find any implementation" in detail.lower():
            detail = f"{self._shortage} {detail}"
        self.forget()
        return explain(kind, f"{NAME} {what}", detail, advice)


# TensorRT holds on to the first logger that it is given, so there is one, and it lives for ever.
LOGGER = _Logger()
