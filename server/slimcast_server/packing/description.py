"""What a package will say about its model, from the graph, its metadata and the user's options."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from slimcast_codec.description import Description, SelfTest, TaskName
from slimcast_server.errors import OptionError
from slimcast_server.graphs import (
    OnnxFile,
    all_tensors,
    could_classify,
    guess_scores,
    input_ports,
    opset_of,
    output_ports,
    read_notes,
)
from slimcast_server.samples import (
    ImageOptions,
    SampleFiles,
    read_class_names,
    settle_preprocessing,
    takes_images,
)


def describe(
    source: OnnxFile,
    files: SampleFiles | None,
    task: TaskName | None,
    images: ImageOptions,
    class_names: Path | Sequence[str] | None,
    previous: Description | None,
) -> Description:
    """All but the self-test and what is measured on the samples."""
    model, notes = source.model, read_notes(source.model)
    inputs, outputs = input_ports(model), output_ports(model)
    if task == "classifier" and not could_classify(model):
        raise OptionError("A classifier has one output of shape (batch, classes); drop --task.")
    scores = guess_scores(model) if could_classify(model) and task != "other" else None
    classifier = task == "classifier" or scores is not None

    known = notes.preprocessing
    if known is None and previous is not None and previous.inputs == inputs:
        known = previous.preprocessing
    # Tensors were preprocessed in some way that we cannot know, so they get no default.
    by_default = files.are_images if files else classifier and takes_images(inputs)
    how = None
    if by_default or known or images != ImageOptions():
        how = settle_preprocessing(images, inputs, known, classifier)

    if isinstance(class_names, Path):
        class_names = read_class_names(class_names)
    names = tuple(class_names or notes.class_names)
    if not names and class_names is None and previous and previous.outputs == outputs:
        names = previous.class_names
    classes = outputs[0].shape[1] if classifier and outputs[0].shape else None
    if (names or class_names is not None) and isinstance(classes, int) and len(names) != classes:
        raise OptionError(f"There are {len(names)} class names for {classes} classes; match them.")

    halves = any(tensor.data_type == tensor.FLOAT16 for tensor in all_tensors(model))
    return Description(
        inputs=inputs,
        outputs=outputs,
        ir_version=model.ir_version,
        opset=opset_of(model),
        self_test=SelfTest(0, (), ()),
        original_bytes=source.size,
        precision="fp16" if halves else "fp32",
        task="classifier" if classifier else "other",
        scores=(scores or "logits") if classifier else None,
        class_names=names,
        preprocessing=how,
        widths=notes.widths,
    )


def inherited_task(source: OnnxFile, previous: Description | None) -> TaskName | None:
    """What the previous release was measured as, if its outputs are this model's."""
    if previous is None or previous.outputs != output_ports(source.model):
        return None
    by_kl = previous.drift is not None and previous.drift.measure == "kl"
    return previous.task if previous.task == "other" or by_kl else None
