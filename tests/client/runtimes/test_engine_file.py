"""`path --engine`, with the stand-in for TensorRT."""

import pytest

from slimcast_client.runtimes import RuntimeUnavailableError
from tests.support.repository import Repository


@pytest.mark.usefixtures("no_child")
def test_the_engine_is_built_once_and_again_when_it_is_damaged(tmp_path, pretend_gpu):
    repo = Repository(tmp_path)
    repo.install()
    pretend_gpu(tensorrt=None)
    with pytest.raises(RuntimeUnavailableError):
        repo.device.path("model", engine=True)
    machine = pretend_gpu()
    engine = repo.device.path("model", engine=True)
    built = engine.read_bytes()
    assert repo.device.load("model", "tensorrt") and len(machine.builds) == 1
    engine.write_bytes(b"rot")
    assert repo.device.path("model", engine=True).read_bytes() == built
