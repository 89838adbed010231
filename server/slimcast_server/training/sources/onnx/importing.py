"""An ONNX model as two torch modules: its trunk, which is trained, and its tail, which is not."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from slimcast_server.errors import ModelError
from slimcast_server.graphs import (
    Graph,
    Learned,
    Runner,
    Tensors,
    ancestors,
    computes_in_half,
    fold,
    is_quantised,
    learned_layers,
    operator,
    reads,
    varying_tensors,
)
from slimcast_server.training.models import Convolution, agree
from slimcast_server.training.sources.onnx import windows
from slimcast_server.training.sources.onnx.operators import ELEMENTWISE, EPSILON, RULES
from slimcast_server.training.sources.onnx.program import Program
from slimcast_server.training.sources.onnx.site import Function, GraphValues, Site, Unsupported

_Call = tuple[str, nn.Module, Sequence[str], Sequence[str]]
ROUNDING = 1e-6  # of an input's largest value, which is all that a mean of zero has
NAMED = 5  # of the operators that cannot be imported


@dataclass(frozen=True)
class Imported:
    """`tail(*trunk(images))` gives the tensors that were asked for."""

    model: onnx.ModelProto  # with batch norm folded
    trunk: Program  # from the input to the last layers' outputs
    tail: Program
    example: Tensors  # the feed whose sizes they were made for


def import_model(
    model: onnx.ModelProto, wanted: Sequence[str], feeds: Sequence[Tensors]
) -> Imported:
    """Import what it takes to compute the `wanted` tensors, at the sizes of the first of `feeds`.

    Raises `ModelError` unless every operator, and then the whole on all the feeds as one batch,
    computes what ONNX Runtime does.
    """
    if is_quantised(model) or computes_in_half(model):
        raise ModelError(
            "The model computes in FP16 or in integers; give the FP32 file, and use pack's "
            "--fp16 or --int8 afterwards."
        )
    folded, (source,) = fold(model), feeds[0]
    needed = ancestors(folded, wanted)
    layers = [layer for layer in learned_layers(folded) if layer.output in needed]
    if not layers:
        raise ModelError(
            "The model has no convolution or linear layer to train, outside of subgraphs and with "
            "its weights stored as they are used; give the plain FP32 export."
        )
    inside, varying = ancestors(folded, (layer.output for layer in layers)), varying_tensors(folded)
    after = [node for node in folded.graph.node if varying.intersection(node.output) - inside]
    leaving = [*(name for node in after for name in reads(node)), *wanted]
    leaving += [output.name for output in folded.graph.output]
    ends = [name for name in dict.fromkeys(leaving) if name in inside]

    nodes = [node for node in folded.graph.node if needed.intersection(node.output)]
    _refuse([node for node in nodes if operator(node) not in (*RULES, "ConvTranspose")])
    graph = Graph(folded)
    names = {name for node in nodes for name in (*node.input, *node.output)}
    made = Runner(folded, [name for name in names if name in graph.producers], optimise=False)
    importer = _Importer(
        GraphValues(folded, graph, varying, {**feeds[0], **made(feeds[0])}), layers
    )
    trunk, tail = importer.program([source], ends), importer.program(ends, wanted)
    imported = Imported(folded, trunk, tail.requires_grad_(False), feeds[0])
    _check_batch(imported, model, feeds)
    return imported


def as_batch(feeds: Iterable[Tensors]) -> Tensor:
    """Join feeds of one image input. Bytes become floats, as the graph itself would make them."""
    return torch.tensor(np.concatenate([a for feed in feeds for a in feed.values()])).float()


def weighted_layer(module: nn.Module) -> Convolution | nn.Linear:
    """Return the convolution or linear layer in a module, which may also pad or trim for it."""
    return next(each for each in module.modules() if isinstance(each, Convolution | nn.Linear))


def spelled_group_norm(graph: Graph, node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Return the Reshape and InstanceNormalization before a Reshape, as which GroupNorm exports."""
    norm = graph.producers.get(node.input[0]) if operator(node) == "Reshape" else None
    if norm is None or operator(norm) != "InstanceNormalization":
        return []
    first = graph.producers.get(norm.input[0])
    return [first, norm] if first is not None and operator(first) == "Reshape" else []


class _Importer:
    def __init__(self, run: GraphValues, layers: Sequence[Learned]) -> None:
        self._run, self._learned = run, {layer.output: layer for layer in layers}
        self._shared: dict[tuple[Any, ...], nn.Module] = {}

    def program(self, inputs: Sequence[str], outputs: Sequence[str]) -> Program:
        """Work back from the outputs, so that a node which a later one takes in is left out."""
        calls, missing, failed = [], set(outputs).difference(inputs), []
        for node in reversed(self._run.model.graph.node):
            if not missing.isdisjoint(node.output):
                try:
                    call = self._checked(self._call(Site(node, self._run), missing))
                    calls.append(call)
                    missing.update(set(call[2]).difference(inputs))
                except (Unsupported, RuntimeError, ValueError, IndexError, TypeError):
                    failed.append(node)
        _refuse(failed, " in this form")
        return Program(calls[::-1], inputs, outputs).eval()

    def _call(self, site: Site, needed: set[str]) -> _Call:
        node, run = site.node, self._run
        label, outputs = node.name or node.output[0], [name for name in node.output if name]
        if operator(node) != "Split" and needed.isdisjoint(outputs[1:]):
            del outputs[1:]  # such as the mask that old exporters give every Dropout
        if layer := self._learned.get(node.output[0]):
            return layer.node.input[1], self._layer(layer), layer.node.input[:1], outputs
        if fused := self._silu(node) or self._group_norm(site):
            return label, *fused, outputs
        if operator(node) not in RULES:
            raise Unsupported
        rule, count = RULES[operator(node)]
        made, operands = rule(site), node.input[:count]
        if not isinstance(made, nn.Module):
            made = Function(made, [self._operand(node, name) for name in operands])
        return label, made, [name for name in operands if name in run.varying], outputs

    def _operand(self, node: onnx.NodeProto, name: str) -> Any:
        if not name or name in self._run.varying:
            return ... if name else None
        array = self._run[name]
        return (
            array.item() if array.size == 1 and node.op_type in ELEMENTWISE else torch.tensor(array)
        )

    def _layer(self, layer: Learned) -> nn.Module:
        site, kind = Site(layer.node, self._run), layer.node.op_type
        weight = torch.tensor(self._run[layer.node.input[1]])
        if kind in ("Gemm", "MatMul"):
            weight = weight.T.contiguous() if layer.inputs_first else weight
            module: nn.Module = nn.Linear(weight.shape[1], len(weight), bool(layer.bias))
        else:
            module = (windows.convolution if kind == "Conv" else windows.transposed_convolution)(
                site
            )
        inner = weighted_layer(module)
        inner.weight.data = weight
        if inner.bias is not None:
            inner.bias.data = torch.tensor(self._run[layer.bias or ""]).flatten()
        # One head may serve several scales, and must go on being one. Its padding may differ.
        form = repr(module), layer.inputs_first, inner is module or site.before
        return self._shared.setdefault((layer.node.input[1], layer.bias, *form), module)

    def _silu(self, node: onnx.NodeProto) -> tuple[nn.Module, Sequence[str]] | None:
        for value, gate in (node.input, node.input[::-1]) if operator(node) == "Mul" else ():
            sigmoid = self._run.graph.producers.get(gate)
            if sigmoid is not None and (operator(sigmoid), *sigmoid.input) == ("Sigmoid", value):
                return Function(functional.silu), [value]
        return None

    def _group_norm(self, site: Site) -> tuple[nn.Module, Sequence[str]] | None:
        if not (nodes := spelled_group_norm(self._run.graph, site.node)):
            return None
        first, norm = (Site(node, self._run) for node in nodes)
        plain = {*norm.get("", slot=1)} == {1} and {*norm.get("", slot=2)} == {0}
        if not plain or first.before != site.after or site.after[1] % norm.before[1]:
            return None
        layer = nn.GroupNorm(norm.before[1], site.after[1], norm.get("epsilon", EPSILON), False)
        return layer, first.node.input[:1]

    @torch.no_grad()
    def _checked(self, call: _Call) -> _Call:
        _, layer, inputs, outputs = call
        result = layer(*(torch.tensor(self._run[name]) for name in inputs))
        results = result if isinstance(result, list) else [result]
        rounding = ROUNDING * max(float(np.abs(self._run[n]).max(initial=0)) for n in inputs)
        if not all(
            agree(self._run[name], got, rounding)
            for name, got in zip(outputs, results, strict=True)
        ):
            raise Unsupported
        return call


def _refuse(nodes: Sequence[onnx.NodeProto], how: str = "") -> None:
    kinds = {node.op_type: node.name or node.output[0] for node in nodes}
    if listed := [f"{kind} ({name})" for kind, name in kinds.items()][:NAMED]:
        raise ModelError(
            f"These operators cannot be imported for training{how}: {', '.join(listed)}. "
            "Export the model without them, or pack it as it is."
        )


@torch.no_grad()
def _check_batch(imported: Imported, original: onnx.ModelProto, feeds: Sequence[Tensors]) -> None:
    names = imported.tail.outputs
    answers = list(map(Runner(original, names), feeds))
    wanted = [np.concatenate([np.atleast_1d(each[name]) for each in answers]) for name in names]
    try:
        alike = all(map(agree, wanted, imported.tail(*imported.trunk(as_batch(feeds)))))
    except RuntimeError:
        alike = False
    if not alike:
        raise ModelError(
            "On several images at once, the imported model does not give ONNX Runtime's answers; "
            "export it with the batch as the first axis of its tensors."
        )
