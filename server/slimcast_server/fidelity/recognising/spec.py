"""The one record of what a model is, and the one order in which its sources are believed."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, TypeVar, get_args

from slimcast_client.system import local_path
from slimcast_codec.packages.description import (
    Description,
    Head,
    Maps,
    Preprocessing,
    TaskName,
)
from slimcast_server.errors import UsageError
from slimcast_server.fidelity.recognising.heads.stated import StatedHead, stated_head
from slimcast_server.samples import ImageOptions

log = logging.getLogger(__name__)

StatedPreprocessing = Preprocessing | ImageOptions | None  # whole, or a preset and changes to it
Record = TypeVar("Record", "Spec", ImageOptions)


@dataclass(frozen=True)
class Spec:
    """What one source says of a model. A field that is None is left to the next source.

    A new field needs only its line here. It is taken from the field of the same name, if there is
    one, in a package's `Description` and in the metadata's `Notes`.
    """

    task: TaskName | None = None
    head: str | StatedHead | None = None  # a named head, or a user's own
    class_names: Sequence[str] | Path | None = None  # an option may give a file of them
    preprocessing: StatedPreprocessing = None
    keypoint_values: int | None = None
    rotated: bool | None = None  # a column after the scores is each box's angle
    # How a package reads its outputs, which holds for any model whose outputs fit.
    head_columns: Head | None = None
    maps: Maps | None = None
    # Without this, the task "classifier" may have been a guess about an embedding. It stands, but
    # the samples decide whether KL can judge it.
    trusted_classifier: bool | None = None

    @staticmethod
    def of_options(
        task: TaskName | None = None,
        head: str | Path | None = None,
        preprocess: ImageOptions | str | None = None,
        class_names: str | Path | Sequence[str] | None = None,
    ) -> Spec:
        if task is not None and task not in get_args(TaskName):
            raise UsageError(f"--task is one of {', '.join(get_args(TaskName))}.")
        if head and task not in (None, "detector"):
            raise UsageError(f"A {task} has no --head; leave one of them out.")
        return Spec(
            "detector" if head else task,
            None if head is None else stated_head(head),
            local_path(class_names) if isinstance(class_names, str | Path) else class_names,
            ImageOptions.of(preprocess),
            trusted_classifier=task == "classifier" or None,
        )

    @staticmethod
    def of_package(described: Description) -> Spec:
        head, drift = described.head, described.drift
        return Spec.copied(
            described,
            head=head.kind if head else None,
            head_columns=head,
            keypoint_values=head.keypoint_values if head else None,
            trusted_classifier=described.task == "classifier"
            and not (drift and drift.measure == "relative"),
        )

    @staticmethod
    def copied(stored: object, **others: Any) -> Spec:
        """Take the fields of the same names, but for `others`. Empty or False says nothing."""
        found = {each.name: getattr(stored, each.name, None) for each in fields(Spec)} | others
        return Spec(**{name: v for name, v in found.items() if v != () and v is not False})

    @property
    def names_file(self) -> Path | None:
        return self.class_names if isinstance(self.class_names, Path) else None


def merged(first: Record, *others: Record) -> Record:
    """Take each field from the first record that states it."""
    ordered = (item for record in (*reversed(others), first) for item in vars(record).items())
    return replace(first, **{name: value for name, value in ordered if value is not None})


def without_outdated(base: Spec, old_metadata: Spec, metadata: Spec) -> Spec:
    """Drop each field of the base that the metadata has changed since the base was made."""
    for name, based in vars(base).items():
        old, new = getattr(old_metadata, name), getattr(metadata, name)
        if based is None or new in (None, old, based):
            continue
        words = name.replace("_", " ")
        if old is None:
            log.info(
                "The base and the model's metadata differ in the %s; the base wins, unless you "
                "give an option.",
                words,
            )
        else:
            log.info("The model's metadata has changed the %s since the base was made.", words)
            base = replace(base, **{name: None})
    return base
