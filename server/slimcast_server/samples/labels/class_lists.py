"""The files in which labelling tools say what a data set's class numbers and colours mean."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec
import yaml

from slimcast_server.errors import SamplesError, gist
from slimcast_server.samples.label_places import TEXT_SUFFIXES, files_in, set_folders
from slimcast_server.samples.labels.classes import read_class_names, read_text

YAML_BYTES = 1 << 20  # twice the names of ImageNet-21k
GREY = 0x010101  # a colour is one number, 0xRRGGBB
_PIXEL_VALUE = re.compile(r'"?(\d{1,3})"?\s*[,;\t]\s*"?(.*?)"?')
_LABEL_COLOUR = re.compile(r"(.+?):\s*(\d{1,3}),\s*(\d{1,3}),\s*(\d{1,3})\s*(:.*)?")

_Name = str | int | float | bool


@dataclass(frozen=True)
class ClassList:
    path: Path
    names: dict[int, str]  # by number or, for masks, by colour
    poses: bool = False  # the file says that the boxes have keypoints


class _DataYaml(msgspec.Struct):
    names: list[_Name] | dict[int, _Name]


def box_classes(folder: Path) -> ClassList | None:
    """Find the list that numbers the classes of YOLO's text files in `folder`."""
    return _nearest(folder, _box_list)


def mask_classes(folder: Path) -> ClassList | None:
    """Find the list that names the colours of the masks in `folder`."""
    return _nearest(folder, _mask_list)


def _nearest(folder: Path, read: Callable[[Path], ClassList | None]) -> ClassList | None:
    for place in set_folders(folder):
        lists = [each for each in map(read, files_in(place, TEXT_SUFFIXES)) if each and each.names]
        if other := next((each for each in lists if each.names != lists[0].names), None):
            raise SamplesError(
                f"{lists[0].path} and {other.path} list different classes; move away the one "
                "that the labels do not follow."
            )
        if lists:
            return max(lists, key=lambda each: each.poses)
    return None


def _box_list(path: Path) -> ClassList | None:
    """Label Studio and labelImg write classes.txt, CVAT obj.names, and Ultralytics a YAML file."""
    name = path.name.lower()
    if name in ("classes.txt", "_darknet.labels") or name.endswith(".names"):
        return ClassList(path, dict(enumerate(read_class_names(path))))
    if not name.endswith((".yaml", ".yml")) or path.stat().st_size > YAML_BYTES:
        return None
    if not re.search(r"""^\W*names["']?\s*:""", text := read_text(path), re.MULTILINE):
        return None  # some other program's settings
    try:
        document = yaml.safe_load(text)
        if isinstance(document, dict) and "names" not in document:
            return None
        names = msgspec.convert(document, _DataYaml, strict=False).names
    except (yaml.YAMLError, msgspec.ValidationError, RecursionError, ValueError) as error:
        raise SamplesError(f"{path} has no readable list of names ({gist(error)}).") from error
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    return ClassList(path, {number: str(name) for number, name in pairs}, "kpt_shape" in document)


def _mask_list(path: Path) -> ClassList | None:
    """Roboflow writes the greys in _classes.csv, and CVAT the colours in labelmap.txt."""
    if (name := path.name.lower()) not in ("_classes.csv", "labelmap.txt"):
        return None
    lines = [line.strip() for line in read_text(path).splitlines() if not line.startswith("#")]
    if name == "_classes.csv":
        rows, example = filter(None, map(_PIXEL_VALUE.fullmatch, lines)), "1, road"
        pairs = [(int(row[1]) * GREY, row[2].strip(' ",;')) for row in rows]
    else:
        rows, example = filter(None, map(_LABEL_COLOUR.fullmatch, lines)), "road:128,64,128"
        pairs = [(int(row[2]) << 16 | int(row[3]) << 8 | int(row[4]), row[1]) for row in rows]
    if not pairs:
        raise SamplesError(f'{path} names no class; give it lines such as "{example}".')
    names: dict[int, str] = {}
    for colour, label in pairs:
        if names.setdefault(colour, label) != label:
            raise SamplesError(f"{path} gives {names[colour]!r} and {label!r} the same colour.")
    return ClassList(path, names)
