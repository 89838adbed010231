"""What a device does with a release once it can reach the store."""

import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from msgspec.structs import replace

from slimcast_client import HealthCheck, OnSwitch, errors
from slimcast_client.install import contents, updater
from slimcast_client.runtimes import (
    Prepared,
    ReleaseRejectedError,
    ResourcesError,
    RuntimeUnavailableError,
)
from slimcast_client.serving import live
from slimcast_codec.errors import ChecksumError, UnsupportedVersionError
from slimcast_codec.releases.records import KeyList, Rollout
from slimcast_codec.releases.signing import SigningKey
from slimcast_codec.releases.trust import ReplayError, UntrustedKeyError, WrongChannelError
from tests.support.repository import Repository

TRIES, TRIAL_RUNS = 5, 3  # as docs/reference/updates.md promises
quick = pytest.mark.usefixtures("no_child")
WELL, SICK = HealthCheck(["true"]), HealthCheck(["false"])
IMAGE = np.random.default_rng(0).random((1, 3, 16, 16), np.float32)


@pytest.fixture
def repo(tmp_path):
    return Repository(tmp_path)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def python(code, **options):
    return HealthCheck([sys.executable, "-c", code], **options)


def cut_short(repo, **options):
    """Update, and go down as the first of the user's commands starts."""
    killed = mock.patch("subprocess.Popen", side_effect=KeyboardInterrupt)
    with killed, pytest.raises(KeyboardInterrupt):
        repo.update(**options)


def test_a_first_install_and_nothing_new(repo):
    release = repo.publish()
    first = repo.update()
    assert (first.outcome, first.downloaded_bytes) == ("installed", release.package.size)
    assert repo.serves(release)
    assert repo.device.load("model")(IMAGE).shape == (1, 10)
    written = [path.stat().st_mtime_ns for path in repo.files()]
    assert repo.update().outcome == "current"
    assert [path.stat().st_mtime_ns for path in repo.files()] == written


@quick
def test_a_wrong_key_another_channel_and_a_replay_change_nothing(repo):
    first = repo.install(1)
    old_record = repo.record_path.read_bytes()
    second = repo.install(2)
    repo.record_path.write_bytes(old_record)
    with pytest.raises(ReplayError):
        repo.update()
    repo.offer(first, channel="beta")
    with pytest.raises(WrongChannelError):
        repo.update()
    repo.key = SigningKey.generate()
    repo.offer(first)
    with pytest.raises(UntrustedKeyError):
        repo.update()
    assert repo.serves(second)
    assert "does not trust" in repo.device.status("model").error


@quick
def test_altered_bytes_are_refused_until_the_store_is_mended(repo):
    old, new = repo.install(1), repo.publish(2)
    flip_a_bit(repo.blob_path(new.package))
    for _ in range(TRIES + 1):
        with pytest.raises(errors.AlteredError):
            repo.update()
    assert repo.serves(old)
    flip_a_bit(repo.blob_path(new.package))
    repo.update()
    assert repo.serves(new)


@quick
def test_a_package_that_is_not_the_signed_model(repo):
    old = repo.install(1)
    repo.offer(replace(repo.release(2), model=old.model))
    with pytest.raises(ChecksumError):
        repo.update()
    assert repo.serves(old)


@quick
def test_a_revocation_sticks_even_when_its_record_is_refused(repo):
    root = SigningKey.generate()
    (repo.folder / "root.pub").write_bytes(root.public_pem())
    repo.install(1)
    repo.key_list = root.sign(KeyList(1, (SigningKey.generate().public,)))
    stolen = repo.offer(repo.release(2), epoch=1)
    with pytest.raises(UntrustedKeyError):
        repo.update(root=repo.folder / "root.pub")
    repo.key_list = None
    repo.offer(stolen, epoch=1)
    with pytest.raises(UntrustedKeyError):
        repo.update()


@quick
def test_a_revocation_counts_for_every_model_of_the_device(repo):
    root, other = SigningKey.generate(), Repository(repo.folder, "other")
    (repo.folder / "root.pub").write_bytes(root.public_pem())
    repo.key_list = root.sign(KeyList(2, (repo.key.public,)))
    repo.offer(repo.release(), epoch=2)
    repo.update(root=repo.folder / "root.pub")
    for key_list in (None, root.sign(KeyList(1, (other.key.public,)))):
        other.key_list = key_list
        other.offer(other.release(), epoch=1)
        with pytest.raises(UntrustedKeyError, match="another model"):
            other.update(root=repo.folder / "root.pub")


def test_a_failed_self_test_is_not_activated_not_retried_and_reported(repo):
    old, bad = repo.install(1), repo.publish(2, failing_self_test=True)
    with pytest.raises(ReleaseRejectedError):
        repo.update()
    repo.offer(bad)  # a new sequence does not make it new content
    repo.blob_path(bad.package).unlink()
    with pytest.raises(errors.FailedBeforeError, match="self-test"):
        repo.update()
    status = repo.device.status("model")
    assert (status.standing, status.failures[0].release) == ("failed", bad.id)
    assert repo.serves(old)
    assert len(repo.files("model.onnx")) == 1
    assert repo.serves(repo.install(3))
    assert repo.device.status("model").standing == "current"


@pytest.mark.parametrize(
    ("error", "tries"), [(ResourcesError, TRIES), (RuntimeUnavailableError, TRIES + 3)]
)
def test_passing_causes_get_more_tries_and_no_second_download(repo, monkeypatch, error, tries):
    def prepare(*_, **__):
        calls.append(1)
        raise error("Not now.")

    calls, release = [], repo.publish()
    monkeypatch.setattr(updater, "prepare", prepare)
    for _ in range(TRIES + 3):
        with pytest.raises((error, errors.FailedBeforeError)):
            repo.update()
    assert len(calls) == tries
    monkeypatch.setattr(updater, "prepare", lambda *_, **__: Prepared("cpu"))
    assert repo.update(retry=True).downloaded_bytes == 0
    assert repo.serves(release)


def test_the_serving_runtime_is_passed_on_and_a_named_one_is_prepared(repo, monkeypatch):
    def prepare(release, *, runtime, cache, previous, check):
        asked.append((runtime, previous))
        return Prepared("cuda" if runtime == "auto" else runtime)

    asked = []
    monkeypatch.setattr(updater, "prepare", prepare)
    first, _ = repo.install(1), repo.install(2)
    assert repo.update(runtime="cpu").runtime == "cpu"
    assert asked == [("auto", None), ("auto", "cuda"), ("cpu", "cuda")]
    assert repo.device.status("model").previous == first.id


def test_a_rejection_counts_only_for_the_runtime_that_was_asked_for(repo, monkeypatch):
    def prepare(release, *, runtime, **_):
        if runtime == "cuda":
            raise ReleaseRejectedError("Not on cuda.")
        return Prepared("cpu")

    monkeypatch.setattr(updater, "prepare", prepare)
    first = repo.install(1)
    for release in (first, repo.release(2), first):
        repo.offer(release)
        with pytest.raises(ReleaseRejectedError):
            repo.update(runtime="cuda")
        if release is not first:
            with pytest.raises(errors.FailedBeforeError):
                repo.update(runtime="cuda")
        assert repo.update().release == release.id
        assert repo.device.status("model").standing == "current"


@quick
def test_faults_of_the_store_use_up_no_tries_for_memory(repo):
    release = repo.publish()
    flip_a_bit(repo.blob_path(release.package))
    for _ in range(TRIES):
        with pytest.raises(errors.AlteredError):
            repo.update()
    flip_a_bit(repo.blob_path(release.package))
    short = mock.patch.object(updater, "prepare", side_effect=MemoryError)
    with short, pytest.raises(ResourcesError):
        repo.update()
    assert repo.update().release == release.id


@quick
def test_a_withdrawn_release_is_left_even_if_the_next_one_fails(repo):
    good, bad = repo.install(1), repo.install(2)
    new = repo.offer(repo.release(3), withdrawn=(bad.id,))
    flip_a_bit(repo.blob_path(new.package))
    with pytest.raises(errors.AlteredError):
        repo.update()
    assert repo.serves(good)


@quick
def test_a_device_that_0_2_0_left_on_a_withdrawn_release_recovers(repo):
    good, bad = repo.install(1), repo.install(2)
    repo.device.folder("model").change(lambda state: state.failing(good.id, "Unwell.", "release"))
    repo.offer(good, withdrawn=(bad.id,))
    assert repo.update().release == good.id


@quick
def test_a_full_disk_is_noticed_before_the_download(repo, monkeypatch):
    old, new = repo.install(1), repo.publish(2)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
        with pytest.raises(errors.DiskFullError, match="free some space"):
            repo.update()
    assert repo.serves(old)
    assert repo.update().downloaded_bytes == new.package.size


@quick
def test_a_newer_format_is_refused_before_the_download(repo):
    repo.install(1)
    new = repo.offer(replace(repo.release(2), package_format=99))
    repo.blob_path(new.package).unlink()
    with pytest.raises(UnsupportedVersionError):
        repo.update()
    assert "upgrade" in repo.device.status("model").error


@quick
def test_a_rollback_is_offline_and_holds_until_a_newer_release(repo):
    first, second = repo.install(1), repo.install(2)
    repo.store.rename(repo.folder / "away")
    assert repo.device.rollback("model").standing == "held"
    (repo.folder / "away").rename(repo.store)
    repo.offer(second)
    assert repo.update().outcome == "held"
    assert repo.serves(first)
    with pytest.raises(errors.NotInstalledError, match="no earlier release"):
        repo.device.rollback("model")
    assert repo.serves(repo.install(3))
    assert repo.device.status("model").previous == first.id


@quick
def test_going_back_and_forth_downloads_nothing(repo):
    first, second = repo.install(1), repo.install(2)
    repo.device.rollback("model")
    assert repo.update(retry=True).downloaded_bytes == 0
    assert repo.serves(second)
    repo.offer(first)
    assert repo.update().downloaded_bytes == 0
    assert repo.serves(first)


@quick
def test_a_release_that_the_channel_went_back_from_never_returns(repo):
    first, _ = repo.install(1), repo.install(2)
    repo.offer(first)
    repo.update()
    with pytest.raises(errors.NotInstalledError, match="withdrawn"):
        repo.device.rollback("model")
    shutil.rmtree(repo.device.path("model").parent)
    with pytest.raises(errors.NoStoreError):
        repo.update(repo.folder / "absent")
    assert repo.device.status("model").release == first.id


@quick
def test_a_device_is_not_held_on_a_withdrawn_release(repo):
    first, second = repo.install(1), repo.install(2)
    repo.device.rollback("model")
    repo.offer(second, withdrawn=(first.id,))
    assert repo.update().release == second.id


@quick
def test_a_mistyped_name_leaves_nothing(repo):
    repo.install()
    with pytest.raises(errors.MissingError):
        repo.device.update(repo.store, "modle", trust=repo.pub)
    assert repo.device.names() == ["model"]


@quick
def test_a_rollback_does_not_wait_for_a_download(repo):
    first, _, third = repo.install(1), repo.install(2), repo.publish(3)

    def roll_back(done, size):
        if done == 0:
            assert repo.device.rollback("model").release == first.id

    repo.update(progress=roll_back)
    assert repo.serves(third)
    assert repo.device.status("model").previous == first.id


@quick
def test_old_files_are_cleaned_up_and_a_strangers_are_not(repo):
    repo.install(1)
    folder = repo.device.folder("model")
    folder.release("f" * 64).mkdir()
    for leftover in (folder.release("f" * 64) / "x.part", folder.path / ".x.tmp"):
        leftover.touch()
    folder.release("notes.txt").touch()
    kept = {repo.install(seed).id for seed in (2, 3)}
    assert {path.name for path in folder.release("").iterdir()} == {*kept, "notes.txt"}
    assert repo.files("*.tmp") == []


@quick
def test_two_updaters_do_the_work_once(repo):
    release, start = repo.publish(width=200), threading.Barrier(4)

    def update(_):
        start.wait()
        return repo.update()

    with ThreadPoolExecutor(4) as pool:
        updates = list(pool.map(update, range(4)))
    assert sorted(update.outcome for update in updates) == ["current"] * 3 + ["installed"]
    assert sum(update.downloaded_bytes for update in updates) == release.package.size


@quick
def test_one_device_holds_several_models(repo):
    other = Repository(repo.folder, "other")
    mine, theirs = repo.install(1), other.install(2)
    for seed in (3, 4):
        mine = repo.install(seed)
    assert repo.serves(mine) and other.serves(theirs)
    assert repo.device.names() == ["model", "other"]


@quick
def test_an_application_runs_through_updates_and_takes_the_new_one_when_it_asks(repo):
    repo.install(1)
    model, path = repo.device.load("model"), repo.device.path("model")
    before = model(IMAGE)
    assert not model.refresh()
    repo.install(2)
    newest = repo.install(3)
    assert not path.exists()
    assert np.array_equal(model(IMAGE), before)
    assert model.refresh() and not model.refresh()
    assert model.release == newest.id
    assert np.array_equal(model(IMAGE), repo.device.load("model")(IMAGE))
    assert not np.allclose(model(IMAGE), before)


@quick
def test_an_application_keeps_its_model_when_the_new_one_will_not_load(repo, caplog):
    first = repo.install(1)
    model = repo.device.load("model")
    before = model(IMAGE)
    repo.install(2, failing_self_test=True)
    assert not model.refresh() and not model.refresh()
    assert caplog.text.count("stays on the release") == 1
    assert model.release == first.id
    assert np.array_equal(model(IMAGE), before)


@quick
@pytest.mark.parametrize("error", [OSError(24, "Too many"), ResourcesError("No."), MemoryError()])
def test_an_application_tries_again_after_a_passing_error(repo, caplog, error):
    repo.install(1)
    model, new = repo.device.load("model"), repo.install(2)
    with mock.patch.object(live, "Model", side_effect=error):
        assert not model.refresh() and not model.refresh()
    assert model.refresh() and model.release == new.id
    assert caplog.text.count("stays on the release") == 1


@quick
def test_an_application_spends_little_time_on_an_error_that_lasts(repo, monkeypatch):
    def load_for_a_second(*_, **__):
        clock.now += 1
        raise ResourcesError("No.")

    repo.install(1)
    model, clock = repo.device.load("model"), SimpleNamespace(now=0)
    repo.install(2)
    monkeypatch.setattr(live, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with mock.patch.object(live, "Model", side_effect=load_for_a_second) as load:
        while clock.now < 600:
            clock.now += 1
            assert not model.refresh()
    assert 5 < load.call_count < 15
    clock.now += 200
    assert model.refresh()


@quick
def test_only_the_devices_in_a_rollout_take_it(repo):
    old, new = repo.release(1), repo.release(2)
    rollout = Rollout(new, 50, "salt")
    repo.offer(old, candidate=rollout)
    ids = [f"unit-{number}" for number in range(8)]
    taken = [repo.update(device_id=each).release == new.id for each in ids]
    assert taken == [rollout.includes(each) for each in ids]
    assert set(taken) == {True, False}


@quick
class TestPatches:
    def test_a_chain_ends_with_the_bytes_of_a_fresh_device(self, repo):
        release = repo.install(width=100)
        for tweak in (1, 2, 3):
            release = repo.publish(width=100, tweak=tweak, base=release)
            update = repo.update()
            assert (update.patched, update.downloaded_bytes) == (True, release.patches[0].blob.size)
            assert repo.serves(release)

    def test_a_device_without_the_base_takes_the_package(self, repo):
        repo.install(5)
        release = repo.publish(width=100, tweak=1, base=repo.release(width=100))
        assert repo.update().downloaded_bytes == release.package.size

    @pytest.mark.parametrize("fault", ["missing", "altered", "of another model", "damaged base"])
    def test_a_failed_patch_falls_back_to_the_package(self, repo, fault):
        base = repo.install(width=100)
        release = repo.publish(width=100, tweak=1, base=base)
        if fault == "missing":
            repo.blob_path(release.patches[0].blob).unlink()
        elif fault == "altered":
            flip_a_bit(repo.blob_path(release.patches[0].blob))
        elif fault == "damaged base":
            flip_a_bit(repo.files("package.slim")[0])
        else:
            repo.offer(
                replace(release, patches=repo.release(width=100, tweak=2, base=base).patches)
            )
        assert not repo.update().patched
        assert repo.serves(release)
        assert repo.files("*.part") == []


@quick
class TestHealth:
    def test_it_sees_the_new_release_active(self, repo):
        repo.install(1)
        new = repo.publish(2)
        check = (
            "import os; from slimcast_client import Device; e = os.environ\n"
            "path = Device(e['SLIMCAST_DIR']).path(e['SLIMCAST_NAME'])\n"
            "assert str(path) == e['SLIMCAST_MODEL']\n"
            f"assert {new.id!r} in e['SLIMCAST_MODEL']"
        )
        repo.update(health=python(check))
        assert repo.update(health=python("exit(1)")).outcome == "current"

    @pytest.mark.parametrize(
        ("check", "cause"),
        [
            (python("exit(3)"), "code 3"),
            (python("import time; time.sleep(600)", timeout=0.2), "0.2"),
        ],
    )
    def test_a_failure_puts_everything_back(self, repo, check, cause):
        first, second, _ = repo.install(1), repo.install(2), repo.publish(3)
        with pytest.raises(errors.UnhealthyError, match=cause):
            repo.update(health=check)
        with pytest.raises(errors.FailedBeforeError):
            repo.update(health=check)
        assert repo.serves(second)
        repo.device.rollback("model")
        assert repo.serves(first)

    def test_a_check_that_was_cut_short_is_run_again_even_offline(self, repo):
        old, new = repo.install(1), repo.publish(2)
        update = [sys.executable, "-m", "slimcast_client", *repo.update_arguments()]
        assert subprocess.run([*update, "--health", "sh -c 'kill -9 $PPID'"]).returncode == -9
        assert repo.serves(new)
        with pytest.raises(errors.UnhealthyError):
            repo.update(repo.folder / "absent", health=python("exit(1)"))
        assert repo.serves(old)

    def test_an_update_that_does_not_name_it_finishes_a_trial_and_starts_none(self, repo):
        old, _ = repo.install(1), repo.publish(2)
        cut_short(repo, health=SICK)
        assert repo.device.status("model").standing == "pending"
        with pytest.raises(errors.UnhealthyError):
            repo.update()
        assert repo.serves(old) and repo.serves(repo.install(3))
        assert repo.files("health.json")[0].stat().st_mode & 0o077 == 0

    def test_a_trial_whose_command_is_unknown_stays_open(self, repo):
        repo.publish()
        cut_short(repo, health=SICK)
        repo.files("health.json")[0].unlink()  # as in a folder that 0.2.0 wrote
        with pytest.raises(errors.UnhealthyError, match="--health"):
            repo.update()
        repo.update(health=WELL)
        assert repo.device.status("model").standing == "current"

    @pytest.mark.parametrize("hooks", [{}, {"on_switch": OnSwitch(["true"])}])
    def test_a_release_that_keeps_taking_the_device_down_is_taken_back(self, repo, hooks):
        old, _ = repo.install(1), repo.publish(2)
        for _ in range(TRIAL_RUNS):
            cut_short(repo, health=WELL, **hooks)
        with pytest.raises(errors.UnhealthyError, match="cut short"):
            repo.update(health=WELL)
        assert repo.serves(old)

    def test_a_failure_never_brings_a_withdrawn_release_back(self, repo):
        good, bad = repo.install(1), repo.install(2)
        repo.offer(good, withdrawn=(bad.id,))
        for _ in range(TRIAL_RUNS + 1):
            with pytest.raises(errors.UnhealthyError, match="stays"):
                repo.update(health=SICK)
            assert repo.serves(good) and repo.device.status("model").standing == "failed"
        repo.update(health=WELL)
        assert repo.device.status("model").standing == "current"

    def test_a_failure_passes_over_a_withdrawn_release(self, repo):
        good, bad = repo.install(1), repo.install(2)
        repo.offer(repo.release(3), withdrawn=(bad.id,))
        with pytest.raises(errors.UnhealthyError):
            repo.update(health=SICK)
        assert repo.serves(good)

    def test_a_failure_goes_back_to_the_stable_release_from_an_older_candidate(self, repo):
        older, stable = repo.install(1), repo.install(2)
        repo.offer(stable, candidate=Rollout(older, 99.99, "salt"))
        with pytest.raises(errors.UnhealthyError):
            repo.update(health=SICK, device_id="unit-7")
        assert repo.serves(stable)

    def test_a_failure_does_not_go_back_to_a_lost_release(self, repo):
        old, new = repo.install(1), repo.publish(2)
        cut_short(repo, health=SICK)
        shutil.rmtree(repo.device.folder("model").release(old.id))
        with pytest.raises(errors.UnhealthyError, match="stays"):
            repo.update()
        assert repo.serves(new)

    def test_a_failure_leaves_the_devices_own_rollback_in_force(self, repo):
        first, second = repo.install(1), repo.install(2)
        repo.device.rollback("model")
        repo.publish(3)
        with pytest.raises(errors.UnhealthyError):
            repo.update(health=SICK)
        repo.offer(second)
        assert repo.update().outcome == "held" and repo.serves(first)

    def test_an_old_trial_that_fails_holds_no_new_release_back(self, repo):
        first, _ = repo.install(1), repo.publish(2)
        cut_short(repo, health=SICK)
        third = repo.publish(3)
        repo.update(health=HealthCheck(["sh", "-c", f"test $SLIMCAST_RELEASE = {third.id}"]))
        assert repo.serves(third) and repo.device.status("model").previous == first.id

    def test_a_command_that_cannot_start_does_not_fail_the_release_for_good(self, repo):
        old, new = repo.install(1), repo.publish(2)
        (script := repo.folder / "check").touch(0o755)
        script.write_text("true\n")
        with pytest.raises(errors.UnhealthyError, match="could not be started"):
            repo.update(health=HealthCheck([str(script)]))
        assert repo.serves(old)
        script.write_text("#!/bin/sh\ntrue\n")
        assert repo.update(health=HealthCheck([str(script)])).release == new.id

    def test_a_mistyped_command_blames_no_release(self):
        with pytest.raises(errors.SettingError, match="not a program"):
            HealthCheck(["no-such-program"])


@quick
class TestDamage:
    @pytest.mark.parametrize("damage", [flip_a_bit, lambda path: path.unlink()])
    def test_a_model_is_rebuilt_offline(self, repo, damage):
        release = repo.install()
        for mend in (lambda: repo.device.path("model"), repo.update):
            damage(repo.files("model.onnx")[0])
            assert repo.device.status("model").standing == "damaged"
            mend()
            assert repo.serves(release)
        assert repo.update().downloaded_bytes == 0

    def test_a_damaged_package_does_not_undo_a_rollback(self, repo):
        first, _ = repo.install(1), repo.install(2)
        flip_a_bit(repo.device.rollback("model").path.with_name("package.slim"))
        assert repo.update().outcome == "held"
        assert repo.serves(first)

    @pytest.mark.parametrize("also", [None, "model.onnx", "manifest.json.zst"])
    def test_a_package_is_fetched_again(self, repo, also):
        release = repo.install()
        flip_a_bit(repo.files("package.slim")[0])
        if also:
            flip_a_bit(repo.files(also)[0])
            with pytest.raises(errors.DamagedError):
                repo.device.load("model")
        else:
            assert repo.device.load("model")(IMAGE).shape == (1, 10)
        assert repo.update().downloaded_bytes == release.package.size
        assert repo.device.status("model").standing == "current"

    def test_a_lost_release_gives_way_to_the_previous_one_until_the_store_is_back(self, repo):
        first, second = repo.install(1), repo.install(2)
        shutil.rmtree(repo.device.path("model").parent)
        with pytest.raises(errors.NoStoreError):
            repo.update(repo.folder / "absent")
        assert repo.serves(first)
        repo.update()
        assert repo.serves(second)

    def test_a_lost_release_does_not_give_way_to_one_that_was_just_withdrawn(self, repo):
        first, second = repo.install(1), repo.install(2)
        shutil.rmtree(repo.device.path("model").parent)
        repo.blob_path(repo.offer(second, withdrawn=(first.id,)).package).unlink()
        with pytest.raises(errors.MissingError):
            repo.update()
        assert repo.device.status("model").release == second.id

    def test_a_damaged_previous_release_is_not_rolled_back_to(self, repo):
        first, second = repo.install(1), repo.install(2)
        shutil.rmtree(repo.device.folder("model").release(first.id))
        with pytest.raises(errors.DamagedError):
            repo.device.rollback("model")
        assert repo.serves(second)

    @pytest.mark.parametrize("file", ["state.json", "state.copy.json"])
    @pytest.mark.parametrize("damage", [flip_a_bit, lambda path: path.write_bytes(b"")])
    def test_one_state_file_loses_nothing(self, repo, file, damage):
        release = repo.install()
        (path,) = repo.files(file)
        whole = path.read_bytes()
        damage(path)
        assert repo.serves(release)
        assert repo.update().outcome == "current"
        assert path.read_bytes() == whole

    def test_both_state_files_cost_no_download(self, repo):
        release = repo.install()
        for path in repo.files("state*.json"):
            path.write_bytes(b"\0" * 100)
        assert repo.update().downloaded_bytes == 0
        assert repo.serves(release)

    def test_a_reader_without_write_permission_is_told_what_to_do(self, repo, monkeypatch):
        def refuse(*_):
            raise PermissionError

        repo.install()
        flip_a_bit(repo.files("model.onnx")[0])
        monkeypatch.setattr(contents, "rebuild_model", refuse)
        with pytest.raises(errors.DamagedError, match="update"):
            repo.device.path("model")
