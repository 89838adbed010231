"""What an ONNX run learns of its model from the frames: its task, and its answers to be kept."""

import logging
from dataclasses import replace
from typing import IO

from msgspec import structs

from slimcast_server.errors import ModelError
from slimcast_server.fidelity import (
    Detector,
    Measure,
    Original,
    Recording,
    Task,
    chosen_classes,
    load_original,
    narrowed,
    relative_measure,
)
from slimcast_server.graphs import OnnxFile, Runner, count_macs, output_parts
from slimcast_server.samples import SampleFiles
from slimcast_server.training.errors import DataError
from slimcast_server.training.settings import Settings
from slimcast_server.training.sources.onnx.importing import Imported, import_model

log = logging.getLogger(__name__)

TASK_FRAMES = 64  # show the task, and the scale of its loss
EXAMPLES = 3  # on which an imported model is checked
# For each minute of a run, objects are counted in frames worth this many MACs: a few seconds' work.
SURVEY_MACS, SURVEY_MINUTES, MOST_SURVEYED = 3e11, 30, 5000


def settle_original(
    source: OnnxFile, frames: SampleFiles, settings: Settings, scratch: IO[bytes]
) -> tuple[Original, Task]:
    """Settle the task as `pack` does, and narrow the model to the classes that it is to keep."""
    original = load_original(source, settings.spec, frames, scratch, most=TASK_FRAMES)
    judge, described = original.settle()
    original = replace(original, described=described, spec=None)
    model, example = original.model, original.feeds[0]
    if settings.classes and (kept := chosen_classes(settings.classes, model, described, example)):
        described = structs.replace(described, kept_classes=kept)
        original = replace(original, model=narrowed(model, described, example), described=described)
        judge, _ = original.settle()
    if described.task == "other":
        log.warning(
            "The outputs are taken as plain numbers; if the model is a classifier, a detector or "
            "a segmenter, give --task."
        )
    return original, judge.task


def import_guided(original: Original, task: Task) -> tuple[Imported, Measure]:
    """Import the model as far as its task's loss reads, and return that loss.

    Where a choice cannot be imported, as an NMS cannot, the loss is on the tensors that enter it.
    """
    examples = original.feeds[:EXAMPLES]
    try:
        return import_model(original.model, task.guide.reads, examples), task.guide
    except ModelError:
        if not task.guide.held:
            raise
        log.info("Any layers after the model's first TopK or NMS are left as they are.")
    parts = output_parts(original.model, holding=False)
    guide = relative_measure(original.record(original.feeds, parts))
    return import_model(original.model, guide.reads, examples), guide


def held_out_task(original: Original, answers: Recording, files: SampleFiles) -> Task:
    """Return the task with the labels of these files, on which it can show a loss."""
    task = replace(original, files=files).settle(answers)[0].task
    if isinstance(task, Detector) and not any(any(task.counts(each)) for each in answers.outputs):
        which = "chosen classes" if original.described.kept_classes else "classes"
        raise DataError(
            f"The model finds none of its {which} in the {answers.feeds.samples} held-out "
            "frames, so no loss could show; add frames with them."
        )
    return task


def count_objects(
    original: Original, task: Task, frames: SampleFiles, minutes: float | None
) -> dict[str, int]:
    """Count what a detector finds in as many frames as is quick. Most of a camera's are empty."""
    how, example = original.described.preprocessing, original.feeds[0]
    if not isinstance(task, Detector) or how is None:
        return {}
    work = SURVEY_MACS * min(minutes or SURVEY_MINUTES, SURVEY_MINUTES)
    run, counts = Runner(original.model, task.read.outputs), {}
    most = int(min(work / count_macs(original.model, example), MOST_SURVEYED))
    for sample in frames.images(original.described.inputs, how, most):
        feed = {name: array.repeat(task.read.batch, 0) for name, array in sample.feed.items()}
        counts[sample.origin.name] = task.counts(run(feed))[0]
    return counts
