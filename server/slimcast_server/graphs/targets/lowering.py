"""`lower`: from any graph to one that computes the same, and that a target's runtime reads."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx

from slimcast_server.errors import ModelError
from slimcast_server.graphs.choices import find_choices, hold_choices
from slimcast_server.graphs.folding import inlined
from slimcast_server.graphs.half.emulation import computes_in_half
from slimcast_server.graphs.onnx_file import all_nodes, is_quantised, opset_of
from slimcast_server.graphs.runner import Runner, Tensors
from slimcast_server.graphs.targets.editing import Lowering, UnreadableError
from slimcast_server.graphs.targets.expanding import expand
from slimcast_server.graphs.targets.opsets import lower_opset
from slimcast_server.graphs.targets.rules import RULES, Rules
from slimcast_server.graphs.targets.tensorrt import refuse_foreign, suit_tensorrt
from slimcast_server.graphs.walking import input_of

# Of a tensor's size. The second is for graphs whose own rounding magnifies the least change.
TOLERANCE, COARSE_TOLERANCE = 1e-3, 5e-2
FREE_INITIALIZERS = 4  # the IR version from which they need not be inputs


@dataclass(frozen=True)
class Lowered:
    model: onnx.ModelProto  # the very one that was given, if it needed no change
    rewritten: Mapping[str, str]  # the label of each node that was, by the name of a result


def lower(model: onnx.ModelProto, target: str) -> Lowered:
    """Every tensor keeps its name. Raises `ModelError`, naming a node that cannot be rewritten."""
    rules = RULES[target]
    for opset in rules.opsets[:-1]:
        with suppress(UnreadableError):
            return _lower(model, rules, opset)
    try:
        return _lower(model, rules, rules.opsets[-1])
    except UnreadableError as error:
        raise ModelError(f"For {target}, {rules.runtime} cannot read {error}.") from error


def first_misread(model: onnx.ModelProto, target: str) -> str | None:
    """Name a node that the target's runtime would refuse or misread, in the model as it is."""
    rules = RULES[target]
    try:
        return next(iter(_rewritten(model, rules, rules.opsets[-1]).rewritten.values()), None)
    except UnreadableError as error:
        return error.node


def _rewritten(model: onnx.ModelProto, rules: Rules, opset: int) -> Lowering:
    graph = Lowering(inlined(model))
    opset = min(opset, graph.opset)
    graph.infer_types()
    if rules.is_tensorrt:
        refuse_foreign(graph, rules)
    expand(graph, rules.lacks, opset)
    lower_opset(graph, opset)
    if rules.is_tensorrt:
        suit_tensorrt(graph, rules)
    else:
        _unsign_convolutions(graph)
    return graph


def _unsign_convolutions(graph: Lowering) -> None:
    """ONNX Runtime 1.15 has ConvInteger only for uint8 weights."""
    for node in (each for each in graph.nodes() if each.op_type == "ConvInteger"):
        weights, zeros = graph.known(node.inputs[1]), graph.known(input_of(node, 3))
        if weights is not None and weights.dtype == np.int8:
            for slot, array in ((1, weights), (3, np.int8(0) if zeros is None else zeros)):
                graph.give(node, slot, np.asarray(array.astype(np.int16) + 128, np.uint8))
            graph.note(node)


def _lower(model: onnx.ModelProto, rules: Rules, opset: int) -> Lowered:
    graph = _rewritten(model, rules, opset)
    flat, opset = graph.source, graph.opset
    # A runtime refuses an opset that is too new for it, even one that no node uses.
    domains = {node.domain for node in all_nodes(flat.graph, *flat.functions)}
    others = [each for each in flat.opset_import if each.domain in domains - {"", "ai.onnx"}]
    is_old_enough = opset_of(model) <= opset and model.ir_version <= rules.ir_version
    is_plain = flat is model and len(others) + 1 == len(model.opset_import)
    if is_old_enough and is_plain and not graph.rewritten:
        return Lowered(model, {})
    result = graph.tidy_result()
    result.ir_version = max(min(model.ir_version, rules.ir_version), FREE_INITIALIZERS)
    del result.opset_import[:]
    result.opset_import.extend([onnx.helper.make_opsetid("", opset), *others])
    return Lowered(result, graph.rewritten)


def check_lowered(
    model: onnx.ModelProto, lowered: Lowered, target: str, feeds: Iterable[Tensors]
) -> None:
    """Require every rewritten node and every output to give what it did, on these samples.

    The original's choices are held, since a last digit can reorder what a TopK keeps.
    """
    if lowered.model is model:
        return
    model = inlined(model)
    made = {name for node in model.graph.node for name in node.output}
    made &= {name for node in lowered.model.graph.node for name in node.output}
    compared = {name: node for name, node in lowered.rewritten.items() if name in made}
    compared |= {
        v.name: f"the output {v.name!r}" for v in model.graph.output if v.name not in compared
    }
    choices = find_choices(model)
    held = [choice.indices for choice in choices]
    before = Runner(model, [*compared, *held], optimise=False)
    after = Runner(hold_choices(lowered.model, choices), [*compared], optimise=False)
    tolerance = COARSE_TOLERANCE if is_quantised(model) or computes_in_half(model) else TOLERANCE
    for feed in feeds:
        theirs = before(feed)
        ours = after({**feed, **{name: theirs[name] for name in held}})
        for name, node in compared.items():
            if not _is_close(np.asarray(theirs[name]), np.asarray(ours[name]), tolerance):
                raise ModelError(
                    f"Rewritten for {target}, {node} gives other values; export the model with "
                    f"opset {opset_of(lowered.model)} or an older one."
                )


def _is_close(theirs: np.ndarray, ours: np.ndarray, tolerance: float) -> bool:
    if theirs.shape != ours.shape or theirs.dtype.kind not in "fiub":
        return theirs.shape == ours.shape
    theirs, ours, finite = theirs.astype(float), ours.astype(float), np.isfinite(theirs)
    error, size = np.linalg.norm(ours[finite] - theirs[finite]), np.linalg.norm(theirs[finite])
    return bool(error <= tolerance * size) and np.array_equal(theirs[~finite], ours[~finite], True)
