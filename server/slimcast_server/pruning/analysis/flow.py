"""Running a traced model, to see where each layer's channels go."""

import math
from collections import Counter
from typing import Any

import numpy as np
from torch import Tensor, fx, nn

from slimcast_server.pruning.analysis.layers import (
    Kind,
    PrunableLayer,
    filters_of,
    kind_of,
    survives_cut,
)
from slimcast_server.pruning.analysis.operations import (
    Call,
    Fact,
    NotUnderstood,
    Shape,
    Width,
    follow,
)
from slimcast_server.pruning.analysis.strands import BROADCAST, INPUT, OUTPUT, Layout, Strands
from slimcast_server.training.models import Convolution, Mean, Split


class Flow:
    """What has been learnt from one or more graphs of a model that has no bases."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.strands = model, Strands()
        self.layers: dict[str, PrunableLayer] = {}
        self._misused: dict[str, str] = {}  # layers that are also used in some other way, and how
        self._owners = Counter(id(p) for m in model.modules() for p in m.parameters(recurse=False))

    def run(self, graph: fx.Graph, example: Tensor) -> Counter[str]:
        """Return how many times each layer's weights were applied, over the whole batch."""
        observer = _Observer(self, graph)
        observer.run(example.clone())
        for name in self._misused.keys() & self.layers.keys():
            for side in filter(None, (self.layers[name].inputs, self.layers[name].outputs)):
                self.strands.pin(side, self._misused[name])
        return observer.places

    @property
    def unknown_layers(self) -> dict[str, str]:
        """The convolutions and linear layers that are not understood, such as under weight_norm."""
        modules = dict(self.model.named_modules())
        weighted = (
            name for name in self._misused if isinstance(modules[name], Convolution | nn.Linear)
        )
        return {name: self._misused[name] for name in weighted if name not in self.layers}

    def fact_of(self, call: Call) -> Fact:
        node, where = call.node, call.where
        if node.op in ("placeholder", "output"):
            where = INPUT if node.op == "placeholder" else OUTPUT
        elif node.op == "get_attr":
            owner, _, name = str(node.target).rpartition(".")
            where = call.owner if name.startswith("_tensor_constant") else f"a use of {node.target}"
            self._misused[owner] = where
        else:
            try:
                return self._through(call)
            except NotUnderstood:
                if call.module is not None:
                    self._misused[str(node.target)] = where
        for fact in call.facts.values():
            for part in fact if isinstance(fact, list) else [fact]:
                if part is not None:
                    self.strands.pin(
                        part.layout if isinstance(part, Shape | Width) else part, where
                    )
        if isinstance(call.result, Tensor) and call.result.ndim > 1 and node.op != "output":
            return self.strands.pin(self.strands.new(call.result.shape[1]), where)
        return None

    def _through(self, call: Call) -> Fact:
        if isinstance(call.module, Split | Mean):
            return self._through_piece(call, call.module)
        kind = None if call.module is None else kind_of(call.module)
        return self._through_layer(call, kind) if kind else follow(call)

    def _through_piece(self, call: Call, piece: Split | Mean) -> Fact:
        name, layout = str(call.node.target), call.only_tensor()[1]
        if piece.axis != layout.axis:
            return layout if isinstance(piece, Mean) else [layout] * len(piece.sizes)
        if isinstance(piece, Mean):
            self.layers[name] = PrunableLayer(name, "statistic", layout, None, 0, 0)
            return self.strands.pin(self.strands.new(1, layout.axis), BROADCAST)
        if (parts := layout.parts(piece.sizes)) is None:
            raise NotUnderstood
        numbers = np.repeat(range(len(parts)), [len(part.strands) for part in parts])
        self.layers[name] = PrunableLayer(name, "norm", layout, None, 0, 0, numbers)
        return parts

    def _through_layer(self, call: Call, kind: Kind) -> Layout:
        module, name = call.module, str(call.node.target)
        assert module is not None
        tensor, layout = call.only_tensor()
        filters, parameters = filters_of(module), list(module.parameters(recurse=False))
        if isinstance(module, nn.PReLU) and module.num_parameters == 1:
            return layout
        weighted = kind in ("mixing", "depthwise")
        shared = any(self._owners[id(parameter)] > 1 for parameter in parameters)
        unbatched = isinstance(module, Convolution) and tensor.ndim != filters.ndim
        if shared or call.node.kwargs or unbatched:
            raise NotUnderstood
        axis = tensor.ndim - 1 if isinstance(module, nn.Linear) else 1
        if not weighted:
            kind = self._norm(call, kind, tensor, layout)
        elif layout.axis != axis:  # it mixes other places than the channels that were followed
            self.strands.pin(layout, call.where)
            layout = self.strands.pin(self.strands.new(tensor.shape[axis], axis), call.where)

        earlier, inputs = self.layers.get(name), None
        if kind == "mixing":
            inputs, outputs = self._mix(call, layout, earlier)
        else:
            outputs = layout.widened(call.result.shape[layout.axis] // layout.width)
            if earlier:
                self.strands.tie(earlier.outputs, outputs, call.where)
        taps = math.prod(filters.shape[2:]) if weighted else 0
        vectors = sum(parameter.ndim == 1 or not weighted for parameter in parameters)
        self.layers.setdefault(name, PrunableLayer(name, kind, outputs, inputs, taps, vectors))
        return outputs

    def _norm(self, call: Call, kind: Kind, tensor: Tensor, layout: Layout) -> Kind:
        """GroupNorm loses whole groups, or the same places in each, whichever is the finer cut."""
        assert call.module is not None
        if isinstance(call.module, nn.GroupNorm):
            groups = call.module.num_groups
            kind = "norm" if groups**2 >= layout.width else "statistic"
            tie = self.strands.bundle if kind == "norm" else self.strands.split
            sound = layout.axis == 1 and bool(tie(layout, groups, call.where))
        else:
            sound = layout.width == 1 or survives_cut(call.module, kind, tensor, layout.axis)
        if not sound:
            raise NotUnderstood
        return kind

    def _mix(
        self, call: Call, layout: Layout, earlier: PrunableLayer | None
    ) -> tuple[Layout, Layout]:
        """A grouped convolution loses the same places in each of its groups."""
        groups = call.module.groups if isinstance(call.module, Convolution) else 1
        parts = self.strands.split(layout, groups, call.where)
        if parts is None:
            raise NotUnderstood
        if earlier and earlier.inputs:
            self.strands.tie(earlier.inputs, parts[0], call.where)
            return earlier.inputs, earlier.outputs
        outputs = self.strands.new(call.result.shape[layout.axis], layout.axis)
        self.strands.split(outputs, groups, call.where)
        return parts[0], outputs


class _Observer(fx.Interpreter):
    def __init__(self, flow: Flow, graph: fx.Graph) -> None:
        super().__init__(flow.model, graph=graph)
        self.extra_traceback = False
        self.places: Counter[str] = Counter()
        self._flow = flow
        self._facts: dict[fx.Node, Fact] = {}

    def run_node(self, n: fx.Node) -> Any:
        module = self.module.get_submodule(str(n.target)) if n.op == "call_module" else None
        values = {source: self.env[source] for source in n.all_input_nodes}
        facts = {source: self._facts[source] for source in n.all_input_nodes}
        result = super().run_node(n)
        call = Call(n, module, values, facts, result, self._flow.strands)
        self._facts[n] = self._flow.fact_of(call)
        if (layer := self._flow.layers.get(str(n.target))) and layer.taps and module is not None:
            transposed = isinstance(module, Convolution) and module.transposed
            applied = call.argument(0) if transposed else result
            self.places[str(n.target)] += applied.numel() // applied.shape[layer.outputs.axis]
        return result
