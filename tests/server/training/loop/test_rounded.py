"""Training for a package's size."""

import copy
import io
import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from msgspec import structs
from torch import nn

from slimcast_codec.packages.description import Change
from slimcast_server import packing
from slimcast_server.errors import ModelError, TargetError, UsageError
from slimcast_server.graphs import Notes, find_layers, read_notes, write_notes
from slimcast_server.progress import Progress
from slimcast_server.training import DataError, Recipe, export_onnx, fit, load_run, sizing, train
from slimcast_server.training.bases import BasisConv2d
from slimcast_server.training.loop import RoundedLoss, rounded
from slimcast_server.training.sizing import Sizing, require_better
from slimcast_server.training.sources.torch.export import checked_onnx
from tests.server.training import toys

WIDE = f"{toys.__name__}:wide_classifier"
RATIO = 6
RECIPE = Recipe(4, "adamw", learning_rate=0.002, mixed_precision=False)


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    """72 images to train on, which are enough to pack from."""
    return toys.write_splits(tmp_path_factory.mktemp("colours"), 27)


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


def loader_of(inputs, targets):
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, targets.detach()), 16)


def started(model, inputs, ratio):
    return Sizing(ratio, inputs.numpy(), io.BytesIO()).start(model, checked_onnx(model, inputs))


def packed_as_trained(model, inputs, grids, folder, **options):
    export_onnx(model, inputs, folder / "a.onnx", grids=grids)
    np.save(folder / "data.npy", inputs.numpy())
    return packing.pack(folder / "a.onnx", folder / "a.slim", data=folder / "data.npy", **options)


def assert_shipped(trained, packed):
    """Rounding again would move a weight by far more than shortening its step and bases does."""
    rebuilt = packing.unpack(packed.path, packed.path.with_suffix(".rebuilt")).path
    for before, after in zip(*(find_layers(onnx.load(p)) for p in (trained, rebuilt)), strict=True):
        margin = 0.01 * np.abs(before.weights).max()
        np.testing.assert_allclose(after.weights, before.weights, rtol=0, atol=margin)


def test_training_begins_where_pack_ends_whatever_batch_norm_has_scaled(tmp_path):
    model = nn.Sequential(nn.Conv2d(12, 16, 3), nn.BatchNorm2d(16)).eval()
    nn.init.normal_(model[1].weight)
    inputs = torch.randn(80, 12, 6, 6) + 3  # whose mean the biases must make up for
    batch = inputs, model(inputs).detach()
    loss = RoundedLoss(model, squared_error, *started(model, inputs, 2.5), 100)
    assert 0 < loss(model, batch) < 0.003 * batch[1].var((0, 2, 3)).mean()


def test_integers_move_to_a_new_target_and_still_fit(tmp_path, caplog):
    model = nn.Sequential(nn.Linear(128, 64, bias=False)).requires_grad_(False)
    inputs = torch.randn(1024, 128)
    target = model[0].weight + 0.03 * torch.randn(64, 128)  # which would take more bits
    loader, size = loader_of(inputs, inputs @ target.T), checked_onnx(model, inputs).ByteSize()
    loss = RoundedLoss(model, squared_error, *started(model, inputs[:80], 7), 256)
    before = loss(model, loader.dataset.tensors).item()
    fit(model, loader, RECIPE, loss=loss)
    grids = loss.finish()
    assert squared_error(model, loader.dataset.tensors) < before / 2
    assert list(model.state_dict()) == ["0.weight"]
    packed = packed_as_trained(model, inputs[:80], grids, tmp_path, size=size // 7)
    assert packed.drift.value < 0.005 and "rounded again" not in caplog.text


def test_the_price_of_bits_fills_the_room_and_erases_no_sparse_layer():
    model, inputs = nn.Linear(128, 128, bias=False), torch.randn(1024, 128)
    loader = loader_of(inputs, model(inputs))
    loss = RoundedLoss(model, squared_error, *started(model, inputs[:80], 24), 256)
    before, grids = loss(model, loader.dataset.tensors).item(), getattr(model, rounded.GRIDS)
    fit(model, loader, RECIPE, loss=loss)
    loss.finish()
    assert -0.25 < grids.excess() <= 0  # by seed and CPU, it leaves 0 to 17% of so small a room
    assert squared_error(model, loader.dataset.tensors) < before


@pytest.mark.parametrize("trait", ["nearly dead", "used twice", "tied"])
def test_an_odd_layer_starts_as_it_was_packed(trait):
    first, second, inputs = nn.Linear(32, 32), nn.Linear(32, 32), torch.randn(80, 32) + 1
    if trait == "nearly dead":
        first.weight.data[:4] *= 1e-18
    elif trait == "tied":
        second.weight = first.weight
    model = nn.Sequential(first, nn.ReLU(), first if trait == "used twice" else second)
    loader = loader_of(inputs, model(inputs))
    loss = RoundedLoss(model, squared_error, *started(model, inputs, 1.5), 5)
    assert 0 < loss(model, loader.dataset.tensors) < 1e-3
    fit(model, loader, structs.replace(RECIPE, epochs=1), loss=loss)
    assert len(loss.finish()) == 1 + (trait == "nearly dead")


def test_noise_alone_moves_few_integers_however_long_the_run():
    start, inputs = nn.Linear(64, 64, bias=False), torch.randn(80, 64)
    starts, _ = started(start, inputs, 5)
    for updates in (20, 400):
        model, noise = copy.deepcopy(start), torch.randn(2, 16 * updates, 64)
        loss = RoundedLoss(model, lambda m, b: (m(b[0]) * b[1]).mean(), starts, 10**6, updates)
        fit(model, loader_of(*noise), structs.replace(RECIPE, epochs=1), loss=loss)
        (grid,) = getattr(model, rounded.GRIDS).each
        assert (grid.integers != grid.first).float().mean() < 0.01 < (grid.moves - 1).std() * 100


def test_a_run_by_the_clock_finds_its_pace(monkeypatch):
    model, inputs = nn.Linear(64, 64), torch.randn(80, 64)
    loss = RoundedLoss(model, squared_error, *started(model, inputs, 5), 10**9, deadline=899)
    monkeypatch.setattr(rounded, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    for _ in range(rounded.TIMED_TO):
        loss(model, (inputs, inputs))
    assert getattr(model, rounded.GRIDS).pace == pytest.approx(rounded.REACH / 30 / 0.002)


def test_batch_norm_knows_only_the_last_integers(small):
    counts = [t for name, t in load_run(small.parent).module.named_buffers() if "tracked" in name]
    assert set(map(int, counts)) == {72 // 9}


def test_a_resumed_run_ends_on_the_same_integers(tmp_path):
    start, inputs = nn.Conv2d(12, 12, 3), torch.randn(160, 12, 5, 5)
    loader, starts = loader_of(inputs, 1.5 * start(inputs.flip(3))), started(start, inputs, 2)

    def run(folder, after_epoch=None):
        loss = RoundedLoss(model := copy.deepcopy(start), squared_error, *starts, 40)
        fit(model, loader, RECIPE, loss=loss, folder=folder, after_epoch=after_epoch)
        return loss.finish(), model.weight.tolist()

    with pytest.raises(ZeroDivisionError):
        run(tmp_path, lambda epoch: 1 / (epoch - 3))
    assert run(tmp_path) == run(None)


def test_pack_ships_the_integers_that_were_trained(small, colours, tmp_path, caplog):
    packed = packing.pack(small, tmp_path / "a.slim", data=colours, ratio=RATIO)
    assert RATIO <= packed.ratio < 1.2 * RATIO
    assert_shipped(small, packed)
    assert "rounded again" not in caplog.text
    rebuilt = packing.unpack(packed.path, tmp_path / "a.onnx")
    assert read_notes(onnx.load(small)).grids and not read_notes(onnx.load(rebuilt.path)).grids


@pytest.mark.parametrize("int8", [None, "cpu"])
def test_grids_survive_folding_transposing_and_small_layers(tmp_path, int8, caplog):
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
    grids = RoundedLoss(model, squared_error, *started(model, inputs, 7.5), 1).finish()
    assert len(grids) == 3
    export_onnx(model, inputs, tmp_path / "odd.onnx", grids=grids)
    (data := tmp_path / "data").mkdir()
    for number, sample in enumerate(inputs):
        np.save(data / f"{number}.npy", sample[None].numpy())
    options = {"data": data, "int8": int8, "size": 5500, "max_drift": 0.2}
    packed = packing.pack(tmp_path / "odd.onnx", tmp_path / "odd.slim", **options)
    assert len(packed.int8_layers) == (3 if int8 else 0)
    if not int8:
        assert_shipped(tmp_path / "odd.onnx", packed)
    assert "rounded again" not in caplog.text


@pytest.mark.parametrize("side", [3, 4])
def test_a_transposed_convolution_keeps_its_grid_under_batch_norm(tmp_path, side, caplog):
    model = nn.Sequential(nn.ConvTranspose2d(6, 12, side), nn.BatchNorm2d(12)).eval()
    nn.init.normal_(model[1].weight)
    inputs = torch.randn(64, 6, 5, 5)
    grids = RoundedLoss(model, squared_error, *started(model, inputs, 1.2), 1).finish()
    packed = packed_as_trained(model, inputs, grids, tmp_path, size=9000)
    assert packed.drift.value < 0.01 and "left their grids" not in caplog.text and grids


def test_trained_grids_skip_sensitivity_and_stay_on_their_base(small, colours, tmp_path, caplog):
    caplog.set_level("INFO")
    stages, options = [], {"data": colours, "ratio": RATIO * 0.9}
    base = packing.pack(
        small, tmp_path / "a.slim", progress=Progress(lambda at: stages.append(at.stage)), **options
    )
    assert "Calibrating" in stages and "Measuring sensitivities" not in stages
    again = packing.pack(small, tmp_path / "b.slim", base=base.path, **options)
    assert again.patch_bytes < base.bytes / 3 and "fetch all of it" not in caplog.text


@pytest.mark.parametrize("source", ["", "model.onnx"])
def test_a_run_that_ends_worse_than_packing_alone_fails(
    wide_run, colours, quick, tmp_path, source, caplog, monkeypatch
):
    def spoil(self, finish=RoundedLoss.finish):
        grids = finish(self)
        nn.init.zeros_(self._layers[-1].weight)
        return grids

    caplog.set_level("INFO")
    monkeypatch.setattr(RoundedLoss, "finish", spoil)
    with pytest.raises(TargetError, match=r"where `pack` alone has \S+ down 0.0"):
        train(wide_run / source, colours, tmp_path / "run", replace(quick, ratio=RATIO, epochs=1))
    assert "which the training has to beat" in caplog.text
    assert not (tmp_path / "run/model.onnx").exists()
    accepting = replace(quick, ratio=RATIO, epochs=1, max_drop=100)
    assert train(wide_run / source, colours, tmp_path / "run", accepting).change.drop > 50


@pytest.mark.parametrize("drops", [(1, 5), (100 / 300, 0), (11, 10)])
def test_a_run_that_is_better_or_worse_by_chance_is_kept(drops):
    trained, untrained = (Change(step="", figure="top-1", drop=d, samples=300) for d in drops)
    require_better(trained, untrained)
    with pytest.raises(TargetError):
        require_better(structs.replace(trained, drop=untrained.drop + 4), untrained)


@pytest.mark.parametrize("source", ["", "model.onnx"])
def test_one_calibration_serves_the_untrained_cost_and_the_start(
    wide_run, colours, quick, tmp_path, monkeypatch, source
):
    calls, calibrate = [], sizing.calibrate
    monkeypatch.setattr(sizing, "calibrate", lambda *a: calls.append(a) or calibrate(*a))
    settings = replace(quick, ratio=RATIO, epochs=1, max_drop=100)
    train(wide_run / source, colours, tmp_path / "run", settings)
    assert len(calls) == 1


def test_a_model_with_nothing_to_round_is_told_so():
    with pytest.raises(TargetError, match="No layer has 64 weights"):
        started(nn.Linear(4, 4), torch.randn(64, 4), 0.1)


def test_layers_that_were_not_trained_fill_the_rest_of_the_size(tmp_path, caplog):
    model, inputs = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 96)), torch.randn(80, 64)
    starts, _ = started(model, inputs, 6)
    grids = RoundedLoss(model, squared_error, starts[:1], 0, 1).finish()
    packed = packed_as_trained(model, inputs, grids, tmp_path, size=7000)
    assert 6700 < packed.bytes <= 7000 and "rounded again" not in caplog.text


@pytest.mark.parametrize("source", ["", "model.onnx"])
def test_new_bases_recover_first_and_reach_the_package(
    wide_run, colours, quick, tmp_path, source, caplog
):
    caplog.set_level("INFO")
    train(wide_run / source, colours, tmp_path / "run", replace(quick, bases=3, ratio=10, epochs=2))
    assert all("Epoch 1/" in part for part in caplog.text.split("Rounding the weights"))
    packed = packing.pack(tmp_path / "run/model.onnx", tmp_path / "a.slim", data=colours, ratio=10)
    assert_shipped(tmp_path / "run/model.onnx", packed)
    assert 3 in {layer.bases for layer in packing.inspect(packed.path).layers}
    trained = read_notes(onnx.load(tmp_path / "run/model.onnx"))
    shipped = read_notes(onnx.load(packed.path.with_suffix(".rebuilt")))
    assert trained.bases and trained.grids and not shipped.bases and not shipped.grids


def test_a_model_of_bytes_is_packed_from_bytes(wide_run, quick, tmp_path):
    model = onnx.load(wide_run / "model.onnx")
    how = structs.replace(read_notes(model).preprocessing, scale=1, mean=(0,), std=(1,))
    onnx.helper.set_model_props(model, {})
    write_notes(model, Notes(structs.replace(how, dtype="uint8"), task="classifier"))
    (port,) = model.graph.input
    cast = onnx.helper.make_node("Cast", ["bytes"], [port.name], to=onnx.TensorProto.FLOAT)
    model.graph.node.insert(0, cast)
    port.name, port.type.tensor_type.elem_type = "bytes", onnx.TensorProto.UINT8
    onnx.save(model, source := tmp_path / "a.onnx")
    for colour in toys.COLOURS.values():
        toys.write_images(frames := tmp_path / "frames", colour, 8)
    train(source, frames, tmp_path / "run", replace(quick, ratio=4, epochs=1, max_drop=100))
    assert read_notes(onnx.load(tmp_path / "run/model.onnx")).grids


def test_a_layer_too_small_for_a_packages_bases_is_saved_dense(colours, quick, tmp_path):
    train(toys.CLASSIFIER, colours, dense := tmp_path / "dense", replace(quick, epochs=1))
    settings = replace(quick, bases=3, ratio=1.8, epochs=2, max_drop=100)
    assert train(dense, colours, run := tmp_path / "run", settings).basis_layers == 0
    assert not any(isinstance(each, BasisConv2d) for each in load_run(run).module.modules())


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


def test_an_onnx_file_is_trained_for_a_ratio_until_a_run_without(small, colours, quick, tmp_path):
    train(small, colours, tmp_path / "b", replace(quick, ratio=5, epochs=1))
    packed = packing.pack(tmp_path / "b/model.onnx", tmp_path / "b.slim", data=colours, ratio=5)
    assert packed.ratio >= 5
    assert_shipped(tmp_path / "b/model.onnx", packed)
    train(tmp_path / "b", colours, tmp_path / "c", replace(quick, bases=3, epochs=1))
    assert not read_notes(onnx.load(tmp_path / "c/model.onnx")).grids


@pytest.mark.parametrize("bases", ["[]", "[[1], [1, 2]]", "[[0]]", "[[1], [2]]", "[[1e300]]"])
def test_a_grid_that_is_no_grid_is_named(small, bases):
    model = onnx.load(small)
    onnx.helper.set_model_props(
        model, {"slimcast.grids": f'[{{"bases": {bases}, "inputs": [1], "peaks": [1]}}]'}
    )
    with pytest.raises(ModelError, match=r"slimcast\.grids"):
        read_notes(model)


def test_a_ratio_that_cannot_be_trained_for_is_refused_at_once(wide_run, colours, quick, tmp_path):
    with pytest.raises(TargetError, match="smallest package"):
        train(wide_run, colours, tmp_path / "run", replace(quick, ratio=500))
    with pytest.raises(UsageError, match="train it first"):
        train(WIDE, colours, tmp_path / "run", replace(quick, ratio=5))
    with pytest.raises(DataError, match="64 different images"):
        few = toys.write_classes(tmp_path / "few", 12)
        train(wide_run, few, tmp_path / "run", replace(quick, ratio=5))
    with pytest.raises(TargetError, match="smallest package"):
        others = toys.write_classes(tmp_path / "others", 45, {"a": (9, 9, 9), "b": (99, 99, 99)})
        train(wide_run, others, tmp_path / "run", quick, ratio=500, new_classes=True)
    assert not (tmp_path / "run").exists()


def test_with_new_classes_the_rounded_model_is_held_against_the_one_in_floats(
    wide_run, quick, tmp_path
):
    data = toys.write_classes(tmp_path / "data", 45, {"a": (9, 9, 9), "b": (199, 199, 199)})
    result = train(
        wide_run, data, tmp_path / "run", quick, ratio=RATIO, new_classes=True, max_drop=100
    )
    assert result.change.figure == "top-1" and result.original_top1 is not None
