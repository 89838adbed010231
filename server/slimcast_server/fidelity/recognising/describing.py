"""What is known of a model before it runs: from the options, then the base, then its metadata."""

from __future__ import annotations

import io
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import onnx

from slimcast_client.vision import image_port
from slimcast_codec.packages.description import Description, Port, Preprocessing, SelfTest
from slimcast_codec.packages.package import Package
from slimcast_codec.packages.rebuild import rebuild
from slimcast_server.errors import OptionError
from slimcast_server.fidelity.recognising.spec import (
    Spec,
    StatedPreprocessing,
    merged,
    without_outdated,
)
from slimcast_server.graphs import (
    Notes,
    OnnxFile,
    computes_in_half,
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
    unstated_preprocessing,
)

Ports = tuple[Port, ...]


def describe(source: OnnxFile, options: Spec, base: Package | None) -> tuple[Description, Spec]:
    """Return the description, without all that needs samples, and the merged record."""
    model, notes = source.model, read_notes(source.model)
    inputs, outputs = input_ports(model), output_ports(model)
    metadata = _of_metadata(notes, inputs)
    inherited = _of_base(base, metadata, inputs, outputs) if base else Spec()
    known = merged(inherited, metadata)
    spec = merged(options, known)

    names = spec.class_names
    if isinstance(names, Path):
        names = read_class_names(names)
    if names is not None and len(names) == 0:
        raise OptionError("--class-names has no names; give one for each class.")
    described = Description(
        inputs=inputs,
        outputs=outputs,
        ir_version=model.ir_version,
        opset=opset_of(model),
        self_test=SelfTest(0, (), ()),
        original_bytes=source.size,
        precision="fp16" if computes_in_half(model) else "fp32",
        class_names=() if names is None else tuple(names),
        preprocessing=_preprocessing(options.preprocessing, known.preprocessing, inputs),
        widths=notes.widths,
        kept_classes=notes.kept_classes,
        changes=notes.changes,
    )
    return described, spec


def _of_metadata(notes: Notes, inputs: Ports) -> Spec:
    how: StatedPreprocessing = notes.preprocessing
    if notes.preset and not how and (port := image_port(inputs)):
        fixed = all(isinstance(side, int) for side in (port.shape or ())[1:])
        how = preset = ImageOptions(notes.preset, None if fixed else notes.image_size)
        with suppress(OptionError):  # another source may yet complete it, or replace it
            how = settle_preprocessing(preset, inputs)
    return Spec.copied(notes, preprocessing=how, trusted_classifier=notes.task == "classifier")


def _of_base(base: Package, metadata: Spec, inputs: Ports, outputs: Ports) -> Spec:
    """Return as much of what the base says as holds for this model."""
    spec = Spec.of_package(base.description)
    if not _answers_alike(base.description, inputs, outputs):
        spec = Spec(preprocessing=spec.preprocessing)
    if base.description.drift is None:  # 0.1.0 took a lossless package's task from the graph alone
        spec = replace(spec, trusted_classifier=None)
    if metadata == Spec():
        return spec
    rebuild(base, file := io.BytesIO())
    old_notes = read_notes(onnx.load_from_string(file.getvalue()))
    return without_outdated(spec, _of_metadata(old_notes, inputs), metadata)


def _answers_alike(base: Description, inputs: Ports, outputs: Ports) -> bool:
    """Say whether the outputs are the base's, but for names, the batch, or another image size."""

    def sizes(ports: Ports) -> list[list[int | None]]:
        return [[s if isinstance(s, int) else None for s in (p.shape or ())[1:]] for p in ports]

    if sizes(inputs) == sizes(base.inputs) or base.task == "classifier":
        return sizes(outputs) == sizes(base.outputs)
    return [*map(len, sizes(outputs))] == [*map(len, sizes(base.outputs))]


def _preprocessing(
    options: StatedPreprocessing, known: StatedPreprocessing, inputs: Ports
) -> Preprocessing | None:
    """Adjust what is known by the options, and check the result. It is never guessed."""
    if not isinstance(options, ImageOptions):
        options, known = ImageOptions(), options or known
    if isinstance(known, ImageOptions):
        options, known = merged(options, known), None
    if options == ImageOptions() and not (known and image_port(inputs)):
        return None
    if not known and not is_stated(options):
        raise unstated_preprocessing()
    return settle_preprocessing(options, inputs, known)
