"""One order holds for every field: options, changed metadata, the base, metadata, the outputs."""

import pytest

from slimcast_codec.packages.package import Package
from slimcast_server import packing
from slimcast_server.graphs import Notes, write_notes
from tests.support.detectors import detector, with_nms
from tests.support.graphs import classifier

# For each of `pack`'s options: two values, a note that states one, and what the package says.
FIELDS = {
    "task": (("other", "detector"), lambda v: Notes(task=v, head="yolov8"), lambda d: d.task),
    "head": (("yolov5", "yolov8"), lambda v: Notes(task="detector", head=v), lambda d: d.head.kind),
    "class_names": ((("a",), ("b",)), lambda v: Notes(class_names=v), lambda d: d.class_names),
    "preprocess": (
        ("raw", "unit"),
        lambda v: Notes(preset=v),
        lambda d: "raw" if d.preprocessing.scale == 1 else "unit",
    ),
}
WINS, LOSES = 0, 1
# The base's metadata and its option, then the new model's metadata and its option.
ORDER = {
    "an option over the base and the metadata": (LOSES, None, LOSES, WINS),
    "an option over changed metadata": (WINS, None, LOSES, WINS),
    "changed metadata over the base": (LOSES, None, WINS, None),
    "the base over unchanged metadata": (LOSES, WINS, LOSES, None),
    "the base over metadata that it never had": (None, WINS, LOSES, None),
    "the base with no metadata left": (LOSES, WINS, None, None),
    "metadata with no base": (None, None, WINS, None),
}


@pytest.fixture
def described(packed):
    def pack(model, notes=None, name="model", **options):
        write_notes(model, notes or Notes())
        with Package(packed(model, name=name, lossless=True, **options).result.path) as package:
            return package.description

    return pack


@pytest.mark.parametrize("field", FIELDS)
@pytest.mark.parametrize("row", ORDER)
def test_the_order_of_precedence(described, tmp_path, field, row):
    values, note_of, said_by = FIELDS[field]

    def pack(noted, given, **options):
        options |= {} if given is None else {field: values[given]}
        notes = None if noted is None else note_of(values[noted])
        return described(detector(metadata=False), notes, **options)

    old, new, base = ORDER[row][:2], ORDER[row][2:], None
    if old != (None, None):
        pack(*old, name="base")
        base = tmp_path / "base.slim"
    assert said_by(pack(*new, base=base)) == values[WINS]


def test_the_outputs_decide_only_what_no_source_states(described):
    model = classifier(named=False)
    assert described(model, class_names=[*"abcdefghij"]).task == "classifier"
    assert described(model, Notes(task="other"), class_names=[*"abcdefghij"]).task == "other"


def test_a_change_to_one_field_of_the_metadata_leaves_the_bases_others(described, tmp_path):
    described(detector(metadata=False), Notes(task="detector", head="yolov8"), "base", task="other")
    notes = Notes(task="detector", head="yolov5")
    assert described(detector(metadata=False), notes, base=tmp_path / "base.slim").task == "other"


@pytest.mark.parametrize(
    ("preset", "option"),
    [
        ("inception", packing.ImageOptions(size=(64, 64))),
        ("unknown", packing.ImageOptions("yolo", (64, 64))),
    ],
)
def test_metadata_is_checked_only_after_the_options_have_had_their_say(described, preset, option):
    model = detector(metadata=False)
    for side in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        side.dim_param = "side"
    with pytest.raises(packing.OptionError, match=r"--image-size|no preset"):
        described(model, Notes(preset=preset))
    assert described(model, preprocess=option).preprocessing.height == 64


def test_a_runs_note_of_finished_boxes_does_not_give_their_order(described):
    with pytest.raises(packing.OptionError, match="give --data"):
        described(with_nms(detector()), Notes(task="detector", head="boxes", preset="yolo"))
