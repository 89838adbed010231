import os

import numpy as np
import pytest
from PIL import Image

from slimcast_client.serving.run_files import run_file, save_answers
from slimcast_codec.errors import SlimcastError
from slimcast_codec.packages.description import Preprocessing
from tests.support.releases import images, parse

X = np.arange(10, dtype=np.float32).reshape(5, 2)


@pytest.fixture
def saved(tmp_path):
    """Save each array, dict of arrays or image, run the model on them all, and read the result."""

    def saved(model, *contents):
        paths = []
        for index, content in enumerate(contents):
            if isinstance(content, Image.Image):
                paths.append(tmp_path / f"{index}.PNG")
                content.save(paths[-1])
            elif isinstance(content, dict):
                paths.append(tmp_path / f"{index}.npz")
                np.savez(paths[-1], **content)
            else:
                paths.append(tmp_path / f"{index}.npy")
                np.save(paths[-1], content)
        answers = [answer for path in paths for answer, *_ in run_file(model, path)]
        save_answers(answers, tmp_path / "out")
        with np.load(tmp_path / "out") as archive:
            return dict(archive)

    return saved


def test_files_with_and_without_a_batch_axis_are_joined(load, saved):
    model, batch = load(), images(6)
    files = (batch[0], batch[1:3].astype(np.float64), {"arr_0": batch[3:5]})
    outputs = saved(model, *files, {"image": batch[5], "labels": np.array([3])})
    np.testing.assert_allclose(outputs["logits"], model(batch), atol=1e-6)


def test_a_fixed_batch_of_one_and_several_inputs(load, saved):
    model = load(parse("(float[1,2] a, float[1,2] b) => (float[1,2] file) { file = Add(a, b) }"))
    np.testing.assert_array_equal(saved(model, {"a": X, "b": 2 * X})["file"], 3 * X)


def test_a_classifier_with_a_fixed_batch_is_padded(load, saved):
    graph = "(float[4,1,1,2] x) => (float[4,2] y) { y = Flatten(x) }"
    grey = Preprocessing(1, 2, scale=1, channels="grey")
    model = load(parse(graph), task="classifier", preprocessing=grey)
    outputs = saved(model, X.reshape(5, 1, 1, 2), Image.new("L", (2, 1), 77))
    assert outputs["y"].tolist() == [*X.tolist(), [77, 77]]


@pytest.mark.parametrize("task", ["other", "classifier"])
def test_a_first_axis_that_may_be_time_is_not_cut(load, saved, task):
    graph = "(float[T,2] x) => (float[T,2] y) <int64 axis = {0}> { y = CumSum(x, axis) }"
    frames = np.tile(X, (10, 1))
    outputs = saved(load(parse(graph), task=task), frames)
    np.testing.assert_array_equal(outputs["y"], frames.cumsum(axis=0))


def test_outputs_that_cannot_be_joined_are_numbered(load, saved):
    model = load(parse("(float[1,W] x) => (float[1,W] y) { y = Neg(x) }"))
    outputs = saved(model, np.ones(2), np.ones(3))
    assert {key: array.shape for key, array in outputs.items()} == {"y/0": (1, 2), "y/1": (1, 3)}


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("named", [False, True])
def test_a_pickle_is_never_loaded(load, saved, tmp_path, named):
    trap = np.array([Trap(str(tmp_path / "sprung"))], object)
    with pytest.raises(SlimcastError, match="cannot be read as tensors"):
        saved(load(), {"image": trap} if named else trap)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.jpg"])
@pytest.mark.parametrize("length", [0, 5, 100, 1000])
def test_a_truncated_file_is_named(load, tmp_path, name, length):
    path = tmp_path / name
    with path.open("wb") as file:
        (np.save if name == "x.npy" else np.savez_compressed)(file, images())
    os.truncate(path, length)
    with pytest.raises(SlimcastError, match=name):
        list(run_file(load(), path))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (np.zeros((0, 2)), "no samples"),
        (np.zeros((2, 3)), r"1.npy: Input 'x' has the shape \(., 3\)"),
        ({"a": X, "b": X}, "use those names"),
        (Image.new("RGB", (4, 4)), "--preprocess"),
    ],
)
def test_files_that_do_not_suit_the_model(load, saved, tmp_path, content, message):
    with pytest.raises(SlimcastError, match=message):
        saved(load(parse("(float[N,2] x) => (float[N,2] y) { y = Neg(x) }")), X, content)
    assert not (tmp_path / "out").exists()
