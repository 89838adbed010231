"""The real runtimes on a real GPU: `pytest -m gpu`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from slimcast_client.runtimes import prepare
from slimcast_client.runtimes.choice import check_runtime
from slimcast_client.serving.model import Model
from slimcast_client.system.hardware import this_machine
from slimcast_codec.packages.description import ShapeRange
from tests.support.releases import expected, images, parse, release_of

pytestmark = pytest.mark.gpu
TF32 = {"rtol": 0.01, "atol": 0.01}


@pytest.fixture(scope="module", params=["tensorrt", "ort-tensorrt", "cuda"])
def runtime(request):
    """Each GPU runtime. Under `-m gpu`, one that does not work on this machine's GPU is a failure.

    A run of the whole suite passes it over, since the `dev` extra installs no GPU runtime.
    """
    machine = this_machine()
    if not (machine.gpu or machine.l4t):  # a Jetson has a GPU even if its driver does not answer
        pytest.skip("needs an NVIDIA GPU")
    if reason := check_runtime(request.param).reason:
        if "gpu" in request.config.getoption("markexpr"):
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)
    return request.param


def test_each_release_gives_its_own_answers_to_every_thread(tmp_path, cache, runtime):
    batches = [images(1 + seed % 8, seed) for seed in range(24)]
    for seed in range(2):
        release = release_of(tmp_path / str(seed), seed=seed)
        assert prepare(release, runtime=runtime, cache=cache).runtime == runtime
        with Model(release, runtime=runtime, cache=cache) as model, ThreadPoolExecutor(4) as pool:
            for batch, output in zip(batches, list(pool.map(model, batches))):
                np.testing.assert_allclose(output, expected(release, image=batch)[0], **TF32)


def test_a_damaged_engine_is_rebuilt(release, cache, runtime):
    prepare(release, runtime=runtime, cache=cache)
    for engine in release.glob("runtime/*/*.engine"):
        engine.write_bytes(engine.read_bytes()[:-100])
    with Model(release, runtime=runtime, cache=cache) as model:
        np.testing.assert_allclose(model(images()), expected(release, image=images())[0], **TF32)


def test_dynamic_sizes_integers_and_an_output_sized_by_the_data(load, runtime):
    graph = """(float[N,W] x, int64[N,W] ids) => (int64[N,W] twice, int64[2,K] found) {
        twice = Add(ids, ids) positive = Relu(x) found = NonZero(positive)
    }"""
    widths = tuple(ShapeRange(name, (1, 3), (1, 12)) for name in ("x", "ids"))
    rng = np.random.default_rng(0)
    with load(parse(graph), runtime, shape_ranges=widths) as model:
        for shape in ((1, 3), (8, 12), (2, 5)):
            x, ids = rng.normal(size=shape), rng.integers(0, 99, shape)
            outputs = model(x=x, ids=ids)
            np.testing.assert_array_equal(outputs["twice"], 2 * ids)
            np.testing.assert_array_equal(outputs["found"], np.argwhere(x > 0).T)


def test_an_fp32_layer_in_an_fp16_graph_does_not_overflow(load, runtime):
    graph = """(float[1,2] x) => (float[1,2] y) {
        h = Cast<to = 10>(x) a = MatMul(h, w) wide = Cast<to = 1>(a) loud = Mul(wide, wide)
        y = Sqrt(loud)
    }"""
    with load(parse(graph, w=np.eye(2, dtype=np.float16)), runtime, precision="fp16") as model:
        np.testing.assert_allclose(model([[500.0, 600.0]]), [[500, 600]], **TF32)
