"""A disk that fails, or loses power, at each write, sync and rename of an update."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import pytest

from slimcast_client import SlimcastError
from slimcast_client.errors import DiskFullError
from slimcast_client.system.disk import replace_or_overwrite
from tests.support.repository import Repository


class WatchedFile:
    def __init__(self, file, step):
        self._file, self._step = file, step

    def write(self, data):
        self._step("write", os.fstat(self._file.fileno()).st_ino)
        return self._file.write(data)

    def __getattr__(self, name):
        return getattr(self._file, name)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()


def watch(patch, step):
    """Call `step(kind, inode, path)` before each operation that changes the disk."""
    fsync, fdopen, path_open, replace, mkdir = (
        os.fsync,
        os.fdopen,
        Path.open,
        Path.replace,
        Path.mkdir,
    )

    def watched_fsync(descriptor):
        step("sync", os.fstat(descriptor).st_ino)
        fsync(descriptor)

    def watched_replace(source, target):
        step("rename", source.stat().st_ino, target)
        return replace(source, target)

    def watched_mkdir(path, **options):
        step("mkdir", None, path)
        mkdir(path, **options)

    patch.setattr(os, "fsync", watched_fsync)
    patch.setattr(os, "fdopen", lambda *args: WatchedFile(fdopen(*args), step))
    patch.setattr(Path, "open", lambda *args, **kw: WatchedFile(path_open(*args, **kw), step))
    patch.setattr(Path, "replace", watched_replace)
    patch.setattr(Path, "mkdir", watched_mkdir)


@pytest.fixture(params=["package", "patch"])
def repo(request, tmp_path, no_child):
    repo = Repository(tmp_path)
    repo.install(1)
    repo.old = repo.install(width=64)
    repo.new = repo.publish(width=64, tweak=1, base=repo.old if request.param == "patch" else None)
    return repo


@pytest.mark.parametrize("lasts", [False, True], ids=["once", "from then on"])
def test_a_failure_at_every_step_leaves_a_whole_model_and_the_next_update_ends(
    repo, monkeypatch, lasts
):
    def step(kind, *_):
        number = next(steps)
        if number == failing or (lasts and number > failing):
            kinds.add(kind)
            raise OSError(errno.ENOSPC, "No space left on device")

    before, kinds = shutil.copytree(repo.device.directory, repo.folder / "before"), set()
    for failing in itertools.count():
        steps = itertools.count()
        with monkeypatch.context() as patch:
            watch(patch, step)
            try:
                repo.update()
            except SlimcastError as error:
                assert isinstance(error, DiskFullError)
        assert repo.serves(repo.old) or repo.serves(repo.new)
        repo.update()
        assert repo.serves(repo.new)
        assert repo.device.status("model").previous == repo.old.id
        assert len(repo.files()) == 10, repo.files()
        if next(steps) <= failing:
            break
        shutil.rmtree(repo.device.directory)
        shutil.copytree(before, repo.device.directory)
    assert kinds == {"write", "sync", "rename", "mkdir"}


@pytest.fixture
def full_disk(repo, monkeypatch):
    """The device has two releases, and no file can be made."""

    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    repo.update()
    monkeypatch.setattr("slimcast_client.system.disk.atomic_write", refuse)
    monkeypatch.setattr(Path, "symlink_to", refuse)


@pytest.mark.usefixtures("full_disk")
def test_a_rollback_needs_no_free_space(repo):
    sizes = [path.stat().st_size for path in repo.files()]
    repo.device.rollback("model")
    assert repo.serves(repo.old)
    assert repo.device.folder("model").current.resolve().name == repo.old.id
    assert repo.update().outcome == "held"
    assert [path.stat().st_size for path in repo.files()] == sizes


@pytest.mark.usefixtures("full_disk")
@pytest.mark.parametrize("damaged", [None, "state.json", "state.copy.json"])
@pytest.mark.parametrize("torn", [0, 1])
def test_a_power_cut_in_such_a_rollback_leaves_a_whole_state(repo, monkeypatch, damaged, torn):
    def write(path, text, spare):
        if next(writes) == torn:
            path.write_bytes(text[:100])
            raise KeyboardInterrupt
        replace_or_overwrite(path, text, spare)

    writes = itertools.count()
    if damaged:
        repo.files(damaged)[0].write_bytes(b"rot")
    monkeypatch.setattr("slimcast_client.install.folder.replace_or_overwrite", write)
    with pytest.raises(KeyboardInterrupt):
        repo.device.rollback("model")
    assert repo.serves(repo.old if torn else repo.new)


def test_nothing_is_unsynced_when_a_file_gets_its_name_or_the_state_changes(repo, monkeypatch):
    """So a power cut, which loses just what is unsynced, leaves a state that opens and is true."""

    def step(kind, inode, path=None):
        if kind == "write":
            unsynced.add(inode)
        elif kind == "sync":
            unsynced.discard(inode)
        else:
            assert inode not in unsynced
            if path.name.startswith("state"):
                assert not unsynced
            unsynced.add(path.parent.stat().st_ino)
            named.append(path.name)

    unsynced, named = set(), []
    with monkeypatch.context() as patch:
        watch(patch, step)
        repo.update()
    assert not unsynced
    assert {"package.slim", "model.onnx"} < set(named[:-3])
    assert named[-3:] == ["state.json", "state.copy.json", "current"]
