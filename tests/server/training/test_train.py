import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import torch

from slimcast_client.vision.images import read_image
from slimcast_client.vision.preprocessing import preprocess
from slimcast_codec.packages.description import Preprocessing
from slimcast_server.errors import OptionError, TargetError
from slimcast_server.graphs import read_notes
from slimcast_server.samples import ImageOptions
from slimcast_server.training import (
    Bases,
    BasesError,
    DataError,
    History,
    ModelError,
    Run,
    RunError,
    basis_layers,
    load_run,
    open_run,
    run_folder,
    train,
)
from tests.server.training.toys import CLASSIFIER, COLOURS, write_classes, write_images
from tests.support import golden

GOLDEN = golden.GOLDEN / "run"
# What 0.1.0 and 0.2.0 hold out of 20 images a class.
BY_NAMES = ["blue/19.png", "blue/5.png", "green/13.png", "green/19.png", "red/16.png", "red/6.png"]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def onnx_top1(folder, images):
    """With nothing but what the ONNX file says of itself."""
    notes = {entry.key: entry.value for entry in onnx.load(folder / "model.onnx").metadata_props}
    how = msgspec.json.decode(notes["slimcast.preprocessing"], type=Preprocessing)
    paths = list(images.glob("*/*"))
    batch = np.stack([preprocess(read_image(path), how) for path in paths])
    (logits,) = onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"images": batch})
    answers = np.array(json.loads(notes["slimcast.class_names"]))[logits.argmax(1)]
    return np.mean(answers == [path.parent.name for path in paths])


def test_from_scratch_with_bases(colours, quick, tmp_path):
    result = train(CLASSIFIER, colours, tmp_path, replace(quick, bases=3, learning_rate=0.05))

    assert set(contents(tmp_path)) == {
        "run.json",
        "metrics.jsonl",
        "model.safetensors",
        "model.onnx",
    }
    assert result.top1 == onnx_top1(tmp_path, colours / "test") == 1
    assert result.dense_parameters - result.parameters == 2 * (8 * 8 * 6 - 3 * 9)


def test_the_seed_decides_the_run_and_the_test_images_have_no_say(colours, quick, tmp_path):
    def weights(name, data, seed):
        train(CLASSIFIER, data, tmp_path / name, replace(quick, seed=seed))
        return (tmp_path / name / "model.safetensors").read_bytes()

    mislabelled = tmp_path / "mislabelled"
    shutil.copytree(colours / "train", mislabelled / "train")
    write_images(mislabelled / "test" / "blue", COLOURS["red"], 5)

    assert weights("a", colours, 0) == weights("b", mislabelled, 0) != weights("c", colours, 1)


@pytest.mark.parametrize("labelled", [True, False])
def test_a_run_is_converted_and_recovers(dense_run, colours, quick, tmp_path, labelled):
    for colour in COLOURS.values():
        write_images(tmp_path / "flat", colour, 20)
    data = colours if labelled else tmp_path / "flat"
    result = train(dense_run, data, tmp_path / "run", replace(quick, bases=2))

    assert (result.basis_layers, result.agreement) == (2, 1)
    assert result.top1 == result.original_top1 == (1 if labelled else None)
    assert onnx_top1(tmp_path / "run", colours / "test") == 1


def test_a_run_with_bases_keeps_them_or_takes_others(colours, quick, tmp_path):
    train(GOLDEN, colours, tmp_path / "kept", replace(quick, epochs=1))
    train(GOLDEN, colours, tmp_path / "other", replace(quick, epochs=1, bases={"2": 1}))

    kept, other = (basis_layers(load_run(tmp_path / name).module) for name in ("kept", "other"))
    assert [layer.choice for layer in kept.values()] == [Bases(3), Bases(2, "normal", 1)]
    assert {name: layer.choice for name, layer in other.items()} == {"2": Bases(1)}


@pytest.mark.parametrize("names", [("red", "blue"), ("x", "y", "z")])
def test_other_classes_get_a_new_head(dense_run, quick, tmp_path, names):
    classes = dict(zip(names, (COLOURS[c] for c in ("red", "blue", "green")), strict=False))
    data = write_classes(tmp_path / "data", 20, classes)
    settings = replace(quick, bases=3, learning_rate=0.05, epochs=8)
    result = train(dense_run, data, tmp_path / "run", settings, new_classes=True)

    assert (result.top1, result.original_top1) == (1, None)
    assert load_run(tmp_path / "run").module[-1].out_features == len(names)


def test_one_new_class_among_old_ones_is_learnt(dense_run, quick, tmp_path):
    classes = {"blue": COLOURS["blue"], "green": COLOURS["green"], "teal": (40, 120, 200)}
    data = write_classes(tmp_path / "data", 20, classes)
    result = train(dense_run, data, tmp_path / "run", quick)

    assert result.original_top1 is None and load_run(tmp_path / "run").classes[-1] == "teal"


def test_folders_that_may_only_group_the_frames_are_not_taken_for_classes(
    dense_run, quick, tmp_path
):
    for colour, folder in zip(COLOURS.values(), ("day", "night", "night"), strict=True):
        write_images(tmp_path / "frames" / folder, colour, 10)
    run = partial(train, data=tmp_path / "frames", settings=quick, bases=3, epochs=1)
    with pytest.raises(DataError, match=r"day and night.*--new-classes.*--no-new-classes"):
        run(dense_run, folder=tmp_path / "a")

    for model in (dense_run, dense_run / "model.onnx"):
        result = run(model, folder=tmp_path / model.name, new_classes=False, max_drop=100)
        notes = read_notes(onnx.load(tmp_path / model.name / "model.onnx"))
        assert (notes.class_names, result.change.figure) == (tuple(COLOURS), "agreement")


@pytest.mark.parametrize("table", ["data/labels.csv", "elsewhere.csv"])
@pytest.mark.parametrize("spelling", [str.upper, list(COLOURS).index])
def test_both_kinds_of_run_read_labels_from_a_table(dense_run, quick, tmp_path, table, spelling):
    for name in ("blue", "red"):
        write_images(tmp_path / "data", COLOURS[name], 12)
    rows = (f"{n}.png,{spelling('blue' if n < 12 else 'red')}\n" for n in range(24))
    (tmp_path / table).write_text("".join(rows))
    labels = None if "/" in table else tmp_path / table
    for model in (dense_run, dense_run / "model.onnx"):
        result = train(
            model, tmp_path / "data", tmp_path / model.name, quick, bases=5, epochs=0, labels=labels
        )
        assert (result.original_top1, result.change.figure) == (1, "top-1")


def test_a_chain_from_torch_to_onnx_is_judged_on_images_that_neither_trained_on(quick, tmp_path):
    data = write_classes(tmp_path / "data", 10)
    train(CLASSIFIER, data, tmp_path / "torch", quick, learning_rate=0.05, bases=4)
    with (
        open_run(CLASSIFIER, data, tmp_path / "a", quick) as first,
        open_run(tmp_path / "torch/model.onnx", data, tmp_path / "b", quick) as second,
    ):
        assert first.source.splits.test == second.source.splits.test
        assert len(basis_layers(second.source.module)) == 2


@pytest.mark.parametrize("model", [GOLDEN, GOLDEN / "model.onnx"])
def test_a_run_that_held_out_by_names_passes_that_on(model, quick, tmp_path):
    data = write_classes(tmp_path / "data", 20)
    with open_run(model, data, tmp_path / "run", quick) as run:
        assert sorted(run.source.splits.test.names) == BY_NAMES
        assert run.card.hold_out == "names"


@pytest.mark.parametrize("source", ["", "model.onnx"])
def test_a_ruined_model_is_written_only_if_its_loss_is_accepted(
    dense_run, colours, quick, tmp_path, source, monkeypatch
):
    def ruin(self, module):
        for parameter in module.parameters():
            torch.nn.init.zeros_(parameter)
        return History((), 0)

    monkeypatch.setattr(Run, "recover", ruin)
    run = partial(train, dense_run / source, colours, tmp_path, quick, bases=3)
    with pytest.raises(TargetError, match=r"top-1 fell by 66.7 points.*--max-drop 67\."):
        run()
    assert not (tmp_path / "model.onnx").exists()
    assert run(max_drop=67).top1 == pytest.approx(1 / 3)


def test_a_factory_starts_from_its_weights(dense_run, colours, quick, tmp_path):
    weights = dense_run / "model.safetensors"
    result = train(CLASSIFIER, colours, tmp_path, replace(quick, weights=weights, epochs=0))

    assert result.top1 == result.original_top1 == 1
    assert (tmp_path / "model.safetensors").read_bytes() == weights.read_bytes()


@pytest.mark.parametrize(
    "source", ["resnet20", "timm:test_efficientnet", "torchvision:squeezenet1_1"]
)
def test_each_source_trains_and_reloads(source, colours, quick, tmp_path):
    settings = replace(
        quick, from_scratch=True, bases=3, preprocess=ImageOptions(size=(32, 32)), epochs=1
    )
    settings = replace(settings, batch_size=54, learning_rate=0.01, mixed_precision=False)
    result = train(source, colours, tmp_path / "first", settings)
    train(
        tmp_path / "first", colours, tmp_path / "again", replace(quick, preprocess=None, epochs=0)
    )

    first, again = (contents(tmp_path / name) for name in ("first", "again"))
    assert result.parameters < result.dense_parameters
    assert first["model.safetensors"] == again["model.safetensors"]


def test_the_golden_run_of_version_1_still_loads():
    network, images = load_run(GOLDEN), torch.randn(2, 3, 8, 8)
    session = onnxruntime.InferenceSession(GOLDEN / "model.onnx")
    (logits,) = session.run(None, {"images": images.numpy()})

    assert network.classes == tuple(COLOURS)
    torch.testing.assert_close(network.module(images), torch.tensor(logits), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"version": 3}, "of version 3"), ({"bases": 3}, "damaged"), ({"result": None}, "unfinished")],
)
def test_a_card_that_cannot_be_used_is_explained(tmp_path, change, reason):
    card = json.loads((GOLDEN / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(card | change))

    with pytest.raises(RunError, match=reason):
        load_run(tmp_path)


def test_a_run_cannot_bring_code_of_its_own(tmp_path, monkeypatch):
    run = shutil.copytree(GOLDEN, tmp_path / "gift")
    (run / "code.py").write_text("open('ran', 'w').close()")
    (run / "run.json").write_text((run / "run.json").read_text().replace(CLASSIFIER, "gift.code:f"))
    monkeypatch.chdir(tmp_path)

    with pytest.raises(RunError, match="from inside itself"):
        load_run("gift")
    assert not Path("ran").exists()


def test_a_finished_run_or_other_files_are_never_overwritten(dense_run, colours, quick, tmp_path):
    (tmp_path / "model.onnx").write_text("precious")
    for folder, reason in ((dense_run, "a finished run"), (tmp_path, "other files")):
        before = contents(folder)
        with pytest.raises(RunError, match=reason):
            train(dense_run, colours, folder, quick)
        assert contents(folder) == before


def test_two_trainers_cannot_share_a_folder(colours, quick, tmp_path):
    with run_folder.claimed_folder(tmp_path), pytest.raises(RunError, match="Another process"):
        train(CLASSIFIER, colours, tmp_path, quick)


@pytest.mark.parametrize(
    ("model", "changes", "error", "reason"),
    [
        ("resnet21", {}, ModelError, "neither a run folder nor a model"),
        ("timm:no_such_model", {}, ModelError, "timm has no model"),
        ("timm:local-dir:.", {}, ModelError, "timm has no model"),
        ("torchvision:ssd300_vgg16", {}, ModelError, "no classifier"),
        ("no_such_module:build", {}, ModelError, "ModuleNotFoundError"),
        ("builtins:dict", {}, ModelError, "returned a dict"),
        ("torch.nn:Identity", {}, ModelError, "one score for each"),
        (CLASSIFIER, {"preprocess": ImageOptions(size=(1, 1))}, ModelError, "does not run on 1x1"),
        (CLASSIFIER, {"preprocess": ImageOptions(std=(1, 2))}, OptionError, "one for each channel"),
        (CLASSIFIER, {"max_drop": 5}, TargetError, "needs a trained model"),
        (CLASSIFIER, {"bases": 9}, BasesError, "save nothing"),
        (CLASSIFIER, {"batch_size": 1}, DataError, "two images a step"),
        ("resnet20", {"weights": GOLDEN / "model.safetensors"}, ModelError, "does not fit"),
        (GOLDEN, {"from_scratch": True}, ModelError, "is a run"),
        (GOLDEN.parent, {}, RunError, "has no run.json"),
    ],
)
def test_a_refusal_leaves_no_folder(colours, quick, tmp_path, model, changes, error, reason):
    with pytest.raises(error, match=reason):
        train(model, colours, tmp_path / "run", replace(quick, **changes))

    assert not (tmp_path / "run").exists()


def test_a_pickle_is_never_opened(dense_run, colours, quick, tmp_path):
    weights = tmp_path / "renamed.safetensors"
    torch.save(safetensors.torch.load_file(dense_run / "model.safetensors"), weights)

    with pytest.raises(ModelError, match="pickles such as"):
        train(CLASSIFIER, colours, tmp_path / "run", replace(quick, weights=weights))


def test_images_without_labels_cannot_train_from_scratch(colours, quick, tmp_path):
    with pytest.raises(DataError, match="have no labels"):
        train(CLASSIFIER, colours / "train" / "red", tmp_path, replace(quick, bases=3))


@pytest.mark.parametrize("source", ["", "model.onnx"])
def test_a_cameras_number_is_no_class(dense_run, quick, tmp_path, source):
    for colour in COLOURS.values():
        write_images(tmp_path / "frames" / "0", colour, 10)
    result = train(
        dense_run / source, tmp_path / "frames", tmp_path / "run", quick, bases=8, epochs=0
    )
    assert (result.top1, result.change.figure) == (None, "agreement")


def test_numbered_folders_give_their_names_to_the_classes_that_they_are(dense_run, quick, tmp_path):
    data = write_classes(tmp_path / "data", 10, dict(zip("123", COLOURS.values(), strict=True)))
    weights = dense_run / "model.safetensors"
    assert train(CLASSIFIER, data, tmp_path / "a", quick, weights=weights, epochs=0).top1 == 1
    assert load_run(tmp_path / "a").classes == ("1", "2", "3")
    assert train(dense_run / "model.onnx", data, tmp_path / "b", quick, bases=8, epochs=0).top1 == 1


def test_labels_are_left_out_of_a_recovery_whose_validation_images_have_none(
    dense_run, colours, quick, tmp_path
):
    data = shutil.copytree(colours, tmp_path / "data")
    write_images(data / "val", COLOURS["red"], 4)
    assert train(dense_run, data, tmp_path / "run", quick, bases=8, epochs=1).top1 == 1


def test_lopsided_folders_do_not_rename_a_models_classes(dense_run, quick, tmp_path):
    for folder, count in (("day", 20), ("dusk", 3), ("night", 3)):
        write_images(tmp_path / "frames" / folder, (40, 40, 200 - count - len(folder)), count)
    with pytest.raises(DataError, match="--no-new-classes"):
        train(dense_run, tmp_path / "frames", tmp_path / "run", quick, bases=8)


def test_a_model_that_is_to_keep_its_classes_keeps_their_names(dense_run, quick, tmp_path):
    data = write_classes(tmp_path / "data", 10, dict(zip("123", COLOURS.values(), strict=True)))
    assert train(dense_run, data, tmp_path / "run", quick, epochs=0, new_classes=False).top1 == 1
    assert load_run(tmp_path / "run").classes == tuple(COLOURS)
