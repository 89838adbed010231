"""An ONNX model as two torch modules: its trunk, which is trained, and its tail, which is not."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.nn import functional

from slimcast_server.errors import ModelError
from slimcast_server.graphs import (
    Graph,
    LayerNode,
    Runner,
    Tensors,
    computes_in_half,
    fold,
    is_quantised,
    learned_layers,
    names,
    operator,
    producer,
    reads,
    upstream,
)
from slimcast_server.training.models import Convolution, agree, holding_choices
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

    A feed's first input is the images. Any other describes them, and is taken as a constant.
    Raises `ModelError` unless every operator, and then the whole on all the feeds as one batch,
    computes what ONNX Runtime does.
    """
    if is_quantised(model) or computes_in_half(model):
        raise ModelError(
            "The model computes in FP16 or in integers; give the FP32 file, and use pack's "
            "--fp16 or --int8 afterwards."
        )
    graph, source = Graph(folded := fold(model)), next(iter(feeds[0]))
    graph.varying = graph.downstream([graph.values[source]])
    nodes = _makers(graph, wanted)
    layers = [layer for layer in learned_layers(graph) if layer.adder in nodes]
    if not layers:
        raise ModelError(
            "The model has no convolution or linear layer to train, outside of subgraphs and with "
            "its weights stored as they are used; give the plain FP32 export."
        )
    ends = _trunk_ends(graph, _makers(graph, [layer.biased_name for layer in layers]), wanted)
    _refuse([node for node in nodes if operator(node) not in (*RULES, "ConvTranspose")])
    used = {value for node in nodes for value in (*node.inputs, *node.outputs) if value}
    made = Runner(folded, names(v for v in used if v.name and v.producer()), optimise=False)
    importer = _Importer(GraphValues(graph, {**feeds[0], **made(feeds[0])}), layers)
    trunk, tail = importer.program([source], ends), importer.program(ends, wanted)
    imported = Imported(folded, trunk, tail.requires_grad_(False), feeds[0])
    _check_batch(imported, model, feeds)
    return imported


def as_batch(feeds: Iterable[Tensors]) -> Tensor:
    """Join the feeds' images. Bytes become floats, as the graph itself would make them."""
    return torch.tensor(np.concatenate([next(iter(feed.values())) for feed in feeds])).float()


@torch.no_grad()
def runs_alike(
    model: onnx.ModelProto, programs: Sequence[Program], feeds: Sequence[Tensors]
) -> bool:
    """Say whether the programs, in turn, give ONNX Runtime's answers on the feeds as one batch.

    They take its choices, since two runtimes may order a near tie differently.
    """
    chosen = [name for program in programs for name in program.choices.values()]
    asked = [*programs[-1].outputs, *chosen]
    answers = list(map(Runner(model, asked), feeds))
    joined = {n: np.concatenate([np.atleast_1d(each[n]) for each in answers]) for n in asked}
    tensors: Sequence[Tensor] = [as_batch(feeds)]
    for program in programs:
        made = {path: torch.tensor(joined[name]) for path, name in program.choices.items()}
        with holding_choices(program, made):
            tensors = program(*tensors)
    return all(map(agree, (joined[name] for name in programs[-1].outputs), tensors))


def weighted_layer(module: nn.Module) -> Convolution | nn.Linear:
    """Return the convolution or linear layer in a module, which may also pad or trim for it."""
    return next(each for each in module.modules() if isinstance(each, Convolution | nn.Linear))


def spelled_group_norm(node: ir.Node) -> list[ir.Node]:
    """Return the Reshape and InstanceNormalization before a Reshape, as which GroupNorm exports."""
    steps = list(filter(None, [producer(norm := producer(node)), norm]))
    spelled = [*map(operator, steps), operator(node)]
    return steps if spelled == ["Reshape", "InstanceNormalization", "Reshape"] else []


def _makers(graph: Graph, wanted: Sequence[str]) -> dict[ir.Node, None]:
    """Return, in order, the nodes that compute these tensors from the input's values."""
    needed = upstream((graph.values[name] for name in wanted), graph.varying)
    return dict.fromkeys(node for node in graph.main if not needed.isdisjoint(node.outputs))


def _trunk_ends(graph: Graph, trunk: Collection[ir.Node], wanted: Sequence[str]) -> list[str]:
    """Name the tensors of the trunk, its input included, that are used after it."""
    after = (n for n in graph.main if n not in trunk and not graph.varying.isdisjoint(n.outputs))
    leaving = [*(value for node in after for value in reads(node))]
    leaving += [*(graph.values[name] for name in wanted), *graph.main.outputs]
    inside = {value for node in trunk for value in (*reads(node), *node.outputs)} & graph.varying
    return names(value for value in dict.fromkeys(leaving) if value in inside)


class _Importer:
    def __init__(self, run: GraphValues, layers: Sequence[LayerNode]) -> None:
        self._run, self._learned = run, {layer.adder: layer for layer in layers}
        choosing = (
            node for node in run.graph.main if operator(node) in ("ArgMax", "ArgMin", "TopK")
        )
        self._chosen = {node.outputs[-1].name for node in choosing}
        self._shared: dict[tuple[Any, ...], nn.Module] = {}

    def program(self, inputs: Sequence[str], outputs: Sequence[str]) -> Program:
        """Work back from the outputs, so that a node which a later one takes in is left out."""
        calls, missing, failed = [], set(outputs).difference(inputs), []
        for node in reversed(self._run.graph.main):
            if not missing.isdisjoint(names(node.outputs)):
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
        label, outputs = node.name or site.outputs[0], [name for name in site.outputs if name]
        if operator(node) not in ("Split", "TopK") and needed.isdisjoint(outputs[1:]):
            del outputs[1:]  # such as the mask that old exporters give every Dropout
        if layer := self._learned.get(node):
            return layer.weight_name, self._layer(layer), [layer.input_name], outputs
        if fused := self._silu(node) or self._group_norm(site):
            return label, *fused, outputs
        if operator(node) not in RULES:
            raise Unsupported
        rule, count = RULES[operator(node)]
        made, operands = rule(site), site.inputs[:count]
        if not isinstance(made, nn.Module):
            made = Function(made, [self._operand(node, name) for name in operands])
        return label, made, [name for name in operands if run.varies(name)], outputs

    def _operand(self, node: ir.Node, name: str) -> Any:
        if not name or self._run.varies(name):
            return ... if name else None
        array = self._run[name]
        return (
            array.item() if array.size == 1 and node.op_type in ELEMENTWISE else torch.tensor(array)
        )

    def _layer(self, layer: LayerNode) -> nn.Module:
        site, kind = Site(layer.node, self._run), layer.node.op_type
        weight = torch.tensor(self._run[layer.weight_name])
        if kind in ("Gemm", "MatMul"):
            weight = weight.T.contiguous() if layer.role.inputs_first else weight
            module: nn.Module = nn.Linear(weight.shape[1], len(weight), bool(layer.bias))
        else:
            module = (windows.convolution if kind == "Conv" else windows.transposed_convolution)(
                site
            )
        inner = weighted_layer(module)
        inner.weight.data = weight
        if inner.bias is not None:
            inner.bias.data = torch.tensor(self._run[layer.bias_name or ""]).flatten()
        # One head may serve several scales, and must go on being one. Its padding may differ.
        form = repr(module), layer.role.inputs_first, inner is module or site.before
        return self._shared.setdefault((layer.weight_name, layer.bias_name, *form), module)

    def _silu(self, node: ir.Node) -> tuple[nn.Module, Sequence[str]] | None:
        for slot in (0, 1) if operator(node) == "Mul" else ():
            value, gate = node.inputs[slot], producer(node, 1 - slot)
            if gate and operator(gate) == "Sigmoid" and gate.inputs[0] is value:
                return Function(functional.silu), names([value])
        return None

    def _group_norm(self, site: Site) -> tuple[nn.Module, Sequence[str]] | None:
        if not (nodes := spelled_group_norm(site.node)):
            return None
        first, norm = (Site(node, self._run) for node in nodes)
        plain = {*norm.get("", slot=1)} == {1} and {*norm.get("", slot=2)} == {0}
        if not plain or first.before != site.after or site.after[1] % norm.before[1]:
            return None
        layer = nn.GroupNorm(norm.before[1], site.after[1], norm.get("epsilon", EPSILON), False)
        return layer, first.inputs[:1]

    @torch.no_grad()
    def _checked(self, call: _Call) -> _Call:
        _, layer, inputs, outputs = call
        result = layer(*(torch.tensor(self._run[name]) for name in inputs))
        results = result if isinstance(result, list | tuple) else [result]
        rounding = ROUNDING * max(float(np.abs(self._run[n]).max(initial=0)) for n in inputs)
        if not all(
            agree(self._run[name], got, rounding)
            for name, got in zip(outputs, results, strict=True)
            if name not in self._chosen  # which ties may order either way
        ):
            raise Unsupported
        return call


def _refuse(nodes: Sequence[ir.Node], how: str = "") -> None:
    kinds = {node.op_type: node.name or node.outputs[0].name for node in nodes}
    if listed := [f"{kind} ({name})" for kind, name in kinds.items()][:NAMED]:
        raise ModelError(
            f"These operators cannot be imported for training{how}: {', '.join(listed)}. "
            "Export the model without them, or pack it as it is."
        )


def _check_batch(imported: Imported, original: onnx.ModelProto, feeds: Sequence[Tensors]) -> None:
    try:
        alike = runs_alike(original, [imported.trunk, imported.tail], feeds)
    except (RuntimeError, IndexError):
        alike = False
    if not alike:
        raise ModelError(
            "On several images at once, the imported model does not give ONNX Runtime's answers; "
            "export it with the batch as the first axis of its tensors."
        )
