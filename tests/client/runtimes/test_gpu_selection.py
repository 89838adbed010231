"""What `pytest -m gpu` reports on a machine whose GPU does not work."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from slimcast_client.system.hardware import this_machine

GPU_TESTS = Path(__file__).with_name("test_gpu.py")


@pytest.mark.parametrize(
    ("fault", "exit_code", "summary"),
    [("providers cannot start", 1, "cannot start it"), ("no GPU", 0, "1 skipped")],
)
def test_only_the_lack_of_a_gpu_is_a_reason_to_skip(pretend_gpu, fault, exit_code, summary):
    if fault == "no GPU" and this_machine().l4t:
        pytest.skip("A Jetson always has a GPU.")
    pretend_gpu(tensorrt=None, providers=True, faults=[fault])
    result = subprocess.run(
        [sys.executable, "-m", "pytest", GPU_TESTS, "-m", "gpu", "-k", "damaged and cuda"],
        env={**os.environ, "PYTEST_ADDOPTS": "-p no:cacheprovider"},
        capture_output=True,
        text=True,
    )
    assert summary in result.stdout
    assert result.returncode == exit_code
