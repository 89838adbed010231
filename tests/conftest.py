import gc
import os
import secrets
from functools import lru_cache
from unittest import mock

import botocore.session
import pytest

from tests.support.s3 import SAFE_AWS, available, s3_server

# Set on import, so that it holds for fixtures of every scope and for the processes they start.
for name in list(os.environ):
    if name.startswith(("AWS_", "SLIMCAST_")) or name.lower().endswith("_proxy"):
        del os.environ[name]
os.environ.update(SAFE_AWS)
# The workers share the cores, and models this small are faster on one thread. numpy and torch read
# this as they are imported, so a worker and its children also add up their sums in one order.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
# Container images often set this, and then each of hundreds of children compiles Slimcast anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def pytest_configure(config):
    """Give each xdist worker cores of its own, by which Slimcast counts its threads."""
    if worker := getattr(config, "workerinput", None):
        cores, number = sorted(os.sched_getaffinity(0)), int(worker["workerid"][len("gw") :])
        os.sched_setaffinity(0, cores[number :: worker["workercount"]] or cores)


def pytest_collection_finish():
    """Keep the garbage collector from walking all that was imported, time after time."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def one_description_of_s3():
    """Let botocore parse its description of S3 once, and not for each store that is opened."""
    with mock.patch("botocore.session.create_loader", lru_cache(botocore.session.create_loader)):
        yield


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """An S3 server on loopback: MinIO when it is on PATH, and moto's otherwise."""
    if not available():
        pytest.skip("needs minio on PATH, or moto")
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def bucket(s3, monkeypatch):
    """The address of an empty store in a new bucket, with the AWS settings pointing at it."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.url)
    return s3.new_store(f"test-{secrets.token_hex(6)}")


@pytest.fixture
def no_child(monkeypatch):
    """Skip the runtime's child process, in tests that update many times and are not about it."""
    from slimcast_client.runtimes import Prepared

    monkeypatch.setattr("slimcast_client.install.updater.prepare", lambda *_, **__: Prepared("cpu"))


@pytest.fixture
def brief_timings(monkeypatch):
    """Let a report time things as few times as it can, since no test judges speed."""
    monkeypatch.setattr("slimcast_server.reporting.delivery.TURNS", 1)
    monkeypatch.setattr("slimcast_server.reporting.inference.SECONDS", 0)


@pytest.fixture
def quick_reports(monkeypatch, brief_timings, no_child):
    """Skip a report's three child processes too, in tests that are not about what they measure."""
    monkeypatch.setattr("slimcast_server.reporting.inference._memory", lambda *_: None)
