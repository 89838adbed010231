"""The table of ONNX operators that can be imported.

A rule takes a node's `Site`. It returns a layer, which is called on the node's first input, or a
function of the node's first few inputs. Each is checked against ONNX Runtime where it is used.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from slimcast_server.graphs import opset_of
from slimcast_server.training.models import Chooser, Mean, Reshape, Split, TopK
from slimcast_server.training.sources.onnx import windows
from slimcast_server.training.sources.onnx.site import Function, Site, Unsupported

Rule = Callable[[Site], Callable[..., Any]]
ALL = None  # of a node's inputs are operands
EPSILON = 1e-5  # ONNX's default


def _clip(site: Site) -> Callable[..., Any]:
    low, high = (np.squeeze(site.get(*each)) for each in (("min", -np.inf, 1), ("max", np.inf, 2)))
    return partial(functional.hardtanh, min_val=float(low), max_val=float(high))


def _hard_sigmoid(site: Site) -> Callable[..., Any]:
    slope, offset = site.get("alpha", 0.2), site.get("beta", 0.5)
    return lambda x: functional.hardtanh(x * slope + offset, 0.0, 1.0)


def _extreme(both: Callable[..., Any], bound: str) -> Rule:
    def pair(first: Any, second: Any) -> Any:
        first, second = sorted((first, second), key=lambda each: isinstance(each, int | float))
        is_number = isinstance(second, int | float)
        return first.clamp(**{bound: second}) if is_number else both(first, second)

    return lambda _: lambda *all_: reduce(pair, all_)


def _softmax(function: Callable[..., Tensor]) -> Rule:
    """Before opset 13, it was over all the axes from its own on."""

    def rule(site: Site) -> Callable[..., Any]:
        old = opset_of(site.run.graph.source) < 13
        axis = site.axis(1 if old else -1)
        if old and axis < len(site.before) - 1:
            return lambda x: function(x.flatten(axis), axis).view_as(x)
        return partial(function, dim=axis)

    return rule


def _reduction(name: str, spatial: bool = False) -> Rule:
    def rule(site: Site) -> Callable[..., Any]:
        rank, keep = len(site.before), bool(site.get("keepdims", 1))
        axes = [axis % rank for axis in site.get("axes", [], 1) or range(2 * spatial, rank)]
        if name == "mean" and keep and len(axes) == 1:
            return Mean(axes[0])
        if name == "norm":
            return lambda x: torch.linalg.vector_norm(x, dim=axes, keepdim=keep)
        return lambda x: getattr(x, name)(axes, keepdim=keep)

    return rule


def _concat(site: Site) -> Callable[..., Any]:
    axis = site.axis(1)
    varies = [site.run.varies(name) for name in site.inputs]

    def concat(*parts: Tensor) -> Tensor:
        batch = parts[varies.index(True)].size(0) if not all(varies) else 0
        whole = [
            p if v else p.expand(batch, *p.shape[1:]) for p, v in zip(parts, varies, strict=True)
        ]
        return torch.cat(whole, axis)

    return concat


def _split(site: Site) -> nn.Module:
    axis = site.axis(0)
    sizes = [site.run[name].shape[axis] for name in site.outputs]
    return Split(axis, sizes) if sizes[1:] else nn.Identity()


def _slice(site: Site) -> Callable[..., Any]:
    """One stretch of one axis, which may be the channels, is the middle part of a split."""
    axes, picked = site.get("axes", range(len(site.get("starts", slot=1))), 3), {}
    bounds = (
        site.get("starts", slot=1),
        site.get("ends", slot=2),
        site.get("steps", [1] * len(axes), 4),
    )
    for axis, *each in zip(axes, *bounds, strict=True):
        if (places := range(site.before[axis])[slice(*each)]) != range(site.before[axis]):
            picked[axis % len(site.before)] = places
    if any(places.step < 0 for places in picked.values()):
        raise Unsupported
    if [places.step for places in picked.values()] == [1]:
        ((axis, places),) = picked.items()
        sizes = places.start, len(places), site.before[axis] - places.start - len(places)
        return nn.Sequential(Split(axis, sizes), Function(operator.itemgetter(1)))
    index = [slice(None)] * len(site.before)
    for axis, places in picked.items():
        index[axis] = slice(places.start, places.stop, places.step)
    return lambda x: x[tuple(index)]


def _pad(site: Site) -> Callable[..., Any]:
    pads = np.zeros((len(site.before), 2), int)
    pads[site.get("axes", slice(None), 3)] = np.reshape(site.get("pads", slot=1), (2, -1)).T
    sides = pads[2 * (not pads[:2].any()) :][::-1].ravel().tolist()
    mode = site.get("mode", "constant")
    mode = {"edge": "replicate", "wrap": "circular"}.get(mode, mode)
    value = float(np.squeeze(site.get("value", 0.0, 2))) if mode == "constant" else None
    return lambda x: functional.pad(x, sides, mode, value)


def _expand(site: Site) -> Callable[..., Any]:
    before = (None,) * (len(site.after) - len(site.before)) + site.before
    sizes = [-1 if was == size else size for was, size in zip(before, site.after, strict=True)]
    return lambda x: x.expand(*sizes)


def _scatter(data: Tensor, places: Tensor, updates: Tensor) -> Tensor:
    """Exporters write `x[..., :2] = y` so. The places are the same in every sample."""
    batch, inner = updates.size(0), places[:1, ..., 1:].unbind(-1)
    samples = torch.arange(batch, device=data.device).view(-1, *[1] * (places.ndim - 2))
    return data.expand(batch, *data.shape[1:]).index_put((samples, *inner), updates)


def _reshape(site: Site) -> Callable[..., Any]:
    """A new axis in front of the batch is for stacking, as a DETR does its decoder's layers."""
    stacks = site.node.op_type == "Unsqueeze" and site.get("axes", slot=1) == [0]
    return (
        (lambda x: x[None])
        if stacks and site.before[:1] == (1,)
        else Reshape(site.before, site.after)
    )


def _top(site: Site) -> Callable[..., Any]:
    """With its places unused it only sorts, which is smooth, so there is no choice to hold."""
    axis, largest, places = site.axis(-1), bool(site.get("largest", 1)), site.node.outputs[1]
    if places.uses() or places.is_graph_output():
        return TopK(Chooser(axis, site.after[axis], largest))
    return partial(torch.topk, k=site.after[axis], dim=axis, largest=largest)


def _place_of_extreme(site: Site) -> nn.Module:
    axis = site.axis(0)
    choice = Chooser(axis, 1, site.node.op_type == "ArgMax")
    squeeze = Function(partial(torch.squeeze, dim=axis))
    return nn.Sequential(choice, *([] if site.get("keepdims", 1) else [squeeze]))


def _gather_elements(site: Site) -> Callable[..., Any]:
    """The table, or else the places, may be a constant, which all the samples share."""
    axis = site.axis(0)
    length = site.before[axis]
    return lambda table, places: torch.take_along_dim(table, places % length, axis)


def _grid_sample(site: Site) -> Callable[..., Any]:
    mode = site.get("mode", "linear")
    return partial(
        functional.grid_sample,
        mode={"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode),
        padding_mode=site.get("padding_mode", "zeros"),
        align_corners=bool(site.get("align_corners", 0)),
    )


def _division(site: Site) -> Callable[..., Any]:
    whole = site.run[site.outputs[0]].dtype.kind in "iu"
    return partial(torch.div, rounding_mode="trunc") if whole else operator.truediv


def _cast(site: Site) -> Callable[..., Any]:
    kinds = {"b": torch.bool, "f": torch.float32}
    dtype = kinds.get(site.run[site.outputs[0]].dtype.kind, torch.int64)
    return lambda x: x.to(dtype)


def _blocks(order: Callable[[Site], Sequence[int]], sizes: Callable[..., Sequence[int]]) -> Rule:
    def rule(site: Site) -> Callable[..., Any]:
        split, moved = sizes(site, site.get("blocksize"), *site.before[1:]), order(site)
        return lambda x: x.reshape(-1, *split).permute(*moved).reshape(-1, *site.after[1:])

    return rule


def _depth_first(site: Site) -> bool:
    return bool(site.get("mode", "DCR") == "DCR")


def _gemm(site: Site) -> Callable[..., Any]:
    alpha, beta, turned = site.get("alpha", 1.0), site.get("beta", 1.0), site.get("transB")
    if site.get("transA"):
        raise Unsupported
    return lambda a, b, c=0.0: alpha * a @ (b.T if turned else b) + beta * c


def _fixed_convolution(site: Site) -> Callable[..., Any]:
    """One that is not learned, such as the mean of YOLOv8's distributions, is never trained."""
    if not isinstance(layer := windows.convolution(site), nn.Conv2d):
        raise Unsupported
    names = "stride", "padding", "dilation", "groups"
    return partial(functional.conv2d, **{name: getattr(layer, name) for name in names})


def _norm(site: Site) -> nn.Module:
    """LayerNormalization or GroupNormalization, with the node's own scale and shift."""
    epsilon, has_bias = site.get("epsilon", EPSILON), any(site.inputs[2:])
    layer: nn.Module = nn.LayerNorm([*site.before[site.axis(-1) :]], epsilon, bias=has_bias)
    if groups := site.get("num_groups"):
        layer = nn.GroupNorm(groups, site.before[1], epsilon)
    for slot, parameter in enumerate(layer.parameters(), 1):
        parameter.data = torch.tensor(site.get("", slot=slot)).expand_as(parameter).clone()
    return layer


def _plain(function: Callable[..., Any], *settings: tuple[str, Any]) -> Rule:
    """Make the rule for a function that takes the operands, and then these attributes."""

    def rule(site: Site) -> Callable[..., Any]:
        values = [site.get(*each) for each in settings]
        return lambda *operands: function(*operands, *values)

    return rule


_IN_TORCH = "Abs Cos Erf Exp Floor IsNaN Log Neg Reciprocal Sigmoid Sin Sqrt Tanh"
_IN_FUNCTIONAL = "HardSwish Mish Relu Selu Softplus Softsign"
_UNARY: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in _IN_TORCH.split()},
    **{name: getattr(functional, name.lower()) for name in _IN_FUNCTIONAL.split()},
    **dict.fromkeys(("Dropout", "Identity"), lambda x: x),
}
_BINARY: dict[str, Callable[..., Any]] = {
    **{"Add": operator.add, "Mul": operator.mul, "Sub": operator.sub},
    **{"Greater": operator.gt, "Less": operator.lt, "Pow": operator.pow},
}
# These take a constant of one value as a plain number.
ELEMENTWISE = {*_BINARY, "Div", "Mod", "Max", "Mean", "Min", "Sum"}

# Each operator's rule, and how many of its inputs are operands. The rule reads any others.
RULES: dict[str, tuple[Rule, int | None]] = {
    **{name: (_plain(function), 1) for name, function in _UNARY.items()},
    **{name: (_plain(function), 2) for name, function in _BINARY.items()},
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), (_reshape, 1)),
    **dict.fromkeys(("GroupNormalization", "LayerNormalization"), (_norm, 1)),
    **dict.fromkeys(("Resize", "Upsample"), (windows.resize, 1)),
    **dict.fromkeys(("ArgMax", "ArgMin"), (_place_of_extreme, 1)),
    "AveragePool": (windows.average_pool, 1),
    "BatchNormalization": (
        _plain(
            lambda x, scale, shift, mean, variance, epsilon: functional.batch_norm(
                x, mean, variance, scale, shift, eps=epsilon
            ),
            ("epsilon", EPSILON),
        ),
        ALL,
    ),
    "Cast": (_cast, 1),
    "Clip": (_clip, 1),
    "Concat": (_concat, ALL),
    "Conv": (_fixed_convolution, ALL),
    "DepthToSpace": (
        _blocks(
            lambda s: (0, 3, 4, 1, 5, 2) if _depth_first(s) else (0, 1, 4, 2, 5, 3),
            lambda s, n, c, h, w: (
                (n, n, c // n**2, h, w) if _depth_first(s) else (c // n**2, n, n, h, w)
            ),
        ),
        1,
    ),
    "Div": (_division, 2),
    "Einsum": (lambda s: partial(torch.einsum, s.get("equation")), ALL),
    "Elu": (_plain(functional.elu, ("alpha", 1.0)), 1),
    "Expand": (_expand, 1),
    "Gather": (lambda s: lambda x, places: x[(*[slice(None)] * s.axis(0), places)], 2),
    "GatherElements": (_gather_elements, 2),
    "Gelu": (
        lambda s: partial(functional.gelu, approximate=s.get("approximate", "none")),
        1,
    ),
    "Gemm": (_gemm, ALL),
    "GlobalAveragePool": (_reduction("mean", spatial=True), 1),
    "GlobalMaxPool": (_reduction("amax", spatial=True), 1),
    "GridSample": (_grid_sample, 2),
    "HardSigmoid": (_hard_sigmoid, 1),
    "InstanceNormalization": (
        _plain(
            lambda x, scale, shift, epsilon: functional.instance_norm(
                x, weight=scale, bias=shift, eps=epsilon
            ),
            ("epsilon", EPSILON),
        ),
        ALL,
    ),
    "LeakyRelu": (_plain(functional.leaky_relu, ("alpha", 0.01)), 1),
    "LogSoftmax": (_softmax(torch.log_softmax), 1),
    "MatMul": (_plain(torch.matmul), 2),
    "Max": (_extreme(torch.maximum, "min"), ALL),
    "MaxPool": (windows.max_pool, 1),
    "Mean": (_plain(lambda *parts: reduce(operator.add, parts) / len(parts)), ALL),
    "Min": (_extreme(torch.minimum, "max"), ALL),
    "Mod": (lambda s: torch.fmod if s.get("fmod") else operator.mod, 2),
    "Pad": (_pad, 1),
    "PRelu": (_plain(lambda x, slope: x.relu() - slope * (-x).relu()), 2),
    "ReduceL2": (_reduction("norm"), 1),
    "ReduceMax": (_reduction("amax"), 1),
    "ReduceMean": (_reduction("mean"), 1),
    "ReduceMin": (_reduction("amin"), 1),
    "ReduceSum": (_reduction("sum"), 1),
    "ScatterND": (_plain(_scatter), 3),
    "Slice": (_slice, 1),
    "Softmax": (_softmax(torch.softmax), 1),
    "SpaceToDepth": (
        _blocks(lambda _: (0, 3, 5, 1, 2, 4), lambda _, n, c, h, w: (c, h // n, n, w // n, n)),
        1,
    ),
    "Split": (_split, 1),
    "Sum": (_plain(lambda *parts: reduce(operator.add, parts)), ALL),
    "Tile": (lambda s: partial(torch.tile, dims=s.get("", slot=1)), 1),
    "TopK": (_top, 1),
    "Transpose": (lambda s: lambda x: x.permute(*s.get("perm", range(len(s.before))[::-1])), 1),
    "Where": (_plain(torch.where), 3),
}
