"""Bundles from a publisher to an application, in the clear and encrypted."""

import random
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from slimcast_client import OnSwitch, errors
from slimcast_client.runtimes import ReleaseRejectedError
from slimcast_codec.files import file_sha256
from slimcast_codec.packages.parcels import MissingSecretError
from slimcast_server import packing, publishing
from slimcast_server.publishing import InterfaceError, PlainError, PublishError
from tests.support.site import NAME, Site

quick = pytest.mark.usefixtures("no_child")
IMAGE = np.random.default_rng(0).random((1, 3, 16, 16), np.float32)
WORDS = " ".join(map(str, random.Random(0).choices(range(10**6), k=3000))).encode()


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path, tmp_path / "store")


@pytest.fixture
def secret(tmp_path):
    return publishing.make_secret(tmp_path / "one").secret


def stored(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def current(site):
    return {p.name: file_sha256(p) for p in site.device().folder(NAME).current.iterdir()}


def unpacked(bundle):
    folder = packing.unpack_bundle(bundle, bundle.with_suffix(".out")).path
    return {path.name: file_sha256(path) for path in folder.iterdir()}


@quick
@pytest.mark.parametrize("encrypted", [False, True])
def test_only_what_changed_is_fetched_however_far_behind(site, secret, encrypted):
    def ship(tweak):
        small = site.package(2, width=64, tweak=tweak)
        bundle = site.bundle({"words.txt": WORDS + b"%d" % tweak}, big=big, small=small)
        site.publish(bundle, encrypt=secret if encrypted else None)
        return bundle

    big = site.package(1, width=200)
    first = ship(0)
    assert site.update(secrets=secret).downloaded_bytes > big.stat().st_size
    (engines := site.device().package_folder(f"{NAME}/big") / "runtime").mkdir()
    (engines / "engine").write_text("built")
    second = ship(1)
    update = site.update(secrets=secret)
    assert update.patched and update.downloaded_bytes < 3000
    assert publishing.releases(site.store, NAME)[0].patch_bytes == {
        file_sha256(first): update.downloaded_bytes
    }
    assert current(site) == unpacked(second)
    assert (update.path.parent / "parts/big/runtime/engine").read_text() == "built"
    site.do(publishing.rollback)
    with mock.patch("shutil.disk_usage", return_value=SimpleNamespace(free=0)):
        assert site.update().downloaded_bytes == 0
    assert current(site) == unpacked(first)
    last = [ship(tweak) for tweak in range(2, 7)][-1]
    assert publishing.gc(site.store, NAME, keep=0).removed
    assert site.update(secrets=secret).downloaded_bytes < big.stat().st_size / 2
    assert site.update("new", secrets=secret).release == file_sha256(last)
    assert current(site) == unpacked(last)


def test_one_failed_self_test_switches_nothing(site):
    site.publish(good := site.bundle({"n": b"1"}, a=1))
    site.update(runtime="cpu")
    site.publish(site.bundle({"n": b"2"}, a=2, b=site.package(3, failing_self_test=True)))
    with pytest.raises(ReleaseRejectedError, match="Part b"):
        site.update(runtime="cpu")
    assert current(site) == unpacked(good)


@quick
def test_an_application_moves_as_a_whole_or_not_at_all(site):
    def seen(source):
        return [source[p](IMAGE).tolist() for p in "ab"], source.files["n"], source.label

    site.publish(site.bundle({"n": b"1"}, a=1, b=2), label="1")
    site.update()
    with site.device().load_bundle(NAME) as bundle:
        before, held, snapshot = seen(bundle), bundle["a"], bundle.snapshot()
        site.publish(site.bundle({"n": b"2"}, a=3, b=site.package(4, failing_self_test=True)))
        site.update()
        assert not bundle.refresh() and seen(bundle) == before
        site.publish(site.bundle({"n": b"3"}, a=5, b=6), label="3")
        site.update()
        assert seen(bundle) == before
        assert bundle.refresh() and not bundle.refresh()
        assert seen(bundle) == seen(site.device().load_bundle(NAME)) != before
        assert held(IMAGE).tolist() == site.device().load(f"{NAME}/a")(IMAGE).tolist()
        assert seen(snapshot) == before
    assert site.device().path(f"{NAME}/n").read_bytes() == b"3"
    for name in (NAME, f"{NAME}/c", f"{NAME}/n", f"{NAME}/../a"):
        with pytest.raises(errors.NotInstalledError, match="model/a, model/b"):
            site.device().load(name)


@quick
@pytest.mark.parametrize("file", ["a.onnx", "n"])
def test_a_damaged_member_is_mended(site, file):
    site.publish(bundle := site.bundle({"n": b"1"}, a=1, b=2))
    site.update()
    (site.device().path(NAME) / file).write_bytes(b"rot")
    assert site.device().status(NAME).standing == "damaged"
    assert (site.update().downloaded_bytes == 0) == (file == "a.onnx")
    assert current(site) == unpacked(bundle)


@quick
def test_a_repair_that_was_killed_before_its_switch_is_still_told(site):
    told = site.folder / "told"
    site.publish(site.bundle({"n": b"1"}, a=1))
    site.update(on_switch=OnSwitch(["sh", "-c", 'cat "$SLIMCAST_CURRENT/n" >> "$0"', str(told)]))
    (site.device().path(NAME) / "n").write_bytes(b"rot")
    killed = mock.patch("slimcast_client.install.updater.prepare", side_effect=KeyboardInterrupt)
    with killed, pytest.raises(KeyboardInterrupt):
        site.update()
    assert site.update().outcome == "current"
    assert told.read_text() == "11"


@quick
def test_a_bundle_lists_the_parts_that_were_loaded(site):
    site.publish(site.bundle(det=1, rec=2))
    site.update()
    with site.device().load_bundle(NAME, parts="det") as bundle:
        assert list(bundle) == list(bundle.snapshot()) == ["det"] and "rec" not in bundle


def test_the_interface_check_knows_parts_and_files(site):
    site.publish(site.bundle({"n": b"1"}, a=1, b=2))
    for package, cause in (
        (site.bundle({"n": b"1"}, a=1), "lacks the channel's part b"),
        (site.bundle(a=1, b=2), "lacks the channel's file n"),
        (site.bundle({"n": b"1"}, a=1, b=site.package(classes=3)), "Part b's outputs"),
        (site.package(), "is one model, and the channel's is a bundle"),
    ):
        with pytest.raises(InterfaceError, match=cause):
            site.publish(package)
    site.publish(site.bundle({"n": b"2", "m": b""}, a=1, b=2, c=3))


@quick
def test_a_store_and_its_export_reveal_nothing(site, secret):
    names, stick = tuple(f"okapi-{n}" for n in range(10)), site.folder / "stick"
    site.publish(site.bundle({"words.txt": b"older"}, reader=site.package(class_names=names)))
    publishing.export(site.store, NAME, stick)
    older = stored(site.store)
    for tweak in (0, 1):
        package = site.package(width=64, tweak=tweak, class_names=names)
        site.publish(site.bundle({"words.txt": WORDS}, reader=package), encrypt=secret)
    publishing.export(site.store, NAME, stick)
    new = [data for path, data in stored(site.store).items() if path not in older]
    hashes = (file_sha256(package), packing.inspect(package).model_sha256)
    telltales = [b"okapi", b"words.txt", b"reader", b"\x28\xb5\x2f\xfd", *map(str.encode, hashes)]
    for data in (*new, *stored(stick).values()):
        assert not [telltale for telltale in telltales if telltale in data]
    site.store = stick
    assert site.update(secrets=secret).outcome == "installed"


@quick
def test_a_wrong_or_missing_secret_is_named_and_one_can_be_replaced(site, secret):
    other = publishing.make_secret(site.folder / "two").secret
    assert other.stat().st_mode & 0o777 == 0o600
    old = site.publish(site.package(width=64), encrypt=secret)
    site.update(secrets=secret)
    package = site.package(width=64, tweak=1)
    new = site.publish(package, encrypt=other, secrets=secret)
    before = stored(site.store)
    site.publish(package, encrypt=other, secrets=secret)
    assert stored(site.store) == before
    for secrets, cause in (((), "no secret was given"), (secret, "not with the one given")):
        with pytest.raises(MissingSecretError, match=cause):
            site.update(secrets=secrets)
        assert site.device().load(NAME).release == old
    update = site.update(secrets=[secret, other])
    assert (update.release, update.patched) == (new, True)
    assert file_sha256(update.path) == packing.inspect(package).model_sha256


@quick
def test_the_interface_is_checked_without_the_secret(site, secret):
    colleague, other = (
        publishing.keygen(site.folder / "c"),
        publishing.make_secret(site.folder / "2"),
    )
    site.publish(1, encrypt=secret)
    site.publish(site.package(classes=3), encrypt=secret, channel="beta")
    with pytest.raises(InterfaceError, match="outputs"):
        site.publish(site.package(classes=3), encrypt=other.secret)
    with pytest.raises(InterfaceError, match="outputs"):
        site.do(publishing.promote, source="beta")
    with pytest.raises(InterfaceError, match="--secret"):
        site.publish(2, encrypt=other.secret, key=colleague.private, trust=site.pair.public)
    new = site.publish(2, encrypt=secret, channel="gamma")
    assert site.do(publishing.promote, source="gamma").stable.secret
    assert site.update(secrets=secret).release == new


def test_an_encrypted_channel_takes_nothing_plain_unless_told(site, secret):
    site.publish(site.package(width=64), label="1")
    site.publish(2, channel="beta")
    site.publish(site.package(width=64, tweak=1), encrypt=secret)
    before, plain = stored(site.store), site.package(width=64, tweak=2)
    for attempt in (
        lambda: site.publish(plain),
        lambda: site.publish(plain, rollout=1),
        lambda: site.do(publishing.promote, source="beta"),
        lambda: site.do(publishing.rollback),
        lambda: site.do(publishing.rollback, to="1"),
    ):
        with pytest.raises(PlainError, match="--allow-plain"):
            attempt()
    assert stored(site.store) == before
    site.publish(plain, allow_plain=True, secrets=secret)
    listed = publishing.releases(site.store, NAME, channel="stable")
    assert list(listed[0].patch_bytes) == [listed[2].release]  # none from the encrypted one

    site.publish(3, encrypt=secret)
    root, new = publishing.keygen(site.folder / "root"), publishing.keygen(site.folder / "new")
    for _ in range(2):
        publishing.set_keys(site.store, root=root.private, key=new.private, discard=True)
    with pytest.raises(PlainError):
        site.publish(plain, key=new.private)


def test_a_secret_given_without_encrypt_publishes_nothing(site, secret):
    with pytest.raises(PlainError, match="with --encrypt"):
        site.publish(1, secrets=secret)
    assert not Path(site.store).exists()


def test_a_new_channel_of_an_encrypted_model_is_plain_only_if_told(site, secret):
    site.publish(1, encrypt=secret)
    stored = {path for path in Path(site.store).rglob("*") if path.is_file()}
    with pytest.raises(publishing.PlainError, match="to beta with --encrypt"):
        site.publish(2, channel="beta")
    assert {path for path in Path(site.store).rglob("*") if path.is_file()} == stored
    site.publish(2, channel="beta", allow_plain=True)
    site.publish(3, channel="beta")


def test_a_damaged_stick_is_not_blamed_on_the_store(site):
    site.publish(1)
    stick = publishing.export(site.store, NAME, site.folder / "stick").folder
    (stick / "models/model/channels/stable.json").write_bytes(b"")
    with pytest.raises(PublishError, match=f"remove {stick}/models/model and"):
        publishing.export(site.store, NAME, stick)


@quick
def test_an_export_has_the_rollout_and_its_patches_and_spares_a_store(site):
    stick, origin = site.folder / "stick", site.store
    site.publish(1)
    site.publish(site.package(width=64))
    site.update()
    new = site.publish(site.package(width=64, tweak=1), rollout=99.9999)
    beta = site.publish(5, channel="beta")
    for channel in ("beta", "stable"):
        publishing.export(origin, NAME, stick, channel=channel)
    assert len(list(stick.glob("*/*/blobs/*"))) == 4
    site.store = stick
    update = site.update()
    assert (update.release, update.patched) == (new, True)
    assert site.update(channel="beta").release == beta

    copy = shutil.copytree(origin, site.folder / "copy")
    for target in (origin, copy, site.folder / "unmounted/stick", "s3://bucket"):
        with pytest.raises(PublishError):
            publishing.export(origin, NAME, target)
    Path(origin, "models/model/blobs", beta).write_bytes(b"rot")
    with pytest.raises(errors.AlteredError):
        publishing.export(origin, NAME, site.folder / "other", channel="beta")
    assert not list(site.folder.glob("other/**/*.json"))
