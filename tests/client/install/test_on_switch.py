"""`current`, and the command that tells other programs of a switch."""

import errno
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from slimcast_client import HealthCheck, OnSwitch, errors
from slimcast_client.system.disk import locked
from slimcast_codec.files import file_sha256
from tests.support.repository import Repository

pytestmark = pytest.mark.usefixtures("no_child")
TELL = 'sha256sum < "$SLIMCAST_CURRENT/model.onnx" >> told; test ! -e fail'


@pytest.fixture
def repo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("told").touch()
    return Repository(tmp_path)


def told(*releases):
    """Whether the command has seen just these releases under `current`, since the last call."""
    seen = Path("told").read_text().replace("-", "").split()
    Path("told").write_text("")
    return seen == [release.model.sha256 for release in releases]


def install(repo, seed, script=TELL):
    release = repo.publish(seed)
    repo.update(on_switch=OnSwitch(["sh", "-c", script]))
    return release


def test_it_runs_after_updates_rollbacks_and_repairs_and_only_then(repo):
    first, second = install(repo, 1), repo.install(2)
    repo.update()
    repo.device.path("model")
    assert told(first, second)
    repo.device.rollback("model")
    assert told(first)
    for mend in (repo.update, lambda: repo.device.path("model")):
        repo.device.path("model").write_bytes(b"rot")
        mend()
        assert told(first)
    repo.publish(3)
    repo.update(on_switch=OnSwitch(()))
    assert told()


def test_it_runs_before_the_health_check_and_again_when_that_fails(repo):
    first, second = install(repo, 1), repo.publish(2)
    with pytest.raises(errors.UnhealthyError):
        repo.update(health=HealthCheck(["sh", "-c", f"! grep -q {second.model.sha256} told"]))
    assert told(first, second, first)


def test_the_health_check_waits_until_it_has_succeeded(repo):
    first, second = install(repo, 1), repo.publish(2)
    check = HealthCheck(["sh", "-c", "touch judged; false"])
    Path("fail").touch()
    for _ in range(2):
        with pytest.raises(errors.OnSwitchError):
            repo.update(health=check)
    assert repo.serves(second) and not Path("judged").exists()
    Path("fail").unlink()
    with pytest.raises(errors.UnhealthyError):
        repo.update(health=check)
    assert repo.serves(first)


def test_a_release_on_trial_for_which_it_keeps_failing_is_taken_back(repo):
    first, second = repo.install(1), repo.publish(2)
    reload = OnSwitch(["sh", "-c", f'{TELL}; test "$SLIMCAST_RELEASE" != {second.id}'])
    for error in (errors.OnSwitchError, errors.OnSwitchError, errors.UnhealthyError):
        with pytest.raises(error, match="on-switch"):
            repo.update(health=HealthCheck(["true"]), on_switch=reload)
    assert repo.serves(first) and told(second, second, second, first)
    with pytest.raises(errors.FailedBeforeError):
        repo.update()
    assert repo.serves(first)


def test_a_first_release_stays_on_trial_however_long_it_fails(repo):
    first, reload = repo.publish(1), OnSwitch(["test", "-e", "ready"])
    for _ in range(5):
        with pytest.raises(errors.OnSwitchError):
            repo.update(health=HealthCheck(["true"]), on_switch=reload)
    Path("ready").touch()
    repo.update()
    assert repo.serves(first) and repo.device.status("model").standing == "current"


def test_the_health_check_waits_while_another_process_runs_it(repo):
    install(repo, 1), repo.publish(2)
    lock = repo.device.folder("model").path / "on-switch.lock"
    with locked(lock), pytest.raises(errors.UnhealthyError, match="has not run yet"):
        repo.update(health=HealthCheck(["true"]))
    assert repo.update().outcome == "current"


def test_a_release_that_never_passed_is_not_one_to_go_back_to(repo):
    first, check = install(repo, 1), HealthCheck(["false"])
    Path("fail").touch()
    for seed in (2, 3):
        repo.publish(seed)
        with pytest.raises(errors.OnSwitchError):
            repo.update(health=check)
    Path("fail").unlink()
    with pytest.raises(errors.UnhealthyError):
        repo.update(health=check)
    assert repo.serves(first)


def test_a_failure_is_reported_and_tried_again_and_blocks_no_release(repo):
    Path("fail").touch()
    with pytest.raises(errors.OnSwitchError, match="code 1"):
        install(repo, 1)
    first, second = repo.release(1), repo.publish(2)
    with pytest.raises(errors.OnSwitchError):
        repo.update()
    assert repo.serves(second) and repo.device.status("model").standing == "failed"
    Path("fail").unlink()
    repo.update()
    assert told(first, first, second, second)
    assert repo.device.status("model").standing == "current"


def test_it_runs_again_after_the_device_went_down_even_offline(repo):
    first, _ = repo.install(1), repo.install(2)
    crash = f"test -e crashed || {{ touch crashed; kill -9 $PPID; exit; }}; {TELL}"
    command = [sys.executable, "-m", "slimcast_client"]
    options = ["--on-switch", shlex.join(["sh", "-c", crash])]
    subprocess.run([*command, *repo.update_arguments(), *options], check=True)
    assert subprocess.run([*command, "rollback", "model", "--dir", "device"]).returncode == -9
    assert told()
    with pytest.raises(errors.NoStoreError):
        repo.update(repo.folder / "absent")
    assert told(first)


@pytest.mark.parametrize("kind", [OnSwitch, HealthCheck])
@pytest.mark.parametrize("interpreter", ["/bin/sh", "/usr/bin/env sh"])
def test_a_script_with_windows_line_ends_is_refused_before_any_switch(tmp_path, kind, interpreter):
    (script := tmp_path / "script").touch(0o755)
    script.write_bytes(f"#!{interpreter}\r\ntrue\r\n".encode())
    with pytest.raises(errors.SettingError, match="Windows line ends"):
        kind([str(script)])
    script.write_text(f"#!{interpreter}\ntrue\n")
    assert kind([str(script)]).command


def test_a_label_stays_text_and_the_command_is_its_owners_alone(repo, monkeypatch):
    repo.install(1)
    repo.offer(replace(repo.release(2), label="$(touch ran)"))
    repo.update(on_switch=OnSwitch(["sh", "-c", 'echo "$SLIMCAST_LABEL" >> told']))
    assert repo.files("on-switch.json")[0].stat().st_mode & 0o077 == 0
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    repo.device.rollback("model")
    assert Path("told").read_text() == "$(touch ran)\n" and not Path("ran").exists()


@pytest.mark.parametrize("left", ["nothing", "the release before", "a copy"])
def test_current_is_put_right(repo, left):
    first, second = repo.install(1), repo.install(2)
    folder = repo.device.folder("model")
    for mend in (repo.update, lambda: repo.device.path("model")):
        folder.current.unlink()
        if left == "a copy":
            shutil.copytree(folder.release(first.id), folder.current)
        elif left != "nothing":
            folder.current.symlink_to(folder.release(first.id))
        mend()
        assert file_sha256(folder.current / "model.onnx") == second.model.sha256
    moved = shutil.move(str(repo.device.directory), "elsewhere")
    assert Path(moved, "models/model/current/model.onnx").is_file()


def test_a_file_system_without_links_still_updates(repo, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "symlink_to", refuse)
    assert repo.serves(repo.install())
