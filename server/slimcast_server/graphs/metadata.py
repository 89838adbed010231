"""What an ONNX file's metadata says of it: Slimcast's own notes, and those of Ultralytics."""

import ast
import re
from typing import Annotated, Any

import msgspec
import onnx

from slimcast_codec.packages.description import Change, HeadName, Preprocessing, TaskName
from slimcast_codec.weights.quantised import LARGEST_FACTOR, SMALLEST_FACTOR
from slimcast_server.errors import ModelError

PREFIX = "slimcast."
LONGEST_LITERAL = 4_000_000  # characters; the names of ImageNet's 21,841 classes take a fifth
BASIS_RANGE = 1e30  # of a basis's largest entry, either way from 1, which float32 must scale
_ULTRALYTICS_TASKS: dict[str, TaskName] = {
    **dict.fromkeys(("detect", "segment", "pose"), "detector"),
    "classify": "classifier",
}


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
    head: HeadName | None = None
    keypoint_values: int | None = None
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
    return msgspec.structs.replace(ultralytics_notes(model), **notes)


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


def ultralytics_notes(model: onnx.ModelProto) -> Notes:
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
    finished = literal("end2end", bool) or literal("args", dict[str, Any], {}).get("nms")
    head: HeadName = "boxes" if finished else "yolov8"
    preset = "yolo-cls" if task == "classifier" else "yolo"
    if re.search("rt-?detr", texts.get("head", "") + texts.get("description", ""), re.IGNORECASE):
        head, preset = "detr", "rt-detr"
    return Notes(
        class_names=tuple(map(str, names)),
        task=task,
        head=head if task == "detector" else None,
        keypoint_values=literal("kpt_shape", tuple[int, int], (0, 0))[1],
        preset=preset if task else None,
        image_size=literal("imgsz", tuple[int, int]),
    )
