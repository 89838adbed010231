"""What a served model counts, and that counting never costs it an answer."""

import errno
import fcntl
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from slimcast_client import HealthCheck
from slimcast_client.runtimes import InferenceError, InputError
from slimcast_client.serving.model import Model
from slimcast_client.serving.streams.pipeline import stream
from slimcast_client.usage import ledgers, meter
from slimcast_client.usage.ledgers import UsageFolder
from slimcast_codec.packages.description import Maps, Preprocessing
from tests.client.serving.fixed import FRAME, HEAD, ROWS, giving
from tests.support.releases import images, release_of
from tests.support.repository import Repository
from tests.support.s3 import wait_for

pytestmark = pytest.mark.usefixtures("no_child")


@pytest.fixture
def repo(tmp_path):
    repo = Repository(tmp_path)
    repo.install()
    return repo


@pytest.fixture
def counted(tmp_path, cache):
    """Load a model with a fixed output, and give a function that returns its tally."""
    folder = UsageFolder(tmp_path / "usage")

    def counted(output, **described):
        how = Preprocessing(16, 16)
        release = release_of(tmp_path / "r", giving(output), preprocessing=how, **described)
        model = Model(release, runtime="cpu", cache=cache, meter=meter.meter_for(folder, "a", ""))
        return model, lambda: model.close() or folder.read("a")[""].total

    return counted


def total(repo):
    return repo.device.status("model").figures.parts[""].total


def call(repo, times=1):
    with repo.device.load("model") as model:
        for _ in range(times):
            model(images())


def test_a_classifiers_best_class_is_counted_and_bad_input_is_not(repo):
    with repo.device.load("model") as model:
        best = [model.classify(FRAME, channels="rgb")[0] for _ in range(20)][-1]
        with pytest.raises(InputError):
            model(np.zeros(3))
    tally = total(repo)
    assert (tally.calls, tally.errors, tally.decoded, tally.latency.count) == (20, 0, 20, 20)
    assert [(each.index, each.answers) for each in tally.classes] == [(best.index, 20)]
    assert tally.mean_score == pytest.approx(best.probability, abs=1e-3)


def test_boxes_are_counted_by_class_in_calls_and_in_streams(counted, tmp_path):
    model, tally = counted(ROWS, task="detector", head=HEAD)
    Image.fromarray(FRAME).save(tmp_path / "a.png")
    model.detect(FRAME, 0.95, channels="rgb")
    assert len(list(stream(model, [tmp_path / "a.png"] * 30))) == 30
    found = tally()
    assert (found.calls, found.decoded, found.empty, found.answers) == (31, 31, 1, 90)
    assert [(c.index, c.answers, c.score_sum) for c in found.classes] == [(0, 60, 36), (1, 30, 21)]


@pytest.mark.parametrize("task", ["detector", "segmenter"])
def test_a_sample_of_calls_on_arrays_is_decoded(counted, task):
    if task == "detector":
        (model, tally), wanted = counted(ROWS, task=task, head=HEAD), (3, 1.9 / 3)
    else:
        planes = np.zeros((3, 64, 64))
        planes[2, :16] = 1
        model, tally = counted(planes, task=task, maps=Maps("y", "logits", 3))
        wanted = (1, 0.25)
    for _ in range(100):
        model(images())
    found = tally()
    assert found.calls == 100 and 1 <= found.decoded <= 20
    assert (found.answers_per_call, found.mean_score) == pytest.approx(wanted, abs=1e-3)


def test_failures_of_the_runtime_and_scores_that_are_no_numbers_are_errors(counted, monkeypatch):
    model, tally = counted(ROWS, task="detector", head=HEAD)
    monkeypatch.setattr(model._session, "run", lambda _: {"y": np.full((1, 5, 6), np.nan)})
    with pytest.raises(InferenceError):
        model.detect(FRAME, channels="rgb")
    monkeypatch.setattr(model._session, "run", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(images())
    found = tally()
    assert (found.calls, found.errors, found.decoded, found.empty) == (2, 2, 1, 1)


def test_each_release_keeps_its_own_figures_until_it_goes(repo):
    with repo.device.load("model") as model:
        model(images())
        repo.install(1)
        model(images())
        model.refresh()
        model(images())
    status = repo.device.status("model")
    assert [f.parts[""].total.calls for f in (status.previous_figures, status.figures)] == [2, 1]
    repo.install(2)
    assert len(repo.files("*.ledger")) == 1


def test_an_open_model_writes_by_itself_and_then_ever_more_seldom(repo, monkeypatch):
    monkeypatch.setattr(meter, "FIRST_WAIT", 0.01)
    model = repo.device.load("model")
    for calls in (1, 2, 3):
        model(images())
        wait_for(lambda: repo.files("*.ledger") and total(repo).calls == calls, "it")  # noqa: B023
    assert meter._writer._wait >= 0.08


APPLICATION = """
import multiprocessing, os, sys, numpy, slimcast_client
os.umask(0o077)
model = slimcast_client.Device(sys.argv[1]).load("model")
def work(): [model(numpy.zeros((1, 3, 16, 16), "f")) for _ in range(100)]
work()
workers = [multiprocessing.get_context("fork").Process(target=work) for _ in range(3)]
[each.start() for each in workers]
work()
[each.join() for each in workers]
"""


def test_threads_forks_and_processes_lose_no_call_and_count_none_twice(repo):
    other = subprocess.Popen([sys.executable, "-c", APPLICATION, repo.device.directory])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: call(repo, 100), range(4)))
    assert other.wait(60) == 0
    assert total(repo).calls == total(repo).latency.count == 900
    (ledger,) = repo.files("*.ledger")
    assert (ledger.stat().st_mode & 0o777, ledger.parent.stat().st_mode & 0o7777) == (0o644, 0o1777)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EACCES])
def test_counts_wait_in_memory_while_the_disk_refuses_them(repo, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", refuse)
        call(repo, 2)
        call(repo, 3)
    assert not list(repo.device.folder("model").usage.path.iterdir())
    call(repo)
    assert total(repo).calls == 6


def test_a_disk_that_hangs_holds_up_neither_calls_nor_closing(repo, monkeypatch):
    hanging, freed = threading.Event(), threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(meter, "EXIT_PATIENCE", 0.01)
        patch.setattr(os, "fsync", lambda _: hanging.set() or freed.wait(60))
        call(repo)
        assert hanging.wait(60)
        call(repo, 5)
        assert not repo.files("*.ledger")
        freed.set()
    call(repo)
    assert total(repo).calls == 7


def test_a_stopped_process_that_holds_the_lock_stops_no_update(repo, monkeypatch):
    monkeypatch.setattr(ledgers, "LOCK_PATIENCE", 0)
    call(repo)
    folder = os.open(repo.device.folder("model").usage.path, os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_EX)
    repo.install(1)
    assert repo.serves(repo.install(2))
    os.close(folder)


def test_a_damaged_ledger_starts_again_and_stray_files_are_passed_over(repo):
    call(repo)
    (ledger,) = repo.files("*.ledger")
    place = ledger.name.split(".")[0]
    os.mkfifo(ledger.with_name(f"{place}.77771..ledger"))
    ledger.with_name(f"{place}.77772..ledger").symlink_to(ledger)
    ledger.write_bytes(b"\0" * 100)
    call(repo, 2)
    assert total(repo).calls == 2


def test_loading_and_the_health_command_are_not_use(repo, monkeypatch):
    repo.publish(1)
    repo.update(health=HealthCheck(["sh", "-c", 'test "$SLIMCAST_FIGURES" = 0']))
    call(repo, 0)
    monkeypatch.setenv("SLIMCAST_FIGURES", "0")
    call(repo)
    assert repo.device.status("model").figures.parts == {}
