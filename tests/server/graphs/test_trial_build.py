"""What a real TensorRT builder says, and what the client makes of it."""

import sys
from importlib import import_module

import numpy as np
import pytest

from slimcast_client.runtimes import ReleaseRejectedError, ResourcesError, RuntimeUnavailableError
from slimcast_client.runtimes.interface import ModelFiles
from slimcast_client.runtimes.loading import open_session
from tests.support import nvidia
from tests.support.nvidia.trials import built, needs_builder
from tests.support.releases import parse, release_of

pytestmark = needs_builder
NEGATION = "(float[2] x) => (float[2] y) { y = Neg(x) }"


def test_the_nodes_that_the_parser_refuses_are_named():
    graph = """(float[2,2] x) => (float a, float b, float c, float d, float[2,2] y) {
        a = Det(x) b = Det(x) c = Det(x) d = Det(x) y = com.microsoft.FastGelu(x)
    }"""
    with pytest.raises(ReleaseRejectedError) as caught:
        built(parse(graph))
    assert "Det node 'a', Det node 'b', Det node 'c' and 1 more: not supported" in str(caught.value)


def test_a_refusal_has_neither_nvidias_sources_nor_the_missing_gpu_in_it():
    graph = "(uint8[2,3] x) => (float[3,2] y) { turned = Transpose(x) y = Cast<to = 1>(turned) }"
    with pytest.raises(ReleaseRejectedError, match=r"node 'turned'.*has type UInt8") as caught:
        built(parse(graph))
    assert not any(noise in str(caught.value) for noise in (".cpp", "::", "CUDA driver"))


def test_a_node_that_parses_and_cannot_be_built_is_named():
    graph = "(float[9000] x) => (float[4000] best, int64[4000] i) { best, i = TopK(x, k) }"
    with pytest.raises(ReleaseRejectedError, match=r"cannot build.*best: K exceeds the maximum"):
        built(parse(graph, k=np.int64([4000])))


def test_an_input_that_decides_a_shape():
    with pytest.raises(ReleaseRejectedError, match="'s' decide a tensor's shape"):
        built(parse("(float[1] x, int64[1] s) => (float[K] y) { y = Reshape(x, s) }"))


def test_too_small_a_workspace_is_not_the_releases_fault(monkeypatch):
    monkeypatch.setenv("SLIMCAST_WORKSPACE_MIB", "1")
    graph = "(float[1,8,512,512] x) => (float[1,8,508,508] y) { a = Conv(x, w) y = Conv(a, w) }"
    with pytest.raises(ResourcesError, match="raise SLIMCAST_WORKSPACE_MIB"):
        built(parse(graph, w=np.ones((8, 8, 3, 3), np.float32)))


def test_all_around_the_operators_that_only_a_device_has_is_built():
    graph = """(float[1,9,4] boxes, float[1,1,9] scores, float[1,2,8,8] maps, bool any)
            => (float[K,2,2,2] y, float[9] z) {
        before = Sigmoid(scores)
        kept = If(any) <
            then_branch = t () => (int64[K,3] a) { a = NonMaxSuppression(boxes, before, most) },
            else_branch = e () => (int64[K,3] b) { b = NonMaxSuppression(boxes, scores, most) }
        >
        rows = Gather<axis = 1>(kept, two) images = Gather<axis = 1>(kept, zero)
        table = Gather(boxes, zero) regions = Gather(table, rows)
        crops = RoiAlign<output_height = 2, output_width = 2>(maps, regions, images)
        y = Tanh(crops)
        flat = Squeeze(scores) found = NonZero(flat) places = Gather(found, zero)
        values = Gather(flat, places) z = ScatterElements<reduction = "add">(flat, places, values)
    }"""
    trial = built(parse(graph, most=np.int64([5]), two=np.int64(2), zero=np.int64(0)))
    assert trial.untried == ("NonMaxSuppression", "NonZero", "RoiAlign", "ScatterElements")
    assert {"before", "y", "z"} <= {node for kernel in trial.kernels for node in kernel.nodes}


def test_a_device_never_serves_with_the_builder(tmp_path, monkeypatch):
    """Not even on a GPU where it is installed under TensorRT's name."""
    source = ModelFiles.of(release_of(tmp_path / "release"), tmp_path, tmp_path)
    nvidia.pretend_gpu(monkeypatch, tmp_path / "machine")
    monkeypatch.setitem(sys.modules, "tensorrt", import_module("tensorrt_rtx"))
    try:
        with pytest.raises(RuntimeUnavailableError, match="only for trial builds"):
            open_session("tensorrt", source, may_build=True)
    finally:
        nvidia.forget()


def test_without_the_builder(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    with pytest.raises(RuntimeUnavailableError, match=r"not installed; Slimcast's \[rtx\] extra"):
        built(parse(NEGATION))
