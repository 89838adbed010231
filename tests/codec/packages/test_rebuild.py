import hashlib
import io
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from slimcast_codec import limits
from slimcast_codec.packages import parallel
from slimcast_codec.packages.description import Description, SelfTest
from slimcast_codec.packages.package import Hole, Package, encode_package
from slimcast_codec.packages.rebuild import rebuild
from slimcast_codec.weights.quantised import Quantised
from tests.support.golden import GOLDEN
from tests.support.packages import random_quantised

BARE = Description(
    inputs=(), outputs=(), ir_version=8, opset=17, self_test=SelfTest(0, (), ()), original_bytes=1
)


def by_the_specification(q, dtype):
    sums = np.einsum("rcb,bt->rct", q.coefficients.astype(np.int64), q.bases.astype(np.int64))
    weights = sums.astype(np.float32) * q.row_factors[:, None, None] * q.column_factors[:, None]
    return weights.astype(dtype).tobytes()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("taps", "bases"), [(1, 1), (9, 1), (9, 3), (49, 49)])
@pytest.mark.parametrize("largest", [1, 100, 32767])
def test_weights_are_exact_integer_sums_scaled_in_a_fixed_order(dtype, taps, bases, largest):
    rng = np.random.default_rng(taps + largest)
    q = Quantised(
        rng.integers(-32767, 32767, (bases, taps)).astype(np.int16),
        rng.uniform(1e-8, 1e-7, 70).astype(np.float32),
        rng.uniform(0.1, 9, 50).astype(np.float32),
        rng.integers(-largest, largest + 1, (70, 50, bases)).astype(np.int16),
    )
    assert q.weights(dtype).tobytes() == by_the_specification(q, dtype)


def test_work_on_other_cores_comes_in_order_and_only_so_far_ahead(monkeypatch):
    monkeypatch.setattr(parallel, "cores", lambda: 4)
    items = iter(range(10))
    results = parallel.in_order(lambda item: -item, items, most=2)
    assert (next(results), next(items), list(results)) == (0, 3, [-1, -2, -4, -5, -6, -7, -8, -9])


@pytest.mark.parametrize("allowed", [0, 1])
def test_at_a_limit_on_threads_each_item_is_still_done_once(monkeypatch, allowed):
    starts, done = [threading.Thread.start] * allowed, []

    def start(thread):
        if not starts:
            raise RuntimeError("can't start new thread")
        starts.pop()(thread)

    monkeypatch.setattr(parallel, "cores", lambda: 4)
    monkeypatch.setattr(threading.Thread, "start", start)
    results = parallel.in_order(lambda n: time.sleep(0.01) or done.append(n) or n, range(5))
    assert list(results) == done == [0, 1, 2, 3, 4]


def test_a_thread_that_outlives_the_main_one_still_rebuilds():
    program = """if True:
        import io, sys, threading
        from slimcast_codec.packages import package, parallel, rebuild
        parallel.cores = rebuild.cores = lambda: 2
        def work():
            threading.main_thread().join()
            with package.Package(sys.argv[1]) as opened:
                rebuild.rebuild(opened, io.BytesIO())
            print("rebuilt")
        threading.Thread(target=work).start()
    """
    command = [sys.executable, "-c", program, GOLDEN / "cnn.slim"]
    assert subprocess.check_output(command, text=True, timeout=60) == "rebuilt\n"


@pytest.mark.parametrize("batch", [64, 1000, 5000])
def test_a_slow_disk_gets_each_batch_before_its_buffer_is_filled_again(monkeypatch, batch):
    class Slow(io.BytesIO):
        def write(self, data):
            time.sleep(0.001)
            return super().write(data)

    for module in ("parallel", "rebuild"):
        monkeypatch.setattr(f"slimcast_codec.packages.{module}.cores", lambda: 2)
    monkeypatch.setattr("slimcast_codec.packages.rebuild.BATCH_BYTES", batch)
    with Package(GOLDEN / "cnn.slim") as package:
        rebuild(package, out := Slow())
    assert hashlib.sha256(out.getvalue()).hexdigest() == package.model_sha256


def test_a_zero_sum_has_no_sign():
    one = np.ones(1, np.float32)
    q = Quantised(np.array([[-1]], np.int16), one, one, np.zeros((1, 1, 1), np.int16))
    assert q.weights().tobytes() == bytes(4)


def test_tensors_and_graph_of_many_blocks_go_back_in_place(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "BLOCK_WEIGHTS", 500)
    monkeypatch.setattr(limits, "BLOCK_BYTES", 64)
    rng = np.random.default_rng(0)
    q = random_quantised(rng, 25, 20, 9, 4)
    weights, exact = q.weights().tobytes(), rng.bytes(1000)
    model = rng.bytes(300) + weights + exact + rng.bytes(200)
    holes = [
        Hole("w", "float32", (25, 20, 3, 3), 300, len(weights), 4, q),
        Hole("e", "int64", (125,), 300 + len(weights), 1000, 8),
    ]
    with (tmp_path / "p").open("wb") as out:
        out.writelines(encode_package([(model, holes)], BARE))
    rebuilt = io.BytesIO()
    with Package(tmp_path / "p") as package:
        rebuild(package, rebuilt)
        assert [len(package.indices(part)) for part in range(3)] == [8, 13, 16]
    assert rebuilt.getvalue() == model
