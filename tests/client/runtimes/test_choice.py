import fcntl
import subprocess
import sys
import time

import pytest

from slimcast_client.runtimes import (
    ReleaseRejectedError,
    ResourcesError,
    RuntimeUnavailableError,
    child,
    prepare,
)
from slimcast_codec.packages.package import Package
from tests.support.releases import parse, release_of


def reasons(prepared):
    return {each.runtime: each.reason for each in prepared.skipped}


def test_auto_takes_the_fastest(release, cache, pretend_gpu):
    pretend_gpu(providers=True)
    prepared = prepare(release, cache=cache, previous="cpu")
    assert (prepared.runtime, prepared.skipped) == ("tensorrt", ())


def test_auto_says_why_not_each_faster_one(release, cache, pretend_gpu):
    pretend_gpu(providers=True, faults=["wrong answers", "providers cannot start"])
    prepared = prepare(release, cache=cache)
    assert prepared.runtime == "cpu"
    assert list(reasons(prepared)) == ["tensorrt", "ort-tensorrt", "cuda"]
    assert "self-test failed" in reasons(prepared)["tensorrt"]
    assert "lists CUDAExecutionProvider but cannot start it" in reasons(prepared)["cuda"]


@pytest.mark.parametrize(
    ("form", "previous", "chosen"),
    [("cpu", None, "cpu"), ("cpu", "cuda", "cuda"), ("tensorrt", None, "ort-tensorrt")],
)
def test_each_form_of_int8_goes_to_its_runtime(
    tmp_path, cache, pretend_gpu, form, previous, chosen
):
    machine = pretend_gpu(tensorrt=None, providers=True)
    release = release_of(tmp_path / "r", int8=form, precision="fp16")
    assert prepare(release, cache=cache, previous=previous).runtime == chosen
    assert [b["options"]["trt_int8_enable"] for b in machine.builds] == ["True"] * (form != "cpu")


def test_an_fp16_graph_prefers_cuda_to_the_tensorrt_provider(tmp_path, cache, pretend_gpu):
    pretend_gpu(tensorrt=None, providers=True)
    assert prepare(release_of(tmp_path / "r", precision="fp16"), cache=cache).runtime == "cuda"


def test_a_crash_leaves_the_next_runtime_its_turn(release, cache, pretend_gpu):
    pretend_gpu(providers=True, faults=["build crashes"])
    prepared = prepare(release, cache=cache, previous="tensorrt")
    assert prepared.runtime == "ort-tensorrt"
    assert "crashed (Segmentation fault" in reasons(prepared)["tensorrt"]


@pytest.mark.parametrize(
    ("faults", "error", "message"),
    [
        ("build crashes", ReleaseRejectedError, "crashed"),
        ("wrong answers", ReleaseRejectedError, "self-test"),
        ("every build crashes", RuntimeUnavailableError, "crashed"),
        ("no GPU", RuntimeUnavailableError, "no usable GPU"),
        ("build lacks memory", ResourcesError, "OutOfMemory"),
        ("build lacks workspace", ResourcesError, "raise SLIMCAST_WORKSPACE_MIB"),
        ("tactics lack memory, a layer has no kernel", ResourcesError, "Available: 166MB"),
        ("tactics lack memory, network is invalid", ReleaseRejectedError, "validation failed"),
        ("a layer has no kernel", ReleaseRejectedError, "any implementation"),
        ("GPU memory is full", ResourcesError, "out of memory"),
    ],
)
def test_whose_fault_it_is(release, cache, pretend_gpu, faults, error, message):
    pretend_gpu(faults=faults.split(", "))
    with pytest.raises(error, match=message):
        prepare(release, runtime="tensorrt", cache=cache)


def test_an_update_never_moves_from_the_gpu_to_the_cpu_by_itself(release, cache, pretend_gpu):
    pretend_gpu(faults=["no GPU"])
    with pytest.raises(RuntimeUnavailableError, match=r"no usable GPU.*only if you ask"):
        prepare(release, cache=cache, previous="tensorrt")
    assert prepare(release, runtime="cpu", cache=cache, previous="tensorrt").runtime == "cpu"


def test_a_build_killed_for_memory_is_no_reason_to_move_to_a_slower_runtime(
    release, cache, pretend_gpu
):
    machine = pretend_gpu(providers=True, faults=["build is killed"])
    with pytest.raises(ResourcesError, match="memory ran out"):
        prepare(release, cache=cache, previous="tensorrt")
    machine.set(faults=[])
    assert prepare(release, cache=cache, previous="tensorrt").runtime == "tensorrt"


def test_a_provider_that_cannot_start_says_why(release, cache, pretend_gpu):
    pretend_gpu(tensorrt=None, providers=True, faults=["cuDNN is missing"])
    with pytest.raises(RuntimeUnavailableError, match=r"start it \(libcudnn.so.9.*install the"):
        prepare(release, runtime="cuda", cache=cache)


def test_a_gpu_that_fails_inside_run_does_not_fall_back_unseen(release, cache, pretend_gpu):
    pretend_gpu(tensorrt=None, providers=True, faults=["GPU fails in run"])
    with pytest.raises(RuntimeUnavailableError, match="CUDNN"):
        prepare(release, runtime="cuda", cache=cache)


def test_a_tensorrt_provider_that_takes_no_layer_is_not_called_tensorrt(
    release, cache, pretend_gpu
):
    pretend_gpu(tensorrt=None, providers=True, faults=["TensorRT takes no layer"])
    prepared = prepare(release, cache=cache)
    assert prepared.runtime == "cuda"
    assert "no part of the model" in reasons(prepared)["ort-tensorrt"]


def test_an_ir_version_that_is_too_new(tmp_path, cache):
    model = parse("(float[2] x) => (float[2] y) { y = Neg(x) }")
    sound = release_of(tmp_path / "sound", model)
    model.ir_version = 99
    with Package(sound / "package.slim") as package:
        release = release_of(tmp_path / "new", model, self_test=package.description.self_test)
    with pytest.raises(ReleaseRejectedError, match=r"IR version 99, .* reads up to \d+; export"):
        prepare(release, cache=cache)


def test_a_failed_self_test_is_the_releases_fault(tmp_path, cache):
    with pytest.raises(ReleaseRejectedError, match="self-test failed"):
        prepare(release_of(tmp_path / "r", failing_self_test=True), cache=cache)


def test_no_runtime_at_all(release, cache, tmp_path, monkeypatch):
    for name in ("onnxruntime", "tensorrt"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('libcudnn.so.8 is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeUnavailableError, match=r"libcudnn.*\[cpu\] extra"):
        prepare(release, cache=cache)


@pytest.mark.parametrize(
    ("cause", "repair"),
    [
        ("libnvdla_compiler.so: cannot open shared object file", "install nvidia-l4t-dla-compiler"),
        ("libcuda.so.1: cannot open shared object file", "the library that it names"),
        ("No module named tensorrt", "--system-site-packages"),
    ],
)
def test_the_repair_suits_the_reason_that_tensorrt_cannot_be_imported(
    release, cache, tmp_path, monkeypatch, cause, repair
):
    (tmp_path / "tensorrt.py").write_text(f"raise ImportError({cause!r})")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeUnavailableError, match=repair):
        prepare(release, runtime="tensorrt", cache=cache)


def test_the_working_directory_is_not_searched_for_modules(release, cache, tmp_path, monkeypatch):
    (tmp_path / "json.py").write_text("raise SystemExit(1)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    assert prepare(release, runtime="cpu", cache=cache).runtime == "cpu"


def test_a_build_that_hangs_is_stopped(release, cache, pretend_gpu, monkeypatch):
    pretend_gpu(faults=["build hangs"])
    monkeypatch.setattr(child, "TIME_LIMIT_SECONDS", 1)
    with pytest.raises(ResourcesError, match="without an answer"):
        prepare(release, runtime="tensorrt", cache=cache)


def test_the_build_dies_with_its_parent(release, cache, pretend_gpu):
    machine = pretend_gpu(faults=["build hangs"])
    code = (
        "import pathlib, sys; from slimcast_client.runtimes import prepare;"
        "prepare(pathlib.Path(sys.argv[1]), cache=pathlib.Path(sys.argv[2]))"
    )
    with subprocess.Popen([sys.executable, "-c", code, release, cache]) as parent:
        while not machine.builds and parent.poll() is None:
            time.sleep(0.05)
        parent.kill()
    assert machine.builds
    with (cache / "build.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # free once the child has gone
    assert not list(release.glob("runtime/*/*"))  # had it lived, it would have left an engine
