"""Sample folders, tensor files and label files as people have them."""

import numpy as np
import pytest
from PIL import Image

from slimcast_codec.errors import SlimcastError
from slimcast_codec.packages.description import Port
from slimcast_server import packing
from slimcast_server.fidelity.tasks.classifier import true_classes
from slimcast_server.packing import ImageOptions
from slimcast_server.samples.files import find_samples
from slimcast_server.samples.labels.classes import class_indices, read_class_names, read_labels
from slimcast_server.samples.presets import PRESETS
from slimcast_server.samples.presets import settle_preprocessing as settle
from tests.support.graphs import classifier, smooth_noise
from tests.support.photos import photo_folder

PORTS = [Port("x", "float32", ("n", 3, 4, 4))]


def feeds_of(path, ports=PORTS):
    return [sample.feed for sample in find_samples(path).tensors(ports, dict, 1000)]


def test_an_untidy_folder_gives_the_clean_folders_package(packed, tmp_path):
    clean, untidy = photo_folder(tmp_path / "clean"), photo_folder(tmp_path / "untidy")
    for index, path in enumerate(sorted(untidy.iterdir())):
        image = Image.open(path).copy()
        path.unlink()
        turned = Image.Exif()
        turned[0x0112] = 6
        if index % 3 == 0:
            image.convert("RGBA").save(path.with_suffix(".PNG"))
        elif index % 3 == 1:
            image.convert("CMYK").save(untidy / f"Scan {index}.TIF")
        else:
            image.rotate(90, expand=True).save(path, exif=turned)
    (untidy / "__MACOSX").mkdir()
    photo_folder(untidy / "@eaDir", 3)
    (untidy / "loop").symlink_to(untidy)
    for stray in (
        "Thumbs.db",
        ".DS_Store",
        "._00.png",
        "notes.txt",
        "__MACOSX/x.png",
        "@eaDir/x.png",
        "mean.npy",
    ):
        (untidy / stray).write_bytes(b"stray")
    first, second = (
        packed(classifier(), name=d.name, data=d, preprocess="unit").result for d in (clean, untidy)
    )
    assert first.path.read_bytes() == second.path.read_bytes()


def test_a_few_broken_images_are_passed_over_and_more_are_named(packed, tmp_path, caplog):
    paths = sorted(photo_folder(tmp_path / "photos").iterdir())
    paths[7].write_bytes(paths[7].read_bytes()[:100])
    packed(classifier(), data=tmp_path / "photos", preprocess="unit")
    assert "Skipped 1 unreadable images: 07.png" in caplog.text
    for path in paths[:5]:
        path.write_bytes(b"")
    with pytest.raises(SlimcastError, match=r"Too many.*00\.png.*07\.png"):
        packed(classifier(), data=tmp_path / "photos", preprocess="unit")


def test_too_few_samples_and_copies_of_a_few_are_refused(packed):
    few = smooth_noise(20, 3, 12, 12)
    for samples in (few, np.concatenate([few] * 10)):
        with pytest.raises(packing.SamplesError, match=r"20 different.*at least 64.*--lossless"):
            packed(classifier(), {"x": samples})


def test_labels_give_top_1(packed, tmp_path):
    model = classifier()
    model.graph.node[-1].input.append("bias")
    model.graph.initializer.add(name="bias", data_type=1, dims=[10], float_data=[0, 999] + [0] * 8)
    names = [f"Class {index}" for index in range(10)]
    (tmp_path / "folders").mkdir()
    (tmp_path / "folders" / "class 1").mkdir()
    photo_folder(tmp_path / "folders" / "class 1" / "camera 2")
    assert (
        packed(model, data=tmp_path / "folders", class_names=names, preprocess="unit")
        .result.fidelity.accuracy[0]
        .rebuilt.value
        == 1
    )
    flat = photo_folder(tmp_path / "flat")
    (flat / "Labels.CSV").write_text("".join(f"{p.name},2\n" for p in flat.iterdir()))
    top1 = packed(model, data=flat, preprocess="unit").result.fidelity.accuracy[0]
    assert top1.original.value == 0


@pytest.mark.parametrize(
    "text",
    [
        "file,label\na.jpg,3\nb c.JPG,14\n",
        "a.jpg,3\nb c.JPG,14",
        '\ufeffsep=;\r\n"File";"Label"\r\n"A.JPG";3\r\n;\r\n"b c.jpg";14\r\n\r\n',
        "My labels\n\nlabel\tfile\t\n3\t.\\a.jpg\t\n14\tb c.JPG\t\n",
        ",file,label,note\n0,a.jpg,3,\n1,b c.JPG,14,blurred\n2,deleted.jpg,5,\n",
        ",filename,target\n0,a.jpg,3\n1,b c.JPG,14\n",
        "id,label\na,3\nb c,14\n",
        "file, label\ra.jpg , 3\rb c.JPG, 14\r",
    ],
)
def test_labels_as_a_spreadsheet_saves_them(tmp_path, text):
    (tmp_path / "labels.csv").write_bytes(text.encode())
    assert read_labels(tmp_path / "labels.csv", ["a.jpg", "b c.JPG"]) == {
        "a.jpg": "3",
        "b c.JPG": "14",
    }


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"a.jpg,3\na.jpg,4\n", "two different labels"),
        (b"0,a.jpg,3\n", "several values"),
        (b"other.jpg,3\n", "No row"),
        ("a.jpg,3\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_ambiguous_labels_are_refused(tmp_path, data, cause):
    (tmp_path / "labels.csv").write_bytes(data)
    with pytest.raises(packing.SamplesError, match=cause):
        read_labels(tmp_path / "labels.csv", ["a.jpg"])


def test_labels_name_their_files_however_the_accents_are_stored(tmp_path):
    (tmp_path / "labels.csv").write_text("caf\u00e9.jpg,3\n", "utf-8")
    assert read_labels(tmp_path / "labels.csv", ["cafe\u0301.jpg"]) == {"cafe\u0301.jpg": "3"}


def test_labels_that_count_from_1_are_understood_and_a_model_at_chance_is_refused():
    answers = {f"{index}.jpg": index % 9 for index in range(90)}
    from_one = {name: str(index + 1) for name, index in answers.items()}
    assert true_classes(from_one, (), answers, 10) == answers
    with pytest.raises(packing.SamplesError, match=r"chance.*--preprocess"):
        true_classes(from_one, (), dict.fromkeys(answers, 4), 10)


def test_integers_that_the_input_cannot_hold_are_refused(tmp_path):
    np.save(tmp_path / "x.npy", [[300, -1]])
    with pytest.raises(packing.SamplesError, match="uint8 cannot hold"):
        feeds_of(tmp_path / "x.npy", [Port("x", "uint8", ("n", 2))])


def test_what_labels_mean():
    assert class_indices({"Dog"}, ["cat", "dog"], 2) == {"Dog": 1}
    assert class_indices({"hot_dog", "crane"}, ["crane", "hot dog", "crane"], 3) == {"hot_dog": 1}
    assert class_indices({"01", "0.0"}, [], 2) == {"01": 1, "0.0": 0}
    assert class_indices({"1", "3"}, [], 2) == class_indices({"dog"}, [], 2) == {}


def test_class_names(packed, tmp_path):
    (tmp_path / "names.txt").write_bytes("\ufefftabby, tabby cat\r\nchien é \r\n\r\n".encode())
    assert read_class_names(tmp_path / "names.txt") == ("tabby, tabby cat", "chien é")
    with pytest.raises(packing.OptionError, match="2 class names for 10 classes"):
        packed(classifier(), lossless=True, class_names=tmp_path / "names.txt")


def test_tensors_in_any_arrangement_are_the_same_samples(tmp_path):
    x = smooth_noise(6, 3, 4, 4)
    np.save(tmp_path / "batch.npy", x.astype(np.float64))
    np.save(tmp_path / "stacked.npy", np.asfortranarray(x[:, None]))
    np.savez_compressed(tmp_path / "unnamed.npz", x)
    (tmp_path / "each").mkdir()
    for index, sample in enumerate(x):
        np.save(tmp_path / "each" / f"{index}.npy", sample if index % 2 else sample[None])
    for name in ("batch.npy", "stacked.npy", "unnamed.npz", "each"):
        found = sorted((feed["x"].shape, feed["x"].tobytes()) for feed in feeds_of(tmp_path / name))
        assert found == sorted(((1, 3, 4, 4), sample.tobytes()) for sample in x)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": np.zeros((9, 4, 4, 3))}, r"shape \(1, 4, 4, 3\)"),
        ({"x": np.zeros((9, 3, 4, 4), np.uint8)}, "scale and convert"),
        ({"x": np.full((9, 3, 4, 4), np.nan)}, "NaN or infinity"),
        ({"a": np.zeros(1), "b": np.zeros(1)}, "no array 'x'"),
        ({"x": np.array([{"a": "pickle"}])}, "plain arrays"),
    ],
)
def test_unfit_tensors_are_refused(tmp_path, arrays, cause):
    np.savez(tmp_path / "x.npz", **arrays)
    with pytest.raises(packing.SamplesError, match=cause):
        feeds_of(tmp_path / "x.npz")


def test_preprocessing_follows_the_models_shape():
    def how(shape, **options):
        return settle(
            ImageOptions(**{"preset": "imagenet", **options}), [Port("x", "float32", shape)]
        )

    assert how((1, 32, 48, 3)).layout == "nhwc" and how((1, 32, 48, 3)).width == 48
    assert how((1, 1, 28, 28)).channels == "grey" and len(how((1, 1, 28, 28)).mean) == 1
    assert how((1, 3, 8, 8), channels="bgr").mean == how((1, 3, 8, 8)).mean[::-1]
    assert how((1, 3, None, None)).height == 224
    for shape, options, cause in [
        ((1, 3, None, None), {"preset": "paddleocr"}, "--image-size"),
        ((1, 3, 8, 8), {"size": (9, 9)}, "leave out"),
        ((1, 3, 8, 8), {"mean": (1, 2)}, "one for each channel"),
        ((1, 3, 8, 8), {"std": (0,)}, "can be 0"),
        ((1, 3, 8, 8), {"mean": (123.675, 116.28, 103.53)}, "--pixel-scale"),
        ((1, 4, 8, 8), {}, "4 channels"),
    ]:
        with pytest.raises(packing.OptionError, match=cause):
            how(shape, **options)


def test_a_few_numbers_are_labels_only_if_the_answers_follow_them():
    answers = {f"0/{n}.png": n % 2 for n in range(10)}
    assert (
        true_classes({name: str(n + 1) for name, n in answers.items()}, (), answers, 3) == answers
    )
    assert true_classes(dict.fromkeys(answers, "0"), (), answers, 3) == {}
    assert true_classes(dict.fromkeys(answers, "a"), "abc", answers, 3) == dict.fromkeys(answers, 0)


@pytest.mark.parametrize("dtype", ["uint8", "int32"])
@pytest.mark.parametrize("preset", PRESETS)
def test_an_input_of_integers_takes_a_presets_fit_and_unscaled_pixels(preset, dtype):
    floats, whole = (
        settle(ImageOptions(preset), [Port("x", each, (1, 3, 8, 8))]) for each in ("float32", dtype)
    )
    assert (whole.scale, whole.mean, whole.std) == (1, (0,), (1,))
    assert (whole.resize, whole.channels) == (floats.resize, floats.channels)
    assert settle(ImageOptions(), [Port("x", dtype, (1, 3, 8, 8))], floats) == whole


@pytest.mark.parametrize(
    ("dtype", "options", "mean"),
    [("int8", {}, 128), ("uint8", {"scale": 1 / 255}, 0), ("uint8", {"mean": (128,)}, 0)],
)
def test_pixels_that_an_integer_cannot_hold_get_advice_that_works(dtype, options, mean):
    ports = [Port("x", dtype, (1, 3, 8, 8))]
    with pytest.raises(packing.OptionError, match=f"--pixel-scale 1 --mean {mean} --std 1"):
        settle(ImageOptions("yolox", **options), ports)
    assert settle(ImageOptions("imagenet", scale=1, mean=(mean,), std=(1,)), ports).mean == (mean,)
