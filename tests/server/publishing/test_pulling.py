"""Reading a release back, as the file that was published."""

import pytest
from click.testing import CliRunner

from slimcast_client import AlteredError, MissingError
from slimcast_client.system import OutputError
from slimcast_codec.errors import BadKeyError
from slimcast_codec.files import file_sha256
from slimcast_codec.packages.parcels import MissingSecretError
from slimcast_server import publishing
from slimcast_server.cli import main
from slimcast_server.publishing import LabelError, PublishError, UnverifiedError
from tests.support.site import NAME, Site
from tests.support.web import web_server


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path, tmp_path / "store")


def pulled(site, store=None, **options):
    options = {"trust": site.pair.public, **options}
    done = publishing.pull(store or site.store, NAME, site.folder / "live.slim", **options)
    assert file_sha256(done.path) == done.release
    return done.release


@pytest.mark.parametrize("encrypted", [False, True])
@pytest.mark.parametrize("bundled", [False, True])
def test_it_is_the_very_file_that_was_published(site, bundled, encrypted):
    secret = publishing.make_secret(site.folder / "fleet").secret
    package = site.bundle({"words.txt": b"one two"}, det=1, rec=2) if bundled else site.package()
    release = site.publish(package, encrypt=secret if encrypted else None)
    if encrypted:
        with pytest.raises(MissingSecretError):
            pulled(site)
        assert not (site.folder / "live.slim").exists()
    assert pulled(site, secrets=secret) == release


def test_by_channel_label_or_id(site, caplog):
    first, second = site.publish(1, label="1"), site.publish(2, label="2")
    beta, third = site.publish(4, label="4", channel="beta"), site.publish(3, label="3", rollout=10)
    caplog.set_level("INFO")
    assert pulled(site) == second and "3 (" in caplog.text
    assert [pulled(site, label=each) for each in ("1", "3", first[:12])] == [first, third, first]
    assert pulled(site, channel="beta") == pulled(site, label="4") == beta
    with pytest.raises(LabelError):
        pulled(site, channel="stable", label="4")
    with pytest.raises(MissingError, match="no channel"):
        pulled(site, channel="nightly")
    with web_server(site.folder / "store") as server:
        assert pulled(site, server.url, label="1") == first


def test_nothing_untrusted_or_altered_is_written(site):
    release = site.publish(1, label="1")
    stranger = publishing.keygen(site.folder / "stranger").public
    for options in ({"trust": stranger}, {"trust": stranger, "label": "1"}, {"trust": ()}):
        with pytest.raises(UnverifiedError):
            pulled(site, **options)
    blob = site.folder / "store/models" / NAME / "blobs" / release
    blob.write_bytes(blob.read_bytes()[::-1])
    with pytest.raises(AlteredError):
        pulled(site)
    assert not (site.folder / "live.slim").exists()
    (site.folder / "live.slim").write_text("notes")
    with pytest.raises(OutputError):
        pulled(site)


def test_the_command_takes_a_key_from_the_environment(site, monkeypatch):
    release, output = site.publish(1, label="1.0"), site.folder / "live.slim"
    with pytest.raises(BadKeyError, match="env:PUBLIC names a variable that is unset"):
        pulled(site, trust="env:PUBLIC")
    monkeypatch.setenv("PUBLIC", site.pair.public.read_text())
    words = ["pull", site.store, NAME, "--trust", "env:PUBLIC", "-o", str(output)]
    assert "release 1.0 (" in CliRunner().invoke(main, words).output
    assert file_sha256(output) == release


def test_a_release_goes_only_over_those_that_it_was_judged_against(site):
    first = site.publish(1, over=[], label="1", recipe="abc")
    with pytest.raises(PublishError, match="Someone has changed"):
        site.publish(2, over=[], label="2")
    site.publish(3, over=[first], label="2")
    found = publishing.standing(site.store, NAME, "1", trust=site.pair.public)
    assert (found.stable.label, found.labelled["stable"].recipe) == ("2", "abc")
