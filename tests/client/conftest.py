from functools import partial

import pytest

from slimcast_client.serving.model import Model
from tests.support import nvidia
from tests.support.releases import release_of


@pytest.fixture
def pretend_gpu(monkeypatch, tmp_path):
    yield partial(nvidia.pretend_gpu, monkeypatch, tmp_path / "machine")
    nvidia.forget()


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def release(tmp_path):
    return release_of(tmp_path / "release")


@pytest.fixture
def load(tmp_path, cache):
    """Load the tiny classifier, or a model, from a new release folder."""

    def load(model=None, runtime="cpu", **options):
        folder = release_of(tmp_path / f"release-{len(list(tmp_path.iterdir()))}", model, **options)
        return Model(folder, runtime=runtime, cache=cache)

    return load
