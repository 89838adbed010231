import json
import shutil
import signal
from unittest import mock

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from slimcast_client.runtimes.release_files import MODEL_FILE, PACKAGE_FILE
from slimcast_client.serving.model import Model
from slimcast_server import packing, reporting
from slimcast_server.errors import OptionError, TargetError
from slimcast_server.fidelity import Spec, load_original
from slimcast_server.fidelity.recognising.describing import describe
from slimcast_server.graphs import OnnxFile, Runner, read_notes
from slimcast_server.pruning import Budget, prune
from slimcast_server.pruning.methods.gradual import channel_scores
from slimcast_server.pruning.refitting import input_moments
from slimcast_server.samples import ImageOptions, find_samples
from slimcast_server.training import DataError, Settings, train
from slimcast_server.training.data import Frames, load_splits
from slimcast_server.training.sources import TaskLoss
from slimcast_server.training.sources.onnx.importing import as_batch
from slimcast_server.training.sources.onnx.original import import_guided
from tests.server.training.processes import die_in_second_epoch, forked, invoke, slimcast
from tests.support import detectors, graphs
from tests.support.golden import GOLDEN
from tests.support.photos import photo_folder

UNIT = ImageOptions("unit")


def quick(**more):
    return Settings(
        **{"epochs": 2, "batch_size": 8, "mixed_precision": False, "max_drop": 100} | more
    )


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr("slimcast_server.training.sources.onnx.loader.MOST_FITTING", 32)
    monkeypatch.setattr("slimcast_server.pruning.methods.gradual.MOST_CUTS", 2)


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    return photo_folder(tmp_path_factory.mktemp("data") / "frames")


def saved(model, path):
    onnx.save(model, path)
    return path


def kernel_ranks(path):
    weights = [onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer]
    return [np.linalg.matrix_rank(w.reshape(-1, 9), 1e-4) for w in weights if w.shape[2:] == (3, 3)]


@pytest.mark.usefixtures("quick_reports")
def test_a_detector_is_pruned_given_bases_and_packed_and_its_loss_travels(frames, tmp_path):
    source = saved(original := detectors.detector(), tmp_path / "net.onnx")
    summary = prune(source, frames, tmp_path / "a", Budget(0.6, 2), settings=quick(classes=["Dog"]))
    result = train(tmp_path / "a", frames, tmp_path / "b", quick(bases=5))
    prune(
        tmp_path / "b/model.onnx", frames, tmp_path / "c", Budget(0.9, 2), settings=quick(epochs=1)
    )

    final = onnx.load(tmp_path / "c/model.onnx")
    assert summary.result.change.macs == pytest.approx(0.6, abs=0.015)
    assert summary.result.test_images == 8 and summary.result.change.times_faster > 0
    assert kernel_ranks(tmp_path / "c/model.onnx") == [9, 5, 5]
    assert (final.graph.input, final.graph.output) == (original.graph.input, original.graph.output)
    assert final.opset_import == original.opset_import
    assert all(each in final.metadata_props for each in original.metadata_props)

    packed = packing.pack(tmp_path / "c/model.onnx", tmp_path / "c.slim", data=frames)
    assert packed.changes[:2] == (summary.result.change, result.change)
    inspected = packing.inspect(packed.path)
    assert inspected.kept_classes == (1,) and inspected.layers[1].widths[0] == 32
    assert str(result.change) in invoke(["inspect", str(packed.path)]).stdout

    alone = reporting.report(tmp_path / "c/model.onnx", packed.path, data=frames)
    assert str(summary.result.change) in reporting.headlines(alone)[3].detail
    whole = reporting.report(source, packed.path, tmp_path / "page.html", data=frames)
    assert not whole.earlier_changes and whole.fidelity.drift.value > alone.fidelity.drift.value
    assert whole.fidelity.boxes.kept > whole.fidelity.boxes.lost


def around(middle, opset=17, ir_version=8):
    """Return a classifier that has `middle(builder, features)` between its two convolutions."""
    b = graphs.Builder()
    h = middle(b, b.Relu(b.Conv("x", b.weight(16, 3, 3, 3, name="stem"))))
    h = b.Flatten(b.GlobalAveragePool(b.Tanh(b.Conv(h, b.weight(16, 16, 3, 3, name="body")))))
    b.Gemm(h, b.weight(5, 16, gain=12), b.constant([0] * 5), transB=1, out="y")
    return b.model({"x": [1, 3, 12, 12]}, {"y": [1, 5]}, opset, ir_version)


def test_a_shared_weight_keeps_its_name_and_its_bases_in_an_old_file(frames, tmp_path):
    def tied(b, h):
        weight = b.weight(16, 16, 3, 3, name="twice")
        flat = b.constant([1, 16, 10, 10], "int64")
        for _ in range(2):
            h = b.Reshape(b.Relu(b.Conv(h, weight, pads=[1] * 4)), flat)
        return h

    model = around(tied, opset=8, ir_version=3)  # which lists its constants as inputs
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims)
        for t in model.graph.initializer
    )
    settings = quick(epochs=1, bases=4, task="classifier", preprocess=UNIT)
    train(saved(model, tmp_path / "net.onnx"), frames, tmp_path / "a", settings)
    prune(tmp_path / "a", frames, tmp_path / "b", Budget(0.6, 1), settings=quick(epochs=1))

    onnx.checker.check_model(final := onnx.load(tmp_path / "b/model.onnx"))
    assert kernel_ranks(tmp_path / "b/model.onnx") == [9, 4, 4]
    assert {*read_notes(final).bases} == {"twice", "body"}
    assert {*read_notes(final).widths} <= {tensor.name for tensor in final.graph.initializer}


def test_a_grouped_convolution_may_become_depthwise_between_cuts(frames, tmp_path, monkeypatch):
    monkeypatch.setattr("slimcast_server.pruning.methods.gradual.MOST_CUTS", 4)
    monkeypatch.setattr("slimcast_server.pruning.methods.gradual.FEWEST_CUTS", 4)
    monkeypatch.setattr(  # so that the first layers are cut first
        "slimcast_server.pruning.methods.gradual.channel_scores",
        lambda _, channels, *rest: 2.0 ** np.arange(channels.units),
    )
    model = around(lambda b, h: b.Relu(b.Conv(h, b.weight(16, 2, 3, 3, name="groups"), group=8)))
    source, settings = saved(model, tmp_path / "net.onnx"), quick(task="other", preprocess=UNIT)
    summary = prune(source, frames, tmp_path / "run", Budget(0.32, 1), settings=settings)
    assert summary.widths["stem"][1] < 8


def test_a_short_run_makes_few_cuts_and_scores_each_on_images_that_it_was_not_fitted_to(
    frames, tmp_path, monkeypatch
):
    module = "slimcast_server.pruning.methods.gradual"
    monkeypatch.setattr(f"{module}.MOST_CUTS", 8)
    monkeypatch.setattr(f"{module}.input_moments", fitting := mock.Mock(wraps=input_moments))
    monkeypatch.setattr(f"{module}.channel_scores", scoring := mock.Mock(wraps=channel_scores))
    source = saved(detectors.detector(), tmp_path / "net.onnx")
    prune(source, frames, tmp_path / "run", Budget(0.5, 1), settings=quick(epochs=0))
    assert scoring.call_count == 3
    for fitted, scored in zip(fitting.call_args_list, scoring.call_args_list, strict=True):
        assert not any(torch.equal(a, b) for a in fitted.args[2] for b in scored.args[2])


def test_training_and_refitting_each_lower_the_loss(frames, tmp_path, monkeypatch):
    source = saved(model := detectors.detector(), tmp_path / "net.onnx")
    feeds = [{"x": x[None]} for x in Frames(find_samples(frames), HOW, False).batch(16, 99).numpy()]

    def error(name, epochs):
        prune(source, frames, tmp_path / name, Budget(0.5, 2), settings=quick(epochs=epochs))
        pruned = onnx.load(tmp_path / name / "model.onnx")
        return np.mean([(graphs.run(pruned, f)[0] - graphs.run(model, f)[0]) ** 2 for f in feeds])

    trained, refitted = error("trained", 6), error("refitted", 0)
    monkeypatch.setattr("slimcast_server.pruning.methods.gradual.refitted", lambda m, *_: m)
    assert trained < 0.9 * refitted and refitted < 0.5 * error("bare", 0)


def normalised_embedding():
    b = graphs.Builder()
    b.LayerNormalization(b.MatMul(b.Flatten("x"), b.weight(48, 8)), b.constant([1] * 8), out="y")
    return b.model({"x": [1, 3, 4, 4]}, {"y": [1, 8]})


HOW = describe(OnnxFile(detectors.detector(), 0), Spec(), None)[0].preprocessing
TASKS = {
    "classifier": (graphs.classifier, Spec.of_options("classifier", preprocess=UNIT)),
    "detector": (detectors.detector, Spec()),
    "pose": (lambda: detectors.detector(keypoints=2), Spec()),
    "NMS": (
        lambda: detectors.with_nms(detectors.detector()),
        Spec("detector", "boxes", preprocessing=UNIT),
    ),
    "logits": (lambda: detectors.segmenter(layout="nhwc"), Spec("segmenter", preprocessing=UNIT)),
    "softmax": (
        lambda: detectors.segmenter(ending="Softmax"),
        Spec("segmenter", preprocessing=UNIT),
    ),
    "one map": (lambda: detectors.segmenter(1), Spec("segmenter", preprocessing=UNIT)),
    "other": (lambda: detectors.detector(metadata=False), Spec("other", preprocessing=UNIT)),
    "normalised": (normalised_embedding, Spec("other", preprocessing=UNIT)),
}


@pytest.mark.parametrize("name", TASKS)
def test_the_loss_in_torch_is_the_tasks_own(name, frames, tmp_path):
    model, files = TASKS[name][0](), find_samples(frames)
    with (tmp_path / "spool").open("w+b") as file:
        original = load_original(OnnxFile(model, 0), TASKS[name][1], files, file, most=32)
        judge, _ = original.settle()
        imported, guide = import_guided(original, judge.task)
        feeds = original.feeds
        images, answers = as_batch(feeds), map(Runner(model, guide.reads), feeds)
        ends, loss = imported.trunk(images), TaskLoss(imported.tail, guide)
        torch.manual_seed(0)
        moved = [end.detach() + 0.05 * torch.randn_like(end) for end in ends]
        tensors = [np.split(each.numpy(), 32) for each in imported.tail(*moved)]
        others = [dict(zip(guide.reads, each, strict=True)) for each in zip(*tensors, strict=True)]
        wanted = np.mean([guide.errors(a, b).sum() for a, b in zip(answers, others, strict=True)])

    assert loss(moved, ends).item() == pytest.approx(wanted, rel=0.05)
    moves = tuple(new - old.detach() for new, old in zip(moved, ends, strict=True))
    _, changes = torch.autograd.functional.jvp(lambda *at: (*loss.whitened(at),), ends, moves)
    assert sum(each.square().sum() for each in changes).item() == pytest.approx(wanted, rel=0.1)


@pytest.mark.parametrize(
    ("name", "classes", "kept"),
    [("classifier", ["class 2", 7], {2, 7}), ("logits", [2], {0, 2}), ("detector", ["cat"], {0})],
)
def test_other_classes_are_never_reported(name, classes, kept, frames, tmp_path):
    make, spec = TASKS[name]
    settings = quick(epochs=1, classes=classes, task=spec.task, preprocess=spec.preprocessing)
    prune(
        saved(make(), tmp_path / "net.onnx"),
        frames,
        tmp_path / "run",
        Budget(0.7, 1),
        settings=settings,
    )
    packed = packing.pack(tmp_path / "run/model.onnx", tmp_path / "a.slim", data=frames)

    shutil.copy(packed.path, tmp_path / PACKAGE_FILE)
    packing.unpack(packed.path, tmp_path / MODEL_FILE)
    with Model(tmp_path, runtime="cpu", cache=tmp_path / "cache") as model:
        photos = sorted(frames.iterdir())[:10]
        if name == "logits":
            found = {int(each) for photo in photos for each in np.unique(model.segment(photo))}
        else:
            ask = model.classify if name == "classifier" else lambda photo: model.detect(photo, 0)
            found = {each.index for photo in photos for each in ask(photo)}
    assert found == kept


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"classes": ["dgo"]}, "no class 'dgo'; give numbers under 3, or names such as dog"),
        ({"classes": [0], "task": "other"}, "--classes is for a classifier"),
        ({"from_scratch": True}, "--from-scratch is for a torch model"),
    ],
)
def test_options_that_do_not_suit_are_refused_and_leave_nothing(more, words, frames, tmp_path):
    source = saved(detectors.detector(), tmp_path / "net.onnx")
    with pytest.raises(OptionError, match=words):
        prune(source, frames, tmp_path / "runs/first", Budget(0.5), settings=quick(**more))
    assert not (tmp_path / "runs").exists()


def test_max_drop_fails_the_run_and_keeps_its_training(frames, tmp_path, caplog):
    source, folder = saved(detectors.detector(), tmp_path / "net.onnx"), tmp_path / "run"
    with pytest.raises(TargetError, match=r"agreement fell by .* may fall by 0.1"):
        prune(source, frames, folder, Budget(0.3, 2), settings=quick(max_drop=0.1))
    assert not (folder / "model.onnx").exists()
    caplog.clear()
    with caplog.at_level("INFO", "slimcast_server"):
        prune(source, frames, folder, Budget(0.3, 2), settings=quick(max_drop=100))
    assert "Resuming after epoch 2" in caplog.text and "Scoring" not in caplog.text


def test_minutes_end_a_run_whose_epochs_would_not(frames, tmp_path):
    source = saved(detectors.detector(), tmp_path / "net.onnx")
    summary = prune(
        source, frames, tmp_path / "run", Budget(0.5, 2), settings=quick(epochs=None, minutes=0.01)
    )
    assert summary.result.change.macs == pytest.approx(0.5, abs=0.01)


def test_a_killed_run_resumes_to_the_same_weights(frames, tmp_path, monkeypatch):
    monkeypatch.undo()
    source = saved(graphs.classifier(), tmp_path / "net.onnx")
    command = f"prune {source} --data {frames} --macs 0.5 --epochs 2 --preprocess unit -o".split()
    killed, unbroken = ([*command, str(tmp_path / name)] for name in ("killed", "unbroken"))
    done = forked(die_in_second_epoch, killed)
    assert done.returncode == -signal.SIGKILL, done.stderr

    assert "another model, data or settings" in invoke([*killed, "--classes", "1,2"]).stderr
    assert "Resuming after epoch 1." in invoke(killed).stderr
    assert "times the original's" in invoke(unbroken).stdout
    first, second = (onnx.load(path).graph for path in tmp_path.glob("*/model.onnx"))
    assert first == second


def test_two_processes_prune_against_one_clock(frames, tmp_path):
    source = saved(graphs.classifier(), tmp_path / "net.onnx")
    options = f"--data {frames} -o {tmp_path / 'run'} --macs 0.5 --minutes 0.15 --preprocess unit"
    result = forked(slimcast, ["prune", str(source), *options.split(), "--json"], processes=2)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["change"]["macs"] == pytest.approx(0.5, abs=0.01)


def test_the_golden_run_goes_on(frames, tmp_path):
    before = read_notes(onnx.load(GOLDEN / "onnx-run/model.onnx")).changes
    train(GOLDEN / "onnx-run", frames, tmp_path, quick(epochs=0, bases=4))
    assert read_notes(onnx.load(tmp_path / "model.onnx")).changes[:1] == before != ()


def test_held_out_frames_go_by_contents_or_by_their_folder(frames, tmp_path):
    for camera in ("cam1", "Copy"):
        shutil.copytree(frames, tmp_path / "two" / camera)
    held = load_splits(tmp_path / "two").test.names
    assert {name.split("/")[1] for name in held} == {*load_splits(frames).test.names}
    assert len(held) == 16

    (tmp_path / "two/cam1").rename(tmp_path / "two/Train")
    (tmp_path / "two/Copy").rename(tmp_path / "two/val")
    assert {name.split("/")[0] for name in load_splits(tmp_path / "two").test.names} == {"val"}
    with pytest.raises(DataError, match="at least 16"):
        load_splits(photo_folder(tmp_path / "few", 15))


def test_frames_that_begin_alike_are_not_taken_for_copies(tmp_path):
    for number in range(16):
        pixels = np.zeros((300, 300, 3), np.uint8)  # with black bars, of over 64 KB each
        pixels[80:220] = number
        Image.fromarray(pixels).save(tmp_path / f"{number}.BMP")
    assert len(load_splits(tmp_path, hold_out="contents").test.names) == 8


def test_views_differ_by_seed_and_pass_over_a_broken_frame(tmp_path):
    folder = photo_folder(tmp_path / "frames", 4)
    Image.new("L", (3, 900)).save(folder / "thin.png")
    (folder / "broken.jpg").write_bytes(b"no image")
    views = Frames(find_samples(folder), HOW, True)
    first, again, other = (views.batch(24, seed) for seed in (0, 0, 1))
    assert first.shape == (24, 3, 64, 64) and 0 <= first.min() < first.max() <= 1
    assert torch.equal(first, again) and not torch.equal(first, other)
