"""Release folders as an update leaves them, for testing the runtimes without a store."""

import numpy as np
import onnx.parser
from onnx import numpy_helper

from slimcast_codec.packages.package import Package
from slimcast_codec.packages.rebuild import rebuild
from tests.support.nvidia.graphs import cpu_session
from tests.support.packages import package_of, tiny_package


def release_of(folder, model=None, **options):
    """The tiny classifier, or `model`. See `tiny_package` and `package_of` for the options."""
    folder.mkdir()
    if model is None:
        tiny_package(folder / "package.slim", **options)
    else:
        package_of(model, folder / "package.slim", **options)
    with Package(folder / "package.slim") as package, (folder / "model.onnx").open("wb") as out:
        rebuild(package, out)
    return folder


def parse(graph, **weights):
    """A model from ONNX's text syntax, such as "(float[N] x) => (float[N] y) { y = Neg(x) }"."""
    header = '<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} g {graph}")
    model.graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in weights.items())
    return model


def expected(release, **feeds):
    """The outputs of ONNX Runtime, called directly."""
    return cpu_session((release / "model.onnx").read_bytes()).run(None, feeds)


def images(count=1, seed=0):
    return np.random.default_rng(seed).random((count, 3, 16, 16), np.float32)
