"""Training for a package's size."""

import copy
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from msgspec import structs
from torch import nn

from slimcast_codec.description import Change
from slimcast_server import packing
from slimcast_server.errors import ModelError, TargetError, UsageError
from slimcast_server.graphs import drop_grids, find_layers, read_notes
from slimcast_server.training import Recipe, export_onnx, fit, load_run, train
from slimcast_server.training.bases import BasisConv2d
from slimcast_server.training.imported import export_model, import_model
from slimcast_server.training.loop import RoundedLoss, room_for
from slimcast_server.training.runs.untrained import require_better
from tests.server.training import toys

WIDE = f"{toys.__name__}:wide_classifier"
RATIO = 6
RECIPE = Recipe(4, "adamw", learning_rate=0.005, mixed_precision=False)


@pytest.fixture(scope="module")
def wide_run(colours, quick, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    train(WIDE, colours, folder, replace(quick, learning_rate=0.05))
    return folder


@pytest.fixture(scope="module")
def small(wide_run, colours, quick, tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    train(wide_run, colours, folder, replace(quick, ratio=RATIO))
    return folder / "model.onnx"


def squared_error(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


def copying(model, inputs):
    data = torch.utils.data.TensorDataset(inputs, model(inputs).detach())
    return torch.utils.data.DataLoader(data, 16)


def test_a_bit_more_halves_the_step():
    model, inputs = nn.Linear(512, 256, bias=False), torch.eye(512)
    nn.init.normal_(model.weight)

    def error(bits):
        loss = RoundedLoss(own := copy.deepcopy(model), squared_error, bits * 512 * 256 / 8)
        return loss(own, (inputs, model(inputs))).item()

    assert error(4) / error(5) == pytest.approx(4, rel=0.1)


def test_the_bits_go_where_they_are_needed_and_the_weights_end_rounded():
    model = nn.Sequential(nn.Linear(128, 64, bias=False)).requires_grad_(False)
    loader = copying(model, torch.randn(512, 128))
    batch, needed = loader.dataset.tensors, torch.arange(64) < 16
    loss = RoundedLoss(model, lambda m, b: ((m(b[0]) - b[1]) * needed).square().mean(), 2048)
    before = loss(model, batch).item()
    fit(model, loader, RECIPE, loss=loss)
    after = loss(model, batch).item()
    loss.finish()
    assert after < before / 4
    assert loss.loss(model, batch).item() == pytest.approx(after, rel=0.2)
    assert list(model.state_dict()) == ["0.weight"]


def test_a_weight_that_hovers_on_an_edge_keeps_its_integer():
    model = nn.Linear(128, 64, bias=False)
    rounded = RoundedLoss(model, lambda model, batch: model(batch), 2048)
    before = rounded(model, torch.eye(128))
    model.weight.data *= 1 + 0.01 * torch.randn(64, 128)
    assert (rounded(model, torch.eye(128)) - before).abs().max() < 0.02 * before.abs().max()


def test_batch_norm_knows_only_the_last_integers(small):
    counts = [t for name, t in load_run(small.parent).module.named_buffers() if "tracked" in name]
    assert set(map(int, counts)) == {54 // 9}


def test_a_resumed_run_ends_on_the_same_integers(tmp_path):
    start = nn.Conv2d(12, 12, 3)
    loader = copying(start, torch.randn(160, 12, 5, 5))

    def run(folder, after_epoch=None):
        loss = RoundedLoss(model := copy.deepcopy(start), squared_error, 500)
        fit(model, loader, RECIPE, loss=loss, folder=folder, after_epoch=after_epoch)
        return loss.finish(), model.weight.tolist()

    with pytest.raises(ZeroDivisionError):
        run(tmp_path, lambda epoch: 1 / (epoch - 3))
    assert run(tmp_path) == run(None)


def test_pack_ships_the_integers_that_were_trained(small, colours, tmp_path, caplog):
    packed = packing.pack(small, tmp_path / "a.slim", data=colours, ratio=RATIO)
    assert RATIO <= packed.ratio < 1.2 * RATIO and packed.drift.value < 1e-4
    assert "rounded again" not in caplog.text
    rebuilt = packing.unpack(packed.path, tmp_path / "a.onnx")
    assert read_notes(onnx.load(small)).grids and not read_notes(onnx.load(rebuilt.path)).grids


@pytest.mark.parametrize("int8", [None, "cpu"])
def test_grids_survive_folding_transposing_and_small_layers(tmp_path, int8):
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm = BasisConv2d(3, 16, 3), nn.BatchNorm2d(16).eval()
            self.second, self.last = nn.Conv2d(16, 48, 3), nn.Linear(48, 24)
            nn.init.normal_(self.norm.weight)

        def forward(self, x):
            return self.last(
                self.second(self.norm(self.first(x)).relu()).relu().flatten(2).transpose(1, 2)
            )

    model, inputs = Odd(), torch.randn(64, 3, 24, 24)
    grids = RoundedLoss(model, squared_error, 2000).finish()
    export_onnx(model, inputs, tmp_path / "odd.onnx", grids=grids)
    (data := tmp_path / "data").mkdir()
    for number, sample in enumerate(inputs):
        np.save(data / f"{number}.npy", sample[None].numpy())
    options = {"data": data, "int8": int8, "size": 5500, "max_drift": 0.2}
    packed = packing.pack(tmp_path / "odd.onnx", tmp_path / "odd.slim", **options)
    assert len(packed.int8_layers) == (3 if int8 else 0)
    rebuilt = onnx.load(packing.unpack(packed.path, tmp_path / "rebuilt.onnx").path)
    if not int8:
        pairs = (find_layers(each) for each in (onnx.load(tmp_path / "odd.onnx"), rebuilt))
        for before, after in zip(*pairs, strict=True):
            assert after.weights == pytest.approx(before.weights, rel=0.01, abs=1e-3)
    assert packed.bytes < 5200


@pytest.mark.parametrize("side", [2, 3])
def test_a_transposed_convolution_keeps_its_grid_under_batch_norm(tmp_path, side):
    model = nn.Sequential(nn.ConvTranspose2d(6, 8, side), nn.BatchNorm2d(8)).eval()
    nn.init.normal_(model[1].weight)
    grids = RoundedLoss(model, squared_error, 150).finish()
    export_onnx(model, inputs := torch.randn(64, 6, 5, 5), tmp_path / "a.onnx", grids=grids)
    np.save(data := tmp_path / "data.npy", inputs.numpy())
    packed = packing.pack(tmp_path / "a.onnx", tmp_path / "a.slim", data=data, size=3000)
    assert packed.drift.value < 0.005 and packing.inspect(packed.path).layers[0].bytes < 450


def test_trained_grids_need_no_weighing_and_stay_on_their_base(small, colours, tmp_path, caplog):
    caplog.set_level("INFO")
    stages, options = [], {"data": colours, "ratio": RATIO * 0.9}
    base = packing.pack(
        small, tmp_path / "a.slim", progress=lambda x, stage: stages.append(stage) or x, **options
    )
    assert "Calibrating" in stages and "Weighing layers" not in stages
    again = packing.pack(small, tmp_path / "b.slim", base=base.path, **options)
    assert again.model_sha256 == base.model_sha256 and "fetch all of it" not in caplog.text


@pytest.mark.parametrize("source", ["", "model.onnx"])
def test_a_run_that_ends_worse_than_packing_alone_fails(
    wide_run, quick, tmp_path, source, caplog, monkeypatch
):
    def spoil(self, finish=RoundedLoss.finish):
        grids = finish(self)
        nn.init.zeros_(self._layers[-1].tensor)
        return grids

    caplog.set_level("INFO")
    monkeypatch.setattr(RoundedLoss, "finish", spoil)
    data = toys.write_classes(tmp_path / "images", 30)
    with pytest.raises(TargetError, match=r"where `pack` alone has \S+ down 0.0"):
        train(wide_run / source, data, tmp_path / "run", replace(quick, ratio=RATIO, epochs=1))
    assert "which the training has to beat" in caplog.text
    assert not (tmp_path / "run/model.onnx").exists()
    accepting = replace(quick, ratio=RATIO, epochs=1, max_drop=100)
    assert train(wide_run / source, data, tmp_path / "run", accepting).change.drop > 50


@pytest.mark.parametrize("drops", [(1, 5), (100 / 300, 0), (11, 10)])
def test_a_run_that_is_better_or_worse_by_chance_is_kept(drops):
    trained, untrained = (Change(step="", figure="top-1", drop=d, samples=300) for d in drops)
    require_better(trained, untrained)
    with pytest.raises(TargetError):
        require_better(structs.replace(trained, drop=untrained.drop + 4), untrained)


def test_a_model_with_nothing_to_round_is_told_so():
    with pytest.raises(TargetError, match="No layer has 64 weights"):
        room_for(nn.Linear(4, 4), onnx.ModelProto(), (), 2)


def test_a_smaller_package_than_was_trained_for_is_rounded_again(small, colours, tmp_path, caplog):
    packed = packing.pack(small, tmp_path / "a.slim", data=colours, ratio=1.5 * RATIO)
    assert packed.ratio >= 1.5 * RATIO and "rounded again" in caplog.text


def test_a_layer_that_has_left_its_grid_is_told_of(small, colours, tmp_path, caplog):
    model = onnx.load(small)
    tensor = max(model.graph.initializer, key=lambda each: len(each.raw_data))
    weights = onnx.numpy_helper.to_array(tensor)
    tensor.raw_data = (weights + 0.1 * weights.std() * np.sin(1e3 * weights)).tobytes()
    onnx.save(model, tmp_path / "moved.onnx")
    packing.pack(tmp_path / "moved.onnx", tmp_path / "a.slim", data=colours, ratio=RATIO)
    assert "1 of the layers that were trained for a size have left their grids" in caplog.text


def test_an_earlier_runs_grids_take_no_room(small):
    model, feed = onnx.load(small), np.ones((1, 3, toys.SIDE, toys.SIDE), np.float32)
    feeds = [{model.graph.input[0].name: feed}]

    def room():
        imported = import_model(model, [model.graph.output[0].name], feeds)
        return room_for(imported.trunk, export_model(imported, imported.trunk, feeds), (), 3)

    again = room()
    drop_grids(model)
    assert again == room()


def test_an_onnx_file_is_trained_for_a_ratio_until_a_run_without(small, colours, quick, tmp_path):
    train(small, colours, tmp_path / "b", replace(quick, ratio=5, epochs=1))
    packed = packing.pack(tmp_path / "b/model.onnx", tmp_path / "b.slim", data=colours, ratio=5)
    assert packed.ratio >= 5 and packed.drift.value < 1e-4
    train(tmp_path / "b", colours, tmp_path / "c", replace(quick, bases=3, epochs=1))
    assert not read_notes(onnx.load(tmp_path / "c/model.onnx")).grids


@pytest.mark.parametrize("bases", ["[]", "[[1], [1, 2]]", "[[0]]", "[[1], [2]]", "[[1e300]]"])
def test_a_grid_that_is_no_grid_is_named(small, bases):
    model = onnx.load(small)
    onnx.helper.set_model_props(model, {"slimcast.grids": f'[{{"bases": {bases}, "peaks": [1]}}]'})
    with pytest.raises(ModelError, match=r"slimcast\.grids"):
        read_notes(model)


def test_a_ratio_that_cannot_be_trained_for_is_refused_at_once(wide_run, colours, quick, tmp_path):
    with pytest.raises(TargetError, match="no bits are left"):
        train(wide_run, colours, tmp_path / "run", replace(quick, ratio=500))
    with pytest.raises(UsageError, match="train it first"):
        train(WIDE, colours, tmp_path / "run", replace(quick, ratio=5))
    assert not (tmp_path / "run").exists()
