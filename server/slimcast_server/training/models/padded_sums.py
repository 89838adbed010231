"""Residual sums whose two sides may differ in width, as network adjustment leaves them."""

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import handle_torch_function, has_torch_function

from slimcast_server.training.models.tracing import trace


def padded_sum(first: Any, second: Any) -> Any:
    """`first + second`, where the one with fewer channels counts as padded with zeros."""
    if has_torch_function((first, second)):  # being traced again: stay one node
        return handle_torch_function(padded_sum, (first, second), first, second)
    if isinstance(first, Tensor) and isinstance(second, Tensor) and first.ndim == second.ndim > 1:
        narrow, wide = sorted((first, second), key=lambda side: int(side.shape[1]))
        if 1 < (shared := int(narrow.shape[1])) < wide.shape[1]:
            return torch.cat([wide[:, :shared] + narrow, wide[:, shared:]], 1)
    return first + second


def is_sum(node: fx.Node) -> bool:
    adds = node.op != "call_module" and node.target in (operator.add, torch.add, "add", padded_sum)
    return adds and not node.kwargs and all(isinstance(side, fx.Node) for side in node.args)


def with_padded_sums(model: nn.Module) -> nn.Module:
    """A model of the same layers, under the same names. It runs `model`'s evaluation-mode code."""
    graph = trace(model)
    for node in filter(is_sum, graph.nodes):
        node.op, node.target = "call_function", padded_sum
    return fx.GraphModule(model, graph).train(model.training)
