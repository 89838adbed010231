"""What Slimcast notes in an ONNX file's metadata: `train` and `prune` write it, `pack` reads it."""

from typing import Annotated

import msgspec
import onnx

from slimcast_codec.description import Preprocessing
from slimcast_server.errors import ModelError

PREFIX = "slimcast."


class Notes(msgspec.Struct, frozen=True):
    """Each field is stored as JSON, under its name with `PREFIX` before it."""

    preprocessing: Preprocessing | None = None
    class_names: tuple[str, ...] = ()
    max_drift: Annotated[float, msgspec.Meta(gt=0)] | None = None  # `pack`'s default budget
    widths: dict[str, tuple[int, int]] = {}  # before and after pruning, by the weight's name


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
    return Notes(**notes)


def write_notes(model: onnx.ModelProto, notes: Notes) -> None:
    for name, note in msgspec.structs.asdict(notes).items():
        if note:
            model.metadata_props.add(key=PREFIX + name, value=msgspec.json.encode(note).decode())
