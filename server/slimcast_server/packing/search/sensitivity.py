"""How much drift each layer's rounding adds, for all the layers from one pass over some samples."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from slimcast_server.fidelity import Evaluator
from slimcast_server.graphs import Floats, Graph, Layer, Tensors
from slimcast_server.packing.assembly import Rounding, Shipped
from slimcast_server.packing.calibration.tracing import Trace
from slimcast_server.packing.quantiser.rounding import Quantiser, Rounded
from slimcast_server.packing.resources.cores import on_every_core
from slimcast_server.packing.resources.paging import page_out, paged
from slimcast_server.progress import Progress

# A layer is tried with steps of this share of its coefficients' spread: about 4 bits a weight,
# which stands well clear of FP16's and int8's own noise.
TRIAL_STEP = 0.3
# Past this many default budgets, drift no longer grows as the error does, so try a finer step.
LINEAR_RANGE = 4.0
MOST_TRIALS = 4
MOST_RUNS = 32  # so that the time stays linear in the graph


def sensitivities(
    model: onnx.ModelProto,
    quantisers: Sequence[Quantiser],
    evaluator: Evaluator,
    progress: Progress,
) -> dict[Quantiser, float]:
    """Return, for each layer, the default budgets that a unit of its error costs."""
    visible = [quantiser for quantiser in quantisers if quantiser.layer.nodes]
    made = progress(on_every_core(_trial, visible), "Trying the grids", len(visible))
    trials = dict(zip(visible, made, strict=True))
    losses = _by_gradients(
        model, {q.layer: trial for q, (trial, _) in trials.items()}, evaluator, progress
    )
    guide, found = evaluator.task.guide, {}
    for quantiser, (_, error) in trials.items():
        if quantiser.layer in losses and error > 0:
            found[quantiser] = losses[quantiser.layer] / guide.default_budget**guide.power / error
    if others := [quantiser for quantiser in quantisers if quantiser not in found]:
        for group in progress(_groups(others), "Measuring other layers"):
            found |= _by_running(model, group, evaluator)
    return {quantiser: found[quantiser] for quantiser in quantisers}


def _trial(quantiser: Quantiser) -> tuple[Rounded, float]:
    rounded = quantiser.round(TRIAL_STEP * quantiser.spread, trellis=False)
    kept = replace(rounded.quantised, coefficients=paged(rounded.quantised.coefficients))
    return replace(rounded, quantised=kept), quantiser.error(kept)


def _by_gradients(
    model: onnx.ModelProto, trials: Rounding, evaluator: Evaluator, progress: Progress
) -> dict[Layer, float]:
    """Multiply the error in each layer's output by its gradient.

    The channels are rounded independently, so their squares add up, and each is a further draw.
    """
    if not trials:
        return {}
    names = Graph(model)
    errors = {n.output_name: names.fresh(f"{n.output_name}.error") for k in trials for n in k.nodes}
    traced = partial(_with_errors, model, trials, errors)
    trace = Trace(traced, list(errors), list(errors.values()), evaluator.task.guide)

    def losses(tensors: Tensors, gradients: dict[str, Floats], _: object) -> dict[Layer, float]:
        found = {}
        for layer, trial in trials.items():
            outputs = [node.output_name for node in layer.nodes]
            if gradients.keys() >= set(outputs):
                shift = 0 if trial.bias is None or layer.bias is None else trial.bias - layer.bias
                moves = sum(_moves(layer, gradients[o], tensors[errors[o]], shift) for o in outputs)
                found[layer] = float(np.square(moves, dtype=np.float64).sum())
        return found

    feeds = evaluator.original.feeds
    batches = list(progress(trace.over(feeds, losses), "Measuring sensitivities", len(feeds)))
    whole = {layer: np.mean([each.get(layer, math.nan) for each in batches]) for layer in trials}
    return {layer: float(loss) for layer, loss in whole.items() if 0 < loss < math.inf}


def _moves(layer: Layer, gradient: Floats, error: Floats, shift: Floats | int) -> Floats:
    """Return how far each channel's error, with the shift in its bias, moves the mix of outputs."""
    if layer.role.kind in ("dense", "table"):
        gradient, error = (each.reshape(-1, each.shape[-1]) for each in (gradient, error))
    gradient, error = (
        each.reshape(*each.shape[:2], math.prod(each.shape[2:])) for each in (gradient, error)
    )
    return np.asarray(np.einsum("ncp,ncp->c", gradient, error) + gradient.sum((0, 2)) * shift)


def _with_errors(
    model: onnx.ModelProto, trials: Rounding, errors: Mapping[str, str]
) -> onnx.ModelProto:
    """Give each layer's node a twin whose weights are its rounding errors. `errors` names it."""
    graph = Graph(model)
    for layer, trial in trials.items():
        weights = layer.stored(layer.weights).reshape(layer.shape)
        missed = trial.quantised.weights().reshape(layer.shape) - weights
        for node in (graph.producer(each.output_name) for each in layer.nodes):
            inputs, place = list(node.inputs[:2]), int(layer.role.kind != "table")
            inputs[place] = graph.constant(
                paged(missed.astype(_type_of(inputs[place]))), f"{layer.name}.error"
            )
            twin = graph.node(
                node.op_type, *inputs, named=errors[str(node.outputs[0].name)], **node.attributes
            )
            if node.op_type == "Gemm":  # whose bias was not optional before opset 11
                zero = np.zeros(1, _type_of(inputs[1]))
                twin.resize_inputs(3)
                twin.replace_input_with(2, graph.constant(zero, f"{layer.name}.zero"))
            node.append(twin)
        page_out()
    return graph.result()


def _type_of(weights: ir.Value | None) -> np.dtype[Any]:
    """Return the type in which a node reads its weights, which a Cast may have changed."""
    assert weights is not None
    if (cast := weights.producer()) is not None:
        return ir.DataType(cast.attributes["to"].as_int()).numpy()
    assert weights.const_value is not None
    return weights.const_value.dtype.numpy()


def _groups(quantisers: Sequence[Quantiser]) -> list[list[Quantiser]]:
    """Put neighbours together, if there are too many to run the model for each.

    Those of different subgraphs stay apart, since the samples may reach only some of them.
    """
    size, by_scopes = -(-len(quantisers) // MOST_RUNS), defaultdict(list)
    for quantiser in quantisers:
        by_scopes[quantiser.layer.scopes].append(quantiser)
    return [each[i : i + size] for each in by_scopes.values() for i in range(0, len(each), size)]


def _by_running(
    model: onnx.ModelProto, group: Sequence[Quantiser], evaluator: Evaluator
) -> dict[Quantiser, float]:
    """Round layers that no gradient reaches, and share out how far that moves the outputs."""
    share = TRIAL_STEP
    for _ in range(MOST_TRIALS):
        rounding = {q.layer: q.round(share * q.spread, trellis=False) for q in group}
        disturbance = evaluator.disturbance(Shipped(model, {}).assemble(rounding).model)
        if disturbance <= LINEAR_RANGE:
            break
        share /= math.sqrt(disturbance) if math.isfinite(disturbance) else 30
    errors = {q: q.error(rounding[q.layer].quantised) for q in group}
    return {
        q: disturbance / len(group) / error if error > 0 else 0.0 for q, error in errors.items()
    }
