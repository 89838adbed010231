"""What an ONNX file's metadata says of it: Slimcast's own notes, and those of its exporter."""

import ast
import re
from typing import Annotated, Any

import msgspec
import onnx

from slimcast_codec.packages.description import Change, Head, Preprocessing, TaskName
from slimcast_codec.weights.quantised import LARGEST_FACTOR, SMALLEST_FACTOR
from slimcast_server.errors import ModelError

PREFIX = "slimcast."
LONGEST_LITERAL = 4_000_000  # characters; the names of ImageNet's 21,841 classes take a fifth
BASIS_RANGE = 1e30  # of a basis's largest entry, either way from 1, which float32 must scale
_ULTRALYTICS_TASKS: dict[str, TaskName] = {
    **dict.fromkeys(("detect", "segment", "pose", "obb"), "detector"),
    "classify": "classifier",
    "semantic": "segmenter",
}
_RF_DETR = "rfdetr_inference"
UNUSED = "N/A"  # the name of a number that no class has


class TrainedGrid(msgspec.Struct, frozen=True):
    """Each kernel of a layer is integers times `bases`, times its input's and output's steps."""

    bases: list[list[float]]
    inputs: list[Annotated[float, msgspec.Meta(ge=SMALLEST_FACTOR, le=LARGEST_FACTOR)]]
    # Each output's largest integer, which gives its step whatever batch norm has made of that.
    peaks: list[Annotated[int, msgspec.Meta(ge=0, lt=2**14)]]

    def __post_init__(self) -> None:
        widths = set(map(len, self.bases))
        if len(widths) != 1 or len(self.bases) > min(widths):
            raise ValueError("a grid's bases are not a matrix of filters")
        if not all(1 / BASIS_RANGE < max(map(abs, basis)) < BASIS_RANGE for basis in self.bases):
            raise ValueError("a grid has a basis that is zero or out of range")


class Notes(msgspec.Struct, frozen=True):
    """Each field is stored as JSON, under its name with `PREFIX` before it."""

    preprocessing: Preprocessing | None = None
    class_names: tuple[str, ...] = ()
    max_drift: Annotated[float, msgspec.Meta(gt=0)] | None = None  # `pack`'s default, in nats
    widths: dict[str, tuple[int, int]] = {}  # before and after pruning, by the weight's name
    grids: tuple[TrainedGrid, ...] = ()  # that `train --ratio` left the weights on
    bases: dict[str, int] = {}  # how many each layer was trained with, by the weight's name
    kept_classes: tuple[Annotated[int, msgspec.Meta(ge=0)], ...] = ()
    changes: tuple[Change, ...] = ()
    task: TaskName | None = None
    head: str | None = None  # a named one
    head_columns: Head | None = None  # as the run that wrote the model read it
    keypoint_values: int | None = None
    rotated: bool = False
    preset: str | None = None  # stands in for `preprocessing`
    image_size: tuple[int, int] | None = None  # height and width, if the model takes any


def read_notes(model: onnx.ModelProto) -> Notes:
    texts, notes = {entry.key: entry.value for entry in model.metadata_props}, {}
    for field in msgspec.structs.fields(Notes):
        if (key := PREFIX + field.name) in texts:
            try:
                notes[field.name] = msgspec.json.decode(texts[key], type=field.type)
            except msgspec.DecodeError as error:
                raise ModelError(
                    f"The model's {key} metadata is invalid ({error}); correct it."
                ) from error
    exported = rf_detr_notes(model) if _RF_DETR in texts else _ultralytics_notes(model)
    return msgspec.structs.replace(exported, **notes)


def write_notes(model: onnx.ModelProto, notes: Notes) -> None:
    """Set the notes that are not empty, and leave all other metadata as it is."""
    texts = {entry.key: entry.value for entry in model.metadata_props}
    for name, note in msgspec.structs.asdict(notes).items():
        if note:
            texts[PREFIX + name] = msgspec.json.encode(note).decode()
    onnx.helper.set_model_props(model, texts)


def drop_training_notes(model: onnx.ModelProto) -> None:
    """Drop the grids and the bases, which hold only for the weights as they were trained."""
    dropped = (PREFIX + "grids", PREFIX + "bases")
    kept = {each.key: each.value for each in model.metadata_props if each.key not in dropped}
    onnx.helper.set_model_props(model, kept)


class _RfDetr(msgspec.Struct):
    task: str = "detect"
    class_id_to_name: dict[Annotated[int, msgspec.Meta(ge=0, lt=2**15)], str] = {}
    means: tuple[float, ...] = (0.485, 0.456, 0.406)
    stds: tuple[float, ...] = (0.229, 0.224, 0.225)


def rf_detr_notes(model: onnx.ModelProto) -> Notes:
    """Read RF-DETR's JSON, in which a class's id is the place of its score."""
    if not (text := next((e.value for e in model.metadata_props if e.key == _RF_DETR), None)):
        return Notes()
    try:
        said, usual = msgspec.json.decode(text, type=_RfDetr), _RfDetr()
    except (msgspec.DecodeError, RecursionError) as error:
        raise ModelError(f"The model's {_RF_DETR} metadata is invalid; correct it.") from error
    names, detects = said.class_id_to_name, said.task != "backbone"
    return Notes(
        class_names=tuple(names.get(i, UNUSED) for i in range(max(names, default=-1) + 1)),
        task="detector" if detects else "other",
        head="rf-detr" if detects else None,
        preset="rf-detr" if (said.means, said.stds) == (usual.means, usual.stds) else None,
    )


def _ultralytics_notes(model: onnx.ModelProto) -> Notes:
    """Read Python literals. YOLOv5's exports have only the stride and the names."""
    texts = {entry.key: entry.value for entry in model.metadata_props}
    if not {"stride", "names"} <= texts.keys():
        return Notes()

    def literal(key: str, kind: Any, default: Any = None) -> Any:
        try:
            if len(texts.get(key, "")) > LONGEST_LITERAL:
                raise ValueError("it is too long")
            return msgspec.convert(ast.literal_eval(texts[key]), kind) if key in texts else default
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
            raise ModelError(f"The model's {key} metadata is invalid; correct it.") from error

    names = literal("names", dict[int, str | int] | list[str | int])
    if isinstance(names, dict):
        names = [names.get(index, index) for index in range(len(names))]
    task = _ULTRALYTICS_TASKS.get(texts["task"], "other") if "task" in texts else None
    # YOLOv10's own exporter does not say that its rows are finished.
    chooses = any(node.op_type in ("TopK", "NonMaxSuppression") for node in model.graph.node)
    finished = literal("end2end", bool) or literal("args", dict[str, Any], {}).get("nms")
    head = "yolov10" if finished or chooses else "yolov8"
    preset = "yolo-cls" if task == "classifier" else "yolo"
    # The description ends with the path of a data set, which may say anything.
    network = texts.get("head") or texts.get("description", "").partition(" trained on ")[0]
    if re.search("rt-?detr", network, re.IGNORECASE):
        head, preset = "detr", "rt-detr"
    return Notes(
        class_names=tuple(map(str, names)),
        task=task,
        head=head if task == "detector" else None,
        keypoint_values=literal("kpt_shape", tuple[int, int], (0, 0))[1],
        rotated=texts.get("task") == "obb",
        preset=preset if task else None,
        image_size=literal("imgsz", tuple[int, int]),
    )
