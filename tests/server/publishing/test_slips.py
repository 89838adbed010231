"""A release that would lose something, or go where no device looks, is refused or announced."""

import shutil
from pathlib import Path

import pytest

from slimcast_client.errors import MissingError
from slimcast_server import publishing
from slimcast_server.publishing import InterfaceError, PublishError
from tests.support.site import NAME, Site

NAMES = tuple("abcdefghij")


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path, tmp_path / "store")


@pytest.mark.parametrize("encrypted", [False, True])
def test_a_release_may_gain_classes_and_lose_none(site, encrypted):
    secret = publishing.make_secret(site.folder / "s").secret if encrypted else None

    def ship(*kept, **options):
        package = site.package(class_names=NAMES, kept_classes=kept)
        return site.publish(site.bundle(a=package), encrypt=secret, **options)

    ship()
    ship(*range(10))
    ship(0, 1, channel="beta")
    for attempt in (lambda: ship(0, 1), lambda: site.do(publishing.promote, source="beta")):
        with pytest.raises(InterfaceError, match=r"Part a .* finds c, d, e, f, g and 3 more;"):
            attempt()
    ship(0, 1, allow_interface_change=True)
    with pytest.raises(InterfaceError, match="finds a;"):
        ship(1, 2)
    ship(0, 1, 2)
    ship()


def test_unnamed_classes_and_the_kind_of_scores_count_too(site):
    site.publish(site.package(class_names=(), scores="logits"))
    with pytest.raises(InterfaceError, match="finds the others"):
        site.publish(site.package(class_names=(), scores="logits", kept_classes=(1,)))
    with pytest.raises(InterfaceError, match="kind of scores"):
        site.publish(site.package(class_names=(), scores="probabilities"))


def test_nothing_is_made_under_a_missing_folder(site):
    site.publish(1)
    root, wrong = publishing.keygen(site.folder / "root"), site.folder / "mtn/fleet"
    for attempt in (
        lambda: publishing.publish(site.package(), wrong, NAME, key=site.pair.private),
        lambda: publishing.set_keys(wrong, root=root.private, key=site.pair.private),
        lambda: publishing.export(site.store, NAME, wrong),
    ):
        with pytest.raises(PublishError, match="mtn is not a folder"):
            attempt()
    assert not wrong.parent.exists()


@pytest.mark.parametrize("kind", ["folder", "bucket"])
def test_whatever_begins_is_announced(site, kind, request, caplog):
    def said(action, *arguments, **options):
        caplog.clear()
        action(*arguments, key=site.pair.private, **options)
        return caplog.text

    store = request.getfixturevalue("bucket") if kind == "bucket" else site.store
    package, root = site.package(), publishing.keygen(site.folder / "root").private
    assert "Created a new store" in said(publishing.publish, package, store, "model")
    assert not said(publishing.publish, site.package(1), store, "model")
    assert "Created a new store" in said(publishing.publish, package, f"{store}x", "model")
    assert "Created a new store" in said(publishing.set_keys, f"{store}y", root=root)
    assert "Created a new model, model," in said(publishing.publish, package, f"{store}y", "model")
    assert not said(publishing.set_keys, store, root=root)
    assert "beside model." in said(publishing.publish, package, store, "modle")
    promoted = said(publishing.promote, store, "model", source="stable", channel="stabel")
    assert "Created a new channel, stabel, in model, beside stable." in promoted
    for name, channel in (("Model", "stable"), ("model", "Stable")):
        with pytest.raises(PublishError, match="use that spelling"):
            said(publishing.publish, package, store, name, channel=channel)
    with pytest.raises(MissingError, match="no model mode;"):
        publishing.fleet(store, "mode")


def test_a_rollout_that_a_release_ends_is_named(site, caplog):
    site.publish(1)
    site.publish(2, rollout=10, label="two")
    site.publish(3)
    assert "The rollout of two" in caplog.text


def test_an_export_says_that_it_made_its_folder_and_is_not_its_own_output(site, caplog):
    site.publish(1)
    stick = publishing.export(site.store, NAME, site.folder / "stick").folder
    assert "stick was not there" in caplog.text
    Path(site.folder, "link").symlink_to(stick)
    with pytest.raises(PublishError, match="the store itself"):
        publishing.export(stick, NAME, site.folder / "link")
    shutil.rmtree(stick / "models")
    assert publishing.fleet(stick, NAME).devices == ()
    assert "no report on it" in caplog.text
