"""What an ONNX run learns of its model from the frames: its task, and its answers to be kept."""

import logging
from dataclasses import dataclass, replace
from typing import IO

import onnx
from msgspec import structs

from slimcast_codec.packages.description import Description
from slimcast_server.fidelity import (
    Detector,
    Recording,
    Stated,
    Task,
    chosen_classes,
    describe,
    load_feeds,
    narrowed,
    record,
    settle_task,
)
from slimcast_server.graphs import OnnxFile, Runner, count_macs
from slimcast_server.progress import silent
from slimcast_server.samples import Feeds, SampleFiles
from slimcast_server.training.errors import DataError
from slimcast_server.training.settings import Settings

log = logging.getLogger(__name__)

TASK_FRAMES = 64  # show the task, and the scale of its loss
# For each minute of a run, objects are counted in frames worth this many MACs: a few seconds' work.
SURVEY_MACS, SURVEY_MINUTES, MOST_SURVEYED = 3e11, 30, 5000


@dataclass(frozen=True)
class Original:
    """The model that a run starts from, narrowed to the classes that it is to keep."""

    model: onnx.ModelProto
    described: Description
    task: Task
    examples: Feeds  # some of the frames to train on, as the model is really fed

    def task_on(self, answers: Recording, files: SampleFiles) -> Task:
        """Return the task with the labels of these files, on which it can show a loss."""
        task, _ = settle_task(_known(self.described), self.described, answers, files)
        if isinstance(task, Detector) and not any(
            any(task.counts(each)) for each in answers.outputs
        ):
            which = "chosen classes" if self.described.kept_classes else "classes"
            raise DataError(
                f"The model finds none of its {which} in the {answers.feeds.samples} held-out "
                "frames, so no loss could show; add frames with them."
            )
        return task


def settle_original(
    source: OnnxFile, frames: SampleFiles, settings: Settings, scratch: IO[bytes]
) -> Original:
    """Settle the task as `pack` does, on the frames to train on."""
    model, (described, stated) = source.model, describe(source, settings.told)
    feeds = load_feeds(model, described, frames, scratch, silent, TASK_FRAMES)
    log.info("Images: %s.", described.preprocessing)
    task, described = settle_task(stated, described, record(model, feeds, scratch, silent), frames)
    if settings.classes and (kept := chosen_classes(settings.classes, model, described, feeds[0])):
        described = structs.replace(described, kept_classes=kept)
        model = narrowed(model, described, feeds[0])
        seen = record(model, feeds, scratch, silent)
        task, _ = settle_task(_known(described), described, seen, frames)
    if described.task == "other":
        log.warning("The outputs are taken as plain numbers; if they are more, give --task.")
    return Original(model, described, task, feeds)


def _known(described: Description) -> Stated:
    return replace(Stated.by(described), task=described.task, judging=True)


def count_objects(original: Original, frames: SampleFiles, minutes: float | None) -> dict[str, int]:
    """Count what a detector finds in as many frames as is quick. Most of a camera's are empty."""
    task, how, example = original.task, original.described.preprocessing, original.examples[0]
    if not isinstance(task, Detector) or how is None:
        return {}
    work = SURVEY_MACS * min(minutes or SURVEY_MINUTES, SURVEY_MINUTES)
    run, counts = Runner(original.model, task.read.outputs), {}
    for sample in frames.images(
        next(iter(example)),
        how,
        int(min(work / count_macs(original.model, example), MOST_SURVEYED)),
    ):
        feed = {name: array.repeat(task.read.batch, 0) for name, array in sample.feed.items()}
        counts[sample.origin.name] = task.counts(run(feed))[0]
    return counts
