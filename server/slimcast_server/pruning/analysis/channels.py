"""A model's channels, in groups that can be cut or grown, and what any widths would cost."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from slimcast_server.errors import ModelError, gist
from slimcast_server.pruning.analysis.flow import Flow
from slimcast_server.pruning.analysis.layers import PrunableLayer
from slimcast_server.pruning.analysis.strands import BROADCAST, INPUT, OUTPUT, Indices, Layout, Sum
from slimcast_server.training.bases import dense_copy
from slimcast_server.training.models import depends_on_mode, parameter_count, trace


@dataclass(frozen=True, eq=False)
class Group:
    """Units that are made and read by the same layers. Most units are one channel of each."""

    producers: tuple[str, ...]
    consumers: tuple[str, ...]
    units: Indices = field(repr=False)
    stride: int = field(repr=False)  # channels to a unit, in the producer that has fewest
    pinned_by: str | None  # why it must be left whole
    summed: bool = field(repr=False)  # whether sums alone tie its producers, each as a whole

    @property
    def width(self) -> int:
        return len(self.units) * self.stride


@dataclass(frozen=True)
class Cost:
    macs: int  # for one sample
    parameters: int  # with every layer dense


@dataclass(frozen=True, eq=False)
class Channels:
    """A plan for a model is `copies`: for each strand, 0 to cut it, 1 to keep it, more to grow."""

    groups: tuple[Group, ...]
    layers: dict[str, PrunableLayer]
    unit_of: Indices  # for each strand
    sums: tuple[Sum, ...]
    cost: Cost
    places: dict[str, float]  # how many times each layer's weights are applied to a sample
    unknown_layers: dict[str, str]

    @property
    def units(self) -> int:
        return int(self.unit_of.max()) + 1

    @property
    def free(self) -> list[Group]:
        return [group for group in self.groups if group.pinned_by is None]

    @property
    def left_whole(self) -> dict[str, str]:
        """The layers that are or that reach something not understood, and what that is."""
        pinned = (g for g in self.groups if g.pinned_by not in (INPUT, OUTPUT, BROADCAST))
        reaching = {name: g.pinned_by for g in pinned if g.pinned_by for name in g.producers}
        return reaching | self.unknown_layers

    def without(self, units: Indices) -> Indices:
        """The plan that cuts `units`."""
        return np.isin(self.unit_of, units, invert=True).astype(np.intp)

    def cost_of(self, copies: Indices) -> Cost:
        macs, parameters = float(self.cost.macs), self.cost.parameters
        for layer in self.layers.values():
            outputs, outputs_before = _sizes(layer.outputs, copies)
            inputs, inputs_before = _sizes(layer.inputs, copies) if layer.inputs else (1, 1)
            weights = layer.taps * (inputs * outputs - inputs_before * outputs_before)
            macs += weights * self.places.get(layer.name, 0)
            parameters += weights + layer.vectors * (outputs - outputs_before)
        return Cost(round(macs), parameters)


def analyse(model: nn.Module, example: Tensor) -> Channels:
    """Find the groups of channels that must be pruned together, without changing `model`.

    The model is traced on the first of a batch of inputs.
    """
    model = dense_copy(model).cpu().eval().requires_grad_(False)
    pair = example.cpu()[[0, 0]]  # a batch of one would look like a broadcast
    try:
        with FlopCounterMode(display=False) as counter:
            model(pair)
    except (RuntimeError, TypeError, ValueError) as error:
        raise ModelError(
            f"The model does not run on inputs of shape {tuple(pair.shape)} ({gist(error)}); "
            "give a batch of its real inputs."
        ) from error
    flow = Flow(model)
    with torch.random.fork_rng([]):
        places = flow.run(trace(model), pair)
        if depends_on_mode(model):
            flow.run(trace(model, training=True), pair)
    unit_of = flow.strands.units()
    return Channels(
        groups=_groups(flow, unit_of),
        layers=flow.layers,
        unit_of=unit_of,
        sums=tuple(flow.strands.sums),
        cost=Cost(counter.get_total_flops() // 2 // len(pair), parameter_count(model)),
        places={name: count / len(pair) for name, count in places.items()},
        unknown_layers=flow.unknown_layers,
    )


def _sizes(side: Layout, copies: Indices) -> tuple[int, int]:
    return int(copies[side.strands] @ side.spans), side.width


def _groups(flow: Flow, unit_of: Indices) -> tuple[Group, ...]:
    places = defaultdict(list)  # by unit: each place of it in a layer
    for layer in flow.layers.values():
        for role, side in ((layer.kind, layer.outputs), ("consumer", layer.inputs)):
            if side:
                # Each part of a split is a group of its own, so that none is ever emptied.
                marks = side.spans if layer.parts is None else layer.parts
                for unit, mark in zip(unit_of[side.strands].tolist(), marks.tolist(), strict=True):
                    places[unit].append((role, layer.name, mark))
    pinned = {unit_of[strand]: why for strand, why in reversed(flow.strands.pinned.items())}
    alike = defaultdict(list)
    for unit in sorted(places):
        alike[pinned.get(unit), tuple(places[unit])].append(unit)

    rigid = unit_of[sorted(flow.strands.rigid)]
    sums = [unit_of[each.total] for each in flow.strands.sums]
    groups = []
    for (reason, members), numbers in alike.items():
        units = np.array(numbers)
        producers = Counter(name for role, name, _ in members if role == "mixing")
        consumers = dict.fromkeys(name for role, name, _ in members if role == "consumer")
        wholes = [unit_of[flow.layers[name].outputs.strands] for name in producers]
        wholes += [total for total in sums if np.isin(total, units).any()]
        summed = len(producers) > 1 and not np.isin(units, rigid).any()
        summed = summed and all(np.array_equal(whole, units) for whole in wholes)
        if producers:
            stride = min(producers.values())
            groups.append(Group((*producers,), (*consumers,), units, stride, reason, summed))
    return tuple(groups)
