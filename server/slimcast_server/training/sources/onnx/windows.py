"""The operators that slide a window over an image: convolutions, pooling and resizing."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.nn import functional

from slimcast_server.graphs import Sliding, opset_of, run_alone
from slimcast_server.training.models import Resample
from slimcast_server.training.sources.onnx.site import Function, Site, Unsupported

Map = Callable[[Tensor], Tensor]


def convolution(site: Site) -> nn.Module:
    """Make the layer at its shapes. torch pads both sides alike, so other padding comes first."""
    outputs, inputs, *kernel = site.run[site.inputs[1]].shape
    groups, slide = site.get("group", 1), _sliding(site, kernel)
    sizes = {"stride": slide.strides.tolist(), "dilation": slide.dilations.tolist()}
    even, bias = _pads_evenly(slide), any(site.inputs[2:])
    layer = getattr(nn, f"Conv{len(kernel)}d")(
        inputs * groups,
        outputs,
        tuple(kernel),
        padding=tuple((slide.before * even).tolist()),
        groups=groups,
        bias=bias,
        **{name: tuple(each) for name, each in sizes.items()},
    )
    return layer if even else nn.Sequential(Function(_padding(slide, 0.0)), layer)


def transposed_convolution(site: Site) -> nn.Module:
    """torch trims both sides alike, so other trimming comes after."""
    inputs, outputs, *kernel = site.run[site.inputs[1]].shape
    groups, ones, zeros = site.get("group", 1), [1] * len(kernel), [0] * len(kernel)
    before, after = _trims(site, kernel)
    layer = getattr(nn, f"ConvTranspose{len(kernel)}d")(
        inputs,
        outputs * groups,
        tuple(kernel),
        stride=tuple(site.get("strides", ones)),
        padding=tuple(before if before == after else zeros),
        output_padding=tuple(site.get("output_padding", zeros)),
        groups=groups,
        bias=any(site.inputs[2:]),
        dilation=tuple(site.get("dilations", ones)),
    )
    inside = (..., *(slice(a, -b or None) for a, b in zip(before, after, strict=True)))
    return layer if before == after else nn.Sequential(layer, Function(lambda x: x[inside]))


def _trims(site: Site, kernel: Sequence[int]) -> tuple[list[int], list[int]]:
    """Return what a transposed convolution cuts off the start and the end of each axis."""
    slide, mode = _sliding(site, kernel), site.get("auto_pad", "")
    whole = (slide.sizes - 1) * slide.strides + slide.reach + site.get("output_padding", 0)
    total, before = whole - slide.grid, slide.before
    if (total < 0).any():
        raise Unsupported
    if mode.startswith("SAME") or site.get("output_shape"):
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
    return before.tolist(), (total - before).tolist()


def max_pool(site: Site) -> Map:
    slide = _sliding(site, site.get("kernel_shape"))
    even = _pads_evenly(slide) and bool((2 * slide.before <= slide.kernel).all())
    sizes = slide.kernel, slide.strides, slide.before * even, slide.dilations
    pool, pad = getattr(functional, f"max_pool{len(slide.kernel)}d"), _padding(slide, -math.inf)
    return lambda x: pool(x if even else pad(x), *(each.tolist() for each in sizes))


def average_pool(site: Site) -> nn.Module:
    slide = _sliding(site, site.get("kernel_shape"))
    usual = partial(
        functional.avg_pool2d,
        kernel_size=slide.kernel.tolist(),
        stride=slide.strides.tolist(),
        padding=np.minimum(slide.before, slide.kernel // 2).tolist(),
        ceil_mode=bool(site.get("ceil_mode")),
        count_include_pad=bool(site.get("count_include_pad")),
    )
    return _linear(site, [usual])


def resize(site: Site) -> nn.Module:
    to_size = partial(functional.interpolate, size=site.after[2:])
    smooth = [partial(to_size, mode="bilinear", align_corners=each) for each in (False, True)]
    return _linear(site, [to_size, *smooth])


def _sliding(site: Site, kernel: Any) -> Sliding:
    return Sliding.of(site.settings, kernel, site.before[2:], site.after[2:])


def _pads_evenly(slide: Sliding) -> bool:
    grid = (slide.sizes + 2 * slide.before - slide.reach) // slide.strides + 1
    return bool((grid == slide.grid).all())


def _padding(slide: Sliding, value: float) -> Map:
    after = (slide.grid - 1) * slide.strides + slide.reach - slide.sizes - slide.before
    pads = np.stack([slide.before, after], 1)[::-1].ravel().tolist()
    return lambda x: functional.pad(x, pads, value=value)


def _linear(site: Site, usual: Iterable[Map]) -> nn.Module:
    """Take the first `usual` map that does what the node does, or else measure the node's own.

    So none of ONNX's many ways to place, weigh and round a window is written out here.
    """
    if len(site.before) != 4 or site.before[:2] != site.after[:2]:
        raise Unsupported
    own, (height, width) = _on_one_plane(site), site.before[2:]
    noise = torch.rand(1, 1, height, width, generator=torch.Generator().manual_seed(0))
    wanted = own(noise)
    for each in usual:
        if (got := each(noise)).shape == wanted.shape and torch.allclose(got, wanted, atol=1e-4):
            return Function(each)
    flat = own(torch.ones_like(noise))[0, 0]
    line, column = divmod(int(flat.argmax()), flat.shape[1])
    rows = [own(row[:, None].expand_as(noise))[0, 0, :, column] for row in torch.eye(height)]
    columns = [own(each.expand_as(noise))[0, 0, line] for each in torch.eye(width)]
    return Resample(torch.stack(rows, 1) / flat.max(), torch.stack(columns))


def _on_one_plane(site: Site) -> Map:
    """Return the node by itself in ONNX Runtime, for one channel of one image."""
    constants = {name: np.array(site.run[name]) for name in site.inputs[1:] if name}
    if any(map(site.run.varies, constants)):
        raise Unsupported
    for sizes in (constants[name] for name in site.inputs[3:] if name):
        sizes[np.array(site.get("axes", range(4)))[: len(sizes)] % 4 < 2] = 1
    run = run_alone(ir.to_proto(site.node), constants, 4, opset_of(site.run.graph.source))
    return lambda x: torch.from_numpy(run(x.numpy()))
