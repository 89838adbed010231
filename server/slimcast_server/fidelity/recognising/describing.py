"""What is said of a model before it runs: by the options, then the base, then its own metadata."""

from __future__ import annotations

import io
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar, get_args

import onnx

from slimcast_client.system import local_path
from slimcast_codec.packages.description import (
    Description,
    HeadName,
    Port,
    Preprocessing,
    SelfTest,
    TaskName,
)
from slimcast_codec.packages.package import Package
from slimcast_codec.packages.rebuild import rebuild
from slimcast_server.errors import OptionError, UsageError
from slimcast_server.fidelity.recognising.settling import Stated
from slimcast_server.graphs import (
    Notes,
    OnnxFile,
    computes_in_half,
    ends_as_classifier,
    input_ports,
    opset_of,
    output_ports,
    read_notes,
)
from slimcast_server.samples import (
    ImageOptions,
    is_stated,
    read_class_names,
    settle_preprocessing,
    takes_images,
    unstated_preprocessing,
)

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Told:
    """What the user says of a model. What is None comes from the base, its metadata or outputs."""

    task: TaskName | None = None
    head: HeadName | None = None
    images: ImageOptions = ImageOptions()  # noqa: RUF009
    class_names: str | Path | Sequence[str] | None = None  # the names, or a file of them

    def __post_init__(self) -> None:
        for option, value, kind in (
            ("--task", self.task, TaskName),
            ("--head", self.head, HeadName),
        ):
            if value is not None and value not in get_args(kind):
                raise UsageError(f"{option} is one of {', '.join(get_args(kind))}.")
        if self.head and self.task not in (None, "detector"):
            raise UsageError(f"A {self.task} has no --head; leave one of them out.")

    @property
    def names_file(self) -> Path | None:
        return local_path(self.class_names) if isinstance(self.class_names, str | Path) else None


def describe(
    source: OnnxFile, told: Told, base: Package | None = None
) -> tuple[Description, Stated]:
    """Return the description, without all that needs samples, and what is stated of the task."""
    model, notes = source.model, read_notes(source.model)
    inputs, outputs = input_ports(model), output_ports(model)
    before = _Before.of(base, notes)
    alike = before if before and _answers_alike(before.described, inputs, outputs) else None

    stated = _noted_task(notes)
    if alike:
        # No measure has borne out a lossless package's task, which 0.1.0 took from the graph alone.
        inherited = Stated.by(alike.described)
        unproven = inherited.doubted or alike.described.drift is None
        inherited = replace(inherited, doubted=unproven and stated.task != "classifier")
        old_note, new_note = (
            each if each.task else None for each in (_noted_task(alike.notes), stated)
        )
        stated = stated if old_note and new_note and old_note != new_note else inherited
    if told.task or told.head:
        task = told.task or "detector"
        head = told.head or (stated.head if task == "detector" else None)
        known = stated.known_head if head == stated.head else None
        points = stated.keypoint_values or notes.keypoint_values
        stated = replace(
            stated, task=task, head=head, keypoint_values=points, known_head=known, doubted=False
        )

    names = notes.class_names
    if alike:
        names = _choose("class names", alike.described.class_names, alike.notes.class_names, names)
    if (given := told.class_names) is not None:
        names = read_class_names(local_path(given)) if isinstance(given, str | Path) else (*given,)
        if not names:
            raise OptionError("--class-names has no names; give one for each class.")

    described = Description(
        inputs=inputs,
        outputs=outputs,
        ir_version=model.ir_version,
        opset=opset_of(model),
        self_test=SelfTest(0, (), ()),
        original_bytes=source.size,
        precision="fp16" if computes_in_half(model) else "fp32",
        class_names=names,
        preprocessing=_preprocessing(told.images, inputs, notes, before),
        widths=notes.widths,
        kept_classes=notes.kept_classes,
        changes=notes.changes,
    )
    return described, replace(stated, ends_as_classifier=ends_as_classifier(model))


def _noted_task(notes: Notes) -> Stated:
    return Stated(notes.task, notes.head, notes.keypoint_values, usual_rows=notes.head == "boxes")


@dataclass(frozen=True)
class _Before:
    """The base's description, and the metadata of the model that it was packed from."""

    described: Description
    notes: Notes

    @staticmethod
    def of(base: Package | None, notes: Notes) -> _Before | None:
        if base is None or notes == Notes():
            return _Before(base.description, notes) if base else None
        rebuild(base, file := io.BytesIO())
        return _Before(base.description, read_notes(onnx.load_from_string(file.getvalue())))


def _choose(what: str, based: T, old_note: object, new_note: T) -> T:
    """Keep the base's value, unless the model's metadata has changed since the base was made."""
    if based and old_note and new_note and old_note != new_note:
        log.info("The model's metadata has new %s, which replace the base's.", what)
        return new_note
    if based and new_note and not old_note and based != new_note:
        log.info("The base's %s stand, where the model's metadata has others.", what)
    return based or new_note


def _preprocessing(
    images: ImageOptions, inputs: tuple[Port, ...], notes: Notes, before: _Before | None
) -> Preprocessing | None:
    """Return None unless it is stated or known: it is never guessed."""
    if not takes_images(inputs) and images == ImageOptions():
        return None

    def noted(notes: Notes) -> Preprocessing | None:
        if notes.preprocessing or not notes.preset:
            return notes.preprocessing
        size = None if _has_fixed_sides(inputs[0]) else notes.image_size
        return settle_preprocessing(ImageOptions(notes.preset, size), inputs)

    known = noted(notes)
    if before:
        known = _choose(
            "settings for images", before.described.preprocessing, noted(before.notes), known
        )
    if known or is_stated(images):
        return settle_preprocessing(images, inputs, known)
    if images != ImageOptions():
        raise unstated_preprocessing()
    return None


def _has_fixed_sides(port: Port) -> bool:
    return all(isinstance(side, int) for side in (port.shape or ())[1:])


def _answers_alike(base: Description, inputs: tuple[Port, ...], outputs: tuple[Port, ...]) -> bool:
    """Say whether the outputs are the base's, but for names, the batch, or another image size."""

    def sizes(ports: tuple[Port, ...]) -> list[list[int | None]]:
        return [[s if isinstance(s, int) else None for s in (p.shape or ())[1:]] for p in ports]

    if sizes(inputs) == sizes(base.inputs) or base.task == "classifier":
        return sizes(outputs) == sizes(base.outputs)
    return [*map(len, sizes(outputs))] == [*map(len, sizes(base.outputs))]
