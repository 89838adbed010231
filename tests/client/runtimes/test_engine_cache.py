import os
import re
import shutil

import numpy as np
import pytest

from slimcast_client.runtimes import InputError, prepare
from slimcast_client.serving.model import Model
from tests.support.releases import expected, images, parse, release_of

both = pytest.mark.parametrize("runtime", ["tensorrt", "ort-tensorrt"])


@pytest.fixture
def machine(pretend_gpu):
    return pretend_gpu(providers=True)


def assert_answers(release, cache, runtime="tensorrt"):
    with Model(release, runtime=runtime, cache=cache) as model:
        np.testing.assert_allclose(
            model(images(2)), expected(release, image=images(2))[0], atol=1e-6
        )


@both
def test_the_engine_is_built_once_by_an_expendable_child(machine, release, cache, runtime):
    prepare(release, runtime=runtime, cache=cache)
    assert_answers(release.rename(release.with_name("renamed")), cache, runtime)
    (build,) = machine.builds
    assert build["pid"] != os.getpid()
    assert build["oom_score_adj"] == 1000


@both
def test_the_same_graph_with_new_weights_gives_the_new_answers(
    machine, release, cache, tmp_path, runtime
):
    prepare(release, runtime=runtime, cache=cache)
    newer = release_of(tmp_path / "newer", seed=1)
    shutil.copytree(release / "runtime", newer / "runtime")
    assert_answers(newer, cache, runtime)
    assert len(machine.builds) == 2


@both
def test_a_damaged_engine_is_rebuilt_outside_the_application(machine, release, cache, runtime):
    prepare(release, runtime=runtime, cache=cache)
    (engine,) = release.glob("runtime/*/*.engine")
    data = bytearray(engine.read_bytes())
    data[len(data) // 2] ^= 1
    engine.write_bytes(data)
    assert_answers(release, cache, runtime)
    assert [build["pid"] != os.getpid() for build in machine.builds] == [True, True]


@pytest.mark.parametrize("change", ["JetPack", "GPU", "options", "refused"])
def test_a_stale_engine_is_rebuilt_and_kept(
    machine, pretend_gpu, release, cache, monkeypatch, change
):
    prepare(release, cache=cache)
    {
        "JetPack": lambda: pretend_gpu(tensorrt="11.4.0"),
        "GPU": lambda: machine.set(gpu="Thor"),
        "options": lambda: monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0"),
        "refused": lambda: machine.set(refuse_until_builds=2),
    }[change]()
    assert_answers(release, cache)
    assert_answers(release, cache)
    assert len(machine.builds) == 2


@both
def test_an_engine_from_another_orin_module_is_not_used(machine, release, cache, runtime):
    prepare(release, runtime=runtime, cache=cache)
    machine.set(multiprocessors=8)
    assert_answers(release, cache, runtime)
    assert len(machine.builds) == 2


@both
def test_the_application_uses_the_limits_that_the_update_had(
    machine, release, cache, monkeypatch, runtime
):
    with monkeypatch.context() as agent:
        agent.setenv("SLIMCAST_MAX_BATCH", "32")
        agent.setenv("SLIMCAST_WORKSPACE_MIB", "100")
        prepare(release, runtime=runtime, cache=cache)
    assert Model(release, runtime=runtime, cache=cache)(images(32)).shape == (32, 10)
    assert len(machine.builds) == 1


def test_one_process_with_its_own_limits_does_not_change_anothers(
    machine, release, cache, monkeypatch
):
    prepare(release, cache=cache)
    with monkeypatch.context() as other:
        other.setenv("SLIMCAST_MAX_BATCH", "1")
        Model(release, runtime="tensorrt", cache=cache).close()
    assert_answers(release, cache)
    assert [build["profiles"]["image"][2][0] for build in machine.builds] == [8, 1]


def test_timings_are_shared_between_releases_unless_damaged_or_refused(machine, cache, tmp_path):
    def build(seed):
        prepare(release_of(tmp_path / f"release-{seed}", seed=seed), cache=cache)
        return machine.builds[-1]["known_timings"]

    assert [build(0), build(1)] == [0, 1]
    next(cache.glob("*/timing.cache")).write_bytes(b"half a fi")
    assert build(2) == 0
    machine.set(faults=["timing cache is refused"])
    assert build(3) == 0


def test_another_users_folder_is_not_written_to(machine, release, cache, monkeypatch, caplog):
    monkeypatch.setattr(os, "geteuid", lambda: release.stat().st_uid + 1)
    assert_answers(release, cache)
    assert not (release / "runtime").exists() and not cache.exists()
    assert "will not be kept" in caplog.text


def test_the_provider_is_given_profiles_and_never_builds_for_another_shape(machine, release, cache):
    model = Model(release, runtime="ort-tensorrt", cache=cache)
    options = machine.builds[0]["options"]
    assert options["trt_profile_min_shapes"] == "image:1x3x16x16"
    assert options["trt_profile_max_shapes"] == "image:8x3x16x16"
    assert "trt_fp16_enable" not in options
    with pytest.raises(InputError, match="SLIMCAST_MAX_BATCH"):
        model(images(9))


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        ("(float[N] x_0) => (float[N] y) { y = Neg(x_0) }", "'x:0'.*colon"),
        (
            "(float[N] x) => (float[N] y) { g = com.microsoft.Gelu(x) y = Neg(g) }",
            "at a tensor of unknown size",
        ),
        (
            "(float[3] x) => (int64[1,K] y) { a = Neg(x) found = NonZero(a) y = Neg(found) }",
            "would build engines inside the application",
        ),
    ],
)
def test_a_model_that_the_provider_cannot_build_ahead_goes_to_cuda(
    pretend_gpu, tmp_path, cache, graph, reason
):
    pretend_gpu(tensorrt=None, providers=True)
    model = parse(graph)  # whose syntax, in older versions, has no way to write a colon
    model.ParseFromString(model.SerializeToString().replace(b"x_0", b"x:0"))
    prepared = prepare(release_of(tmp_path / "r", model), cache=cache)
    assert prepared.runtime == "cuda"
    assert re.search(reason, prepared.skipped[-1].reason)


def test_a_split_model_with_fixed_sizes_stays_with_the_provider(machine, tmp_path, cache):
    graph = "(float[2] x) => (float[2] y) { g = com.microsoft.Gelu(x) y = Neg(g) }"
    assert prepare(release_of(tmp_path / "r", parse(graph)), cache=cache).runtime == "ort-tensorrt"
