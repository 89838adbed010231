"""What is stated of a head: by its name, or in a user's TOML file. The rest is left to be found."""

from __future__ import annotations

import difflib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from slimcast_client.system import local_path
from slimcast_codec.packages.description import Head
from slimcast_server.errors import UsageError

LARGEST_FILE = 64 * 1024  # bytes; a long skeleton takes two thousand
MOST_OUTPUTS = 4  # every way to share the tables out among the model's outputs is tried
ALIASES = {
    **dict.fromkeys(("yolov6", "yolov7"), "yolov5"),
    **dict.fromkeys(("yolov9", "yolo11", "yolo12"), "yolov8"),
    "yolo11-obb": "yolov8-obb",
    "yolo26": "yolov10",
    "yolo26-obb": "yolov10-obb",
    "pp-yoloe": "yolo-nas",
    "rt-detr": "detr",
    "deim": "d-fine",
}
# The words of `columns`, and how many columns each takes. With None, it takes as many as there are.
WIDTHS: dict[str, int | None] = {
    "box": 4,
    **dict.fromkeys(("objectness", "score", "class", "angle", "skip"), 1),
    **dict.fromkeys(("scores", "keypoints", "masks", "extra")),
}
EXTRAS = ("keypoints", "masks", "extra")

BoxForm = Literal["cxcywh", "xyxy", "yxyx", "xywh"]
Point = Annotated[int, Meta(ge=0)]


@dataclass(frozen=True)
class Field:
    """Some neighbouring columns of a table."""

    word: str
    count: int | None

    @staticmethod
    def of(text: str) -> Field:
        match = re.fullmatch(r"([a-z]+)(?: +([1-9]\d{0,5}))?", text.strip().lower())
        if not match or match[1] not in WIDTHS:
            raise ValueError(f"{text[:40]!r} is not a kind of column; use {', '.join(WIDTHS)}")
        word, count = match[1], int(match[2]) if match[2] else WIDTHS[match[1]]
        if word != "skip" and WIDTHS[word] not in (None, count):
            raise ValueError(f"{word!r} always takes {WIDTHS[word]} of the columns")
        return Field(word, count)


class StatedHead(Struct, frozen=True, forbid_unknown_fields=True):
    """One layout of a detector's outputs. What is None is found from the model."""

    # One output's words, a list of them for each of several outputs, or such lists by name.
    columns: list[str | list[str]] | dict[str, list[str]]
    box: BoxForm | None = None
    units: Literal["pixels", "normalised"] | None = None
    strides: tuple[Literal[4, 8, 16, 32, 64, 128], ...] = ()
    nms: bool | Annotated[float, Meta(gt=0, lt=1)] | None = None
    activation: Literal["none", "sigmoid", "softmax"] | None = None
    background: Literal["none", "first", "last"] | None = None  # a score that is no class's
    first_class: Literal[0, 1] | None = None
    keypoint_values: Literal[2, 3] | None = None
    skeleton: tuple[tuple[Point, Point], ...] | None = None
    prototypes: str | None = None
    prove: bool = True

    def __post_init__(self) -> None:
        words = self.words
        repeated = [word for word in words if word != "skip" and words.count(word) > 1]
        has = words.__contains__
        for broken, rule in (
            (not all(fields for _, fields in self.tables), "an output needs at least one word"),
            (len(self.tables) > MOST_OUTPUTS, f"a head reads at most {MOST_OUTPUTS} outputs"),
            (repeated, f"columns has {''.join(repeated[:1])!r} twice"),
            (not has("box"), "columns needs a 'box'"),
            (has("scores") == has("score"), "columns needs either 'scores' or one 'score'"),
            (has("class") and has("scores"), "a 'class' goes with one 'score', not with 'scores'"),
            (sum(map(has, EXTRAS)) > 1, "columns has only one of 'keypoints', 'masks' and 'extra'"),
            (has("angle") and self.box not in (None, "cxcywh"), "an 'angle' needs a cxcywh box"),
            (self.strides and self.box not in (None, "cxcywh"), "strides need a cxcywh box"),
            (self.strides and self.units, "strides take the place of units"),
            (len(set(self.strides)) < len(self.strides), "strides has a number twice"),
            (has("objectness") and self.has_logits, "an 'objectness' needs activation 'none'"),
            (self.background and not has("scores"), "background needs 'scores'"),
            (self.activation == "softmax" and not has("scores"), "a softmax needs 'scores'"),
            (
                self.activation == "softmax" and self.background not in (None, "last"),
                "a softmax's background must be last",
            ),
            (self.first_class is not None and not has("class"), "first_class needs a 'class'"),
            (self.keypoint_values and not has("keypoints"), "keypoint_values needs 'keypoints'"),
            (self.skeleton and not has("keypoints"), "skeleton needs 'keypoints'"),
            (self.prototypes and not has("masks"), "prototypes needs 'masks'"),
            (not (self.prove or self.is_whole), "prove = false needs box, and units or strides"),
        ):
            if broken:
                raise ValueError(rule)

    @property
    def tables(self) -> list[tuple[str | None, list[Field]]]:
        """Each output's name, if it is given, and its fields."""
        if isinstance(self.columns, dict):
            return [(name, [*map(Field.of, words)]) for name, words in self.columns.items()]
        lists = [each for each in self.columns if isinstance(each, list)]
        words = [each for each in self.columns if isinstance(each, str)]
        if lists and words:
            raise ValueError("columns is a list of words or a list of lists, not of both")
        return [(None, [*map(Field.of, each)]) for each in lists or [words]]

    @property
    def words(self) -> list[str]:
        return [field.word for _, fields in self.tables for field in fields]

    @property
    def has_logits(self) -> bool:
        return self.activation in ("sigmoid", "softmax")

    @property
    def is_whole(self) -> bool:
        """Whether it says all that a shift would show of its boxes."""
        return bool(self.strides or (self.box and self.units))


@cache
def named_heads() -> Mapping[str, Sequence[StatedHead]]:
    text = (resources.files(__package__) / "named.toml").read_text("utf-8")
    return msgspec.toml.decode(text, type=dict[str, list[StatedHead]])


def stated_head(given: str | Path) -> str | StatedHead:
    """Return the usual name of a named head, or else what a file says."""
    name = str(given).lower()
    if isinstance(given, Path) or name.endswith(".toml"):
        return _read(local_path(given))
    if (name := ALIASES.get(name, name)) not in named_heads():
        known = ", ".join(sorted([*named_heads(), *ALIASES]))
        raise UsageError(f"--head is one of {known}, or a FILE.toml.")
    return name


def _read(path: Path) -> StatedHead:
    with path.open("rb") as file:
        data = file.read(LARGEST_FILE + 1)
    try:
        if len(data) > LARGEST_FILE:
            raise ValueError(f"it is over {LARGEST_FILE} bytes")
        keys, known = msgspec.toml.decode(data.decode("utf-8-sig")), StatedHead.__struct_fields__
        for key in (key for key in keys if key not in known):
            near = difflib.get_close_matches(key.lower(), known, 1) or known
            raise ValueError(f"it has no key {key[:40]!r}; use {', '.join(near)}")
        return msgspec.convert(keys, StatedHead)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise UsageError(f"{path} does not describe a head: {_plainly(error)}.") from error


def _plainly(error: Exception) -> str:
    """Name the key in one of msgspec's errors, and the values that the key takes."""
    cause, _, key = str(error).partition(" - at `$.")
    if not (match := re.match(r"\w+", key)):
        return cause
    (field,) = (f for f in msgspec.structs.fields(StatedHead) if f.name == match[0])
    choices = re.search(r"Literal\[(.*?)\]", str(field.type))
    return f"{match[0]} takes {choices[1]}" if choices else f"{match[0]} is wrong ({cause})"


def as_option(head: Head) -> str:
    """Say how to ask for this reading, with each line of the file between backticks."""
    extra = "keypoints" if head.keypoint_values else "masks" if head.prototypes else "extra"
    scores = "score" if head.labels else "scores"
    parts = {"box": head.boxes, "objectness": head.objectness, scores: head.scores}
    parts |= {"class": head.labels, "angle": head.angle, extra: head.extra}
    tables = []
    for output, width in {part.output: part.width for part in head.parts}.items():
        own = [(p.start, p.stop, word) for word, p in parts.items() if p and p.output == output]
        words, reached = [], 0
        for start, stop, word in [*sorted(own), (width, width, None)]:
            if start > reached:
                words.append(f"skip {start - reached}")
            if word:
                words.append(word if WIDTHS[word] else f"{word} {stop - start}")
            reached = stop
        tables.append(f"{json.dumps(output)} = {json.dumps(words)}")
    units = f'units = "{"normalised" if head.normalised else "pixels"}"'
    lines = [
        f"columns = {{ {', '.join(tables)} }}",
        f'box = "{head.box_form}"',
        f"strides = {list(head.strides)}" if head.strides else units,
    ]
    if head.activation != "none":
        lines.append(f'activation = "{head.activation}"')
    if head.keypoint_values:
        lines.append(f"keypoint_values = {head.keypoint_values}")
    return f"--head FILE.toml with the lines {', '.join(f'`{line}`' for line in lines)}"
