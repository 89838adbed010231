"""The one name of a model's precision."""

import pytest

from slimcast_client.system.precisions import precision_name
from slimcast_codec.packages.description import Description, SelfTest
from slimcast_codec.packages.manifest import Manifest, Tensor


@pytest.mark.parametrize(
    ("dtype", "stated", "name"),
    [
        ("float32", {}, "FP32"),
        ("float16", {"precision": "fp16"}, "FP16"),
        ("int8", {"int8": "cpu"}, "INT8 for a CPU, the rest FP32"),
        ("float16", {"int8": "tensorrt", "precision": "fp16"}, "INT8 for TensorRT, the rest FP16"),
        ("uint8", {}, "INT8, the rest FP32"),  # a model that arrived quantised
    ],
)
def test_each_precision_has_one_name(dtype, stated, name):
    ports = {"inputs": (), "outputs": (), "self_test": SelfTest(0, (), ())}
    described = Description(**ports, ir_version=8, opset=17, original_bytes=1, **stated)
    weights = Tensor("w", dtype, (4, 4), gap=0, size=16, width=1)
    assert precision_name(Manifest(described, "0" * 64, 0, (weights,))) == name
