"""A secret release never goes out plain, or under a secret that has been replaced."""

import os
import signal
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from slimcast_server import publishing
from slimcast_server.cli import main
from slimcast_server.publishing import PlainError, SecretError
from slimcast_server.publishing.channels import channel, labels
from tests.support.site import NAME, Site

pytestmark = pytest.mark.usefixtures("no_child")


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path, tmp_path / "store")


@pytest.fixture
def old(tmp_path):
    return publishing.make_secret(tmp_path / "old")


@pytest.fixture
def new(tmp_path):
    return publishing.make_secret(tmp_path / "new")


def files(site):
    return {path: path.read_bytes() for path in Path(site.store).rglob("*") if path.is_file()}


def refused(site, error, cause, *attempts):
    before = files(site)
    for attempt in attempts:
        with pytest.raises(error, match=cause):
            attempt()
    assert files(site) == before


def rotated(site, old, new):
    """Release 1.0 is on lts under the old secret, and on stable under the new."""
    site.publish(package := site.package(1), label="1.0", encrypt=old.secret)
    site.do(publishing.promote, label="1.0", channel="lts")
    return site.publish(package, encrypt=new.secret)


@pytest.mark.parametrize("target", ["stable", "lts", "fresh"])
@pytest.mark.parametrize("given", [(), ("old",), ("new",)])
def test_promoting_a_label_takes_the_copy_under_the_new_secret(site, old, new, target, given):
    release = rotated(site, old, new)
    secrets = [site.folder / f"{name}.secret" for name in given]
    done = site.do(publishing.promote, label="1.0", channel=target, secrets=secrets)
    assert (done.stable.secret, done.stable.label) == (new.id, "1.0")
    assert site.update(channel=target, secrets=new.secret).release == release


def test_nothing_goes_out_under_a_replaced_secret_unless_told(site, old, new):
    rotated(site, old, new)
    assert site.do(publishing.promote, source="lts").stable.secret == new.id
    refused(
        site,
        SecretError,
        "has been replaced",
        lambda: site.publish(2, encrypt=old.secret),
        lambda: site.publish(2, encrypt=old.secret, channel="lts"),
        lambda: site.publish(2, encrypt=old.secret, channel="fresh"),
        lambda: site.do(publishing.promote, source="lts", channel="fresh"),
    )
    second = site.publish(2, encrypt=old.secret, channel="lts", allow_retired_secret=True)
    refused(site, SecretError, "--encrypt", lambda: site.do(publishing.promote, source="lts"))
    site.do(publishing.promote, source="lts", secrets=old.secret, encrypt=new.secret)
    assert site.update(secrets=new.secret).release == second


def test_a_mistaken_replacement_can_be_undone_and_gives_no_patch_away(site, old, new):
    first = site.publish(site.package(width=64), encrypt=old.secret)
    site.publish(site.package(width=64, tweak=1), encrypt=new.secret)
    back = {"encrypt": old.secret, "secrets": new.secret}
    site.publish(site.package(width=64, tweak=2), allow_retired_secret=True, **back)
    assert list(publishing.releases(site.store, NAME)[0].patch_bytes) == [first]
    site.publish(site.package(width=64, tweak=3), encrypt=old.secret)
    site.publish(site.package(width=64, tweak=4), encrypt=new.secret)


def test_a_secret_stays_retired_through_rollbacks_gc_and_new_keys(site, old, new, caplog):
    first = site.publish(1, encrypt=old.secret)
    site.publish(2, encrypt=new.secret)
    assert site.do(publishing.rollback).stable.secret == old.id  # nothing new is exposed
    assert old.id in caplog.text
    publishing.gc(site.store, NAME, keep=0)
    refused(site, SecretError, "replaced", lambda: site.publish(3, encrypt=old.secret))
    site.do(publishing.promote, source="stable", secrets=old.secret, encrypt=new.secret)
    assert site.update(secrets=new.secret).release == first

    root, key = publishing.keygen(site.folder / "root"), publishing.keygen(site.folder / "key")
    publishing.set_keys(site.store, root=root.private, key=key.private, discard=True)
    with pytest.raises(SecretError):
        site.publish(3, encrypt=old.secret, key=key.private)


def test_a_rollback_takes_another_channels_copy_if_that_is_better(site, old, new):
    first = site.publish(package := site.package(1), encrypt=old.secret, label="1")
    site.publish(2, encrypt=new.secret)
    site.publish(package, encrypt=new.secret, channel="lts")
    assert site.do(publishing.rollback).stable.label == "1"
    assert site.update(secrets=new.secret).release == first


def test_records_that_list_no_secrets_are_judged_by_their_history(site, old, new, monkeypatch):
    record = channel.Record
    with monkeypatch.context() as patch:  # as 0.2.0 writes them
        patch.setattr(channel, "Record", lambda **fields: replace(record(**fields), secrets=()))
        rotated(site, old, new)
    assert site.do(publishing.promote, label="1.0").stable.secret == new.id
    with pytest.raises(SecretError, match="--from"):
        site.do(publishing.promote, label="1.0", channel="fresh")
    with monkeypatch.context() as patch:
        patch.setattr(channel, "Record", lambda **fields: replace(record(**fields), secrets=()))
        site.publish(2, encrypt=new.secret, channel="lts")
    refused(site, SecretError, "replaced", lambda: site.publish(3, encrypt=old.secret))


def test_promote_changes_a_channels_secret_only_as_part_of_a_replacement(site, old, new):
    site.publish(1, encrypt=old.secret)
    site.publish(2, encrypt=new.secret, channel="lab")
    refused(site, SecretError, "is to have", lambda: site.do(publishing.promote, source="lab"))
    site.publish(1, encrypt=old.secret, channel="beta")
    site.publish(3, encrypt=new.secret, channel="beta")
    assert site.do(publishing.promote, source="beta").stable.secret == new.id


def test_what_one_channel_keeps_encrypted_no_other_stores_plain(site, old):
    site.publish(1, channel="beta")  # from before encryption was taken up
    site.publish(site.bundle({"n": b"0"}, a=1), channel="bundles")
    lone, part = site.package(2), site.package(3)
    site.publish(lone, encrypt=old.secret)
    site.publish(4, encrypt=old.secret)
    site.publish(site.bundle({"n": b"0", "m": b"1"}, a=part), encrypt=old.secret, channel="pro")
    refused(
        site,
        PlainError,
        "keeps encrypted",
        lambda: site.publish(lone, channel="beta"),
        lambda: site.publish(lone, channel="beta", rollout=1),
        lambda: site.publish(part, channel="beta"),
        lambda: site.publish(site.bundle({"n": b"2"}, a=lone), channel="bundles"),
        lambda: site.publish(site.bundle({"n": b"1"}, a=5), channel="bundles"),
    )
    refused(
        site,
        PlainError,
        "is encrypted",
        lambda: site.do(publishing.promote, source="beta", channel="fresh"),
    )
    site.publish(5, channel="beta")
    site.publish(site.bundle({"n": b"0"}, a=6), channel="bundles")  # that file was public before
    site.publish(lone, channel="beta", allow_plain=True)

    colleague = publishing.keygen(site.folder / "colleague")  # who cannot see into the bundle
    with pytest.raises(PlainError, match="may give away"):
        site.publish(part, channel="beta", key=colleague.private, trust=site.pair.public)


def test_a_plain_copy_elsewhere_is_named_until_gc_removes_it(site, old, caplog):
    release = site.publish(package := site.package(), channel="beta")
    site.do(publishing.promote, source="beta", encrypt=old.secret)
    assert "model/beta holds unencrypted" in caplog.text
    site.publish(package, channel="beta", encrypt=old.secret)
    publishing.gc(site.store, NAME)
    assert package.read_bytes() not in files(site).values()
    assert site.update(secrets=old.secret).release == release


def test_a_cancelled_publish_leaves_no_plain_copy_and_no_lease(site, old, monkeypatch):
    (scratch := site.folder / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setattr(labels, "claim", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    words = [site.package(), site.store, NAME, "--key", site.pair.private, "--encrypt", old.secret]
    assert CliRunner().invoke(main, ["publish", *map(str, words)]).exit_code == 143
    assert not [*scratch.iterdir(), *Path(site.store).glob("*/*/leases/*")]


@pytest.mark.parametrize("encrypted", [False, True])
def test_a_rollback_after_gc_can_be_exported(site, old, encrypted):
    secret, ids = old.secret if encrypted else None, []
    for n in range(4):
        ids.append(site.publish(site.package(width=64, tweak=n), label=f"1.{n}", encrypt=secret))
        if n == 0:
            site.update(secrets=old.secret)
        if n == 1:
            site.do(publishing.promote, source="stable", channel="lts", secrets=old.secret)
    publishing.gc(site.store, NAME, keep=1)
    site.do(publishing.rollback, to="1.1")
    assert not publishing.releases(site.store, NAME, channel="stable")[2].patch_bytes
    site.store = publishing.export(site.store, NAME, site.folder / "stick").folder
    assert site.update(secrets=old.secret).release == ids[1]
