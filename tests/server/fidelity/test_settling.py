"""What a package says of its model is stated, inherited or seen in real outputs: never guessed."""

import numpy as np
import onnx
import pytest
from msgspec.structs import replace
from onnx import TensorProto
from PIL import Image

from slimcast_codec.packages.description import Drift
from slimcast_server import packing
from slimcast_server.graphs.metadata import Notes, read_notes, write_notes
from slimcast_server.packing import pipeline
from tests.support.graphs import Builder, classifier
from tests.support.photos import photo_folder


def linear(weights, bias=None):
    b = Builder()
    bias = b.constant(np.zeros(len(weights)) if bias is None else bias)
    b.Gemm(b.Flatten("x"), b.constant(weights), bias, transB=1, out="y")
    return b.model({"x": ["n", 3, 8, 8]}, {"y": ["n", len(weights)]})


def test_images_with_no_preprocessing_are_refused_with_each_presets_top_1(packed, tmp_path):
    for index in range(96):
        (folder := tmp_path / "photos" / str(index % 2)).mkdir(parents=True, exist_ok=True)
        grey = 30 + index // 2 + 140 * (index % 2)
        Image.new("RGB", (8, 8), (grey,) * 3).save(folder / f"{index}.png")
    dark_or_light = linear([np.zeros(192), np.ones(192) / 192], [128, 0])  # of raw pixels
    with pytest.raises(
        packing.OptionError, match=r"--preprocess.*top-1 [45]\d%.*EfficientNet, top-1 100%"
    ):
        packed(dark_or_light, data=tmp_path / "photos")
    with pytest.raises(packing.SamplesError, match="chance"):
        packed(dark_or_light, data=tmp_path / "photos", preprocess="imagenet", task="classifier")
    with pytest.raises(packing.OptionError, match="--pixel-scale and --resize"):
        packed(dark_or_light, lossless=True, preprocess=packing.ImageOptions(mean=(123.675,)))
    assert packed(dark_or_light, lossless=True).result.preprocessing is None


def test_an_embedding_is_not_taken_for_a_classifier(packed, tmp_path):
    model = linear(np.random.default_rng(0).normal(0, 0.2, (64, 192)))
    photos = photo_folder(tmp_path / "photos")
    result = packed(model, data=photos, preprocess="unit").result
    assert (result.task, result.drift.measure) == ("other", "relative")


@pytest.mark.parametrize("drift", [None, Drift(0.015, "relative", 24)])
@pytest.mark.parametrize("lossless", [False, True])
def test_an_embedding_that_0_1_0_called_a_classifier_keeps_its_task(
    packed, monkeypatch, drift, lossless
):
    model = classifier(classes=64, named=False)
    as_then = {"task": "classifier", "scores": "logits", "drift": drift}
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "lossless_task", lambda o: replace(o.described, **as_then))
        base = packed(model, name="base", lossless=True).result.path
    result = packed(model, base=base, lossless=lossless).result
    assert result.task == "classifier"
    assert lossless or (result.drift.measure, result.fidelity.agreement) == ("relative", None)


def test_labels_that_no_task_reads_are_refused(packed, tmp_path):
    (labels := tmp_path / "labels.csv").write_text("samples.npz[0],1")
    with pytest.raises(packing.OptionError, match="--labels needs"):
        packed(classifier(), task="other", labels=labels)


def test_a_budget_in_nats_is_not_applied_to_another_measure(packed):
    model = classifier()
    write_notes(model, Notes(max_drift=0.5))
    assert packed(model, task="other").result.drift.value <= 0.02


def test_axes_of_one_name_share_a_size_without_samples(packed):
    b = Builder()
    level = b.ReduceMean("x", axes=[1])
    b.Concat(level, b.Gather("state", b.constant(0, "int64")), axis=1, out="y")
    model = b.model({"x": ["batch", "length"], "state": [2, "batch", 8]}, {"y": ["batch", 9]})
    assert packed(model, lossless=True).rebuilt == model


def test_external_data_over_the_limit_is_refused_before_it_is_read(tmp_path):
    b = Builder()
    b.MatMul("x", "w", out="y")
    weights = TensorProto(name="w", data_type=1, dims=[3 << 14, 1 << 14], data_location=1)
    weights.external_data.add(key="location", value="w.data")
    b.tensors.append(weights)
    with (tmp_path / "w.data").open("wb") as sparse:
        sparse.truncate(3 << 30)
    model = b.model({"x": [1, 3 << 14]}, {"y": None})
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(packing.ModelError, match="2 GiB"):
        packing.pack(tmp_path / "m.onnx", tmp_path / "m.slim", lossless=True)


@pytest.mark.parametrize("name", ["rtdetr-l", "RT-DETR-x"])
def test_ultralytics_rt_detr_is_not_a_yolo(name):
    notes = {
        "stride": "32",
        "names": "['a']",
        "task": "detect",
        "description": f"Ultralytics {name}",
    }
    onnx.helper.set_model_props(model := classifier(), notes)
    assert (read_notes(model).head, read_notes(model).preset) == ("detr", "rt-detr")


def test_metadata_that_is_code_is_refused(packed):
    model = classifier(named=False)
    onnx.helper.set_model_props(model, {"stride": "8", "names": "__import__('os').getpid()"})
    with pytest.raises(packing.ModelError, match="names metadata"):
        packed(model, lossless=True)
