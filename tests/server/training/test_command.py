import json
import signal
from typing import get_args

import pytest

from slimcast_server.cli.training import KINDS
from slimcast_server.training import BUILT_IN, Bases, basis_layers, load_run
from slimcast_server.training.bases.kinds import Kind
from tests.server.training import two_processes
from tests.server.training.processes import forked, invoke, slimcast, torchrun
from tests.server.training.toys import CLASSIFIER, FATAL_STEP


@pytest.fixture
def command(colours):
    def arguments(folder, *more):
        quick = [
            "--image-size",
            "8",
            "--batch-size",
            "9",
            "--epochs",
            "4",
            "--learning-rate",
            "0.05",
        ]
        return ["train", CLASSIFIER, "--data", str(colours), "-o", str(folder), *quick, *more]

    return arguments


def test_the_result_goes_to_stdout_and_progress_to_stderr(command, tmp_path):
    result = invoke(command(tmp_path, "--bases", "3", "--kind", "sobel/dense/uniform"))

    assert result.exit_code == 0
    assert "top-1" in result.stdout and "Epoch" not in result.stdout
    assert "Epoch 4/4" in result.stderr
    kinds = {name: x.choice.kind for name, x in basis_layers(load_run(tmp_path).module).items()}
    assert kinds == {"0": "sobel", "5": "uniform"}


@pytest.mark.parametrize(
    ("options", "code", "reason"),
    [
        (["--bases", "9"], 1, "save nothing"),
        (["--data", "nowhere"], 1, "nowhere is not a folder"),
        (["--bases", "0"], 2, "--bases"),
        (["--kind", "normal"], 2, "--kind needs --bases"),
        (["--bases", "3", "--kind", "normal/normal"], 2, "one or three"),
        (["--size", "8"], 2, "--size is now --image-size"),
        (["--fp32"], 2, "--fp32 is now --no-mixed-precision"),
        (["--layout", "nhwc"], 1, "channels first"),
        (["--mean", "grey"], 2, "joined by commas"),
    ],
)
def test_failures_and_wrong_usage_have_their_exit_codes(command, tmp_path, options, code, reason):
    result = invoke(command(tmp_path, *options))

    assert (result.exit_code, result.stdout) == (code, "")
    assert reason in result.stderr.splitlines()[-1]


def test_the_help_agrees_with_the_library():
    text = invoke(["train", "--help"]).stdout

    assert get_args(Kind) == KINDS and Bases().kind == KINDS[0]
    assert all(name in text for name in BUILT_IN)


def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(command, tmp_path):
    killed, unbroken = (command(tmp_path / name, "--bases", "3") for name in ("killed", "unbroken"))
    assert forked(slimcast, killed, **{FATAL_STEP: 15}).returncode == -signal.SIGKILL

    assert "another model, data or settings" in invoke([*killed, "--no-flip"]).stderr
    assert "Resuming after epoch 2." in invoke(killed).stderr
    invoke(unbroken)
    weights = [path.read_bytes() for path in tmp_path.glob("*/model.safetensors")]
    assert weights == [weights[0]] * 2


def test_two_processes_train_as_one_does(tmp_path):
    result = forked(two_processes.interrupted_and_resumed, tmp_path, processes=2)

    assert result.returncode == 0, result.stderr


def test_two_processes_keep_in_step_though_their_deadlines_differ():
    result = forked(two_processes.with_clocks_that_differ, (0.5, 1.5), processes=2)

    assert result.returncode == 0, result.stderr


@pytest.mark.drill
def test_under_torchrun_one_process_speaks_for_all(command, tmp_path):
    result = torchrun(*command(tmp_path / "run", "--bases", "3", "--json"))

    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["top1"] == 1
    assert result.stderr.count("Epoch 4/4") == 1
