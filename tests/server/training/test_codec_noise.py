"""Training for a package's size."""

from dataclasses import replace

import onnx
import pytest
import torch
from torch import nn

from slimcast_server import packing
from slimcast_server.errors import TargetError, UsageError
from slimcast_server.graphs import read_notes
from slimcast_server.training import Recipe, fit, train
from slimcast_server.training.loop import for_the_codec
from tests.server.training import toys

WIDE = f"{toys.__name__}:wide_classifier"


@pytest.fixture(scope="module")
def wide_run(colours, quick, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    train(WIDE, colours, folder, replace(quick, learning_rate=0.05))
    return folder


def squared_error(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


def test_the_noise_is_that_of_the_bits_that_the_ratio_leaves():
    model, inputs = nn.Linear(512, 256, bias=False), torch.eye(512)
    nn.init.normal_(model.weight)

    def noise(ratio):
        with for_the_codec(model, squared_error, ratio) as loss:
            return loss(model, (inputs, model(inputs))).item()

    assert noise(32 / 4) / noise(32 / 5) == pytest.approx(4, rel=0.05)  # a bit halves the step
    assert list(model.state_dict()) == ["weight"]


def test_the_steps_learn_where_the_bits_are_needed():
    model = nn.Linear(128, 64, bias=False)
    inputs = torch.randn(256, 128) * (torch.arange(128) < 32)
    data = torch.utils.data.TensorDataset(inputs, model(inputs).detach())
    with for_the_codec(model, squared_error, 8) as loss:
        before = loss(model, data.tensors).item()
        recipe = Recipe(8, "adamw", learning_rate=0.005, mixed_precision=False)
        fit(model, torch.utils.data.DataLoader(data, 16), recipe, loss=loss)
        assert loss(model, data.tensors).item() < before / 4


def test_pack_takes_a_model_to_its_ratio_until_it_is_trained_without(
    wide_run, colours, quick, tmp_path
):
    result = train(wide_run, colours, tmp_path / "a", replace(quick, ratio=5))
    model, output = tmp_path / "a/model.onnx", tmp_path / "a.slim"
    packed = packing.pack(model, output, data=colours)
    assert result.top1 == packed.agreement == 1 and 5 <= packed.ratio < 5.2
    assert packing.pack(model, output, data=colours, ratio=4).ratio < 4.2

    train(model, colours, tmp_path / "b", replace(quick, ratio=4, epochs=1))
    train(tmp_path / "b", colours, tmp_path / "c", replace(quick, bases=3, epochs=1))
    notes = [read_notes(onnx.load(tmp_path / name / "model.onnx")) for name in "abc"]
    assert [each.ratio for each in notes] == [5, 4, None]


def test_a_ratio_that_cannot_be_trained_for_is_refused_at_once(wide_run, colours, quick, tmp_path):
    with pytest.raises(TargetError, match="no bits are left"):
        train(wide_run, colours, tmp_path / "run", replace(quick, ratio=500))
    with pytest.raises(UsageError, match="train it first"):
        train(WIDE, colours, tmp_path / "run", replace(quick, ratio=5))
    assert not (tmp_path / "run").exists()
