"""CURL's score of a channel: how far the model's outputs move without it."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from slimcast_server.progress import Progress, silent
from slimcast_server.pruning.analysis.channels import Channels, Group
from slimcast_server.pruning.errors import PruningError
from slimcast_server.pruning.refitting import InputMoments, rows_of
from slimcast_server.pruning.widths import Scores
from slimcast_server.training import joined_world, watching_inputs
from slimcast_server.training.bases import dense_copy
from slimcast_server.training.loop import Criterion, class_divergence
from slimcast_server.training.models import groups_of, holding_choices, noting_choices, trace
from slimcast_server.training.sources import TaskLoss

log = logging.getLogger(__name__)

Scoring = Literal["auto", "exact", "gradient"]

# By device: the input values in one pass. A CPU is fastest while activations stay in its cache.
PASS_VALUES = {"cpu": 1 << 18, "cuda": 1 << 23}
# By device: the most units x images x MACs that `auto` scores exactly, which takes minutes.
EXACT_WORK = {"cpu": 2e13, "cuda": 1e16}


def score_channels(
    model: nn.Module,
    channels: Channels,
    groups: Sequence[Group],
    images: Tensor,
    divergence: Criterion | None = None,
    scoring: Scoring = "auto",
    moments: Mapping[str, InputMoments] | None = None,
    progress: Progress = silent,
) -> Scores:
    """Score each unit of `groups` on a batch of `images`, which the processes share out.

    `divergence(outputs, the original's outputs)` is a mean over a batch. The default is the KL of
    class probabilities. Given the `moments` of the layers' inputs, the gradient estimate is of
    the harm that is left once those layers have been refitted.
    """
    with joined_world() as world, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        model = dense_copy(model).to(world.device).eval().requires_grad_(False)
        if isinstance(divergence, nn.Module):
            divergence.to(world.device)
        lengths: set[int] = set()  # of the first axes of the layers' inputs
        read = {name: model.get_submodule(name) for group in groups for name in group.consumers}
        with watching_inputs(read, lambda _, x: lengths.add(len(x))):
            outputs = model(images[:2].to(world.device))
        if divergence is None and not (isinstance(outputs, Tensor) and outputs.ndim == 2):
            raise PruningError("The model's outputs are not class scores; give a divergence.")
        units = sum(len(group.units) for group in groups)
        if scoring == "auto":
            small = units * len(images) * channels.cost.macs <= EXACT_WORK[world.device.type]
            scoring = "exact" if small else "gradient"
        log.info("Scoring %d channels on %d images (%s).", units, len(images), scoring)

        rows = max(2, PASS_VALUES[world.device.type] // images[0].numel())
        share = images[world.rank :: world.size]
        measure: Callable[[Tensor], Tensor] = partial(
            _estimate, model, channels, divergence, moments or {}
        )
        if scoring == "exact":
            lengths |= {len(leaf) if leaf.ndim else 0 for leaf in tree_leaves(outputs)}
            batched = lengths == {len(images[:2])}
            masks = max(1, rows // max(1, len(share))) if batched else 1
            measure = _Exact(model, channels, groups, divergence, masks).scores
        total = torch.zeros(channels.units, dtype=torch.float64, device=world.device)
        for start in progress(range(0, len(share), rows), "Scoring channels"):
            total += measure(share[start : start + rows].to(world.device))
        scores: Scores = world.sum(total).cpu().numpy() / len(images)
    if not np.isfinite(scores).all():
        raise PruningError("Some scores are NaN or infinite; check the model and the divergence.")
    if units and not scores.any():
        raise PruningError(
            "Every score is zero; check the model and the divergence. The gradient estimate "
            "needs one that is curved, as squared error is and L1 is not."
        )
    return scores


@contextmanager
def gated(
    model: nn.Module,
    channels: Channels,
    consumers: Sequence[str],
    gates: Tensor,
    moments: Mapping[str, InputMoments] | None = None,
) -> Iterator[None]:
    """Multiply what `consumers` read by `gates`, of shape (samples, units).

    Where there are `moments`, only the part of each channel that the others do not foretell.
    An input whose first axis is not the batch, as in attention, takes the first sample's gates.
    """

    def gate(
        module: nn.Module, inputs: tuple[Tensor, ...], name: str, units: Tensor, axis: int
    ) -> Tensor:
        (x,) = inputs
        factors = (gates if len(x) == len(gates) else gates[:1])[:, units].tile(groups_of(module))
        factors = factors.view(len(factors), *[1] * (x.ndim - 2), -1).movedim(-1, axis)
        if not moments or name not in moments:
            return x * factors
        own = moments[name].residuals(rows_of(x.detach(), module, axis))
        own = own.transpose(0, 1).reshape(x.movedim(axis, -1).shape).movedim(-1, axis)
        return torch.addcmul(x, own, factors - 1)

    with ExitStack() as hooks:
        for name in consumers:
            side = channels.layers[name].inputs
            assert side is not None
            units = torch.from_numpy(np.repeat(channels.unit_of[side.strands], side.spans))
            hook = partial(gate, name=name, units=units.to(gates.device), axis=side.axis)
            hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(hook))
        yield


class _Exact(fx.Interpreter):
    """Runs the model once. Where a group is first read, it branches off for each of its units.

    The batch is repeated `masks` times over, and each repeat loses another unit.
    """

    def __init__(
        self,
        model: nn.Module,
        channels: Channels,
        groups: Sequence[Group],
        divergence: Criterion | None,
        masks: int,
    ) -> None:
        super().__init__(model, graph=trace(model))
        self.extra_traceback = False
        self._branch = fx.Interpreter(model, graph=self.graph)
        self._channels, self._masks = channels, masks
        self._divergence = divergence or partial(class_divergence, temperature=1.0)
        self._first_read = defaultdict(list)
        calls = [node for node in self.graph.nodes if node.op == "call_module"]
        for group in groups:
            first = next((node for node in calls if node.target in group.consumers), None)
            self._first_read[first].append(group)

    def scores(self, images: Tensor) -> Tensor:
        """Summed over the images."""
        repeated = torch.cat([images] * self._masks)
        with noting_choices(self.module) as made:
            self._original = self._part(self.module(repeated.clone()), 0)
        self._gates = images.new_ones(len(repeated), self._channels.units)
        self._scores = images.new_zeros(self._channels.units)
        self._done: dict[fx.Node, Any] = {}
        with holding_choices(self.module, made):
            self.run(repeated)
        return self._scores * len(images)

    def run_node(self, n: fx.Node) -> Any:
        for group in self._first_read[n]:
            with gated(self.module, self._channels, group.consumers, self._gates):
                for start in range(0, len(group.units), self._masks):
                    self._score(group.units[start : start + self._masks].tolist())
        self._done[n] = None
        return super().run_node(n)

    def _score(self, units: list[int]) -> None:
        for gates, unit in zip(self._gates.chunk(self._masks), units, strict=False):
            gates[:, unit] = 0
        live = tree_map_only(Tensor, torch.clone, self.env)  # later nodes may work in place
        outputs = self._branch.run(initial_env=self._done | live, enable_io_processing=False)
        self._gates[:, units] = 1
        for number, unit in enumerate(units):
            self._scores[unit] = self._divergence(self._part(outputs, number), self._original)

    def _part(self, outputs: Any, number: int) -> Any:
        if self._masks == 1:
            return outputs
        return tree_map_only(Tensor, lambda output: output.chunk(self._masks)[number], outputs)


@torch.enable_grad()
def _estimate(
    model: nn.Module,
    channels: Channels,
    divergence: Criterion | None,
    moments: Mapping[str, InputMoments],
    images: Tensor,
) -> Tensor:
    """The divergence to second order, summed over the images, from one pass forward and back.

    Its gradient is zero at the original, so the estimate is half the curvature along each gate:
    the squared gradient of a random mix of the outputs, whose covariance is their curvature.
    """
    gates = images.new_ones(len(images), channels.units, requires_grad=True)
    consumers = [name for name, layer in channels.layers.items() if layer.inputs]
    with gated(model, channels, consumers, gates, moments):
        outputs = model(images.clone())
    if isinstance(divergence, TaskLoss):
        outputs = divergence.whitened(outputs)
    leaves = [leaf for leaf in tree_leaves(outputs) if leaf.requires_grad]
    signs = [torch.randn_like(leaf).sign() for leaf in leaves]
    if divergence is None:
        leaves = [outputs.log_softmax(1)]
        mix = [signs[0] * leaves[0].detach().exp().sqrt()]
    elif isinstance(divergence, TaskLoss):
        mix = [sign * (2 * len(images)) ** 0.5 for sign in signs]
    else:  # its curvature is taken to be diagonal
        total = len(images) * divergence(outputs, tree_map_only(Tensor, Tensor.detach, outputs))
        slopes = torch.autograd.grad(total, leaves, create_graph=True, materialize_grads=True)
        along = [(slope * sign).sum() for slope, sign in zip(slopes, signs, strict=True)]
        curves = torch.autograd.grad(
            torch.stack(along).sum(), leaves, retain_graph=True, materialize_grads=True
        )
        mix = [sign * curve.abs().sqrt() for sign, curve in zip(signs, curves, strict=True)]
    return torch.autograd.grad(leaves, gates, mix)[0].square().sum(0) / 2
