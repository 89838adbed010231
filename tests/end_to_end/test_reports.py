"""What an agent's reports give away, and what they count as saved."""

from pathlib import Path
from unittest import mock

import pytest
from click.testing import CliRunner

from slimcast_client.agent.config import Config, ModelConfig
from slimcast_client.agent.loop import Agent
from slimcast_client.runtimes import ReleaseRejectedError, RuntimeUnavailableError
from slimcast_codec.errors import MalformedError
from slimcast_server import publishing
from slimcast_server.cli import main
from tests.support.site import NAME, Site

pytestmark = pytest.mark.usefixtures("no_child")


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path, tmp_path / "store")


@pytest.fixture
def secret(tmp_path):
    return publishing.make_secret(tmp_path / "fleet").secret


def poll(site, *secrets):
    """Run a new agent once, and return its report as the store holds it."""
    places = {"store": site.store, "dir": str(site.folder / "device")}
    keys = {"trust": (str(site.pair.public),), "secrets": tuple(map(str, secrets))}
    Agent(Config(**places, **keys, models=(ModelConfig(NAME),), report=True, device_id="d")).poll()
    return Path(site.store, "reports/d/model.json").read_text()


def failing(error):
    return mock.patch("slimcast_client.install.updater.prepare", side_effect=error)


@pytest.mark.parametrize(
    "kind", [ReleaseRejectedError, RuntimeUnavailableError, MalformedError, PermissionError]
)
def test_only_the_secret_opens_an_encrypted_models_error(site, secret, kind):
    site.publish(site.bundle(okapi=1), encrypt=secret)
    for _ in range(2):  # the second agent may only quote what the first one noted
        with failing(kind("tensor gnu_layer " + "\U0001f600" * 2000)):
            text = poll(site, secret)
        assert "okapi" not in text and "gnu_layer" not in text
        assert len(text.encode()) < 8000
        (public,) = publishing.fleet(site.store, NAME).devices
        assert public.report.standing == "failed" and "fleet --secret" in public.problem
        shown = CliRunner().invoke(main, ["fleet", site.store, "--secret", str(secret)])
        assert "tensor gnu_layer" in shown.output
    other = publishing.make_secret(site.folder / "other").secret
    assert publishing.fleet(site.store, NAME, secrets=other).devices == (public,)


def test_an_agent_without_the_secret_names_nothing_that_the_device_has(site, secret):
    site.publish(site.bundle(okapi=1), encrypt=secret)
    assert "no secret was given" in poll(site)
    with failing(ReleaseRejectedError("no")), pytest.raises(ReleaseRejectedError, match="okapi"):
        site.update(secrets=secret)
    text = poll(site)
    assert "okapi" not in text and "the device's log" in text


def test_a_plain_models_error_is_whole(site, secret):
    site.publish(site.bundle(okapi=1))
    with failing(ReleaseRejectedError("tensor gnu_layer")):
        assert "Part okapi: tensor gnu_layer" in poll(site, secret)


@pytest.mark.parametrize("bundled", [False, True])
@pytest.mark.parametrize("encrypted", [False, True])
def test_a_saving_is_counted_from_the_onnx_files_that_were_packed(site, secret, bundled, encrypted):
    release, original = site.package(original_bytes=10**6), 10**6
    if bundled:
        second = site.package(1, original_bytes=2 * 10**6)
        release, original = site.bundle({"n": b"x" * 5000}, a=release, b=second), 3_005_000
    site.publish(release, encrypt=secret if encrypted else None)
    fetched = site.update(secrets=secret).downloaded_bytes
    poll(site, secret)
    saved = site.device().status(NAME).saved_bytes
    assert saved == publishing.fleet(site.store, NAME).saved_bytes == original - fetched
