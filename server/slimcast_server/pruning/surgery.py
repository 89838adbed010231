"""Masking, cutting, growing and sorting channels. Each function returns a new model."""

import copy

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from slimcast_server.errors import gist
from slimcast_server.pruning.analysis.channels import Channels
from slimcast_server.pruning.analysis.layers import PrunableLayer, filters_of, selected
from slimcast_server.pruning.analysis.strands import Indices, Layout
from slimcast_server.pruning.errors import PruningError
from slimcast_server.pruning.widths import knobs_for
from slimcast_server.training import evaluating
from slimcast_server.training.models import Mean

# Of an output's largest value. TF32 and sums in another order stay well under it.
TOLERANCE = 5e-3


@torch.no_grad()
def masked(model: nn.Module, channels: Channels, copies: Indices) -> nn.Module:
    """Return a copy of the model, at its old widths, that ignores the channels `copies` cuts.

    The channels are masked in the layers that read them. Zeroing them where they are made would not
    work, because a sigmoid or a later bias would make them non-zero again.
    """
    model = copy.deepcopy(model)
    for layer in channels.layers.values():
        if layer.inputs:
            filters_of(model.get_submodule(layer.name))[:, cut_places(layer.inputs, copies)] = 0
        elif layer.kind == "statistic" and not copies[layer.outputs.strands].all():
            model.set_submodule(layer.name, _OnKept(model.get_submodule(layer.name), layer, copies))
    return model


@torch.no_grad()
def resized(model: nn.Module, channels: Channels, copies: Indices) -> nn.Module:
    """Return a copy of the model with the widths that `copies` gives.

    It computes the same as the `masked` model, since no layer reads an added channel until trained.
    """
    model = copy.deepcopy(model)
    for layer in channels.layers.values():
        module = model.get_submodule(layer.name)
        outputs, new_outputs = _places(layer.outputs, copies)
        inputs, new_inputs = _places(layer.inputs, copies) if layer.inputs else (None, None)
        selected(module, layer.kind, layer.outputs.width, outputs, inputs)
        if new_inputs is not None:
            filters = filters_of(module)
            spread = filters.square().mean().sqrt()
            filters[new_outputs] = torch.randn_like(filters[new_outputs]) * spread
            filters[:, new_inputs] = 0
    return model


def rehearse_cut(model: nn.Module, channels: Channels, example: Tensor) -> nn.Module:
    """Return a copy with every width halved, to learn early whether the model can be cut."""
    knobs = knobs_for(channels, channels.free)
    return cut(model, channels, knobs.copies([-(-knob.units // 2) for knob in knobs.each]), example)


def cut(model: nn.Module, channels: Channels, copies: Indices, example: Tensor) -> nn.Module:
    """`resized`, and proved on a batch of inputs to compute what the masked model does."""
    smaller = resized(model, channels, copies)
    example = example[:2].to(next(model.parameters()).device)
    try:
        with evaluating(smaller), evaluating(reference := masked(model, channels, copies)):
            for got, wanted in zip(
                *(_tensors(m(example)) for m in (smaller, reference)), strict=True
            ):
                margin = TOLERANCE * wanted.abs().max().item()
                torch.testing.assert_close(got, wanted, rtol=0, atol=margin)
    except (AssertionError, RuntimeError) as error:
        raise PruningError(
            f"Cutting changed more than its own channels ({gist(error)}); look for a hook, "
            "randomness or NaN in the model, which tracing cannot see."
        ) from error
    return smaller


@torch.no_grad()
def reordered(model: nn.Module, channels: Channels, sources: Indices) -> nn.Module:
    """Each unit `u` takes the weights of `sources[u]`, a unit of its own group."""

    def places(side: Layout) -> Tensor:
        units = np.repeat(channels.unit_of[side.strands], side.spans)
        chosen = np.empty_like(units)
        chosen[np.argsort(sources[units], kind="stable")] = np.argsort(units, kind="stable")
        return torch.from_numpy(chosen)

    model = copy.deepcopy(model)
    for layer in channels.layers.values():
        inputs = places(layer.inputs) if layer.inputs else None
        module, outputs = model.get_submodule(layer.name), places(layer.outputs)
        selected(module, layer.kind, layer.outputs.width, outputs, inputs)
    return model


def cut_places(side: Layout, copies: Indices) -> Tensor:
    return torch.from_numpy(np.repeat(copies[side.strands] == 0, side.spans))


def kept_places(side: Layout, copies: Indices) -> Tensor:
    return _places(side, copies)[0]


def _tensors(outputs: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor) and leaf.numel()]


def _places(side: Layout, copies: Indices) -> tuple[Tensor, Tensor]:
    """For each place on the new axis: the old place that it comes from, and whether it is new."""
    old: list[int] = []
    is_new: list[bool] = []
    ends = np.cumsum(side.spans)
    for end, span, count in zip(ends, side.spans, copies[side.strands], strict=True):
        for number in range(count):
            old += range(end - span, end)
            is_new += [number > 0] * span
    return torch.tensor(old), torch.tensor(is_new)


class _OnKept(nn.Module):
    """Takes a layer's statistics over the kept channels alone, as it will once it is cut."""

    def __init__(self, whole: nn.Module, layer: PrunableLayer, copies: Indices) -> None:
        super().__init__()
        self.axis, self.places = layer.outputs.axis, kept_places(layer.outputs, copies)
        self.cut = selected(whole, layer.kind, layer.outputs.width, self.places)

    def forward(self, x: Tensor) -> Tensor:
        places = self.places.to(x.device)
        result: Tensor = self.cut(x.index_select(self.axis, places))
        return result if isinstance(self.cut, Mean) else x.index_copy(self.axis, places, result)
