import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from click.testing import CliRunner

from slimcast_client.cli import main
from tests.support.repository import Repository

pytestmark = pytest.mark.usefixtures("no_child")


@pytest.fixture
def repo(tmp_path):
    return Repository(tmp_path)


def run(repo, *words, code=0):
    result = CliRunner().invoke(
        main, [*words, "--dir", str(repo.device.directory)], catch_exceptions=False
    )
    assert result.exit_code == code, result.output
    return result.output


def test_update_path_status_and_rollback(repo):
    first = repo.publish(1)
    assert f"is now release {first.id[:12]}" in run(repo, *repo.update_arguments())
    assert "up to date" in run(repo, *repo.update_arguments())
    second = repo.publish(2)
    assert json.loads(run(repo, *repo.update_arguments(), "--json"))["release"] == second.id
    assert Path(run(repo, "path", "model").strip()) == repo.device.path("model")
    assert json.loads(run(repo, "rollback", "model", "--json"))["release"] == first.id
    assert "--retry" in run(repo, *repo.update_arguments())
    assert run(repo, "status").split()[:4] == ["model", "held", "release", first.id[:12]]
    (status,) = json.loads(run(repo, "status", "model", "--json"))["models"]
    assert (status["sequence"], status["wanted"]) == (2, second.id)


@pytest.mark.parametrize("command", ["path", "status", "rollback"])
@pytest.mark.parametrize("name", ["absent", "../\x1b[2J"])
def test_a_failure_is_one_line_and_writes_nothing(repo, command, name):
    (line,) = run(repo, command, name, code=1).splitlines()
    assert line.isprintable()
    assert not repo.device.directory.exists()


def test_wrong_usage(repo):
    assert "--trust" in run(repo, "update", "store", "model", code=2)
    assert "--health" in run(repo, *repo.update_arguments(), "--health", "'unclosed", code=2)


def test_a_terminal_gets_a_progress_bar_and_stdout_only_the_result(repo):
    repo.publish(width=200)
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "slimcast_client", *repo.update_arguments(), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
        assert json.load(process.stdout)["outcome"] == "installed"
    os.close(ours)
    assert b"Fetching" in shown and b"100%" in shown


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import slimcast_client.cli", {"numpy", "boto3", "urllib3", "cryptography"}),
        ("Device(sys.argv[1]).load('model')", {"boto3", "urllib3", "cryptography"}),
        (
            "Device(sys.argv[1]).update(sys.argv[2], 'model', trust=sys.argv[3])",
            {"boto3", "urllib3"},
        ),
    ],
)
def test_only_what_is_needed_is_imported(repo, code, unwanted):
    repo.install()
    script = f"import sys; from slimcast_client import Device; {code}; print(*sys.modules)"
    command = [sys.executable, "-c", script, repo.device.directory, repo.store, repo.pub]
    assert not unwanted & set(subprocess.check_output(command, text=True).split())
