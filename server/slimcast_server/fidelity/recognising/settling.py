"""Deciding once what a model's task is: from what is stated, or else from its real outputs."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from slimcast_codec.packages.description import Description, Head, Layout, Scores
from slimcast_server.errors import OptionError, SamplesError
from slimcast_server.fidelity.baseline import baselines_of
from slimcast_server.fidelity.measures.decided import decided
from slimcast_server.fidelity.measures.detection import Reader
from slimcast_server.fidelity.measures.measure import Array, UserMeasure, custom
from slimcast_server.fidelity.measuring import detector_measure, guarded, observed, relative_measure
from slimcast_server.fidelity.recognising.heads.choosing import find_head, read_head
from slimcast_server.fidelity.recognising.heads.classes import class_count
from slimcast_server.fidelity.recognising.heads.evidence import HEAD_BATCHES, MOST_CLASSES, Evidence
from slimcast_server.fidelity.recognising.maps import find_maps
from slimcast_server.fidelity.recognising.spec import Spec
from slimcast_server.fidelity.recording import Recording
from slimcast_server.fidelity.tasks.classifier import (
    Classifier,
    few_stand_out,
    is_informative,
    kind_of_scores,
    kl,
    log_probabilities,
    may_be_masked,
    softening,
    true_classes,
)
from slimcast_server.fidelity.tasks.detector import Detector
from slimcast_server.fidelity.tasks.segmenter import Segmenter, segmentation
from slimcast_server.fidelity.tasks.task import Task
from slimcast_server.graphs import ends_as_classifier, read_notes
from slimcast_server.samples import SampleFiles, class_labels, find_masks, read_boxes

log = logging.getLogger(__name__)

Settled = tuple[Task, Description]


def settle_task(
    described: Description,
    spec: Spec | None,
    seen: Recording,
    files: SampleFiles | None,
    user_measure: UserMeasure | None = None,
) -> Settled:
    """Return the task, and the description completed from the outputs.

    With no `spec`, the description is already whole, and the samples need not show any object.
    With no `files`, the inputs were synthetic.
    """
    plain_numbers = structs.replace(described, task="other", scores=None, head=None, maps=None)
    settler = _Settler(spec or Spec.of_package(described), plain_numbers, seen, files, bool(spec))
    settled = None
    match settler.spec.task:
        case "classifier":
            settled = settler.classifier()
        case "detector":
            settled = settler.detector(*settler.head())
        case "segmenter":
            settled = settler.segmenter()
        case None:
            settled = settler.unnamed_classifier() or settler.unnamed_detector()
    task, described = settled or (settler.plain(), plain_numbers)
    if files and files.labels and type(task) is Task:
        raise OptionError(
            "--labels needs a classifier, a detector or a segmenter; give --task, or leave it out."
        )
    if user_measure:
        outputs = [port.name for port in described.outputs if port.dtype != "other"]
        task = replace(task, measure=custom(user_measure, outputs))
    return task, described


@dataclass(frozen=True)
class _Settler:
    spec: Spec
    described: Description
    seen: Recording
    files: SampleFiles | None
    checking: bool  # whether the samples must bear out how a package reads its outputs

    def plain(self) -> Task:
        return Task(measure := relative_measure(self.seen), measure)

    def unnamed_classifier(self) -> Settled | None:
        return self.classifier() if ends_as_classifier(self.seen.model) else None

    def classifier(self) -> Settled | None:
        name, stated = self.described.outputs[0].name, self.spec.task == "classifier"
        trusted = stated and bool(self.spec.trusted_classifier)
        outputs = [tensors.get(name, np.zeros(0)) for tensors in self.seen.outputs]
        classes = outputs[0].shape[1] if outputs[0].ndim > 1 else 0
        rows = all(o.shape[1:2] == (classes,) and o[0].size == classes for o in outputs)
        batched = stated or all(o.shape[:1] == (self.seen.batch,) for o in outputs)
        alone = len(self.described.outputs) == 1
        if not (rows and batched and alone and classes > 1 and outputs[0].dtype.kind == "f"):
            if trusted:
                raise OptionError(
                    "A classifier has one output, of (batch, classes); give another --task."
                )
            return None
        joined, names = np.concatenate(outputs), self.described.class_names
        logs = log_probabilities(joined, scores := kind_of_scores(joined))
        labels = class_labels(self.files) if self.files else {}
        named = (
            trusted or names or scores == "probabilities" or len(set(labels.values())) == classes
        )
        informative, peaked = self._evidence(joined, scores, trusted)
        described = structs.replace(self.described, task="classifier", scores=scores)
        if not named and not (peaked and (informative or not self.files)):
            log.info(
                "The outputs could be an embedding or a regression, so they are taken as plain "
                "numbers; if they are class scores, give --task classifier."
            )
            return (self.plain(), described) if stated else None
        _require_names(names, classes)
        answers = dict(
            zip((o.name for o in self.seen.origins), logs.argmax(1).tolist(), strict=False)
        )
        kept = self.described.kept_classes
        truth = true_classes(labels, names, answers, classes, kept) if labels else {}
        measures = kl(name, scores), kl(name, scores, softening(logs))
        if not trusted and not informative and self.files:
            log.info(
                "The class probabilities hardly differ between samples, so KL would miss damage, "
                "and the relative error is measured instead."
            )
            measures = (spread := relative_measure(self.seen)), spread
        return Classifier(*measures, name, names, truth), described

    def _evidence(self, outputs: Array, scores: Scores, trusted: bool) -> tuple[bool, bool]:
        """Say whether the scores are informative, and whether a few stand out, masks aside."""
        name, logs = self.described.outputs[0].name, log_probabilities(outputs, scores)
        informative = is_informative(logs)
        if trusted or not may_be_masked(logs) or not (found := baselines_of(self.seen, [name])):
            return informative, few_stand_out(logs)
        baseline = np.concatenate([each[name] for each in found])
        outputs, logs = outputs[: len(baseline)], logs[: len(baseline)]
        live = decided(outputs, baseline).reshape(logs.shape)
        if not live.any() or not np.isfinite(baseline).all():
            return informative, few_stand_out(logs)
        given = log_probabilities(baseline, scores)
        added = np.ma.array(logs - given, mask=~live)
        return informative and is_informative(logs, given), few_stand_out(added)

    def sighting(self) -> Evidence:
        spec, real = self.spec, self.files is not None
        stated = spec.keypoint_values or 0, bool(spec.rotated)
        return Evidence(self.seen, self.described, *self._input(), real, *stated)

    def head(self) -> tuple[Head, tuple[str, ...]]:
        """Return a detector's head, and its class names in the order of its classes."""
        evidence, known = self.sighting(), self.spec.head_columns
        if known and not self.checking and evidence.fits(known):
            return known, self.described.class_names
        return read_head(evidence, self.spec.head, known)

    def unnamed_detector(self) -> Settled | None:
        found = find_head(self.sighting()) if self.files and self.files.are_images else None
        return self.detector(*found) if found else None

    def detector(self, head: Head, names: tuple[str, ...]) -> Settled:
        read = Reader(head, self._input()[0], self.seen.batch)
        classes = class_count(head) or len(names) or MOST_CLASSES
        truth = {}
        if self.files:
            truth = read_boxes(self.files, self.seen.feeds.origins, names, classes, head)
        if kept := self.described.kept_classes:
            truth = {name: boxes.only(kept) for name, boxes in truth.items()}
        measure = detector_measure(read, self.seen)
        task = Detector(measure, measure, self.described.preprocessing, names, truth, read)
        task.require_useful(self.seen[:HEAD_BATCHES])
        return task, structs.replace(self.described, task="detector", head=head, class_names=names)

    def segmenter(self) -> Settled:
        names, real = self.described.class_names, self.files is not None
        known = None if self.checking and real else self.spec.maps
        outputs = [port.name for port in self.described.outputs if port.dtype != "other"]
        maps = find_maps(self.seen, outputs, *self._input(), real, known)
        if maps.values == "classes":
            measure = relative_measure(self.seen)
        else:
            measure = guarded(segmentation(maps, observed(self.seen, [maps.output])), self.seen)
        if maps.count == 1 and maps.values != "classes" and len(names) == 1:
            names = ("background", *names)
        described = structs.replace(self.described, task="segmenter", maps=maps, class_names=names)
        truth = find_masks(self.files) if self.files else {}
        task = Segmenter(
            measure, measure, described.preprocessing, names, truth, maps, described.kept_classes
        )
        if len(names) not in (0, task.classes) and read_notes(self.seen.model).task == "detector":
            raise OptionError(
                "The model is a detector, which gives each object its own mask; leave out --task."
            )
        _require_names(names, task.classes)
        task.require_useful(self.seen[:HEAD_BATCHES])
        return task, described

    def _input(self) -> tuple[tuple[int, int], Layout]:
        """Return the width and the height of the model's images, and their layout."""
        if any(a.ndim == 4 and len(a) != self.seen.batch for a in self.seen.feeds[0].values()):
            raise SamplesError("Each sample is a whole batch; stack single images instead.")
        if how := self.described.preprocessing:
            return (how.width, how.height), how.layout
        shapes = {a.shape[1:] for feed in self.seen.feeds for a in feed.values() if a.ndim == 4}
        if len(shapes) != 1:
            raise OptionError(f"A {self.spec.task} needs images of one size; give --task other.")
        first, second, third = shapes.pop()
        return ((second, first), "nhwc") if third <= 4 < first else ((third, second), "nchw")


def _require_names(names: Sequence[str], classes: int) -> None:
    if names and len(names) != classes:
        raise OptionError(
            f"There are {len(names)} class names for {classes} classes; correct --class-names."
        )
