"""The RUN folder: its card, its files, and the rule that nothing in it is ever overwritten."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from slimcast_client.system import local_path
from slimcast_codec.files import TEMPORARY_SUFFIX, atomic_write
from slimcast_codec.packages.description import Change, Preprocessing
from slimcast_server.errors import gist
from slimcast_server.training.bases import Bases
from slimcast_server.training.data import HoldOut
from slimcast_server.training.errors import RunError
from slimcast_server.training.loop import CHECKPOINT, Recipe
from slimcast_server.training.models import Pruning

VERSION = 2  # the newest that is read. Only a run from an ONNX file needs it
FROM_ONNX = "onnx"  # such a run's source
CARD = "run.json"
WEIGHTS = "model.safetensors"
ONNX = "model.onnx"
STAGES = "stages"  # the checkpoints of an unfinished run's earlier stages


class Result(Struct, frozen=True):
    """What a run made. Its accuracies are from 0 to 1, measured on the exported ONNX file."""

    parameters: int
    dense_parameters: int
    basis_layers: int
    epochs: int
    best_epoch: int
    test_images: int
    top1: float | None  # None without labels
    original_top1: float | None  # None unless the model that training began with knew the classes
    agreement: float | None  # of answers with that model's; or mAP or mIoU against them
    change: Change | None = None  # what the run cost, if that model can be compared
    shape_changes: tuple[Change, ...] = ()  # and what it cost masks, keypoints or angles
    scenes: int | None = None  # in the data, unless it came divided and has many
    same_scenes: bool = False  # the test images show scenes that were trained on


class Card(Struct, frozen=True, kw_only=True):
    """`run.json`: enough to build the model again, with no pickle."""

    version: int = 1
    source: str
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    bases: dict[str, Bases] = {}  # by layer name
    pruning: Pruning | None = None
    changes: tuple[Change, ...] = ()  # by this run and those before it
    recipe: Recipe
    batch_size: int
    fingerprint: str  # of the starting weights, the images' names and the other settings
    hold_out: HoldOut | None = None  # None up to 0.2.0
    result: Result | None = None  # None until the run has finished


class _Versioned(Struct, frozen=True):
    version: int


def read_card(folder: Path) -> Card:
    path = folder / CARD
    if not path.is_file():
        raise RunError(f"{folder} has no {CARD}; give a folder that `train` or `prune` wrote.")
    try:
        version = msgspec.json.decode(path.read_bytes(), type=_Versioned).version
        if version > VERSION:
            raise RunError(
                f"{path} is of version {version}, newer than {VERSION}; upgrade Slimcast."
            )
        return msgspec.json.decode(path.read_bytes(), type=Card)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RunError(f"{path} is damaged ({gist(error)}); restore it from a copy.") from error


def onnx_source(model: object) -> Path | None:
    """Return the ONNX file that MODEL names: itself, or that of a run which began from one."""
    if not isinstance(model, str | os.PathLike):
        return None
    path = local_path(Path(model))
    if (path / CARD).is_file() and read_card(path).source == FROM_ONNX:
        finished(path)
        return path / ONNX
    return path if path.suffix.lower() == ".onnx" and not path.is_dir() else None


def finished(folder: Path) -> Card:
    if (card := read_card(folder)).result is None:
        raise RunError(f"{folder} is unfinished; repeat the command that began it.")
    return card


def write_card(card: Card, folder: Path) -> None:
    with atomic_write(folder / CARD) as file:
        file.write(msgspec.json.format(msgspec.json.encode(card)) + b"\n")


@contextmanager
def claimed_folder(folder: Path) -> Iterator[None]:
    """Hold a folder that is new, empty or an unfinished run, against any other trainer."""
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RunError(f"Another process is training into {folder}; wait for it.") from None
        leftovers = set(folder.glob(f".{'[0-9a-f]' * 16}{TEMPORARY_SUFFIX}"))  # of a killed write
        if not (folder / CARD).exists():
            if set(folder.iterdir()) - leftovers:
                raise RunError(f"{folder} holds other files; choose a new or empty folder.")
        elif read_card(folder).result:
            raise RunError(f"{folder} holds a finished run; choose another folder, or delete it.")
        for path in leftovers:
            path.unlink()
        yield
    finally:
        os.close(descriptor)
        with suppress(OSError):  # at the first that is not empty
            for path in new:
                path.rmdir()


def hold_out_for(model: object, folder: Path) -> HoldOut | None:
    """Say how the run that is resumed, or the one that MODEL is from, held out its images."""
    card = _unfinished(folder)
    if card is None and isinstance(model, str | os.PathLike):
        path = local_path(Path(model))
        run = path.parent if path.name == ONNX else path
        card = read_card(run) if (run / CARD).is_file() else None
    if card is None:
        return None
    return card.hold_out or ("contents" if card.source == FROM_ONNX else "names")


def _unfinished(folder: Path) -> Card | None:
    begun = any((folder / name).exists() for name in (CHECKPOINT, STAGES))
    return read_card(folder) if begun else None


def begin_run(card: Card, folder: Path) -> None:
    """Start the run that `card` describes, or check that it is the one to be resumed."""
    begun = _unfinished(folder) or card
    if begun.hold_out is None:  # its fingerprint is of another kind; its checkpoints check the rest
        same = ("fingerprint", "hold_out", "bases", "pruning", "changes")
        begun = msgspec.structs.replace(begun, **{name: getattr(card, name) for name in same})
    if begun != card:
        raise RunError(
            f"{folder} holds an unfinished run with another model, data or settings; "
            "repeat its command to resume it, or choose another folder."
        )
    write_card(card, folder)


def finish_run(card: Card, result: Result, folder: Path) -> None:
    """The card is written last, so a run with a result has its weights and its ONNX file."""
    write_card(msgspec.structs.replace(card, result=result), folder)
    (folder / CHECKPOINT).unlink(missing_ok=True)
    shutil.rmtree(folder / STAGES, ignore_errors=True)
