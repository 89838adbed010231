"""Which of a model's weights a lossy package leaves exact, and why."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import onnx

from slimcast_server.graphs import Layer, is_parameter, is_quantised, parameters, survey
from slimcast_server.packing.assembly import Rounding, Shipped
from slimcast_server.packing.search.allocation import Allocation


@dataclass(frozen=True)
class LeftExact:
    reason: str
    share: float  # of the model's weights, by count
    tensors: tuple[str, ...]  # the largest first


def left_exact(
    folded: onnx.ModelProto, shipped: Shipped, rounding: Rounding, weigh: Callable[[], Allocation]
) -> tuple[LeftExact, ...]:
    """Group the weights that were not rounded by the reason, the largest share first."""
    rounded = {name for layer in rounding for name in (layer.name, layer.bias_name)}
    rounded |= set(shipped.int8_layers if shipped.int8 else shipped.settled)
    sizes: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for tensor, found in survey(folded):
        if tensor.name not in rounded and is_parameter(tensor):
            reason = _why(found, shipped, weigh()) if isinstance(found, Layer) else found
            sizes[reason][tensor.name] = math.prod(tensor.dims)
    total = max(parameters(folded), 1)
    groups = (
        LeftExact(reason, sum(each.values()) / total, tuple(sorted(each, key=lambda n: -each[n])))
        for reason, each in sizes.items()
    )
    return tuple(sorted(groups, key=lambda group: -group.share))


def _why(layer: Layer, shipped: Shipped, allocation: Allocation) -> str:
    if any(quantiser.layer.name == layer.name for quantiser in allocation.sensitivities):
        return "too sensitive to round"
    if not allocation.sensitivities and is_quantised(shipped.graph):
        return "few beside the model's integers"
    return "with no effect that the samples show"
