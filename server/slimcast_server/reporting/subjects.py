"""The two models of a report. A pruned one may have other layers and other names for its ports."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx

from slimcast_server.fidelity import kind_of_scores
from slimcast_server.graphs import (
    OnnxFile,
    Part,
    Runner,
    Tensors,
    input_ports,
    observed_tensors,
    output_parts,
    output_ports,
    selected_tensors,
)
from slimcast_server.reporting.errors import ReportError


@dataclass(frozen=True)
class Subject:
    model: onnx.ModelProto
    bytes: int
    example: Tensors  # the first sample, under this model's names
    aliases: dict[str, str]  # its names for the original's inputs and for the tensors compared


def pair_up(
    original: OnnxFile, rebuilt: OnnxFile, example: Tensors
) -> tuple[Subject, Subject, list[Part]]:
    """Match the two models' tensors, and return the parts of the original's that can be compared.

    Those are the parts that `pack` measures or, if the graphs end differently, the whole outputs.
    """
    models = original.model, rebuilt.model
    inputs = _matched(*([port.name for port in input_ports(model)] for model in models))
    outputs = _matched(*([port.name for port in output_ports(model)] for model in models))
    made = {name for node in rebuilt.model.graph.node for name in node.output}

    def matched_by(find: Callable[[onnx.ModelProto], list[str]]) -> dict[str, str]:
        """FP16 and INT8 add nodes to a graph's end, and keep every tensor's name."""
        theirs = find(original.model)
        return _matched(theirs, theirs if made >= set(theirs) else find(rebuilt.model))

    observed = matched_by(observed_tensors)
    if not inputs or not outputs or not observed:
        raise ReportError(
            f"The original and the package have different {'outputs' if inputs else 'inputs'}; "
            "give the model that the package was made from."
        )
    inner = matched_by(lambda model: [part.name for part in output_parts(model)])
    aliases = inputs | inner | observed | outputs
    before = Subject(original.model, original.size, example, {})
    after = Subject(
        rebuilt.model, rebuilt.size, {inputs[n]: a for n, a in example.items()}, aliases
    )

    names = [*observed, *inner]
    theirs = Runner(before.model, names)(before.example)
    ours = Runner(after.model, [aliases[name] for name in names])(after.example)
    for name in observed:
        if theirs[name].shape != (shape := ours[aliases[name]].shape):
            raise ReportError(
                f"The original's {name} has shape {theirs[name].shape} and the package's {shape}; "
                "give a model with the same task."
            )
        if shape and kind_of_scores(theirs[name]) != kind_of_scores(ours[aliases[name]]):
            raise ReportError("Only one of the models ends in a softmax; export both alike.")
    fixed = inner.keys() - selected_tensors(original.model)  # held choices line up the rest
    if inner and all(theirs[name].shape == ours[aliases[name]].shape for name in fixed):
        return before, after, output_parts(original.model)
    return before, after, [Part(name) for name in observed]


def _matched(theirs: list[str], ours: list[str]) -> dict[str, str]:
    """Pair two lists by name if they have the same ones, or else by place if they are as long."""
    if len(theirs) != len(ours):
        return {}
    return dict(zip(theirs, theirs if set(theirs) == set(ours) else ours, strict=True))
