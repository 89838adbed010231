import numpy as np
import pytest
from msgspec import structs

from slimcast_codec.packages.description import Columns, Head
from slimcast_server.errors import OptionError
from slimcast_server.fidelity import Spec, narrowed
from slimcast_server.fidelity.recognising.describing import describe
from slimcast_server.graphs import OnnxFile
from tests.support.graphs import Builder, run, smooth_noise

FEED = {"x": smooth_noise(1, 4, 3, 3)}
ANCHORS = 3


def narrowed_to(kept, model, **said):
    described = describe(OnnxFile(model, 0), Spec(), None)[0]
    return narrowed(model, structs.replace(described, kept_classes=kept, **said), FEED)


def yolov5(classes, biases=(0.0,), order=None):
    """For each of the `biases`, one layer makes the boxes, the objectness and the classes."""
    b, width = Builder(), 5 + classes

    def rows(bias):
        made = b.Conv("x", b.weight(ANCHORS * width, 4, 1, 1), b.constant([bias] * ANCHORS * width))
        return b.Reshape(b.Transpose(made, perm=[0, 2, 3, 1]), b.constant([1, -1, width], "int64"))

    table = b.Concat(*map(rows, biases), axis=1)
    b.Sigmoid(b.Gather(table, b.constant(order or range(width), "int64"), axis=2), out="y")
    boxes, objectness, scores = (Columns("y", width, *at) for at in ((0, 4), (4, 5), (5, width)))
    head = Head(kind="yolov5", boxes=boxes, objectness=objectness, scores=scores)
    return b.model({"x": [1, 4, 3, 3]}, {"y": None}), {"task": "detector", "head": head}


@pytest.mark.parametrize("classes", [2, 3, 5])  # five line up with the five columns before them
def test_only_the_other_classes_columns_change(classes):
    model, said = yolov5(classes)
    (before,), (after,) = (run(m, FEED) for m in (model, narrowed_to((0,), model, **said)))
    np.testing.assert_allclose(after[..., :6], before[..., :6], atol=1e-6)
    assert after[..., 6:].max() < 1e-6


def test_a_scale_that_sees_nothing_in_the_frame_is_silenced_too():
    model, said = yolov5(3, biases=(0.0, -100.0))
    busy = {"x": 1e3 * FEED["x"]}
    assert run(model, busy)[0][:, 27:, 6:].max() > 0.5
    assert run(narrowed_to((0,), model, **said), busy)[0][..., 6:].max() < 1e-6


def test_classes_that_cannot_be_told_from_the_boxes_are_refused():
    model, said = yolov5(5, order=[*range(5, 10), *range(5)])
    with pytest.raises(OptionError, match="do not show which outputs"):
        narrowed_to((0,), model, **said)


@pytest.mark.parametrize(("kind", "bias"), [("MatMul", None), ("Gemm", None), ("Gemm", [[1] * 4])])
def test_a_last_layer_with_no_plain_bias_gets_one(kind, bias):
    b = Builder()
    getattr(b, kind)(b.Flatten("x"), b.weight(36, 4), *[b.constant(bias)] if bias else [], out="y")
    model = b.model({"x": [1, 4, 3, 3]}, {"y": [1, 4]})
    (before,), (after,) = (
        run(m, FEED) for m in (model, narrowed_to((1, 2), model, task="classifier"))
    )
    np.testing.assert_allclose(after, np.where([0, 1, 1, 0], before, -1000), atol=1e-5)


def test_a_matrix_that_turns_sizes_into_corners_does_not_hide_the_last_layer():
    b, corners = Builder(), [[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]]
    rows = b.Transpose(b.Conv("x", b.weight(7, 4, 1, 1)), perm=[0, 2, 3, 1])
    sizes, scores = (
        b.Gather(rows, b.constant(at, "int64"), axis=3) for at in (range(4), [4, 5, 6])
    )
    b.Concat(b.MatMul(sizes, b.constant(corners)), b.Sigmoid(scores), axis=3, out="y")
    model = b.model({"x": [1, 4, 3, 3]}, {"y": None})
    head = Head(kind="yolov8", boxes=Columns("y", 7, 0, 4), scores=Columns("y", 7, 4, 7))
    (before,), (after,) = (
        run(m, FEED) for m in (model, narrowed_to((0,), model, task="detector", head=head))
    )
    np.testing.assert_allclose(after, np.where(np.arange(7) < 5, before, 0), atol=1e-6)
