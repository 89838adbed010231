"""The original: the model that others are judged against, with its description and its samples."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import IO

import numpy as np
import onnx

from slimcast_codec.packages.description import Description
from slimcast_codec.packages.package import Package
from slimcast_server.errors import OptionError, SamplesError
from slimcast_server.fidelity.evaluator import Evaluator
from slimcast_server.fidelity.measures.measure import UserMeasure
from slimcast_server.fidelity.recognising.describing import describe
from slimcast_server.fidelity.recognising.settling import settle_task
from slimcast_server.fidelity.recognising.spec import Spec
from slimcast_server.fidelity.recording import Recording, record
from slimcast_server.fidelity.tasks.detector import Detector
from slimcast_server.graphs import OnnxFile, Part, Runner, ends_as_classifier
from slimcast_server.progress import Progress, silent
from slimcast_server.samples import (
    MAX_SAMPLES,
    PRESETS,
    Feeds,
    ImageOptions,
    SampleFiles,
    Spool,
    class_indices,
    class_labels,
    load_samples,
    preferring_objects,
    require_image_port,
    settle_preprocessing,
    unstated_preprocessing,
)

log = logging.getLogger(__name__)

PRESET_SAMPLES = 64
GLANCED_BATCHES = 16  # show whether a model is a detector


@dataclass(frozen=True)
class Original:
    model: onnx.ModelProto
    described: Description
    spec: Spec | None  # None if the description is already whole
    files: SampleFiles | None
    feeds: Feeds  # empty if there are no files
    scratch: IO[bytes]
    progress: Progress

    def record(self, feeds: Feeds, parts: Sequence[Part] | None = None) -> Recording:
        return record(self.model, feeds, self.scratch, self.progress, parts)

    def settle(
        self, seen: Recording | None = None, measure: UserMeasure | None = None
    ) -> tuple[Evaluator, Description]:
        """Complete the description from the outputs that were `seen`, or else from all samples'."""
        seen = seen or self.record(self.feeds)
        task, described = settle_task(self.described, self.spec, seen, self.files, measure)
        return Evaluator(task, seen), described

    def with_objects(self, fewest: int) -> Original:
        """If this is a detector, leave out most of its footage's empty frames."""
        feeds, task = self.feeds, (self.spec or self.described).task
        is_footage = feeds.samples > max(2 * feeds.scenes, fewest)
        if not is_footage or task not in (None, "detector") or ends_as_classifier(self.model):
            return self
        with suppress(OptionError, SamplesError):  # more samples may yet settle it
            judge, described = self.settle(self.record(feeds[:GLANCED_BATCHES]))
            if isinstance(detector := judge.task, Detector):
                run = Runner(self.model, detector.read.outputs)
                feeds = preferring_objects(feeds, lambda feed: detector.counts(run(feed)), fewest)
                return replace(self, described=described, spec=None, feeds=feeds)
        return self


def load_original(
    source: OnnxFile,
    said: Spec | Description,
    files: SampleFiles | None,
    scratch: IO[bytes],
    progress: Progress = silent,
    base: Package | None = None,
    most: int = MAX_SAMPLES,
) -> Original:
    """Describe a model, by the options or as a package does, and read its samples.

    Images with no preprocessing are refused, with each preset's top-1.
    """
    model, feeds = source.model, Feeds(Spool(scratch), (), ())
    described, spec = describe(source, said, base) if isinstance(said, Spec) else (said, None)
    if spec and described.preprocessing:
        log.info("Images: %s.", described.preprocessing)
    if files and files.are_images and described.preprocessing is None:
        require_image_port(described.inputs)
        raise unstated_preprocessing(dict(_top1_of_presets(model, described, files, scratch)))
    if files:
        feeds = load_samples(files, model, described.preprocessing, scratch, progress, most)
    return Original(model, described, spec, files, feeds, scratch, progress)


def _top1_of_presets(
    model: onnx.ModelProto, described: Description, files: SampleFiles, scratch: IO[bytes]
) -> Iterator[tuple[str, float]]:
    labels = class_labels(files) if ends_as_classifier(model) else {}
    if not labels:
        return
    run, meaning = Runner(model, [described.outputs[0].name]), None
    for preset in PRESETS:
        with suppress(OptionError):  # a preset that does not suit the model's input
            how = settle_preprocessing(ImageOptions(preset), described.inputs)
            feeds = load_samples(files, model, how, scratch, silent, PRESET_SAMPLES)
            scores = np.concatenate(
                [a.reshape(len(a), -1) for feed in feeds for a in run(feed).values()]
            )
            if meaning is None:
                meaning = class_indices(
                    set(labels.values()), described.class_names, scores.shape[1]
                )
            names = (each.name for batch in range(len(feeds)) for each in feeds.origins_of(batch))
            truth = np.array([meaning.get(labels.get(name, ""), -1) for name in names])
            if not (truth >= 0).any():
                return
            yield preset, float(np.mean((scores.argmax(1) == truth)[truth >= 0]))
