"""The two models of a report. A pruned one may have other layers and other names for its ports."""

from dataclasses import dataclass
from pathlib import Path

import onnx

from slimcast_server.fidelity import Recording, kind_of_scores
from slimcast_server.graphs import Runner, Tensors, input_ports, observed_tensors, read_onnx
from slimcast_server.reporting.errors import ReportError


@dataclass(frozen=True)
class Subject:
    model: onnx.ModelProto
    bytes: int
    example: Tensors  # the first sample, under this model's names
    aliases: dict[str, str]  # its names for the original's inputs and for the tensors compared


def rebuilt_subject(path: Path, original: Subject, recording: Recording) -> Subject:
    """Read the rebuilt model, and check that it answers in the same form as the original."""
    file = read_onnx(path)
    inputs = _matched([*original.example], [p.name for p in input_ports(file.model)], "inputs")
    observed = _matched([*recording.observed], observed_tensors(file.model), "outputs")
    example = {inputs[name]: array for name, array in original.example.items()}
    answer = Runner(file.model, [*observed.values()])(example)
    for name, alias in observed.items():
        theirs, ours = recording.outputs[0][name], answer[alias]
        if theirs.shape != ours.shape:
            raise ReportError(
                f"The original's {name} has shape {theirs.shape} and the package's {ours.shape}; "
                "give a model with the same task."
            )
        if ours.ndim and kind_of_scores(theirs) != kind_of_scores(ours):
            raise ReportError("Only one of the models ends in a softmax; export both alike.")
    return Subject(file.model, file.size, example, inputs | observed)


def _matched(theirs: list[str], ours: list[str], what: str) -> dict[str, str]:
    """By name if they have the same ones, and otherwise by place."""
    if len(theirs) != len(ours):
        raise ReportError(
            f"The original and the package have different {what}; give the model that the package "
            "was made from."
        )
    return dict(zip(theirs, theirs if set(theirs) == set(ours) else ours, strict=True))
