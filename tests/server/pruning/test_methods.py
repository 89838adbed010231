"""The three methods, from the API and the command to a device."""

import json
import signal
from dataclasses import replace

import pytest
import torch
from torch.utils.data import DataLoader

from slimcast_client import Device
from slimcast_server import packing, publishing
from slimcast_server.pruning import (
    Budget,
    Method,
    Trainer,
    adjust,
    analyse,
    curl,
    prune,
    refine,
    weak_layer,
)
from slimcast_server.pruning.methods.expansion import Expanded
from slimcast_server.pruning.methods.recovery import RefinedLabels
from slimcast_server.training import (
    FINE_TUNING,
    DataError,
    Images,
    load_run,
    load_splits,
    output_error,
    train,
)
from slimcast_server.training.hardware import World
from slimcast_server.training.models.shapes import widths
from slimcast_server.training.models.weights import weights_of
from tests.server.pruning.networks import RESIDUAL, UNet, lively
from tests.server.training import toys
from tests.server.training.processes import forked, invoke, slimcast
from tests.support.golden import GOLDEN

EXAMPLE = torch.zeros(1, 3, toys.SIDE, toys.SIDE)
METHODS = [Method("curl"), Method("weak-layer"), Method("adjust", rounds=2)]


@pytest.fixture(scope="module")
def dense(colours, quick, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    train(RESIDUAL, colours, folder, replace(quick, learning_rate=0.05))
    return folder


@pytest.fixture
def command(colours, dense):
    def arguments(folder, *more):
        quick = ["--batch-size", "9", "--epochs", "3", "--macs", "0.5"]
        return ["prune", str(dense), "--data", str(colours), "-o", str(folder), *quick, *more]

    return arguments


def labelled(folder, network):
    splits = load_splits(folder)
    return Images(splits.train, network.preprocessing, splits.targets)


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)
@pytest.mark.usefixtures("no_child")
def test_a_pruned_run_takes_bases_and_reaches_a_device(method, dense, colours, quick, tmp_path):
    summary = prune(dense, colours, tmp_path / "pruned", Budget(0.5), method, quick)
    before, after = (load_run(folder).module for folder in (dense, tmp_path / "pruned"))
    assert analyse(after, EXAMPLE).cost == summary.after
    assert summary.after.macs / analyse(before, EXAMPLE).cost.macs == pytest.approx(0.5, rel=0.02)
    assert summary.result.top1 == 1
    files = {path.name for path in (tmp_path / "pruned").iterdir()}
    assert files == {"run.json", "model.safetensors", "model.onnx", "metrics.jsonl"}

    train(tmp_path / "pruned", colours, tmp_path / "run", replace(quick, bases=3))
    assert widths(load_run(tmp_path / "run").module) == widths(after)
    samples = toys.write_classes(tmp_path / "samples", 22)
    packed = packing.pack(tmp_path / "run" / "model.onnx", tmp_path / "model.slim", data=samples)
    shown = {layer.name: layer.widths for layer in packing.inspect(packed.path).layers}
    assert len(shown) > 5  # the tiniest tensors are not listed
    assert shown.items() <= {f"{n}.weight": pair for n, pair in summary.widths.items()}.items()
    old, new = summary.widths["features.1.first.conv"]
    assert f"{new} of {old}" in invoke(["inspect", str(packed.path)]).stdout

    keys, device = publishing.keygen(tmp_path / "team"), Device(tmp_path / "device")
    publishing.publish(packed.path, tmp_path / "store", "colours", key=keys.private)
    device.update(tmp_path / "store", "colours", trust=[keys.public], runtime="cpu")
    for name in toys.COLOURS:
        assert device.load("colours").classify(colours / "test" / name / "0.png")[0].name == name


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)
def test_an_untrained_model_is_trained_and_pruned(method, colours, quick, tmp_path):
    settings = replace(quick, learning_rate=0.05, epochs=6)
    assert prune(RESIDUAL, colours, tmp_path, Budget(0.5), method, settings).result.top1 == 1


def test_pruning_again_without_labels_keeps_the_first_widths(dense, colours, quick, tmp_path):
    toys.write_images(tmp_path / "flat", toys.COLOURS["red"], 30)
    first = prune(
        dense, colours, tmp_path / "a", macs=0.7, method="adjust", rounds=2, epochs=4, batch_size=9
    )
    second = prune(tmp_path / "a", tmp_path / "flat", tmp_path / "b", Budget(0.7), settings=quick)
    assert (second.before, second.result.top1) == (first.after, None)
    assert load_run(tmp_path / "b").widths_before == widths(load_run(dense).module)


def test_the_golden_pruned_run_still_opens():
    network = load_run(GOLDEN / "pruned-run")
    assert network.padded_sums and widths(network.module) != network.widths_before
    reds = torch.tensor([1.1, -1.4, -1.4]).view(1, 3, 1, 1).expand(1, 3, 8, 8)
    assert network.classes[network.module(reds).argmax()] == "red"


@pytest.mark.parametrize("method", [curl, weak_layer, adjust])
def test_a_model_that_is_no_classifier_is_pruned_with_its_own_loss(method):
    model, images = lively(UNet()), torch.randn(16, 3, 8, 8)
    weights, losses = weights_of(model), []

    def loss(smaller, batch):
        losses.append(output_error(smaller(batch), model(batch)))
        return losses[-1]

    trainer = Trainer(DataLoader(images, 8), FINE_TUNING, loss)
    more = {curl: {"divergence": output_error}, adjust: {"held_out": [images], "rounds": 2}}
    pruned = method(model, images, Budget(0.6), trainer, **more.get(method, {}))

    assert analyse(pruned.model, images).cost.macs / pruned.before.macs == pytest.approx(0.6, 0.02)
    assert pruned.history.epochs[-1].loss < losses[0]
    torch.testing.assert_close(weights_of(model), weights)


def test_expanded_images_differ_from_each_other_but_not_between_epochs(dense, colours):
    images = labelled(colours, load_run(dense))
    forms, labels, _ = Expanded(images)[range(6, 12)]
    assert len(forms.unique(dim=0)) == 6 and labels.unique() == images.labels[1]
    assert torch.equal(forms[0], images[[1]][0][0])
    assert torch.equal(forms[4], Expanded(images)[[10]][0][0])
    assert torch.equal(forms[5].flatten().sort()[0], forms[0].flatten().sort()[0])


def test_stored_labels_move_towards_the_student():
    labels = RefinedLabels(torch.zeros(3, 2), True, World(torch.device("cpu")))
    batch = torch.tensor([[2.0, 0.0]], requires_grad=True), torch.tensor([0]), torch.tensor([1])
    before = labels(torch.nn.Identity(), batch)
    labels.descend(1)
    assert labels(torch.nn.Identity(), batch) < before
    assert labels.logits[[0, 2]].count_nonzero() == 0


@pytest.mark.parametrize("trend", [1, -1])
def test_refinement_is_undone_if_it_lowers_the_score(trend, dense, colours):
    network, scores = load_run(dense), iter(range(0, 9 * trend, trend))
    images = labelled(colours, network)
    trainer = Trainer(images.in_order(9), score=lambda _: next(scores))
    kept = refine(network.module, load_run(dense).module, images, trainer, 36)
    unchanged = torch.equal(network.module.head.weight, load_run(dense).module.head.weight)
    assert (kept, unchanged) == (trend > 0, trend < 0)


@pytest.mark.parametrize(
    ("options", "code", "reason"),
    [
        (["--macs", "0.01"], 1, "the nearest possible is"),
        (["--method", "adjust", "--max-parameters", "9"], 1, "under 9 parameters"),
        (["--macs", "50"], 2, "--macs"),
        (["--nu", "0.5"], 2, "--nu is for --method weak-layer"),
    ],
)
def test_a_failure_has_its_exit_code_and_does_not_block_the_folder(
    command, tmp_path, options, code, reason
):
    result = invoke(command(tmp_path / "run", *options))
    assert (result.exit_code, result.stdout) == (code, "")
    assert reason in result.stderr.splitlines()[-1]
    assert "MACs" in invoke(command(tmp_path / "run", "--epochs", "0")).stdout


def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(command, tmp_path):
    killed, unbroken = command(tmp_path / "killed"), command(tmp_path / "unbroken")
    assert forked(slimcast, killed, **{toys.FATAL_STEP: 15}).returncode == -signal.SIGKILL

    assert "another model, data or settings" in invoke([*killed, "--multiple", "4"]).stderr
    resumed = invoke(killed).stderr
    assert "Resuming after epoch 2." in resumed and "Scoring" not in resumed
    invoke(unbroken)
    weights = [path.read_bytes() for path in tmp_path.glob("*/model.safetensors")]
    assert weights == [weights[0]] * 2


def test_two_processes_prune_together(command, tmp_path):
    result = forked(slimcast, command(tmp_path / "run", "--json"), processes=2)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["top1"] == 1


def test_weak_layer_keeps_a_trained_models_rate(dense, colours, quick, tmp_path):
    settings = replace(quick, learning_rate=1e-6)
    prune(dense, colours, tmp_path, Budget(0.5), Method("weak-layer"), settings)
    last = (tmp_path / "metrics.jsonl").read_text().splitlines()[-1]
    assert json.loads(last)["learning_rate"] < 1e-6


@pytest.mark.parametrize("epochs", [6, 7])
def test_only_a_long_recovery_refines(dense, colours, quick, tmp_path, caplog, epochs):
    with caplog.at_level("INFO", "slimcast_server"):
        prune(dense, colours, tmp_path, Budget(0.5), settings=replace(quick, epochs=epochs))
    assert ("Refining" in caplog.text) == (epochs == 7)


def test_a_method_that_needs_labels_is_refused_before_the_run_begins(dense, tmp_path):
    toys.write_images(tmp_path / "flat", toys.COLOURS["red"], 30)
    with pytest.raises(DataError, match="weak-layer needs labels"):
        prune(dense, tmp_path / "flat", tmp_path / "run", macs=0.5, method="weak-layer")
    assert not (tmp_path / "run").exists()
