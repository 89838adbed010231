from unittest import mock

import numpy as np
import onnx
import pytest

from slimcast_client.runtimes import RuntimeUnavailableError
from slimcast_server import packing
from tests.support.graphs import Outcome, smooth_noise


@pytest.fixture(scope="module", autouse=True)
def no_trial_builds():
    """Let `pack --for` do without TensorRT for RTX, whose every build takes a child process."""
    missing = RuntimeUnavailableError("It is left out of this test.")
    with mock.patch("slimcast_server.packing.variants.trial_build", side_effect=missing):
        yield


@pytest.fixture
def packed(tmp_path):
    return packer(tmp_path)


@pytest.fixture(scope="module")
def packed_once(tmp_path_factory):
    """For a fixture whose package many tests read."""
    return packer(tmp_path_factory.mktemp("packed"))


def packer(folder):
    """Pack a model on smooth noise (or on `samples`), and unpack it again."""

    def pack(model, samples=None, name="model", **options):
        source, package = folder / f"{name}.onnx", folder / f"{name}.slim"
        onnx.save(model, source)
        if not options.get("lossless") and "data" not in options:
            if samples is None:
                dims = model.graph.input[0].type.tensor_type.shape.dim[1:]
                samples = {"x": smooth_noise(96, *(max(d.dim_value, 0) or 12 for d in dims))}
            options["data"] = folder / "samples.npz"
            np.savez(options["data"], **samples)
        result = packing.pack(source, package, **options)
        rebuilt = onnx.load(packing.unpack(package, folder / "rebuilt.onnx", force=True).path)
        layers = {layer.name: layer for layer in packing.inspect(package).layers}
        return Outcome(model, rebuilt, result, layers)

    return pack
