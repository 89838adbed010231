import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from slimcast_client.runtimes import (
    InferenceError,
    InputError,
    ReleaseRejectedError,
    ResourcesError,
    RuntimeUnavailableError,
)
from slimcast_client.serving.model import Model
from slimcast_client.system.hardware import memory_bytes
from slimcast_codec.packages.description import ShapeRange
from tests.support.releases import expected, images, parse

EVERYTHING = """
(float[N,W] x, int64[N,W] ids) => (float[N,W] y, int64[N,W] twice, int64[2,K] found, float total) {
    y = Neg(x) twice = Add(ids, ids) positive = Relu(x) found = NonZero(positive)
    total = ReduceSum<keepdims = 0>(x)
}
"""
WIDTHS = tuple(ShapeRange(name, (2, 3), (2, 12)) for name in ("x", "ids"))
FP16_AROUND_FP32 = """
(float[2] x) => (float[2] y) {
    h = Cast<to = 10>(x) a = Add(h, h) wide = Cast<to = 1>(a) loud = Mul(wide, k) y = Div(loud, k)
}
"""


def cudart():
    return sys.modules["tests.support.nvidia.cudart"]


@pytest.mark.parametrize("version", ["8.5.2", "10.3.0", "11.4.0"])
def test_dynamic_shapes_integers_and_outputs_sized_by_the_data(load, pretend_gpu, version):
    machine = pretend_gpu(tensorrt=version)
    model = load(parse(EVERYTHING), "tensorrt", shape_ranges=WIDTHS)
    rng = np.random.default_rng(0)
    for shape, lift in (((1, 3), 0), ((8, 12), 0), ((2, 5), -9), ((1, 4), 9)):
        x, ids = rng.normal(lift, size=shape).astype(np.float32), rng.integers(0, 99, shape)
        outputs = model(x=x, ids=ids)
        np.testing.assert_array_equal(outputs["y"], -x)
        np.testing.assert_array_equal(outputs["twice"], 2 * ids)
        np.testing.assert_array_equal(outputs["found"], np.argwhere(x > 0).T)
        assert outputs["total"] == pytest.approx(x.sum(), rel=1e-4)
        assert outputs["twice"].dtype == outputs["found"].dtype == np.int64
    (build,) = machine.builds
    assert build["profiles"]["x"] == [[1, 3], [1, 8], [8, 12]]
    assert build["flags"] == []  # a device never goes to FP16 on its own
    assert 0 < build["workspace"] <= memory_bytes() / 4

    with pytest.raises(InputError, match=r"engine takes \(1, 3\) to \(8, 12\)"):
        model(x=np.zeros((1, 13)), ids=np.zeros((1, 13), int))
    if version.startswith("8"):
        with pytest.raises(InputError, match="int32 cannot hold"):
            model(x=x, ids=ids + 2**40)
    machine.set(faults=["GPU memory is full"])
    model._session._buffers["found"].close()
    with pytest.raises(ResourcesError):
        model(x=x, ids=ids)


def test_an_axis_with_the_batchs_name_grows_with_the_batch(load, pretend_gpu):
    machine = pretend_gpu()
    graph = "(float[N,4] x, float[2,N,4] state) => (float[2,N,4] y) { y = Add(state, x) }"
    ranges = ShapeRange("x", (8, 4), (8, 4)), ShapeRange("state", (2, 8, 4), (2, 8, 4))
    load(parse(graph), "tensorrt", shape_ranges=ranges)
    assert machine.builds[0]["profiles"]["state"][::2] == [[2, 1, 4], [2, 8, 4]]


@pytest.mark.parametrize("version", ["8.5.2", "10.3.0"])
def test_layers_kept_in_fp32_do_not_overflow(load, pretend_gpu, version):
    machine = pretend_gpu(tensorrt=version)
    model = load(parse(FP16_AROUND_FP32, k=np.float32(1e4)), "tensorrt")
    assert model([50.0, 60.0]).tolist() == [100, 120]
    (build,) = machine.builds
    assert build["strongly_typed"] or "FP16" in build["flags"]


def test_a_quantised_graph_on_tensorrt_8(load, pretend_gpu):
    pretend_gpu(tensorrt="8.6.1")
    graph = "(float[2] x) => (float[2] y) { q = QuantizeLinear(x, s) y = DequantizeLinear(q, s) }"
    assert load(parse(graph, s=np.float32(0.5)), "tensorrt")([0.6, 1.1]).tolist() == [0.5, 1]


def test_buffers_are_reused_never_shared_and_freed(release, cache, pretend_gpu):
    pretend_gpu()
    model = Model(release, runtime="tensorrt", cache=cache)
    model(images(4))
    allocations = len(cudart()._allocations)
    batches = [images(1 + seed % 4, seed) for seed in range(40)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(model, batches))
    assert len(cudart()._allocations) == allocations
    assert len(cudart()._streams) == 1

    Model(release, runtime="tensorrt", cache=cache)  # dropped without being closed
    gc.collect()
    model.close()
    assert not (cudart()._device or cudart()._pinned or cudart()._streams)
    for batch, output in zip(batches, outputs):
        np.testing.assert_allclose(output, expected(release, image=batch)[0], atol=1e-6)


def test_an_output_sized_by_the_data_leaks_nothing_per_call(load, pretend_gpu):
    pretend_gpu()
    model = load(parse("(float[3] x) => (int64[1,K] y) { y = NonZero(x) }"), "tensorrt")
    assert model([0.0, 1.0, 1.0]).tolist() == [[1, 2]]
    assert model([1.0, 0.0, 0.0]).tolist() == [[0]]
    assert len(model._session._context._kept_alive) == 1


def test_a_failed_call_says_why_and_the_next_one_works(load, pretend_gpu):
    pretend_gpu()
    model = load(parse("(float[N] a, float[M] b) => (float[N] y) { y = Add(a, b) }"), "tensorrt")
    with pytest.raises(InferenceError, match=r"failed \(Shape calculation failed"):
        model(a=np.zeros(2), b=np.zeros(3))
    assert model(a=np.ones(2), b=np.ones(2)).tolist() == [2, 2]


def test_the_limits_can_be_set(load, pretend_gpu, monkeypatch):
    machine = pretend_gpu()
    monkeypatch.setenv("SLIMCAST_MAX_BATCH", "32")
    monkeypatch.setenv("SLIMCAST_WORKSPACE_MIB", "100")
    assert load(runtime="tensorrt")(images(32)).shape == (32, 10)
    assert machine.builds[0]["workspace"] == 100 << 20
    monkeypatch.setenv("SLIMCAST_MAX_BATCH", "many")
    with pytest.raises(RuntimeUnavailableError, match="positive whole number"):
        load(runtime="tensorrt")


def test_an_input_of_unknown_sizes(load, pretend_gpu):
    pretend_gpu()
    model = parse("(float[1,W] x) => (float[1,W] y) { y = Neg(x) }")
    with pytest.raises(ReleaseRejectedError, match="which sizes"):
        load(model, "tensorrt", shape_ranges=())


def test_layer_normalization_needs_tensorrt_8_6(load, pretend_gpu):
    graph = "(float[1,2] x) => (float[1,2] y) { y = LayerNormalization(x, s) }"
    model = parse(graph, s=np.ones(2, np.float32))
    pretend_gpu(tensorrt="8.5.2")
    with pytest.raises(ReleaseRejectedError, match="node 0: Plugin not found"):
        load(model, "tensorrt")
    pretend_gpu(tensorrt="8.6.1")
    np.testing.assert_allclose(load(model, "tensorrt")([[0.0, 2.0]]), [[-1, 1]], atol=1e-3)


def test_the_self_test_catches_tensorrt_8_misreading_an_fp16_instance_norm(load, pretend_gpu):
    graph = """(float[1,2,4] x) => (float[1,2,4] y) {
        h = Cast<to = 10>(x) n = InstanceNormalization(h, s, b) y = Cast<to = 1>(n)
    }"""
    model = parse(graph, s=np.float16([1, 2]), b=np.float16([3, 4]))
    pretend_gpu(tensorrt="8.6.1")
    with pytest.raises(ReleaseRejectedError, match="self-test failed"):
        load(model, "tensorrt")
    pretend_gpu(tensorrt="10.3.0")
    assert load(model, "tensorrt")(np.zeros((1, 2, 4)))[0, :, 0].tolist() == [3, 4]


def test_tensorrt_from_jetpack_4(load, pretend_gpu):
    pretend_gpu(tensorrt="8.2.1")
    with pytest.raises(RuntimeUnavailableError, match="too old"):
        load(runtime="tensorrt")
