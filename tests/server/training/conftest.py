from dataclasses import replace

import pytest
import torch

from slimcast_server.samples import ImageOptions
from slimcast_server.training import Settings, train
from tests.server.training import toys


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """54 images to train on, 6 to validate on and 30 to test on."""
    return toys.write_splits(tmp_path_factory.mktemp("colours"), 20)


@pytest.fixture(scope="session")
def quick():
    return Settings(preprocess=ImageOptions(size=(toys.SIDE,) * 2), batch_size=9, epochs=4)


@pytest.fixture(scope="session")
def dense_run(colours, quick, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    train(toys.CLASSIFIER, colours, folder, replace(quick, learning_rate=0.05))
    return folder
