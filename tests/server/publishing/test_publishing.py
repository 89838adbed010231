"""Publishing and operating, on a folder and on S3."""

import itertools
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from botocore.httpsession import URLLib3Session
from hypothesis import given, settings
from hypothesis import strategies as st

from slimcast_client.errors import MissingError, NotInstalledError, SettingError
from slimcast_codec.errors import PackageError, SlimcastError
from slimcast_codec.files import file_sha256
from slimcast_codec.packages.description import Port, Preprocessing
from slimcast_codec.packages.package import Package
from slimcast_codec.packages.patch import update_bytes
from slimcast_codec.releases.documents import decode
from slimcast_codec.releases.records import BadNameError, Blob, Release
from slimcast_codec.releases.signing import SignatureError
from slimcast_server import publishing
from slimcast_server.publishing import InterfaceError, PublishError, UnverifiedError
from slimcast_server.publishing.channels import history_pages
from slimcast_server.publishing.channels.history import ChannelHistory
from slimcast_server.publishing.channels.history_pages import Page
from slimcast_server.publishing.errors import BusyError, UnsafeStoreError
from slimcast_server.publishing.store import leases
from slimcast_server.publishing.store.blobs import open_blobs
from slimcast_server.publishing.store.writable import WritableBucket, WritableFolder, open_writable
from tests.support.golden import GOLDEN, RECORD
from tests.support.s3 import wait_for
from tests.support.site import NAME, Site

pytestmark = pytest.mark.usefixtures("no_child")
on_both = pytest.mark.parametrize("site", ["folder", "s3"], indirect=True)
on_s3 = pytest.mark.parametrize("site", ["s3"], indirect=True)
CHANNEL = "models/model/channels/stable.json"


@pytest.fixture
def site(request, tmp_path):
    in_bucket = getattr(request, "param", "folder") == "s3"
    return Site(tmp_path, request.getfixturevalue("bucket") if in_bucket else tmp_path / "store")


def contents(site):
    return {path: path.read_bytes() for path in Path(site.store).rglob("*") if path.is_file()}


def around_the_swap(monkeypatch, wrapper, kind=WritableFolder):
    """Run the next swap of a record as `wrapper(swap)`."""
    real = kind.swap

    def swap(store, key, *arguments):
        if key != CHANNEL:
            return real(store, key, *arguments)
        monkeypatch.setattr(kind, "swap", real)
        return wrapper(lambda: real(store, key, *arguments))

    monkeypatch.setattr(kind, "swap", swap)


def test_a_release_on_a_new_grid_is_patched_at_the_size_that_pack_foretells(site):
    base, new = site.package(width=100), site.package(width=100, scale=0.5)
    first = site.publish(base)
    site.update()
    site.publish(new)
    with Package(base) as old, Package(new) as package:
        foretold = update_bytes(old, package)
    publishing.gc(site.store, NAME)
    assert publishing.releases(site.store, NAME)[0].patch_bytes == {first: foretold}
    update = site.update()
    assert update.patched and update.downloaded_bytes == foretold < new.stat().st_size / 3


@on_both
def test_a_device_follows_releases_patches_and_rollbacks(site):
    ids = []
    for tweak in range(3):
        ids.append(site.publish(site.package(width=100, tweak=tweak)))
        update = site.update()
        assert (update.release, update.patched) == (ids[-1], tweak > 0)
    assert file_sha256(site.update("fresh").path) == file_sha256(update.path)
    for earlier in (ids[1], ids[0]):
        site.do(publishing.rollback)
        assert site.update().release == earlier
    with pytest.raises(PublishError, match="no earlier release"):
        site.do(publishing.rollback)
    assert list(site.roles().values()) == ["withdrawn", "withdrawn", "stable"]


def test_patches_come_from_the_recent_releases_that_they_pay_for(site):
    near = [site.publish(site.package(width=100, tweak=tweak)) for tweak in range(4)]
    site.publish(site.package(9, width=90))
    site.publish(site.package(width=100, tweak=5))
    assert set(publishing.releases(site.store, NAME)[0].patch_bytes) == set(near[2:])


def test_publishing_again_changes_nothing_and_mends_the_blob(site):
    package = site.package()
    release = site.publish(package)
    before = contents(site)
    Path(site.store, "models/model/blobs", release).write_bytes(b"rot")
    site.publish(package)
    assert contents(site) == before


def test_a_rollout_is_widened_withdrawn_and_completed(site, monkeypatch):
    monkeypatch.setattr(
        "slimcast_server.publishing.channels.history.secrets",
        SimpleNamespace(token_hex=lambda _: next(salts)),
    )
    salts = iter(["the only salt"])

    def takers():
        return {d for d in map(str, range(16)) if site.update(f"unit-{d}").release == new}

    old, package = site.publish(1), site.package(2)
    new = site.publish(package, rollout=30)
    few = takers()
    site.do(publishing.rollout, 70)
    more = takers()
    assert few < more and 0 < len(few) < len(more) < 16
    site.do(publishing.rollout, 0)
    assert (takers(), site.roles()) == (set(), {new: "withdrawn", old: "stable"})
    site.publish(package, rollout=70)
    assert takers() == more
    site.do(publishing.rollout, 100)
    assert (len(takers()), site.roles()) == (16, {new: "stable", old: "superseded"})


def test_a_rollout_needs_a_release_for_the_others(site):
    with pytest.raises(PublishError, match="without --rollout"):
        site.publish(1, rollout=10)
    site.publish(1)
    with pytest.raises(PublishError, match="no rollout"):
        site.do(publishing.rollout, 50)


def test_promotion_signs_for_the_other_channel_with_patches_from_its_releases(site):
    site.publish(site.package(width=100))
    site.update()
    new = site.publish(site.package(width=100, tweak=1), channel="beta")
    assert site.update().outcome == "current"
    site.do(publishing.promote, source="beta")
    update = site.update()
    assert (update.release, update.patched) == (new, True)
    site.publish(3, channel="beta", rollout=5)
    with pytest.raises(PublishError, match="no single release"):
        site.do(publishing.promote, source="beta")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"inputs": (Port("image", "float32", (1, 3, 16, 16)),)}, r"inputs .*\[1, 3"),
        ({"classes": 11}, r"outputs .*\[\?, 11\]"),
        ({"class_names": tuple("bacdefghij")}, "class names .*a became b"),
        ({"class_names": ()}, "class names .*a became nothing"),
        ({"preprocessing": None}, "no preprocessing"),
        ({"preprocessing": Preprocessing(16, 16, channels="bgr")}, "another preprocessing"),
        ({"task": "other"}, "another task"),
    ],
)
def test_another_interface_is_refused_unless_it_is_meant(site, change, named):
    usual = {"class_names": tuple("abcdefghij")}
    site.publish(site.package(1, **usual))
    before, package = contents(site), site.package(2, **{**usual, **change})
    with pytest.raises(InterfaceError, match=named):
        site.publish(package)
    assert contents(site) == before
    release = site.publish(package, channel="beta")
    with pytest.raises(InterfaceError):
        site.do(publishing.promote, source="beta")
    site.publish(package, allow_interface_change=True)
    assert site.roles()[release] == "stable"


def test_the_name_of_a_dynamic_axis_is_no_part_of_the_interface(site):
    site.publish(1)
    release = site.publish(site.package(2, inputs=(Port("image", "float32", ("N", 3, 16, 16)),)))
    assert site.roles()[release] == "stable"


def test_a_lost_history_stops_gc_and_not_publishing(site):
    first = site.publish(1)
    (history,) = (p for p in Path(site.store).rglob("blobs/*") if p.name != first)
    history.unlink()
    with pytest.raises(PublishError, match="is lost"):
        publishing.gc(site.store, NAME)
    second = site.publish(2)
    assert site.roles() == {first: "superseded", second: "stable"}
    assert site.update().release == second


def pages(site):
    return {path for path, data in contents(site).items() if data.startswith(b'{"items"')}


def test_a_release_adds_as_little_to_a_long_history_as_to_a_short_one(site, monkeypatch):
    monkeypatch.setattr(history_pages, "PAGE_ITEMS", 2)
    ids, added = [], []
    for seed in range(9):
        before = pages(site)
        ids.append(site.publish(seed))
        added.append(sum(path.read_bytes().count(b'"role"') for path in pages(site) - before))
    assert added == [1, 2, 3, 2, 3, 2, 3, 2, 3]  # items; a full page is written once more

    publishing.gc(site.store, NAME)
    assert (list(site.roles()), len(pages(site))) == (ids[::-1], 5)
    assert [site.do(publishing.rollback).stable.id for _ in range(3)] == ids[-2:-5:-1]


def test_a_lost_page_costs_only_the_releases_from_there_back(site, monkeypatch):
    monkeypatch.setattr(history_pages, "PAGE_ITEMS", 2)
    ids = [site.publish(seed) for seed in range(4)]
    for page in pages(site):
        if b'"earlier":null' in page.read_bytes():
            page.unlink()
    assert list(site.roles()) == [ids[3], ids[2]]
    assert site.do(publishing.rollback).stable.id == ids[2]


@pytest.mark.parametrize("polls_between", [True, False])
def test_a_device_does_not_roll_back_to_a_withdrawn_release(site, polls_between):
    for seed in (1, 2):
        site.publish(seed)
        site.update()
    good = site.do(publishing.rollback).stable.id
    if not polls_between:
        good = site.publish(3)
    site.update()
    with pytest.raises(NotInstalledError, match="withdrawn"):
        site.device().rollback(NAME)
    status = site.device().status(NAME)
    assert (status.release, status.previous) == (good, None)


def test_a_release_that_is_published_again_is_no_longer_withdrawn(site):
    first, second = site.publish(1), site.package(2)
    for step in (lambda: None, lambda: site.publish(second), lambda: site.do(publishing.rollback)):
        step()
        site.update()
    site.publish(second)
    assert site.update().downloaded_bytes == 0
    assert site.device().rollback(NAME).release == first


def test_a_device_keeps_its_channel_and_its_place_in_a_rollout(site):
    def update(**options):
        return site.device().update(site.store, NAME, trust=site.pair.public, **options)

    stable, _ = site.publish(1), site.publish(2, channel="beta")
    candidate = site.publish(3, channel="beta", rollout=99.99999)
    assert update(channel="beta", device_id="unit").release == candidate
    with pytest.raises(MissingError):
        update(channel="betta")
    assert site.device().status(NAME).standing == "current"
    assert update(retry=True).release == candidate
    assert update(channel="stable").release == update().release == stable


def test_bad_input_leaves_no_store(site):
    damaged = site.package()
    damaged.write_bytes(damaged.read_bytes()[:-1])
    for error, package, options in (
        (PackageError, damaged, {}),
        (BadNameError, 1, {"channel": "../x"}),
        (PublishError, 1, {"rollout": float("nan")}),
        (SlimcastError, 1, {"key": site.pair.public}),
    ):
        with pytest.raises(error):
            site.publish(package, **options)
    assert not Path(site.store).exists()
    with pytest.raises(SettingError, match="devices only"):
        publishing.releases("http://127.0.0.1:9", NAME)


def test_a_record_that_was_not_verified_is_never_signed_again(site):
    stranger = publishing.keygen(site.folder / "stranger")
    site.publish(1, key=stranger.private)
    site.publish(2, key=stranger.private)
    before = contents(site)
    for attempt in (
        lambda: site.publish(3, rollout=5),
        lambda: site.do(publishing.rollback),
        lambda: site.do(publishing.rollout, 50),
        lambda: site.do(publishing.promote, source="stable", channel="other"),
    ):
        with pytest.raises(UnverifiedError, match="--trust"):
            attempt()
    assert contents(site) == before
    assert site.do(publishing.rollback, trust=stranger.public).sequence == 3

    record = Path(site.store, CHANNEL)
    record.write_bytes(record.read_bytes().replace(b'"sequence":3', b'"sequence":9'))
    with pytest.raises(SignatureError):
        site.publish(3)


@on_both
def test_publishers_at_once_lose_no_release(site, request):
    if site.store.startswith("s3") and not request.getfixturevalue("s3").is_minio:
        pytest.skip("moto does not make a conditional write atomic")
    packages, start = [site.package(seed) for seed in range(6)], threading.Barrier(6)

    def publish(package):
        start.wait()
        return site.publish(package)

    with ThreadPoolExecutor(6) as pool:
        ids = set(pool.map(publish, packages))
    assert set(site.roles()) == ids
    assert site.update().sequence == 6


@on_both
@pytest.mark.parametrize("earlier", [0, 1], ids=["creating", "replacing"])
def test_the_loser_of_a_race_builds_on_the_winner(site, monkeypatch, earlier):
    ids = [site.publish(seed) for seed in range(earlier)]
    kind = type(open_writable(site.store))
    around_the_swap(monkeypatch, lambda swap: ids.append(site.publish(5)) or swap(), kind)
    ids.append(site.publish(6))
    assert list(site.roles()) == ids[::-1]


@pytest.mark.parametrize("overtaken", [False, True])
def test_a_lost_reply_does_not_roll_back_twice(site, monkeypatch, overtaken):
    def lose_the_reply(swap):
        swap()
        if overtaken:
            site.publish(4, rollout=10)
        return swap()

    ids = [site.publish(seed) for seed in (1, 2, 3)]
    around_the_swap(monkeypatch, lose_the_reply)
    assert site.do(publishing.rollback).stable.id == ids[1]


KILLED_PUBLISHER = """
import itertools, os, sys
from slimcast_server import publishing
steps = itertools.count()
def die_at_a_rename(event, arguments):
    if event == "os.rename" and sys.argv[2] in str(arguments[1]):
        if next(steps) == int(sys.argv[4]):
            os.kill(os.getpid(), 9)
sys.addaudithook(die_at_a_rename)
publishing.publish(sys.argv[1], sys.argv[2], "model", key=sys.argv[3])
"""


def test_a_publisher_killed_at_each_write_leaves_the_channel_as_it_was(site):
    old, package = site.publish(site.package(width=100)), site.package(width=100, tweak=1)
    command = [sys.executable, "-c", KILLED_PUBLISHER, package, site.store, site.pair.private]
    for step in itertools.count():
        code = subprocess.run([*command, str(step)]).returncode
        if code == 0:
            break
        assert (code, site.update().release, site.roles()) == (-9, old, {old: "stable"})
    assert step == 5  # the lease, the package, the patch, the history and the record
    assert site.update().release == file_sha256(package)

    with pytest.raises(BusyError, match="killed"):
        publishing.gc(site.store, NAME)
    for lease in Path(site.store, "models/model/leases").iterdir():
        os.utime(lease, (0, time.time() - 605))  # a lease is dead after 10 minutes
    publishing.gc(site.store, NAME)
    assert list(Path(site.store).glob("*/*/blobs/.*")) == []


@on_s3
@pytest.mark.parametrize("ignored", ["IfMatch", "IfNoneMatch"])
def test_a_store_that_ignores_conditions_is_detected(site, monkeypatch, ignored):
    def put(store, key, data, **condition):
        real(store, key, data, **{k: v for k, v in condition.items() if k != ignored})

    real = WritableBucket._put_small
    monkeypatch.setattr(WritableBucket, "_put_small", put)
    with pytest.raises(UnsafeStoreError):
        site.publish(1)
    assert list(open_writable(site.store).entries("")) == []


@on_s3
def test_a_cdn_is_told_to_hold_blobs_and_not_records(site, s3):
    def caching(key):
        return s3.client().head_object(Bucket=site.store.split("/")[2], Key=f"fleet/{key}")

    release = site.publish(1)
    assert caching(CHANNEL)["CacheControl"] == "no-cache"
    assert "immutable" in caching(f"models/model/blobs/{release}")["CacheControl"]


@on_s3
def test_a_bucket_with_object_lock_gets_a_checksum_with_every_upload(site, s3, monkeypatch):
    def send(session, request):
        if request.method == "PUT":
            checksums.append(request.headers.get("Content-MD5"))
        return real(session, request)

    name, retention = f"{site.store.split('/')[2]}-locked", {"Mode": "GOVERNANCE", "Days": 1}
    s3.client().create_bucket(Bucket=name, ObjectLockEnabledForBucket=True)
    lock = {"ObjectLockEnabled": "Enabled", "Rule": {"DefaultRetention": retention}}
    s3.client().put_object_lock_configuration(Bucket=name, ObjectLockConfiguration=lock)
    site.store, checksums, real = f"s3://{name}", [], URLLib3Session.send
    monkeypatch.setattr(URLLib3Session, "send", send)
    site.publish(1)
    release = site.publish(2)
    assert publishing.gc(site.store, NAME).removed
    assert site.update().release == release
    assert checksums and all(checksums)


def test_a_web_server_can_tell_records_of_one_second_apart(site):
    seconds = []
    for seed in range(3):
        site.publish(seed)
        seconds.append(int(Path(site.store, CHANNEL).stat().st_mtime))
    assert seconds[0] < seconds[1] < seconds[2]


@on_both
def test_gc_keeps_what_each_channel_and_its_rollback_need(site):
    packages = [site.package(width=64, tweak=tweak) for tweak in range(5)]
    site.publish(packages[0], channel="old")
    ids = [site.publish(package) for package in packages[:4]]
    site.update()
    ids.append(site.publish(packages[4], rollout=99.9999))
    store = open_writable(site.store)
    store.write("models/model/blobs/notes.txt", b"mine")

    planned = publishing.gc(site.store, NAME, keep=0, dry_run=True)
    assert publishing.gc(site.store, NAME, keep=0).removed == planned.removed
    assert {r.release for r in publishing.releases(site.store, NAME) if not r.stored} == {ids[1]}
    assert store.read("models/model/blobs/notes.txt", 10).data == b"mine"
    assert site.update().patched
    assert site.update("other", channel="old").release == ids[0]
    for release in (ids[3], ids[2]):
        site.do(publishing.rollback)
        assert site.update(release).release == release
    with pytest.raises(MissingError, match=f"{ids[1][:12]} is no longer in the store"):
        site.do(publishing.rollback)


def test_gc_removes_nothing_when_a_channel_is_unreadable_or_a_publish_is_running(site, monkeypatch):
    def collect_first(swap):
        with pytest.raises(BusyError):
            publishing.gc(site.store, NAME, keep=0)
        return swap()

    site.publish(1)
    around_the_swap(monkeypatch, collect_first)
    assert site.publish(2) == site.update().release
    Path(site.store, CHANNEL).with_name("beta.json").write_bytes(b"{")
    before = contents(site)
    with pytest.raises(SlimcastError, match="damaged"):
        publishing.gc(site.store, NAME, keep=0)
    assert contents(site) == before


def test_a_publisher_waits_for_gc(site, caplog, monkeypatch):
    monkeypatch.setattr(leases, "WAIT_SECONDS", 0.01)
    caplog.set_level("INFO", "slimcast_server")
    old = site.publish(1)
    with ThreadPoolExecutor(1) as pool, leases.collecting(open_writable(site.store), NAME):
        waiting = pool.submit(site.publish, 2)
        wait_for(lambda: "Waiting for" in caplog.text, "the publisher")
        assert site.roles() == {old: "stable"}
    assert site.roles()[waiting.result()] == "stable"


@pytest.mark.parametrize("role", ["publish", "gc"])
def test_a_lease_dated_in_the_future_blocks_nobody(site, role):
    site.publish(1)
    lease = Path(site.store, f"models/model/leases/{role}-0")
    lease.touch()
    os.utime(lease, (0, time.time() + 86_400))
    publishing.gc(site.store, NAME)
    assert not lease.exists()


def test_a_lease_is_renewed_and_a_lapsed_one_commits_nothing(site, monkeypatch):
    old = site.publish(1)
    monkeypatch.setattr(leases, "RENEW_SECONDS", 0.01)
    with leases.publishing(open_writable(site.store), NAME) as lease:
        os.utime(path := Path(site.store, lease.key), (0, 0))
        assert wait_for(lambda: path.stat().st_mtime, "a renewal")
    monkeypatch.setattr(leases, "GIVE_UP_SECONDS", -1)
    with pytest.raises(BusyError, match="lost"):
        site.publish(2)
    assert site.roles() == {old: "stable"}


def test_a_copy_of_a_folder_store_serves_as_it_is(site):
    release = site.publish(1)
    site.store = shutil.copytree(site.store, site.folder / "usb stick")
    assert site.update().release == release


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 4), st.sampled_from([0, 10, 100]))))
def test_no_run_of_changes_loses_a_release_or_leaves_a_channel_without_one(steps):
    releases = [Release(Blob(str(n) * 64, 1), 1, Blob("0" * 64, 1)) for n in range(5)]
    history, offered = ChannelHistory().offering(releases[0], 100), {releases[0]}
    for number, percent in steps:
        if percent == 100 or (percent and releases[number] != history.stable):
            history = history.offering(releases[number], percent)
            offered.add(releases[number])
        elif history.rollout or history.first("superseded"):
            history = history.withdrawing(history.first("candidate") or history.first("stable"))
        roles = [item.role for item in history.items]
        assert (roles.count("stable"), len(roles)) == (1, len(offered))
        assert roles.count("candidate") <= 1


def test_the_golden_history():
    data = (GOLDEN / "store/history.json").read_bytes()
    history = ChannelHistory(decode(data, Page, "The history").items)
    assert (history.stable, history.rollout) == (RECORD.stable, RECORD.candidate)


def test_the_golden_pages(tmp_path, monkeypatch):
    monkeypatch.setattr(history_pages, "PAGE_ITEMS", 1)
    history = ChannelHistory(decode((GOLDEN / "store/history.json").read_bytes(), Page, "It").items)
    with open_blobs(open_writable(tmp_path), NAME) as blobs:
        newest = history_pages.write_history(blobs, history, ())
        assert blobs.get(newest).read_bytes() == (GOLDEN / "store/history-2.json").read_bytes()
        record = msgspec.structs.replace(RECORD, history=newest)
        assert history_pages.read_history(blobs, record)[0] == history
