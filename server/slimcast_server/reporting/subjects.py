"""The two models of a report. A pruned one may have other layers and other names for its ports."""

from dataclasses import dataclass
from pathlib import Path

import onnx

from slimcast_server.packing import onnx_file
from slimcast_server.packing.runner import Tensors
from slimcast_server.packing.task import observed_tensors
from slimcast_server.reporting.errors import ReportError


@dataclass(frozen=True)
class Subject:
    model: onnx.ModelProto
    bytes: int
    # Its own names for the original's inputs, and for the tensors that drift is measured on.
    inputs: dict[str, str]
    observed: tuple[str, ...]
    example: Tensors  # the first sample


def original_subject(file: onnx_file.OnnxFile, example: Tensors) -> Subject:
    inputs = {name: name for name in example}
    return Subject(file.model, file.size, inputs, (*observed_tensors(file.model),), example)


def rebuilt_subject(path: Path, original: Subject) -> Subject:
    file = onnx_file.read(path)
    wanted = [port.name for port in onnx_file.inputs(original.model)]
    inputs = _matched(wanted, [port.name for port in onnx_file.inputs(file.model)], "inputs")
    observed = _matched(list(original.observed), observed_tensors(file.model), "outputs")
    example = {inputs[name]: array for name, array in original.example.items()}
    return Subject(file.model, file.size, inputs, tuple(observed.values()), example)


def _matched(theirs: list[str], ours: list[str], what: str) -> dict[str, str]:
    """By name if they have the same ones, and otherwise by place."""
    if len(theirs) != len(ours):
        raise ReportError(
            f"The original and the package have different {what}; give the model that the package "
            "was made from."
        )
    return dict(zip(theirs, theirs if set(theirs) == set(ours) else ours, strict=True))
