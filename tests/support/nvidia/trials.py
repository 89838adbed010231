"""Trial builds with NVIDIA's real TensorRT for RTX, of models that are in no package."""

import platform
import sys

import pytest

from slimcast_codec.packages.description import Description, Probe, SelfTest, ShapeRange
from slimcast_server.graphs import input_ports, output_ports, trial_build

# By the platform and not by the import, so that CI cannot pass by lacking the builder.
needs_builder = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"),
    reason="TensorRT for RTX is installed only on x86-64 Linux",
)


def built(model, **ranges):
    """`ranges` gives each dynamic input's smallest and largest shape."""
    inputs = tuple(input_ports(model))
    probes = tuple(Probe(name, "float32", shapes[0], 0, 1) for name, shapes in ranges.items())
    description = Description(
        inputs=inputs,
        outputs=tuple(output_ports(model)),
        ir_version=model.ir_version,
        opset=model.opset_import[0].version,
        self_test=SelfTest(0, probes, ()),
        original_bytes=model.ByteSize(),
        shape_ranges=tuple(ShapeRange(name, *shapes) for name, shapes in ranges.items()),
    )
    return trial_build(model, description)
