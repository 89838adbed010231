"""The runtime check: a model of one convolution tells a broken runtime from a bad release."""

from __future__ import annotations

import hashlib
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Iterator

import numpy as np

from slimcast_client.runtimes.choice import Verdict
from slimcast_client.runtimes.errors import RuntimeUnavailableError
from slimcast_client.runtimes.interface import ModelFiles
from slimcast_client.runtimes.loading import open_session, try_runtime
from slimcast_codec.packages.description import Description, Port, Probe, SelfTest

# y = Conv(x, w), with w one 1x1 kernel that holds 2. A convolution, because it needs cuDNN.
MODEL = bytes.fromhex(
    "08073a80010a280a01780a01771201792204436f6e762a150a0c6b65726e656c5f736861706540014001a001073a"
    "001205636865636b2a13080108010801080110012204000000404201775a1b0a017812160a14080112100a020801"
    "0a0208010a0208020a020802621b0a017912160a14080112100a0208010a0208010a0208020a02080242040a0010"
    "0d"
)
_SHAPE = (1, 1, 2, 2)
_DESCRIPTION = Description(
    inputs=(Port("x", "float32", _SHAPE),),
    outputs=(Port("y", "float32", _SHAPE),),
    ir_version=7,
    opset=13,
    self_test=SelfTest(0, (Probe("x", "float32", _SHAPE, 0, 1),), ()),
    original_bytes=len(MODEL),
)


def run(runtime: str) -> Iterator[Verdict]:
    """Yield the verdict of the check on this runtime. `choice.check_runtime` runs it in a child."""
    yield try_runtime(runtime, _convolve)


def _convolve(runtime: str) -> None:
    x = np.arange(4, dtype=np.float32).reshape(_SHAPE)
    with TemporaryDirectory(prefix="slimcast-") as name:
        folder = Path(name)
        source = ModelFiles(folder, hashlib.sha256(MODEL).hexdigest(), _DESCRIPTION, folder, folder)
        source.onnx.write_bytes(MODEL)
        with closing(open_session(runtime, source, may_build=True)) as session:
            y = session.run({"x": x})["y"]
    if not np.array_equal(y, 2 * x):
        raise RuntimeUnavailableError(
            f"The {runtime} runtime gives a wrong result for a small test convolution; reinstall "
            "it."
        )
