import hashlib
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import torch
import torchvision
from PIL import Image

from slimcast_client.vision.images import read_image
from slimcast_client.vision.preprocessing import preprocess
from slimcast_codec.errors import SlimcastError
from slimcast_codec.packages.description import Preprocessing
from slimcast_server.samples import find_samples
from slimcast_server.training import DataError, Images, load_splits, train
from slimcast_server.training.data import batches
from slimcast_server.training.hardware import World
from tests.server.training.toys import CLASSIFIER, COLOURS, SIDE, write_classes, write_images

PLAIN = Preprocessing(SIDE, SIDE)
GREY = (128, 128, 128)


def files(samples):
    return {samples.root / name for name in samples.names}


def sizes(splits):
    splits = splits.validating()
    return tuple(len(each.names) for each in (splits.train, splits.validation, splits.test))


@pytest.mark.parametrize("held_out", ["test", "val", "Validation", "TEST"])
def test_a_lone_held_out_folder_never_chooses_the_epoch(tmp_path, held_out):
    write_classes(tmp_path / "Train", 10)
    write_classes(tmp_path / held_out, 2)
    splits = load_splits(tmp_path)

    assert files(splits.test) == set((tmp_path / held_out).rglob("*.png"))
    assert files(splits.train) | files(splits.validation) == set(tmp_path.glob("Train/*/*"))
    assert sizes(splits) == (27, 3, 6)


def test_three_folders_are_used_as_they_are(tmp_path):
    for name, count in (("train", 4), ("val", 2), ("test", 1)):
        write_classes(tmp_path / name, count)

    assert sizes(load_splits(tmp_path)) == (12, 6, 3)


def test_one_set_is_split_alike_wherever_it_lies(tmp_path):
    splits = load_splits(write_classes(tmp_path / "a", 20))
    copied = load_splits(shutil.copytree(tmp_path / "a", tmp_path / "b"))

    assert sizes(splits) == (46, 6, 8) and splits.test.names == copied.test.names
    splits = splits.validating()
    assert len(files(splits.train) | files(splits.validation) | files(splits.test)) == 60
    assert sorted(map(splits.targets.get, splits.validation.names)) == [0, 0, 1, 1, 2, 2]


def test_labels_follow_the_names_when_a_split_lacks_a_class_or_differs_in_case(tmp_path):
    write_classes(tmp_path / "train", 4)
    write_images(tmp_path / "test" / "RED", COLOURS["red"], 2)
    splits = load_splits(tmp_path)

    assert [splits.classes[splits.targets[name]] for name in splits.test.names] == ["red", "red"]


@pytest.mark.parametrize(
    "names", [("bus", "Car", "train"), ("1", "2", "10"), ("A", "a", "b"), ("[x]", "é 猫")]
)
def test_class_names_keep_their_text_and_a_natural_order(tmp_path, names):
    colours = {name: (60 * place, 0, 0) for place, name in enumerate(names)}
    assert load_splits(write_classes(tmp_path, 12, colours)).classes == names


def test_stray_files_are_skipped_and_nested_images_are_found(tmp_path):
    write_classes(tmp_path, 10)
    for stray in (
        ".ipynb_checkpoints",
        "__MACOSX/red",
        "@eaDir",
        "red/@eaDir",
        "red/.thumbnails",
        ".",
    ):
        write_images(tmp_path / stray, GREY, 1)
    for stray in ("red/._0.png", "red/Thumbs.db", "README.txt"):
        (tmp_path / stray).write_text("not an image")
    (tmp_path / "empty").mkdir()
    (tmp_path / "red" / "loop").symlink_to(tmp_path)
    write_images(tmp_path / "red" / "more", COLOURS["red"], 1)
    (tmp_path / "red" / "1.png").rename(tmp_path / "red" / "1.PNG")
    splits = load_splits(tmp_path)

    assert splits.classes == tuple(COLOURS)
    assert len(splits.targets) == 31


@pytest.mark.parametrize(
    ("folders", "reason"),
    [
        ([], "holds no images"),
        (["cats", "cats/more"], "no labels of two or more classes"),
        (["train/a", "train/b", "test/c"], "has no training images"),
        (["train/a", "train/b", "test"], "held out have no labels"),
        (["a", "caf\udce9"], "not UTF-8"),
        (["a"], "too few different images"),
    ],
)
def test_an_unusable_folder_is_explained(tmp_path, folders, reason):
    (data := tmp_path / "data").mkdir()
    for place, folder in enumerate(folders):
        write_images(data / folder, (60 * place, 0, 0), 10)

    with pytest.raises(SlimcastError, match=reason):
        train(CLASSIFIER, data, tmp_path / "run")


def test_a_few_damaged_images_are_passed_over_and_more_are_named(tmp_path, caplog):
    paths = sorted(write_classes(tmp_path, 10).rglob("*.png"))
    paths[0].write_bytes(b"")
    assert len(Images(find_samples(tmp_path), PLAIN)) == 29 and paths[0].name in caplog.text

    for path in paths[::4]:
        path.write_bytes(b"")
    with pytest.raises(SlimcastError, match=f"Too many.*{paths[4].name}"):
        Images(find_samples(tmp_path), PLAIN)


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize(
    "how",
    [
        Preprocessing(6, 8, "crop", 0.875, "bicubic", mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.25)),
        Preprocessing(8, 8, "stretch", channels="bgr", mean=(0.1, 0.2, 0.3)),
        Preprocessing(8, 8, channels="grey", std=(0.3,)),
    ],
)
def test_evaluation_feeds_exactly_what_a_device_does(tmp_path, monkeypatch, how, cached):
    write_images(tmp_path, COLOURS["red"], 20, size=(21, 13))
    samples = load_splits(tmp_path).train
    paths = [tmp_path / name for name in samples.names]
    for path, mode in zip(paths, ("L", "RGBA", "P", "1", "LA"), strict=False):
        read_image(path).convert(mode).save(path)
    if not cached:
        monkeypatch.setattr(batches, "MOST_CACHED_BYTES", 0)

    fed = torch.cat([images for images, _ in Images(samples, how).in_order(5)])
    np.testing.assert_array_equal(fed, [preprocess(read_image(path), how) for path in paths])


def test_small_images_are_decoded_once(tmp_path):
    images = Images(find_samples(write_classes(tmp_path / "data", 2)), PLAIN)
    shutil.rmtree(tmp_path / "data")

    assert sum(len(labels) for _, labels in images.in_order(4)) == 6


def test_augmentation_gives_every_shift_and_mirror_image_and_nothing_else(colours):
    samples = load_splits(colours).train
    original, _ = Images(samples, PLAIN)[[0]]
    padded = torch.nn.functional.pad(original[0], (1, 1, 1, 1), "reflect")
    crops = [padded[:, y : y + SIDE, x : x + SIDE] for y in range(3) for x in range(3)]
    drawn, _ = Images(samples, PLAIN, shift=1 / SIDE, flip=True)[[0] * 400]

    possible = torch.stack(crops + [crop.flip(2) for crop in crops])
    assert torch.equal(drawn.unique(dim=0), possible.unique(dim=0))


def test_processes_share_out_equal_batches_with_no_image_twice(colours):
    images = Images(load_splits(colours).validating().train, PLAIN)
    worlds = [World(torch.device("cpu"), rank, 2) for rank in range(2)]
    drawn = [batch for world in worlds for batch, _ in images.shuffled(20, 0, world)]

    assert [len(batch) for batch in drawn] == [9] * 6
    assert len(torch.cat(drawn).unique(dim=0)) == 54


class TestDownloads:
    """torchvision reads files made here, whose checksums stand in for the published ones."""

    PIXELS = np.random.default_rng(0).integers(0, 256, (20, 32, 32, 3), np.uint8)

    @pytest.fixture
    def cache(self, tmp_path, monkeypatch):
        def offline(*_, **__):
            raise OSError("no network")

        monkeypatch.setenv("TORCH_HOME", str(tmp_path))
        monkeypatch.setattr(torchvision.datasets.utils, "download_url", offline)
        monkeypatch.setattr(torchvision.datasets.svhn.SVHN, "download", lambda _: None)
        (folder := tmp_path / "hub" / "datasets").mkdir(parents=True)
        return folder

    def write_cifar(self, dataset, cache, monkeypatch):
        def write(name, content):
            (path := cache / dataset.base_folder / name).parent.mkdir(exist_ok=True)
            path.write_bytes(pickle.dumps(content))
            return hashlib.md5(path.read_bytes()).hexdigest()

        batch = {"data": self.PIXELS.transpose(0, 3, 1, 2).reshape(20, -1), "labels": [0, 1] * 10}
        for split in ("train", "test"):
            monkeypatch.setattr(dataset, f"{split}_list", [[split, write(split, batch)]])
        names = write(dataset.meta["filename"], {dataset.meta["key"]: ["cat", "dog"]})
        monkeypatch.setitem(dataset.meta, "md5", names)

    @pytest.mark.parametrize("name", ["cifar10", "cifar100"])
    def test_cifar(self, name, cache, monkeypatch):
        self.write_cifar(getattr(torchvision.datasets, name.upper()), cache, monkeypatch)
        splits = load_splits(name)

        assert (splits.classes, sizes(splits), splits.flip) == (("cat", "dog"), (18, 2, 20), True)
        test = Images(splits.test, Preprocessing(32, 32, scale=1), splits.targets)
        images, labels = test[[test.names.index("test/dog/3.png")]]
        np.testing.assert_array_equal(images[0].permute(1, 2, 0), self.PIXELS[3])
        assert labels.tolist() == [1]

    def test_a_run_of_0_2_gets_its_own_images_in_its_own_order(self, cache, monkeypatch):
        self.write_cifar(torchvision.datasets.CIFAR10, cache, monkeypatch)
        splits = load_splits("cifar10", hold_out="names").validating()
        names = (*splits.validation.names, *splits.train.names[:3])
        assert [int(Path(name).stem) for name in names] == [7, 6, 19, 13, 17]

    @pytest.mark.parametrize("name", ["train", "batches.meta"])
    def test_a_cifar_file_with_another_checksum_is_not_unpickled(self, name, cache, monkeypatch):
        self.write_cifar(torchvision.datasets.CIFAR10, cache, monkeypatch)
        (cache / "cifar-10-batches-py" / name).write_bytes(b"would raise UnpicklingError")

        with pytest.raises(DataError, match="could not be fetched"):
            load_splits("cifar10")
        assert [each.name for each in cache.iterdir()] == ["cifar-10-batches-py"]

    def test_svhn_calls_ten_zero_and_is_never_mirrored(self, cache, monkeypatch):
        content = {"X": self.PIXELS.transpose(1, 2, 3, 0), "y": [[10], [7]] * 10}
        for split in ("train", "test"):
            scipy.io.savemat(path := cache / f"{split}.mat", content)
            entry = ["", path.name, hashlib.md5(path.read_bytes()).hexdigest()]
            monkeypatch.setitem(torchvision.datasets.SVHN.split_list, split, entry)
        splits = load_splits("svhn")

        assert splits.classes == ("0", "7")
        np.testing.assert_array_equal(Image.open(splits.test.root / "test/0/0.png"), self.PIXELS[0])
        assert not splits.flip


def test_a_rare_class_that_is_all_held_out_is_still_a_class(tmp_path):
    splits = load_splits(write_classes(tmp_path, 1, {f"c{n}": (9 * n, 0, 0) for n in range(20)}))
    assert len(splits.classes) == len(splits.targets) == 20
