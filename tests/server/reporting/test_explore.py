"""`explore`: its choices are those that its commands really pack."""

import json
import shlex
from dataclasses import replace

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from PIL import Image

from slimcast_server.cli import main
from slimcast_server.fidelity import Estimate, Fidelity
from slimcast_server.graphs import to_half
from slimcast_server.reporting import Choice, explore
from tests.support.graphs import classifier, smooth_noise

NAME = "-<b>it's $HOME.onnx"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("slimcast_server.reporting.exploring.TIMING_SECONDS", 0)
    onnx.save(classifier(width=48), NAME)
    np.save("x.npy", smooth_noise(96, 3, 12, 12))
    return tmp_path


def slimcast(*words):
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_each_command_packs_its_choice_and_names_stay_text(folder, monkeypatch):
    monkeypatch.setattr("slimcast_server.packing.int8.selection.WORTHWHILE", 0)
    monkeypatch.setattr("slimcast_server.fidelity.figures.gate.CLASSIFIER_AGREEMENT", 0)
    found = explore(NAME, "page.html", data="x.npy")
    assert [each.precision for each in found.made] == ["FP32"] * 4 + ["FP16", "INT8"]
    assert found.made[3].command.endswith("--max-drift inf") and found.made[3].cautions
    for choice in found.made[::3] + found.made[4:]:
        packed = json.loads(slimcast(*shlex.split(choice.command)[1:], "--json"))
        assert packed["bytes"] == pytest.approx(choice.bytes, rel=0.05)
        assert packed["runs_in"].startswith(choice.precision)
        if "--ratio" not in choice.command:
            assert packed["drift"]["value"] == pytest.approx(choice.fidelity.drift.value)
    page = (folder / "page.html").read_text()
    assert "&lt;b&gt;it" in page and "<b>" not in page and page.count("<circle") == 6
    assert found.prune_command is None


def test_few_scenes_give_no_task_figure_and_the_commands_keep_the_options(folder):
    (folder / "a b").mkdir()
    for number, noise in enumerate(smooth_noise(5, 3, 24, 24)):
        pixels = np.uint8((128 + 50 * noise.transpose(1, 2, 0)).clip(0, 255))
        Image.fromarray(pixels).save(f"a b/{number}.png")
    options = ["--data", "a b", "--preprocess", "imagenet", "--mean", "-0.5,0.5,0.5"]
    said = slimcast("explore", f"./{NAME}", *options, "--for", "cuda")
    assert "agreement" not in said and "estimated from altered views" in said
    assert "for a GPU, whose speed was not measured" in said and "Pruning is worth a try" in said
    assert f"{shlex.join(options)} -o" in said and "--for cuda:fp32" in said


def test_a_choice_that_cannot_be_made_is_listed_with_its_cause():
    onnx.save(to_half(onnx.load(NAME), [{"x": np.load("x.npy")}]), "half.onnx")
    found = json.loads(slimcast("explore", "half.onnx", "--data", "x.npy", "--json"))
    assert set(found["not_made"]) == {"FP16", "INT8"} and "FP32" in found["not_made"]["INT8"]
    assert [each["precision"] for each in found["made"]] == ["FP16"] * 4


def test_what_beats_what():
    def choice(size, drift, agreement, milliseconds, precision="FP32", for_gpu=False):
        figures = Fidelity("kl", 32, Estimate(drift, 0, 1), (), Estimate(agreement, 0, 1))
        return Choice("", "", precision, for_gpu, size, 1, figures, (), milliseconds)

    default = choice(100, 0.01, 0.95, 10)
    assert not default.beats(default)
    assert choice(100, 0.01, 0.95, 5, "INT8").beats(default)
    assert not choice(80, 0.02, 0.97, 10).beats(default)  # a lucky agreement
    half = choice(101, 0.01, 0.95, 9.5, "FP16")
    assert default.beats(half) and not default.beats(replace(half, for_gpu=True))
