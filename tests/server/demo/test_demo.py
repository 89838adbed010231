import numpy as np
import pytest

from slimcast_codec.errors import SlimcastError
from slimcast_server.demo import demo, tutorial_files
from slimcast_server.demo.resnet import resnet
from tests.support.graphs import run, smooth_noise


def test_the_demos_graph_is_timms_network():
    import timm
    import torch

    network = timm.models.ResNet(
        timm.models.resnet.BasicBlock, (2, 1, 1, 1), 5, zero_init_last=False
    )
    x = smooth_noise(2, 3, 224, 224)
    with torch.no_grad():
        network(torch.tensor(x))  # which gives the batch norms moments of their own
        expected = network.eval()(torch.tensor(x)).numpy()
    weights = {name: tensor.numpy() for name, tensor in network.state_dict().items()}
    np.testing.assert_allclose(run(resnet(weights, "abcde"), {"image": x})[0], expected, atol=1e-3)


@pytest.mark.parametrize("write", [demo, tutorial_files])
def test_the_demo_leaves_a_folder_that_is_not_its_own(tmp_path, write):
    (tmp_path / "store").mkdir()
    with pytest.raises(SlimcastError, match="holds other files"):
        write(tmp_path)
    assert (tmp_path / "store").exists()


def test_a_download_that_breaks_off_is_explained(tmp_path, monkeypatch):
    class ReadTimeoutError(Exception):
        """As httpx's, it is no OSError."""

    def download(*_):
        raise ReadTimeoutError("timed out")

    monkeypatch.setattr("slimcast_server.demo.resnet.hf_hub_download", download)
    with pytest.raises(SlimcastError, match=r"cannot fetch .*timed out"):
        demo(tmp_path, data=tmp_path)
