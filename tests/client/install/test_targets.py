"""Finding a device's targets in a real child process. test_variants.py has what they then take."""

import pytest

from slimcast_client.install.targets import survey, targets_of
from slimcast_codec.releases.targets import listed


@pytest.fixture(autouse=True)
def afresh():
    survey.cache_clear()
    yield
    survey.cache_clear()


@pytest.mark.parametrize(
    ("tensorrt", "providers", "targets"),
    [("8.5.2.2", False, "jetpack5"), ("10.3.0", True, "jetpack6,cuda"), (None, False, "")],
)
def test_a_gpu_devices_targets_follow_its_runtimes(pretend_gpu, tensorrt, providers, targets):
    pretend_gpu(tensorrt=tensorrt, providers=providers)
    assert listed(targets_of(survey())) == targets


def test_a_tensorrt_that_crashes_on_import_hides_no_other_runtime(tmp_path, monkeypatch):
    (tmp_path / "tensorrt.py").write_text("import os; os._exit(1)")
    monkeypatch.syspath_prepend(tmp_path)
    assert survey().onnx_runtime and not survey().tensorrt
