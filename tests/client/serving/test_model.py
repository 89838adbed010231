import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image

from slimcast_client.runtimes import InferenceError, InputError, RuntimeUnavailableError
from slimcast_client.runtimes.feeds import convert
from slimcast_client.serving.model import Model
from slimcast_client.vision.preprocessing import preprocess
from slimcast_codec.errors import SelfTestError
from tests.support.releases import expected, images, parse

PAIR = "(float[N,2] a, int32[N,2] b) => (float[N,2] x, int32[N,2] y) { x = Neg(a) y = Neg(b) }"


def test_a_loaded_model_needs_no_file(release, cache):
    (answer,) = expected(release, image=images(3))
    model = Model(release, runtime="cpu", cache=cache)
    shutil.rmtree(release)
    np.testing.assert_allclose(model(images(3)), answer, atol=1e-6)


def test_inputs_and_outputs_by_name(load):
    model = load(parse(PAIR))
    for outputs in (model(a=[[1.0, 2.0]], b=[[3, 4]]), model({"a": [[1.0, 2.0]], "b": [[3, 4]]})):
        assert {name: array.tolist() for name, array in outputs.items()} == {
            "x": [[-1, -2]],
            "y": [[-3, -4]],
        }


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (np.zeros((1, 2)), r"inputs are \['a', 'b'\]; pass an array for each"),
        ({"a": [[1.0, 2.0]]}, r"not \['a'\]"),
        ({"a": [1.0, 2.0], "b": [[3, 4]]}, r"shape \(2,\); pass one of the shape \(N, 2\)"),
        ({"a": np.zeros((1, 2), np.uint8), "b": [[3, 4]]}, "is uint8, and the model takes float32"),
        ({"a": [[1.0, 2.0]], "b": [[0.5, 1]]}, "takes int32"),
        ({"a": [[1.0, 2.0]], "b": [[2**40, 1]]}, "int32 cannot hold"),
        ({"a": [[1e300, 2.0]], "b": [[3, 4]]}, "float32 cannot hold"),
    ],
)
def test_wrong_inputs_are_explained(load, inputs, message):
    with pytest.raises(InputError, match=message):
        load(parse(PAIR))(inputs)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(arrays.arrays(arrays.integer_dtypes() | arrays.unsigned_integer_dtypes(), 2), st.data())
def test_integers_are_converted_exactly_or_not_at_all(array, data):
    limits = np.iinfo(data.draw(st.sampled_from(["i1", "u1", "i4", "i8", "u8"])))
    if all(limits.min <= value <= limits.max for value in array.tolist()):
        assert convert("x", array, limits.dtype).tolist() == array.tolist()
    else:
        with pytest.raises(InputError):
            convert("x", array, limits.dtype)


def test_strided_and_big_endian_arrays(load):
    model, batch = load(), images(2)
    np.testing.assert_array_equal(model(np.asfortranarray(batch)), model(batch))
    np.testing.assert_array_equal(model(batch.astype(">f4")), model(batch))


def test_an_output_is_not_the_callers_own_input(load):
    x = np.ones(3, np.float32)
    y = load(parse("(float[3] x) => (float[3] y) { y = Identity(x) }"))(x)
    assert not np.shares_memory(x, y)


def test_the_runtimes_own_failure_is_one_line(load):
    model = load(parse("(float[N] a, float[M] b) => (float[N] y) { y = Add(a, b) }"))
    with pytest.raises(InferenceError, match=r"^ONNX Runtime failed \(.*broadcast.*\); check"):
        model(a=np.zeros(2), b=np.zeros(3))


def test_classify(load, tmp_path):
    model = load(class_names=tuple("abcdefghij"))
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8))
    image.save(tmp_path / "photo.png")
    scores = np.exp(model(preprocess(image, model.description.preprocessing)[None])[0])
    best = model.classify(tmp_path / "photo.png", top=3)
    assert best == model.classify(image, top=3)
    assert [each.name for each in best] == ["abcdefghij"[i] for i in np.argsort(-scores)[:3]]
    assert best[0].probability == pytest.approx(scores.max() / scores.sum(), rel=1e-4)
    with pytest.raises(InputError, match="is not an image"):
        model.classify(image.tobytes())
    with pytest.raises(InputError, match="not a classifier"):
        load(parse(PAIR)).classify(image)


def test_a_closed_model(load):
    with load() as model:
        pass
    with pytest.raises(InferenceError, match="closed"):
        model(images())


def test_loading_runs_the_self_test(load):
    with pytest.raises(SelfTestError):
        load(failing_self_test=True)


@pytest.mark.parametrize("runtime", ["cuda", "ort-tensorrt", "tensorrt", "gpu"])
def test_a_named_runtime_is_never_replaced(load, pretend_gpu, runtime):
    pretend_gpu(tensorrt=None, providers=True, faults=["providers cannot start"])
    with pytest.raises(RuntimeUnavailableError):
        load(runtime=runtime)
