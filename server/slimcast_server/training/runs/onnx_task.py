"""What an ONNX run learns of its model from the frames: its task, and its answers to be kept."""

import logging
from dataclasses import dataclass, replace
from typing import IO

import onnx
from msgspec import structs

from slimcast_codec.description import Description
from slimcast_server.fidelity import (
    Detector,
    Evaluator,
    Stated,
    Task,
    chosen_classes,
    describe,
    load_feeds,
    narrowed,
    record,
    settle_task,
)
from slimcast_server.graphs import OnnxFile, Runner, macs
from slimcast_server.progress import Progress
from slimcast_server.samples import Feeds, SampleFiles
from slimcast_server.training.errors import DataError
from slimcast_server.training.runs.settings import Settings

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
    judge: Evaluator  # on the frames that are held out


def settle_original(
    source: OnnxFile,
    frames: tuple[SampleFiles, SampleFiles],
    settings: Settings,
    scratch: IO[bytes],
    progress: Progress,
) -> Original:
    """Settle the task as `pack` does, on the first `frames`. The second are those held out."""
    (training, held_out), model = frames, source.model
    described, stated = describe(source, settings.told)
    feeds = load_feeds(model, described, training, scratch, progress, TASK_FRAMES)
    assert described.preprocessing is not None
    log.info("Images: %s.", described.preprocessing)
    task, described = settle_task(
        stated, described, record(model, feeds, scratch, progress), training
    )
    known = replace(Stated.by(described), task=described.task, judging=True)
    if settings.classes and (kept := chosen_classes(settings.classes, model, described, feeds[0])):
        described = structs.replace(described, kept_classes=kept)
        model = narrowed(model, described, feeds[0])
        seen = record(model, feeds, scratch, progress)
        task, _ = settle_task(known, described, seen, training)
    if described.task == "other":
        log.warning("The outputs are taken as plain numbers; if they are more, give --task.")
    tests = load_feeds(model, described, held_out, scratch, progress)
    answers = record(model, tests, scratch, progress)
    judge = Evaluator(settle_task(known, described, answers, held_out)[0], answers)
    if isinstance(judge.task, Detector) and not any(
        any(judge.task.counts(each)) for each in answers.outputs
    ):
        raise DataError(
            f"The model finds none of its {'chosen ' * bool(described.kept_classes)}classes in "
            f"the {tests.samples} held-out frames, so no loss could show; add frames with them."
        )
    return Original(model, described, task, feeds, judge)


def count_objects(original: Original, frames: SampleFiles, minutes: float | None) -> dict[str, int]:
    """Count what a detector finds in as many frames as is quick. Most of a camera's are empty."""
    task, how, example = original.task, original.described.preprocessing, original.examples[0]
    if not isinstance(task, Detector) or how is None:
        return {}
    work = SURVEY_MACS * min(minutes or SURVEY_MINUTES, SURVEY_MINUTES)
    run, counts = Runner(original.model, task.read.outputs), {}
    for sample in frames.images(
        next(iter(example)), how, int(min(work / macs(original.model, example), MOST_SURVEYED))
    ):
        feed = {name: array.repeat(task.read.batch, 0) for name, array in sample.feed.items()}
        counts[sample.origin.name] = task.counts(run(feed))[0]
    return counts
