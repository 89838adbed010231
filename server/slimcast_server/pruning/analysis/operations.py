"""What the operations between layers do to channels. Any that is not here is not understood."""

import re
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, fx, nn

from slimcast_server.pruning.analysis.strands import BROADCAST, Layout, Strands
from slimcast_server.training.models import CHANNELWISE, Resample, Reshape, is_sum, library_name


class NotUnderstood(Exception):
    """The operation's inputs and outputs must be left whole."""


@dataclass(frozen=True)
class Shape:
    """A tensor's shape, or the start of it."""

    layout: Layout


@dataclass(frozen=True)
class Width:
    """A tensor's number of channels."""

    layout: Layout


# What is known of a value: None for one that has no channels, and a list for a tensor's chunks.
Fact = Layout | Shape | Width | list[Layout] | None

ELEMENTWISE = """
    abs alphadropout celu clamp clip clone contiguous cos detach dropout elu erf exp float gelu
    hardsigmoid hardswish hardtanh identity leakyrelu log logsigmoid mish neg reciprocal relu relu6
    rsqrt selu sigmoid silu sin softplus softsign sqrt square stochasticdepth tanh to"""
SPATIAL = """
    adaptiveavgpool adaptivemaxpool avgpool circularpad constantpad interpolate lppool maxpool pad
    reflectionpad replicationpad upsample upsamplingbilinear upsamplingnearest zeropad"""
BINARY = "add div expandas maximum minimum mul paddedsum pow sub truediv"


@dataclass(frozen=True)
class Call:
    """One node as it ran."""

    node: fx.Node
    module: nn.Module | None
    values: dict[fx.Node, Any]  # of its inputs
    facts: dict[fx.Node, Fact]
    result: Any
    strands: Strands

    @property
    def name(self) -> str:
        target = type(self.module) if self.module is not None else self.node.target
        return str(getattr(target, "__name__", target))

    @property
    def where(self) -> str:
        path = [path for path, _ in self.node.meta.get("nn_module_stack", {}).values()]
        return f"{self.name} in {path[-1]}" if path else self.name

    @property
    def owner(self) -> str:
        """The module whose own code the node is in."""
        path, kind = [
            ("the model", "forward"),
            *self.node.meta.get("nn_module_stack", {}).values(),
        ][-1]
        return f"{getattr(kind, '__name__', kind)} in {path}"

    def argument(self, position: int, *keywords: str) -> Any:
        given = [*self.node.args[position:], *map(self.node.kwargs.get, keywords)]
        value = next((each for each in given if each is not None), None)
        return fx.node.map_arg(value, self.values.__getitem__)

    def only_tensor(self) -> tuple[Tensor, Layout]:
        tensors = [node for node, value in self.values.items() if isinstance(value, Tensor)]
        if len(tensors) != 1 or not isinstance(layout := self.facts[tensors[0]], Layout):
            raise NotUnderstood
        return self.values[tensors[0]], layout

    def pin_widths(self, but: object = None) -> None:
        """A number of channels that is computed with would give other results after a cut."""
        for node, fact in self.facts.items():
            if isinstance(fact, Shape | Width) and node is not but:
                self.strands.pin(fact.layout, self.where)


def follow(call: Call) -> Fact:
    """What is known of the call's result. Ties the strands that it needs to stay aligned."""
    origin = call.node.target if call.module is None else type(call.module)
    library = "torch" if isinstance(origin, str) else (origin.__module__ or "").partition(".")[0]
    if isinstance(call.module, Reshape):
        return _reshaped(call, call.module)
    if isinstance(call.module, Resample) or (
        call.module is not None and library_name(call.module) in CHANNELWISE
    ):
        return _spatial(call)
    if library not in ("torch", "torchvision", "_operator", "builtins") and not is_sum(call.node):
        raise NotUnderstood
    # So `nn.MaxPool2d` and `max_pool2d` are both "maxpool", and `relu_` is "relu".
    rule = _RULES.get(re.sub(r"_|\dd", "", call.name.lower()))
    moved = any(isinstance(fact, Layout) and fact.axis != 1 for fact in call.facts.values())
    if rule is None or (moved and rule not in _ON_ANY_AXIS):
        raise NotUnderstood
    if rule not in (_item, _view):
        call.pin_widths()
    return rule(call)


def _channelwise(call: Call) -> Fact:
    tensor, layout = call.only_tensor()
    if (
        not isinstance(call.result, Tensor)
        or call.result.shape[: layout.axis + 1] != tensor.shape[: layout.axis + 1]
    ):
        raise NotUnderstood
    return layout


def _permutation(call: Call) -> Fact:
    tensor, layout = call.only_tensor()
    given: Any = call.node.args[1:] or tuple(call.node.kwargs.values())
    given = given[0] if isinstance(given[0], tuple | list) else given
    if not all(isinstance(axis, int) for axis in given):
        raise NotUnderstood
    order = [axis % tensor.ndim for axis in given]
    if call.name == "transpose":
        swap = dict(zip(order, order[::-1], strict=True))
        order = [swap.get(axis, axis) for axis in range(tensor.ndim)]
    if order[0] != 0:
        raise NotUnderstood
    return replace(layout, axis=order.index(layout.axis))


def _reshaped(call: Call, reshape: Reshape) -> Fact:
    _, layout = call.only_tensor()
    if (axis := reshape.destination(layout.axis)) is None:
        raise NotUnderstood
    return replace(layout.widened(call.result.shape[axis] // layout.width), axis=axis)


def _expansion(call: Call) -> Fact:
    if call.node.args[2:3] != (-1,):
        raise NotUnderstood
    return _channelwise(call)


def _spatial(call: Call) -> Fact:
    """With one axis too few, torch would take the batch for the channels."""
    axes = re.search(r"(\d)d", call.name)
    tensor, layout = call.only_tensor()
    if layout.axis != 1 or tensor.ndim < 2 + (int(axes[1]) if axes else 1):
        raise NotUnderstood
    return _channelwise(call)


def _reduction(call: Call) -> Fact:
    tensor, layout = call.only_tensor()
    axes = call.argument(1, "dim", "axis")
    axes = [axes] if isinstance(axes, int) else axes
    axes = {axis % tensor.ndim for axis in axes or ()}
    if not axes or axes & {0, layout.axis}:
        raise NotUnderstood
    gone = sum(axis < layout.axis for axis in axes) * (call.result.ndim < tensor.ndim)
    return replace(layout, axis=layout.axis - gone)


def _binary(call: Call) -> Fact:
    if not isinstance(call.result, Tensor) or call.result.ndim < 2:
        raise NotUnderstood
    tensors = {node: value for node, value in call.values.items() if isinstance(value, Tensor)}
    rank, known = call.result.ndim, {node: call.facts[node] for node in tensors}
    full = [f for n, f in known.items() if isinstance(f, Layout) and tensors[n].ndim == rank]
    if not full:
        raise NotUnderstood
    main, sides = max(full, key=lambda layout: layout.width), []
    for node, value in tensors.items():
        fact, axis = known[node], main.axis + value.ndim - rank
        broadcast = axis < 0 or (value.shape[axis] == 1 and call.result.shape[main.axis] > 1)
        if broadcast and isinstance(fact, Layout):
            call.strands.pin(fact, BROADCAST if fact.width == 1 else call.where)
        elif isinstance(fact, Layout) and axis == fact.axis == main.axis:
            sides.append(fact)
        elif not broadcast:
            raise NotUnderstood
    if not sides:
        raise NotUnderstood
    if len(sides) == 2 and is_sum(call.node):
        return call.strands.add(sides[0], sides[1], call.where)
    for side in sides[1:]:
        call.strands.tie(sides[0], side, call.where)
    return sides[0]


def _flatten(call: Call) -> Fact:
    tensor, layout = call.only_tensor()
    shape = call.result.shape
    if len(shape) < 2 or shape[0] != len(tensor) or shape[1] % tensor.shape[1]:
        raise NotUnderstood
    return layout.widened(shape[1] // tensor.shape[1])


def _view(call: Call) -> Fact:
    """Understood unless the code fixes the number of channels."""
    sizes: Any = call.node.args[1:]
    sizes = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes
    channels = sizes[min(1, len(sizes) - 1)] if sizes else None
    layout, source = _flatten(call), call.facts.get(channels)  # type: ignore[arg-type]
    assert isinstance(layout, Layout)
    if isinstance(source, Shape | Width) and list(sizes).count(channels) == 1:
        call.strands.tie(layout, source.layout, call.where)
    elif channels != -1:
        raise NotUnderstood
    call.pin_widths(but=channels)
    return layout


def _concatenation(call: Call) -> Fact:
    nodes: Any = call.node.args[0] if call.node.args else call.node.kwargs["tensors"]
    parts: Any = call.facts[nodes] if isinstance(nodes, fx.Node) else [call.facts[n] for n in nodes]
    if not isinstance(parts, list) or not all(isinstance(part, Layout) for part in parts):
        raise NotUnderstood
    if len({part.axis for part in parts}) > 1:
        raise NotUnderstood
    if (call.argument(1, "dim", "axis") or 0) % call.result.ndim == parts[0].axis:
        return Layout.joined(parts)
    for part in parts[1:]:
        call.strands.tie(parts[0], part, call.where)
    return Layout.joined(parts[:1])


def _chunks(call: Call) -> Fact:
    """`split` is not understood, since the code fixes the sizes of its parts."""
    tensor, layout = call.only_tensor()
    if (call.argument(2, "dim") or 0) % tensor.ndim != 1:
        return [layout] * len(call.result)
    parts = call.strands.split(layout, call.argument(1, "chunks"), call.where)
    if parts is None:
        raise NotUnderstood
    return parts


def _attribute(call: Call) -> Fact:
    if call.argument(1) not in ("shape", "ndim", "dtype", "device"):
        raise NotUnderstood
    return Shape(call.only_tensor()[1]) if call.argument(1) == "shape" else None


def _size(call: Call) -> Fact:
    tensor, layout = call.only_tensor()
    if (axis := call.argument(1, "dim")) is None:
        return Shape(layout)
    return Width(layout) if axis % tensor.ndim == 1 else None


def _item(call: Call) -> Fact:
    whole, index = call.argument(0), call.argument(1)
    fact = call.facts.get(call.node.args[0])  # type: ignore[arg-type]
    call.pin_widths(but=call.node.args[0])
    if isinstance(fact, list):
        return fact[index]  # type: ignore[no-any-return]
    if isinstance(fact, Shape):
        axes = range(len(whole))[index]
        if isinstance(axes, int):
            return Width(fact.layout) if axes == 1 else None
        if 1 not in axes or axes[:2] == range(2):
            return fact if 1 in axes else None
    elif isinstance(index, tuple) and index:
        trailing = index[0] is ... and sum(i is not None for i in index[1:]) <= whole.ndim - 2
        if trailing or index[:2] == (slice(None), slice(None)):
            return _channelwise(call)
    raise NotUnderstood


_RULES = {
    **dict.fromkeys(ELEMENTWISE.split(), _channelwise),
    **dict.fromkeys(SPATIAL.split(), _spatial),
    **dict.fromkeys(BINARY.split(), _binary),
    **dict.fromkeys(("amax", "amin", "mean", "sum"), _reduction),
    **dict.fromkeys(("flatten", "squeeze", "unsqueeze"), _flatten),
    **dict.fromkeys(("reshape", "view"), _view),
    **dict.fromkeys(("cat", "concat", "concatenate"), _concatenation),
    **dict.fromkeys(("permute", "transpose"), _permutation),
    "chunk": _chunks,
    "expand": _expansion,
    "dim": lambda _: None,
    "getattr": _attribute,
    "getitem": _item,
    "size": _size,
}
# The other rules take the channels to be the second axis.
_ON_ANY_AXIS = (_binary, _channelwise, _concatenation, _permutation, _reduction)
