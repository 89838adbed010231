"""Follow docs/tutorial.md, and compare what each command prints with what the page shows.

A narrow ResNet with random weights stands in for the pretrained one, so this needs no network, and
figures and class names are not compared. TUTORIAL_MODEL=real takes the real one, in a minute.
"""

import os
import re
import shlex
from pathlib import Path

import numpy as np
from click.testing import CliRunner

from slimcast_client.cli import main as device
from slimcast_server.cli import main as server

PAGE = Path(__file__).parents[2] / "docs" / "tutorial.md"
PROGRAMS = {"slimcast": server, "slimcast-device": device}
INSTALLING = ("python3 -m venv ", ". .venv/bin/activate", "pip install ")  # .ci/installs does this


def narrow_resnet():
    rng, weights = np.random.default_rng(0), {}
    layers = [("conv1", "bn1", 3), *((f"layer1.0.conv{n}", f"layer1.0.bn{n}", 48) for n in (1, 2))]
    for conv, norm, inputs in layers:
        weights[f"{conv}.weight"] = rng.normal(0, (9 * inputs) ** -0.5, (48, inputs, 3, 3))
        for part, value in {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}.items():
            weights[f"{norm}.{part}"] = np.full(48, value)
    weights |= {"fc.weight": rng.normal(0, 0.5, (10, 48)), "fc.bias": np.zeros(10)}
    return {name: array.astype("f4") for name, array in weights.items()}, list("abcdefghij")


def stable(output):
    """Keep the words, and mask what depends on the model, the machine or the time."""
    masks = {
        r"^ +[\d.]+%  [A-Za-z ]+$": "CLASS",
        r"\b[0-9a-f]{12,}\b": "ID",
        r"(?<![\w.])[+-]?\d[\d,.]*(e-\d+)?( ?([kMG]B|bytes|B|ms|s|min)\b)?": "N",
        r"[ \t]+": " ",
    }
    for pattern, mask in masks.items():
        output = re.sub(pattern, mask, output, flags=re.MULTILINE)
    return [line.strip() for line in output.strip().splitlines()]


def shows(shown, printed):
    """A "..." on the page stands for any text."""
    parts = "\n".join(stable(shown)).split("...")
    return re.fullmatch(".*".join(map(re.escape, parts)), "\n".join(stable(printed)), re.DOTALL)


def test_each_step_prints_what_the_tutorial_shows(tmp_path, monkeypatch, capsys, quick_reports):
    monkeypatch.chdir(tmp_path)
    if os.environ.get("TUTORIAL_MODEL") != "real":
        monkeypatch.setattr("slimcast_server.demo.examples.pretrained", narrow_resnet)
        monkeypatch.setattr("slimcast_server.demo.examples.TUTORIAL_SIDE", 32)
    printed, compared, active = "", 0, []
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", PAGE.read_text(), re.M | re.S):
        if language == "text":
            assert shows(block, printed), printed
            compared += 1
        elif language == "python":
            exec(block, {})
            printed = capsys.readouterr().out
        else:
            assert language == "sh"
            lines = [line for line in block.splitlines() if not line.startswith(INSTALLING)]
            printed = "".join(run(*shlex.split(line)) for line in lines)
            active += re.findall(r"is now release (\S+)", printed)
    assert compared >= 10
    assert active == ["1.0", "1.1", "1.0"]


def run(program, *words):
    if program == "cd":
        os.chdir(*words)
        return ""
    result = CliRunner().invoke(PROGRAMS[program], words, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout
